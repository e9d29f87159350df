"""What users can rely on when many steps run in one compiled call."""

import copy
import signal
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from scipy import sparse

import fastdl
from fastdl import MLP, reference, schedules
from fastdl.mlp import training
from tests.checks import assert_same_bits, peak_allocation
from tests.mlp.networks import CLONES, LABELS, X, assert_same_run, small

# Large enough to be shared between threads, and made without any library's random numbers.
WIDE_X = (np.arange(500 * 301).reshape(500, 301) ** 2 % 1009 / 64).astype(np.float32)
WIDE_Y = np.arange(500) ** 3 % 11


@pytest.fixture
def fused_steps(monkeypatch):
    """Records how many steps each compiled call took."""
    counts, take_fused_steps = [], training.take_fused_steps

    def counting(*arguments):
        costs = take_fused_steps(*arguments)
        counts.append(len(costs))
        return costs

    monkeypatch.setattr(training, "take_fused_steps", counting)
    return counts


def with_own_step(kind):
    class Subclass(kind):
        def step(self, grads):
            super().step(grads)

    return Subclass


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fastdl.SGD, {}),
        (fastdl.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        (fastdl.Momentum, {"check_finite": False}),
        (fastdl.RMSprop, {"centered": True, "momentum": 0.5}),
        (fastdl.Adam, {"amsgrad": True}),
        (fastdl.AdamW, {}),
    ],
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_fused_steps_give_the_bits_of_the_optimizers_own(
    kind, options, container, precision, fused_steps
):
    weights = np.where(np.arange(500) % 7, 1.5, 0)
    nets = [
        MLP(
            (130, 70),
            optimizer=optimizer,
            optimizer_options=options,
            lr=schedules.cosine(1e-3, 20),
            batch_size=61,
            l2=0.1,
            dropout=0.1,
            standardize=False,
            precision=precision,
            seed=0,
        ).fit(container(WIDE_X), WIDE_Y, 2, sample_weight=weights)
        for optimizer in (kind, with_own_step(kind))
    ]
    assert sum(fused_steps) == len(nets[0].history.batch_cost) == 16
    assert_same_run(*nets)
    fused, stepped = (net._fitted.state.optimizer.grad_norm for net in nets)
    assert fused == (stepped and pytest.approx(stepped, rel=1e-6))


def test_an_epoch_follows_the_reference(fused_steps):
    net = small(l2=0.1, dropout=0.2, dtype=float, standardize=False).fit(X, LABELS, 0)
    params, statistics = copy.deepcopy((net.params, net._fitted.network.statistics))
    optimizer, targets = fastdl.Adam(params), np.searchsorted(net.classes, LABELS)
    order = reference.permutation(len(X), seed=0)
    costs = [
        reference.training_step(
            params, statistics, X[rows], targets[rows], optimizer.step, l2=0.1, dropout=0.2, step=k
        )
        for k, rows in enumerate(np.split(order, range(16, len(X), 16)))
    ]
    net.fit(X, LABELS, 1)
    assert fused_steps == [7]
    assert net.history.batch_cost == pytest.approx(costs, rel=1e-12)
    for actual, expected in zip(net.params["weights"], params["weights"], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


def fit_wide(**settings):
    y = WIDE_X[:, :3] if "loss" in settings else WIDE_Y
    return MLP((130, 70), batch_size=77, seed=0, **settings).fit(WIDE_X, y, 2)


def digest(net):
    arrays = [array for group in net.params.values() for array in group]
    if net.classes is not None:
        arrays.append(net.predict_proba(WIDE_X))
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


# The digests come from AVX-512, so that running this on another architecture compares the two.
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 3813734333),
        ({"activation": "tanh", "batchnorm": "after", "dropout": 0.2, "l2": 0.1}, 2308218051),
        ({"activation": "sigmoid", "batchnorm": None, "loss": "mse", "dtype": float}, 1574265875),
        ({"optimizer": "rmsprop", "optimizer_options": {"max_grad_norm": 0.1}}, 209052562),
    ],
)
def test_a_seed_gives_the_same_bits_everywhere(settings, expected, isa):
    digests = set()
    for threads in (1, 2, 3, 16):
        fastdl.set_num_threads(threads)
        digests.add(digest(fit_wide(**settings)))
    assert len(digests) == 1
    if isa != "sse2":  # It has no fused multiply-add.
        assert digests == {expected}


def test_bfloat16_gives_the_same_bits_on_any_number_of_threads(isa):
    digests = set()
    for threads in (1, 2, 3, 16):
        fastdl.set_num_threads(threads)
        digests.add(digest(fit_wide(precision="bfloat16")))
    assert len(digests) == 1
    assert digests != {digest(fit_wide())}


@pytest.mark.parametrize("clone", CLONES)
def test_bfloat16_learns_and_resumes(clone, tmp_path):
    net = CLONES[clone](small(precision="bfloat16", lr=0.03).fit(X, LABELS, 15), tmp_path / "net")
    assert_same_run(net.fit(X, LABELS, 15), small(precision="bfloat16", lr=0.03).fit(X, LABELS, 30))
    assert net.score(X, LABELS) > 0.9
    assert net.params["weights"][0].dtype == np.float32


@pytest.mark.parametrize(
    "settings", [{"precision": "float16"}, {"precision": "bfloat16", "dtype": np.float64}]
)
def test_an_impossible_precision_is_refused(settings):
    with pytest.raises(ValueError, match="precision"):
        MLP(**settings)


def test_a_step_whose_gradient_overflows_is_refused_whole():
    net = small(batchnorm=None, standardize=False, batch_size=None).fit(X, LABELS, 1)
    before = net.__getstate__()["learned"]
    with pytest.raises(fastdl.DivergenceError, match=r"step 2: the gradient of .* overflows"):
        net.fit(X * 1e25, LABELS, 1)
    after = net.__getstate__()["learned"]
    assert_same_bits(*([state["arrays"], state["optimizer"]] for state in (after, before)))


def test_huge_inputs_with_finite_gradients_still_train(fused_steps):
    net = small(batchnorm=None, standardize=False, activation="tanh").fit(X * 1e17, LABELS, 1)
    assert fused_steps == [0]
    assert len(net.history.batch_cost) == 7


def test_a_variance_that_overflows_is_a_divergence():
    with pytest.raises(fastdl.DivergenceError, match="variance"):
        small(standardize=False).fit(X * 1e25, LABELS, 1)


def test_a_users_schedule_is_called_once_for_each_step_at_that_step():
    def rate(step):
        calls.append((step, len(net.history.batch_cost)))
        return 0.01

    for options in ({}, {"max_grad_norm": 1.0}):
        calls, net = [], small(lr=rate, optimizer_options=options)
        net.fit(X, LABELS, 2)
        assert calls == [(step, step) for step in range(14)]


@pytest.mark.parametrize(
    "replace", [np.ascontiguousarray, lambda W: np.repeat(W, 2, axis=1)[:, ::2]]
)
def test_replaced_weights_train_in_place_in_any_layout(replace):
    net, expected = (small(dtype=float).fit(X, LABELS, 1) for _ in range(2))
    net.params["weights"][1] = W = replace(net.params["weights"][1])
    net.fit(X, LABELS, 1)
    np.testing.assert_allclose(W, expected.fit(X, LABELS, 1).params["weights"][1], rtol=1e-9)


@pytest.mark.parametrize("name", ["weights", "biases", "gammas"])
def test_a_replacement_of_another_shape_is_refused(name):
    net = small().fit(X, LABELS, 1)
    net.params[name][1] = net.params[name][1][:3].copy()
    for use in (lambda: net.fit(X, LABELS), lambda: net.predict(X)):
        with pytest.raises(ValueError, match=f"the {name} of layer 1 must have shape"):
            use()


@pytest.mark.parametrize(("part", "value"), [("indices", 5), ("indices", -1), ("indptr", 10**6)])
def test_a_sparse_matrix_with_impossible_indices_is_refused(part, value):
    damaged = sparse.csr_array(X)
    getattr(damaged, part)[-1] = value
    with pytest.raises(ValueError, match="indices do not fit"):
        small(standardize=False).fit(damaged, LABELS)


def test_an_epoch_allocates_nothing_for_its_steps():
    def peak(steps):
        net = MLP((200, 200), batch_size=100, dropout=0.1, seed=0).fit(WIDE_X, WIDE_Y, 1)
        rows = np.arange(100 * steps) % len(WIDE_X)
        data = WIDE_X[rows], WIDE_Y[rows]
        fastdl.clear_output_cache()
        return peak_allocation(lambda: net.fit(*data, 1))

    assert peak(40) - peak(4) < 36 * 100 * 50  # Only a few words for each row's label and place.


def test_fits_in_threads_match_fits_alone_and_leave_the_blas_as_it_was():
    def look_at_blas(step):
        seen.append(threadpoolctl.threadpool_info())
        return 1e-3

    seen, before = [], threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(3) as threads:
        nets = list(threads.map(lambda lr: fit_wide(lr=lr), [1e-3, 1e-3, look_at_blas]))
    assert {digest(net) for net in nets} == {digest(fit_wide())}
    assert all(info == before for info in [*seen, threadpoolctl.threadpool_info()])


@pytest.mark.parametrize("edit", [lambda dW: dW.astype(np.float16), lambda dW: dW.astype(float)])
def test_an_optimizers_step_may_edit_the_containers_of_its_gradients(edit):
    def editing(in_place):
        class Editing(fastdl.Adam):
            def step(self, grads):
                grads = grads if in_place else copy.deepcopy(grads)
                grads["weights"] = list(map(edit, grads["weights"]))
                grads["biases"][0] = None
                super().step(grads)

        return small(optimizer=Editing).fit(X, LABELS, 2)

    net = editing(in_place=True)
    assert_same_run(net, editing(in_place=False))
    assert not net.params["biases"][0].any()


def test_the_gradients_norm_is_the_same_on_any_number_of_threads():
    norms = set()
    for threads in (1, 2, 3, 16):
        fastdl.set_num_threads(threads)
        norms.add(fit_wide()._fitted.state.optimizer.grad_norm)
    assert len(norms) == 1


def test_a_signal_handler_can_stop_a_prediction_that_would_take_hours(ctrl_c_works):
    net = MLP((2000, 2000), standardize=False).fit(X, LABELS, 0)
    endless = np.broadcast_to(X[0], (10**8, 5))
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        net.predict(endless)


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint8, np.float64])
def test_sparse_values_of_any_dtype_are_read_in_place(dtype):
    counts = sparse.csr_array(np.tile(WIDE_X.astype(int) % 3, (20, 1)).astype(dtype))
    net = MLP(4, standardize=False).fit(counts, np.tile(WIDE_Y, 20), 1)
    assert_same_bits(net.predict_proba(counts), net.predict_proba(counts.astype(np.float32)))
    assert peak_allocation(lambda: net.predict(counts)) < 2 * counts.nnz
