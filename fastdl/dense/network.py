"""A dense network's arrays, and the order of its layers."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fastdl._core.types import Array

Placement = Literal["before", "after"] | None
Arrays = dict[str, list[Array]]

ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity")
LOSSES = ("cross_entropy", "binary_cross_entropy", "squared_error", "poisson")
EPS, DECAY = 1e-5, 0.9  # BatchNorm's defaults.


class Dense(NamedTuple):
    """x @ params["weights"][depth]"""

    depth: int


class Activation(NamedTuple):
    """Adds params["biases"][depth] if `biased`, applies `kind`, and then dropout if `drops`."""

    depth: int
    kind: str
    biased: bool
    drops: bool


class Normalization(NamedTuple):
    """BatchNorm with params["gammas"][depth] and params[shifts][depth]."""

    depth: int
    shifts: str
    relu: bool


class Network(NamedTuple):
    """Refers to arrays that its owner holds, and copies none.

    `params` has the lists "weights", "biases", "gammas" and "betas", and `statistics` has "means"
    and "variances". A bias before BatchNorm would cancel, so there the bias is BatchNorm's beta;
    "betas" are for BatchNorm after the activation.
    """

    params: Arrays
    statistics: Arrays
    activation: str
    batchnorm: Placement
    loss: str

    @property
    def normalizes(self) -> bool:
        return bool(self.statistics["means"]) and self.batchnorm is not None

    def layers(self) -> Iterator[Dense | Activation | Normalization]:
        last, relu = len(self.params["weights"]) - 1, self.activation == "relu"
        for depth in range(last):
            yield Dense(depth)
            if self.batchnorm == "before":
                yield Normalization(depth, "biases", relu)
                yield Activation(depth, "identity" if relu else self.activation, False, True)
            else:
                yield Activation(depth, self.activation, True, self.batchnorm is None)
            if self.batchnorm == "after":
                yield Normalization(depth, "betas", False)
                yield Activation(depth, "identity", False, True)
        yield Dense(last)
        yield Activation(last, "identity", True, False)


def fresh_normalization(weights: list[Array], batchnorm: Placement) -> tuple[Arrays, Arrays]:
    """BatchNorm's parameters and statistics at the start of training."""

    def filled(value: float, wanted: bool) -> list[Array]:
        return [np.full(W.shape[1], value, W.dtype) for W in weights[:-1] if wanted]

    used = batchnorm is not None
    params = {"gammas": filled(1, used), "betas": filled(0, batchnorm == "after")}
    return params, {"means": filled(0, used), "variances": filled(1, used)}


def placement(batchnorm: object) -> Placement:
    if batchnorm is None or isinstance(batchnorm, bool | np.bool_):
        return "before" if batchnorm else None
    if batchnorm == "before" or batchnorm == "after":
        return "before" if batchnorm == "before" else "after"
    raise ValueError(f'batchnorm must be "before", "after" or None, not {batchnorm!r}')
