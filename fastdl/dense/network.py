"""A dense network's arrays and settings."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from fastdl._core.buffers import new_weights
from fastdl._core.types import Array
from fastdl.dense.inputs import Matrix, Moments
from fastdl.dense.loss import Loss

# Where BatchNorm stands relative to the activation.
Placement = Literal["before", "after"] | None
Precision = Literal["bfloat16"] | None
# Lists of arrays by name, with one array per layer in each list.
Arrays = dict[str, list[Array]]

ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity")
BATCHNORM_EPS = 1e-5
BATCHNORM_DECAY = 0.9


class Network:
    """Refers to arrays that its owner holds, and copies none.

    The owner may replace an array by another of the same shape.

    Attributes:
        params: The lists "weights", "biases", "gammas" and "betas". BatchNorm before the
            activation would cancel a bias, so there it uses the layer's bias as its beta, and
            "betas" is empty.
        statistics: BatchNorm's running statistics, as the lists "means" and "variances".
        dtype: That of the arithmetic. An array of another dtype is converted for each call.
        input_moments: What to standardize the inputs with, if anything.
        precision: "bfloat16" rounds the factors of each product in training. None does not.
        widths: The number of inputs, and then each layer's number of units.
    """

    def __init__(
        self,
        params: Arrays,
        statistics: Arrays,
        activation: str,
        batchnorm: Placement,
        loss: Loss,
        dtype: np.dtype[Any],
        input_moments: Moments | None = None,
        precision: Precision = None,
    ) -> None:
        self.params, self.statistics = params, statistics
        self.activation, self.batchnorm, self.loss = activation, batchnorm, loss
        self.dtype, self.input_moments, self.precision = dtype, input_moments, precision
        weights = params["weights"]
        self.widths = [len(weights[0])] + [W.shape[-1] for W in weights]
        self.has_batchnorm = batchnorm is not None and len(weights) > 1


def allocate_weights(X: Matrix, units: Sequence[int], dtype: np.dtype[Any]) -> list[Array]:
    """Zeros for each layer's weights, in the memory order that is fastest for data like X."""
    first, *others = itertools.pairwise([X.shape[1], *units])
    # Each non-zero of a sparse X needs one input's weights, so those should be contiguous.
    first_weights = new_weights(first, dtype, fortran=isinstance(X, np.ndarray))
    return [first_weights, *(new_weights(shape, dtype) for shape in others)]


def new_batchnorm_arrays(weights: Sequence[Array], batchnorm: Placement) -> tuple[Arrays, Arrays]:
    """BatchNorm's parameters and its running statistics, at the start of training."""

    def per_hidden_layer(value: float) -> list[Array]:
        hidden = weights[:-1] if batchnorm else []
        return [np.full(W.shape[1], value, W.dtype) for W in hidden]

    betas = per_hidden_layer(0) if batchnorm == "after" else []
    params = {"gammas": per_hidden_layer(1), "betas": betas}
    return params, {"means": per_hidden_layer(0), "variances": per_hidden_layer(1)}


def check_placement(value: object, name: str = "batchnorm") -> Placement:
    """True stands for "before", and False for None."""
    if value is None or isinstance(value, bool | np.bool_):
        return "before" if value else None
    if value == "before":
        return "before"
    if value == "after":
        return "after"
    raise ValueError(f'{name} must be "before", "after" or None, not {value!r}')


def check_precision(value: object, name: str = "precision") -> Precision:
    if value is None:
        return None
    if isinstance(value, str) and value == "bfloat16":
        return "bfloat16"
    raise ValueError(f'{name} must be "bfloat16" or None, not {value!r}')
