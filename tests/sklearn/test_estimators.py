import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastdl
from fastdl import sklearn as ours
from tests.checks import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(230, 6)), RNG.random(230)
TARGETS = {
    "multiclass": ("MLPClassifier", 10 * X[:, :3].argmax(1), {}),
    "binary": ("MLPClassifier", np.where(X[:, 0] > X[:, 1], 7, -2), {}),
    "multilabel": ("MLPClassifier", (X[:, :3] > 0).astype(int), {}),
    "one target": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "two targets": ("MLPRegressor", X[:, :2] ** 2, {}),
    "poisson": ("MLPRegressor", RNG.poisson(np.exp(X[:, 0])), {"loss": "poisson"}),
}
every_target = pytest.mark.parametrize(("kind", "y", "needed"), TARGETS.values(), ids=TARGETS)


def twins(kind, **settings):
    settings = {"hidden_layer_sizes": (7, 5), "max_iter": 25, "random_state": 0} | settings
    return [getattr(module, kind)(**settings) for module in (ours, neural_network)]


def assert_close(actual, expected, **tolerances):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, **tolerances)


def assert_alike(actual, expected, X, tolerance=1e-9):
    for name, value in vars(expected).items():
        if name.endswith("_") and name not in ("coefs_", "intercepts_"):
            is_float = np.asarray(value).dtype.kind == "f"
            wanted = pytest.approx(value, rel=tolerance) if is_float else value
            assert np.all(getattr(actual, name) == wanted), name
    for pair in zip(
        actual.coefs_ + actual.intercepts_, expected.coefs_ + expected.intercepts_, strict=True
    ):
        assert_close(*pair, atol=tolerance)
    method = "predict_proba" if hasattr(expected, "classes_") else "predict"
    assert_close(getattr(actual, method)(X), getattr(expected, method)(X), rtol=10 * tolerance)
    if method == "predict_proba":
        assert_same_bits(actual.predict(X), expected.predict(X))


@every_target
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "tanh", "alpha": 1, "batch_size": 32, "tol": 0.05, "n_iter_no_change": 2},
        {"activation": "logistic", "early_stopping": True, "learning_rate_init": 0.05},
        {
            "solver": "sgd",
            "learning_rate": "invscaling",
            "shuffle": False,
            "activation": "identity",
        },
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 1, "n_iter_no_change": 1},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_one_random_state_gives_scikit_learns_run(kind, y, needed, settings, weights):
    assert_alike(*(each.fit(X, y, weights) for each in twins(kind, **settings, **needed)), X)


@pytest.mark.parametrize("target", ["multiclass", "binary", "one target"])
def test_lbfgs_follows_scikit_learns(target):
    kind, y, _ = TARGETS[target]
    pair = twins(kind, solver="lbfgs", max_iter=10, activation="tanh", alpha=0.5)
    assert_alike(*(each.fit(X, y, WEIGHTS) for each in pair), X, 1e-7)


@pytest.mark.parametrize(
    ("container", "tolerance"),
    [
        (np.float32, 1e-4),
        (sparse.csc_matrix, 1e-9),
        (lambda X: pd.DataFrame(X, columns=list("uvwxyz")), 1e-9),
    ],
    ids=["float32", "sparse", "DataFrame"],
)
def test_containers(container, tolerance):
    pair = twins("MLPClassifier")
    assert_alike(
        *(each.fit(container(X), TARGETS["multiclass"][1].astype(str)) for each in pair),
        container(X),
        tolerance,
    )


@every_target
def test_partial_fit_warm_start_and_assigned_coefs(kind, y, needed):
    pair = twins(kind, **needed)
    classes = (
        {"classes": np.unique(y) if y.ndim == 1 else range(3)} if kind == "MLPClassifier" else {}
    )
    for each in pair:
        each.partial_fit(X[:2], y[:2], **classes).partial_fit(X, y)
        each.coefs_ = [np.asfortranarray(W / 2) for W in each.coefs_]
        each.intercepts_[0][:] = 1
        each.partial_fit(X, y).set_params(warm_start=True).fit(X, y)
    assert_alike(*pair, X)


@pytest.mark.parametrize("batchnorm", ["before", "after"])
def test_a_copy_goes_on_bit_for_bit(batchnorm, tmp_path):
    y, original = (
        TARGETS["one target"][1],
        ours.MLPRegressor(batchnorm=batchnorm, dropout=0.1, random_state=0),
    )
    joblib.dump(original.partial_fit(X, y), tmp_path / "model")
    copies = [pickle.loads(pickle.dumps(original)), joblib.load(tmp_path / "model", mmap_mode="r")]
    assert_same_bits(copies[1].predict(X), original.predict(X))
    expected = original.partial_fit(X, y).predict(X)
    assert_same_bits([each.partial_fit(X, y).predict(X) for each in copies], [expected] * 2)


@pytest.mark.parametrize("kind", ["MLPClassifier", "MLPRegressor"])
def test_the_arguments_are_scikit_learns_and_three_more(kind):
    added = {"batchnorm": None, "dropout": 0.0, "precision": None}
    expected = getattr(neural_network, kind)().get_params() | added
    assert clone(getattr(ours, kind)()).get_params() == expected


def test_a_parallel_grid_search_over_a_pipeline():
    pipeline = make_pipeline(
        StandardScaler(), ours.MLPClassifier(16, learning_rate_init=0.02, random_state=0)
    )
    grid = {"mlpclassifier__batchnorm": [None, "before"], "mlpclassifier__dropout": [0, 0.1]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(X, TARGETS["binary"][1])
    assert search.cv_results_["mean_test_score"].min() > 0.9


def test_threadpoolctl_reaches_the_pool():
    fastdl.set_num_threads(3)
    with threadpoolctl.threadpool_limits(1):
        assert fastdl.get_num_threads() == 1
    assert fastdl.get_num_threads() == 3


def test_divergence_is_not_blamed_on_the_input():
    with pytest.raises(ValueError, match="diverged at step"):
        ours.MLPRegressor(solver="sgd", learning_rate_init=1e6).fit(X, X[:, 0])


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [
        ours.MLPClassifier(max_iter=100),
        ours.MLPRegressor(max_iter=100),
        ours.MLPClassifier(20, solver="lbfgs", alpha=1),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_failed_refit_leaves_the_model_as_it_was():
    model = twins("MLPClassifier")[0].fit(X, TARGETS["multiclass"][1])
    expected = model.predict(X)
    with pytest.raises(ValueError, match="batchnorm"):
        model.set_params(batchnorm="yes").fit(X[:, :2], TARGETS["binary"][1])
    assert_same_bits(model.predict(X), expected)


def test_weights_assigned_to_a_new_estimator():
    model = ours.MLPRegressor()
    model.coefs_, model.intercepts_ = [np.ones((6, 1))], [np.ones((1, 1))]
    model.out_activation_ = "identity"
    assert_allclose(model.predict(X), X.sum(axis=1) + 1)


def test_a_memory_mapped_copy_resumes_bit_for_bit(tmp_path, rng):
    rows, labels = rng.standard_normal((201, 90), np.float32), rng.integers(0, 3, 201)
    model = ours.MLPClassifier(random_state=0).partial_fit(rows, labels, classes=range(3))
    joblib.dump(model, tmp_path / "model")
    pair = model, joblib.load(tmp_path / "model", mmap_mode="r")
    first, second = (each.partial_fit(rows, labels).coefs_ for each in pair)
    assert all(map(np.array_equal, first, second))
    assert second[0].flags.f_contiguous


def test_a_warm_start_with_early_stopping_learns_new_data(rng):
    rows = rng.normal(size=(2000, 4))
    model = ours.MLPClassifier(warm_start=True, early_stopping=True, random_state=0)
    for column in (0, 1):
        assert model.fit(rows, rows[:, column] > 0).score(rows, rows[:, column] > 0) > 0.95


def test_warm_starts_with_early_stopping_on_the_same_data_follow_scikit_learns():
    pair = twins("MLPRegressor", warm_start=True, early_stopping=True, max_iter=1)
    for each in pair * 15:
        each.fit(X, TARGETS["one target"][1])
    assert_alike(*pair, X)


def test_each_warm_start_draws_new_dropout_masks():
    frozen = {"solver": "sgd", "learning_rate_init": 1e-30, "max_iter": 1, "random_state": 0}
    model = ours.MLPRegressor(dropout=0.5, warm_start=True, shuffle=False, **frozen)
    for _ in range(3):
        model.fit(X, X[:, 0]).partial_fit(X, X[:, 0])
    assert len(set(np.round(model.loss_curve_, 9))) == 6


def test_a_pickle_from_another_scikit_learn_warns(monkeypatch):
    model = twins("MLPRegressor")[0].fit(X, X[:, 0])
    assert not hasattr(pickle.loads(pickle.dumps(model)), "_sklearn_version")
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.__version__", "0.1")
        pickled = pickle.dumps(model)
    with pytest.warns(InconsistentVersionWarning, match="MLPRegressor from version 0.1"):
        pickle.loads(pickled)


@pytest.mark.parametrize(("common", "rare"), [(False, True), ("ham", "spam"), (3, 7)])
def test_a_class_of_one_is_named_by_its_own_label(common, rare):
    with pytest.raises(ValueError, match="only 1 member") as raised:
        ours.MLPClassifier(early_stopping=True).fit(X, [common] * 229 + [rare])
    assert "1.0" not in str(raised.value)
    assert str(rare) in str(raised.value) or "Classes" not in str(raised.value)


@pytest.mark.parametrize(("fraction", "split"), [(0.02, "validation"), (0.98, "training")])
def test_a_split_without_weight_is_named(fraction, split):
    model = ours.MLPRegressor(early_stopping=True, validation_fraction=fraction, random_state=0)
    with pytest.raises(ValueError, match=f"{split} split"):
        model.fit(X, X[:, 0], sample_weight=np.arange(230) == 5)
    assert not hasattr(model, "coefs_")


def test_columns_with_integer_labels_cannot_be_swapped():
    frame = pd.DataFrame(X)
    model = twins("MLPRegressor")[0].fit(frame, X[:, 0])
    for call in (model.predict, lambda frame: model.partial_fit(frame, X[:, 0])):
        with pytest.raises(ValueError, match="column 5 where the first fit had 0"):
            call(frame.iloc[:, ::-1])


@pytest.mark.parametrize("bad", [np.nan, "Paris"])
def test_a_bad_column_is_named(bad):
    good = pd.DataFrame({"area": X[:, 0], "city": 1.0})
    model = twins("MLPRegressor")[0].fit(good, X[:, 0])
    for call in (model.predict, lambda frame: model.fit(frame, X[:, 0])):
        with pytest.raises(ValueError, match="column 'city'"):
            call(good.assign(city=bad))


def test_another_thread_copies_whole_steps_while_the_fit_goes_on():
    def weights_after(epochs):
        return ours.MLPRegressor(max_iter=epochs, **settings).fit(X, X[:, 0]).coefs_

    settings = {"batch_size": 230, "random_state": 0, "n_iter_no_change": 1000}
    model, copies = ours.MLPRegressor(max_iter=1000, **settings), []
    with ThreadPoolExecutor(1) as other_thread:
        fitting = other_thread.submit(model.fit, X, X[:, 0])
        while not fitting.done():
            copies.append(pickle.loads(pickle.dumps(model)))
    assert_same_bits(fitting.result().coefs_, weights_after(1000))
    for each in [each for each in copies if getattr(each, "n_iter_", 0)][:3]:
        assert_same_bits(each.coefs_, weights_after(each.n_iter_))


def test_precision_is_refused_for_float64_weights_with_nothing_changed(rng):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    model, expected = (ours.MLPRegressor(random_state=0).partial_fit(X, y) for _ in range(2))
    with pytest.raises(ValueError, match="needs float32 weights"):
        model.set_params(precision="bfloat16").partial_fit(X, y)
    model.set_params(precision=None).partial_fit(X, y)
    assert (model.predict(X) == expected.partial_fit(X, y).predict(X)).all()


def test_bfloat16_trains_float32_weights_on_float64_data(rng):
    X = rng.normal(size=(400, 3))
    model = ours.MLPRegressor(precision="bfloat16", learning_rate_init=0.01, random_state=0)
    assert model.fit(X, X[:, 0] * X[:, 1]).score(X, X[:, 0] * X[:, 1]) > 0.95
    assert model.coefs_[0].dtype == np.float32


def test_assigned_weights_may_be_lists_but_need_a_unit_in_each_layer(rng):
    X, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    model, expected = (ours.MLPRegressor(random_state=0).partial_fit(X, y) for _ in range(2))
    model.coefs_ = [W.tolist() for W in model.coefs_]
    assert model.partial_fit(X, y).predict(X) == pytest.approx(
        expected.partial_fit(X, y).predict(X)
    )
    model.coefs_ = [model.coefs_[0][:, :0], model.coefs_[1][:0]]
    model.intercepts_[0] = np.empty(0)
    with pytest.raises(ValueError, match="at least one unit"):
        model.predict(X)
