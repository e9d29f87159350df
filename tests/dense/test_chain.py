"""The forward and backward passes against the reference, and that against finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastdl.data._permute import first_state
from fastdl.dense.inference import evaluate, predict_classes, predict_values
from fastdl.dense.inputs import Examples, Moments
from fastdl.dense.loss import LOSSES, Loss, StandardizedLoss
from fastdl.dense.network import ACTIVATIONS, Network
from fastdl.reference import batchnorm_inference
from fastdl.reference import dense as reference
from tests import awkward
from tests.checks import assert_same_bits
from tests.dense.networks import compiled_step, random_examples, random_network, reference_step

SATURATING = ["tanh", "sigmoid"]
placements = pytest.mark.parametrize("batchnorm", [None, "before", "after"])
activations = pytest.mark.parametrize("activation", ACTIVATIONS)


def assert_close_steps(actual, expected, tolerance):
    """Measures each array's error against the largest value in its dict."""
    assert actual[0] == pytest.approx(expected[0], rel=tolerance)
    for ours, theirs in zip(actual[1:], expected[1:], strict=True):
        size = max((abs(array).max() for group in theirs.values() for array in group), default=0)
        for name, group in theirs.items():
            for pair in zip(ours[name], group, strict=True):
                assert_allclose(*pair, rtol=0, atol=tolerance * size, err_msg=name)


@activations
@placements
@pytest.mark.parametrize("loss", LOSSES)
def test_the_references_gradients_are_finite_differences(activation, batchnorm, loss, rng):
    network = random_network(rng, [3, 4, 3, 2], activation, batchnorm, loss)
    arguments = network, random_examples(rng, network, 9), np.arange(1, 9), 0.3
    _, grads, _ = reference_step(*arguments)
    for name, group in network.params.items():
        for array, grad in zip(group, grads[name], strict=True):
            for index in np.ndindex(array.shape):
                losses = []
                for nudge in (1e-6, -2e-6):
                    array[index] += nudge
                    losses.append(reference_step(*arguments)[0])
                array[index] += 1e-6
                assert grad[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-5, 1e-7)


@activations
@placements
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_step_matches_the_reference(activation, batchnorm, dropout, isa, dtype, rng):
    for loss in LOSSES:
        network = random_network(rng, [21, 37, 18, 5], activation, batchnorm, loss, dtype=dtype)
        arguments = network, random_examples(rng, network, 60), rng.permutation(60)[:43], dropout
        # BatchNorm magnifies the rounding of a saturated unit, whose outputs vary little.
        tolerance = (256 if batchnorm and activation in SATURATING else 32) * float(
            np.finfo(dtype).eps
        )
        assert_close_steps(compiled_step(*arguments), reference_step(*arguments), tolerance)


@placements
@pytest.mark.parametrize("order", "CF")
def test_every_length_of_a_batch_and_a_layer(batchnorm, order, isa, threads, rng):
    shapes = [([n + 3, n, 40 - n, n], n + 2) for n in range(1, 36)]
    shapes += [([700, 300, 130, 10], 150), ([5, 9, 2], 1100), ([30, 1100], 20), ([600, 520, 3], 4)]
    for widths, rows in shapes:
        network = random_network(rng, widths, "tanh", batchnorm, "squared_error", order=order)
        arguments = network, random_examples(rng, network, rows), rng.permutation(rows), 0.1
        assert_close_steps(compiled_step(*arguments), reference_step(*arguments), 1e-12)


@placements
def test_a_bfloat16_step_matches_the_reference(batchnorm, isa, rng):
    network = random_network(rng, [50, 40, 30, 5], "tanh", batchnorm, dtype=np.float32)
    arguments = network, random_examples(rng, network, 70), rng.permutation(70)
    exact = reference_step(*arguments)
    network.precision = "bfloat16"
    rounded, actual = reference_step(*arguments), compiled_step(*arguments)
    # A value that lies on a tie may round the other way, so a few outputs differ by more.
    for k in range(3):
        dW, dW_rounded, dW_exact = (step[1]["weights"][k] for step in (actual, rounded, exact))
        assert np.median(abs(dW - dW_rounded)) < np.median(abs(dW - dW_exact)) / 10


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_sparse_rows_in_any_order_and_with_repeats(order, index_type, isa, dtype, threads, rng):
    for widths in ([30, 5], [300, 37, 4], [9000, 70, 3]):
        network = random_network(rng, widths, "tanh", "before", dtype=dtype, order=order)
        examples, rows = random_examples(rng, network, 50), rng.permutation(50)[:41]
        starts = np.cumsum([0, *rng.integers(0, 20, 50)])
        values = awkward.normal(rng, starts[-1], dtype)
        X = sparse.csr_array(
            (values, rng.integers(0, widths[0], starts[-1]), starts), examples.X.shape
        )
        X.indices, X.indptr = X.indices.astype(index_type), X.indptr.astype(index_type)
        actual = compiled_step(network, examples._replace(X=X), rows)
        expected = reference_step(network, examples._replace(X=X.toarray()), rows)
        assert_close_steps(actual, expected, 32 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("form", awkward.READABLE)
@pytest.mark.parametrize("standardize", [False, True])
def test_x_of_any_type_and_layout_gives_the_same_bits(form, standardize, isa, rng):
    network = random_network(rng, [19, 8, 3], dtype=np.float32)
    if standardize:
        network.input_moments = Moments(rng.normal(size=19), rng.uniform(1, 2, 19))
    examples, rows = random_examples(rng, network, 150), rng.permutation(150)[:20]
    for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]:
        X = rng.integers(-100, 100, (150, 19)).astype(code)
        results = [
            [compiled_step(network, examples._replace(X=each), rows), predict_values(network, each)]
            for each in (awkward.READABLE[form](X), X.astype(np.float64))
        ]
        assert_same_bits(*results)


def through(activation, loss, dtype, outputs=1):
    """A network whose last layer's outputs are the activations of its inputs."""
    weights = [np.eye(outputs, dtype=dtype)] * 2
    params = {"weights": weights, "biases": [np.zeros(outputs, dtype)] * 2}
    return Network(params, {}, activation, None, Loss(loss), np.dtype(dtype))


def test_every_float16_is_read_exactly(isa):
    X = np.arange(2**16, dtype=np.uint16).view(np.float16)
    X = X[np.isfinite(X), None]
    assert (predict_values(through("identity", "squared_error", np.float32), X) == X).all()


def test_a_large_mean_costs_no_digits(isa):
    network = through("identity", "squared_error", np.float32)
    network.input_moments = Moments(np.array([1e12]), np.array([4.0]))
    assert predict_values(network, np.array([[1e12 + 1], [1e12 - 3]])).tolist() == [[0.5], [-1.5]]


@pytest.mark.parametrize("activation", SATURATING)
def test_saturating_functions_over_the_whole_range(activation, isa, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 3000), np.linspace(0, 80, 3000)])
    z = np.concatenate([sizes, -sizes]).astype(dtype)[:, None]
    exact = z.astype(np.longdouble)
    with np.errstate(over="ignore"):
        exact = np.tanh(exact) if activation == "tanh" else 1 / (1 + np.exp(-exact))
    h = predict_values(through(activation, "squared_error", dtype), z)
    assert_allclose(h, exact, rtol=3 * np.finfo(dtype).eps, atol=4 * np.finfo(dtype).tiny)


def test_large_outputs_do_not_overflow(isa, dtype):
    z = np.array([[1000, -1000, 0]], dtype)
    softmax = through("identity", "cross_entropy", dtype, outputs=3)
    assert evaluate(softmax, Examples(z, np.array([1]), None)) == (2000, 0)
    assert predict_values(softmax, z).tolist() == [[1, 0, 0]]
    binary = through("identity", "binary_cross_entropy", dtype, outputs=3)
    loss, _ = evaluate(binary, Examples(z, np.array([[0, 1, 0]], dtype), None))
    assert loss == pytest.approx(2000 + np.log(2))


@pytest.mark.parametrize("kind", ["squared_error", "poisson"])
def test_standardized_targets_report_the_loss_in_the_users_units(kind, isa, rng):
    network = random_network(rng, [4, 6, 3], "tanh", None, kind)
    X, y = rng.normal(size=(40, 4)), rng.uniform([1, 100, 1e4], [2, 150, 9e4], (40, 3))
    network.loss = loss = StandardizedLoss(kind, Moments(y.mean(0), y.var(0)), network.dtype)
    examples = Examples(X, loss.standardize(y), None)
    predicted = predict_values(network, X)
    z = np.log(predicted) if kind == "poisson" else predicted
    losses, dz = reference.losses(z, y, kind)
    value, grads, _ = compiled_step(network, examples, np.arange(40))
    assert value == pytest.approx(losses.mean(), rel=1e-12)
    # The gradient is that of the standardized targets' loss.
    scale = y.mean(0) * loss.gains if kind == "poisson" else y.std(0)
    assert_allclose(grads["biases"][-1], dz.mean(0) / scale, rtol=1e-11)


def test_dropout_masks_are_fair_and_unrelated():
    keys = [first_state(0, step) for step in range(6)]
    masks = [reference.dropout_factors((400, 500), 0.25, key) > 0 for key in keys]
    for mask in masks:
        assert mask.mean() == pytest.approx(0.75, abs=0.004)
        others = [np.roll(mask, 1, 0), np.roll(mask, 1, 1), *(m for m in masks if m is not mask)]
        assert all(abs(np.corrcoef(mask.ravel(), m.ravel())[0, 1]) < 0.01 for m in others)


def outputs_by_hand(network, x):
    params, statistics = network.params, network.statistics
    for k, W in enumerate(params["weights"][:-1]):
        z, bias = x @ W, params["biases"][k]
        if network.batchnorm:
            gamma, running = (
                params["gammas"][k],
                (statistics["means"][k], statistics["variances"][k]),
            )
        if network.batchnorm == "before":
            z, bias = batchnorm_inference(z, gamma, bias, *running), 0
        x, _ = reference.activate(z + bias, network.activation)
        if network.batchnorm == "after":
            x = batchnorm_inference(x, gamma, params["betas"][k], *running)
    return x @ params["weights"][-1] + params["biases"][-1]


@activations
@placements
def test_predictions_for_any_number_of_rows(activation, batchnorm, isa, threads, rng):
    network = random_network(rng, [70, 150, 33, 21], activation, batchnorm)
    for rows in (0, 1, 2, 7, 13, 128, 129, 3001):
        examples = random_examples(rng, network, rows)
        z = outputs_by_hand(network, examples.X) if rows else np.empty((0, 21))
        probabilities = np.exp(z) / np.exp(z).sum(axis=1, keepdims=True)
        assert_allclose(predict_values(network, examples.X), probabilities, rtol=1e-11)
        assert (predict_classes(network, examples.X) == z.argmax(axis=1)).all()
        if rows:
            losses, _ = reference.losses(z, examples.targets, "cross_entropy")
            scores = [losses, z.argmax(axis=1) == examples.targets]
            expected = np.average(scores, axis=1, weights=examples.sample_weight)
            assert_allclose(evaluate(network, examples), expected, rtol=1e-11)


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_prediction_finds_a_bad_input_that_the_output_would_hide(container, value, threads, rng):
    network, X = random_network(rng, [70, 150, 3], "tanh"), rng.normal(size=(3001, 70))
    X[2900, 69] = value
    with pytest.raises(ValueError, match="at row 2900, column 69"):
        predict_classes(network, container(X))


def test_prediction_names_the_first_row_that_overflows(threads, rng):
    network, X = random_network(rng, [70, 150, 3], "identity"), rng.normal(size=(3001, 70))
    X[[1500, 2900]] = 1.7e308
    with pytest.raises(FloatingPointError, match="row 1500"):
        predict_classes(network, X)
