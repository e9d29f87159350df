import itertools

import numpy as np
import pytest
from scipy import sparse

import fastdl
from fastdl.dense.blas import Split
from fastdl.dense.gradients import Gradients
from fastdl.dense.inference import predict_values
from fastdl.dense.inputs import Examples, Moments
from fastdl.dense.loss import LOSSES, Loss
from fastdl.dense.network import ACTIVATIONS, Network, new_batchnorm_arrays
from tests.checks import peak_allocation

placements = pytest.mark.parametrize("batchnorm", [None, "before", "after"])
activations = pytest.mark.parametrize("activation", ACTIVATIONS)


def random_network(rng, widths, activation, batchnorm, loss="cross_entropy"):
    weights = [rng.normal(0, n**-0.5, (n, m)) for n, m in itertools.pairwise(widths)]
    normalization, statistics = new_batchnorm_arrays(weights, batchnorm)
    params = {
        "weights": weights,
        "biases": [rng.normal(size=n) for n in widths[1:]],
        **normalization,
    }
    for group in (normalization | statistics).values():
        for array in group:
            array[...] = rng.uniform(0.5, 1.5, array.shape)
    return Network(params, statistics, activation, batchnorm, Loss(loss))


@activations
@placements
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_gradients_are_finite_differences(activation, batchnorm, dropout, loss, container, rng):
    network = random_network(rng, [3, 4, 3, 2], activation, batchnorm, loss)
    targets = rng.integers(0, 2, 9) if loss == "cross_entropy" else rng.random((9, 2))
    examples = Examples(container(rng.normal(size=(9, 3))), targets, rng.random(9))
    gradients, rows = Gradients(network, examples, seed=1), np.arange(1, 9)
    tape = gradients.tape_for(len(rows), dropout, Split())
    tape.run(rows, step=5)
    grads = {name: [grad.copy() for grad in group] for name, group in gradients.grads.items()}
    for name, group in network.params.items():
        for array, grad in zip(group, grads[name], strict=True):
            for index in np.ndindex(array.shape):
                losses = []
                for nudge in (1e-6, -2e-6):
                    array[index] += nudge
                    losses.append(tape.run(rows, step=5)[0])
                array[index] += 1e-6
                assert grad[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-5, 1e-7)


@activations
@placements
def test_folding_keeps_the_function(activation, batchnorm, rng):
    network, X = (
        random_network(rng, [5, 6, 7, 3], activation, batchnorm),
        rng.normal(size=(1500, 5)),
    )
    few_at_a_time = [predict_values(network, piece) for piece in np.split(X, 15)]
    np.testing.assert_allclose(predict_values(network, X), np.vstack(few_at_a_time), 1e-12)


@placements
def test_a_step_allocates_no_array(batchnorm, rng):
    network = random_network(rng, [700, 700, 700, 700], "tanh", batchnorm)
    network = network._replace(input_moments=Moments(np.zeros(700), np.ones(700)))
    X, rows = rng.integers(0, 255, (800, 700), np.uint8), np.arange(700)
    gradients = Gradients(network, Examples(X, np.zeros(800, int), np.ones(800)), seed=1)
    optimizer = fastdl.Adam(network.params)

    def step():
        tape = gradients.tape_for(len(rows), 0.1, Split())
        tape.run(rows, step=0)
        optimizer.step(gradients.grads)
        tape.update_running_statistics(0.9)

    step()
    assert peak_allocation(step) < 700 * 8
