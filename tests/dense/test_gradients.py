import itertools

import numpy as np
import pytest
from scipy import sparse

import fastdl
from fastdl.dense.blas import Cuts
from fastdl.dense.network import ACTIVATIONS, LOSSES, Network, fresh_normalization
from fastdl.mlp import prediction
from fastdl.mlp.descent import Descent
from fastdl.mlp.inputs import Examples
from tests.checks import peak_allocation

placements = pytest.mark.parametrize("batchnorm", [None, "before", "after"])
activations = pytest.mark.parametrize("activation", ACTIVATIONS)


def random_network(rng, widths, activation, batchnorm, loss="cross_entropy"):
    weights = [rng.normal(0, n**-0.5, (n, m)) for n, m in itertools.pairwise(widths)]
    normalization, statistics = fresh_normalization(weights, batchnorm)
    params = {
        "weights": weights,
        "biases": [rng.normal(size=n) for n in widths[1:]],
        **normalization,
    }
    for group in (normalization | statistics).values():
        for array in group:
            array[...] = rng.uniform(0.5, 1.5, array.shape)
    return Network(params, statistics, activation, batchnorm, loss)


@activations
@placements
@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_gradients_are_finite_differences(activation, batchnorm, dropout, loss, container, rng):
    network = random_network(rng, [3, 4, 3, 2], activation, batchnorm, loss)
    targets = rng.integers(0, 2, 9) if loss == "cross_entropy" else rng.random((9, 2))
    examples = Examples(container(rng.normal(size=(9, 3))), targets, rng.random(9))
    descent, rows = Descent(network, examples, None, seed=1), np.arange(1, 9)
    descent.dropout = dropout
    descent.differentiate(rows, 5, Cuts())
    grads = {name: [grad.copy() for grad in group] for name, group in descent.grads.items()}
    for name, group in network.params.items():
        for array, grad in zip(group, grads[name], strict=True):
            for index in np.ndindex(array.shape):
                losses = []
                for nudge in (1e-6, -2e-6):
                    array[index] += nudge
                    losses.append(descent.differentiate(rows, 5, Cuts())[0])
                array[index] += 1e-6
                assert grad[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, 1e-5, 1e-7)


@activations
@placements
def test_folding_keeps_the_function(activation, batchnorm, rng):
    network, X = (
        random_network(rng, [5, 6, 7, 3], activation, batchnorm),
        rng.normal(size=(1500, 5)),
    )
    few_at_a_time = [prediction.means(network, piece, None) for piece in np.split(X, 15)]
    np.testing.assert_allclose(prediction.means(network, X, None), np.vstack(few_at_a_time), 1e-12)


@placements
def test_a_step_allocates_no_array(batchnorm, rng):
    network = random_network(rng, [700, 700, 700, 700], "tanh", batchnorm)
    X, scaling = rng.integers(0, 255, (800, 700), np.uint8), (np.zeros(700), np.ones(700))
    descent = Descent(network, Examples(X, np.zeros(800, int), np.ones(800)), scaling, seed=1)
    descent.dropout, optimizer, rows = 0.1, fastdl.Adam(network.params), np.arange(700)
    descent.step(optimizer, rows, 0.1, Cuts())
    assert peak_allocation(lambda: descent.step(optimizer, rows, 0.1, Cuts())) < 700 * 8
