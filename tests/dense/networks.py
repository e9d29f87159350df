"""Random networks and data, and one step of each on the kernels and on the reference."""

import copy
import itertools

import numpy as np

from fastdl import reference
from fastdl.dense.gradients import Gradients
from fastdl.dense.inputs import Examples
from fastdl.dense.loss import Loss
from fastdl.dense.network import BATCHNORM_DECAY, Network, new_batchnorm_arrays
from tests import awkward

SEED, STEP = 1, 5


def random_network(
    rng, widths, activation="relu", batchnorm=None, loss="cross_entropy", *, dtype=float, order="F"
):
    """Every array ends at a guard page."""
    guarded = awkward.WRITABLE["guarded"]
    weights = []
    for n, m in itertools.pairwise(widths):
        W = rng.normal(0, n**-0.5, (n, m)).astype(dtype)
        weights.append(guarded(W.T).T if order == "F" else guarded(W))
    normalization, statistics = new_batchnorm_arrays(weights, batchnorm)
    for group in (normalization | statistics).values():
        group[:] = [guarded(rng.uniform(0.5, 1.5, len(old)).astype(dtype)) for old in group]
    biases = [guarded(awkward.normal(rng, n, dtype)) for n in widths[1:]]
    params = {"weights": weights, "biases": biases, **normalization}
    return Network(params, statistics, activation, batchnorm, Loss(loss), np.dtype(dtype))


def random_examples(rng, network, rows, *, weighted=True):
    inputs, outputs, dtype = network.widths[0], network.widths[-1], network.dtype
    if network.loss.kind == "cross_entropy":
        targets = rng.integers(0, outputs, rows)
    else:
        targets = rng.random((rows, outputs)).astype(dtype)
    weights = rng.uniform(0.1, 2, rows).astype(dtype) if weighted else None
    return Examples(awkward.normal(rng, (rows, inputs), dtype), targets, weights)


def compiled_step(network, examples, rows, dropout=0.0):
    """Returns the loss, the gradients and the new running statistics. The network is unchanged."""
    before = copy.deepcopy(network.statistics)
    gradients = Gradients(network, examples, SEED)
    _, loss, _ = gradients.chain.forward(rows, STEP, dropout)
    gradients.chain.backward()
    gradients.chain.update_running_statistics(BATCHNORM_DECAY)
    after = copy.deepcopy(network.statistics)
    for name, group in before.items():
        for array, values in zip(network.statistics[name], group, strict=True):
            array[...] = values
    return loss, gradients.grads, after


def reference_step(network, examples, rows, dropout=0.0):
    """The same, from `fastdl.reference`."""
    X, targets, weights = examples
    grads, statistics = {}, copy.deepcopy(network.statistics)
    loss = reference.training_step(
        network.params,
        statistics,
        X[rows],
        targets[rows],
        grads.update,
        loss=network.loss.kind,
        activation=network.activation,
        batchnorm=network.batchnorm,
        sample_weight=None if weights is None else weights[rows],
        dropout=dropout,
        seed=SEED,
        step=STEP,
        precision=network.precision,
    )
    return loss, grads, statistics
