"""A dense network's arrays, and the order of its layers."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fastdl._core.types import Array
from fastdl.dense.inputs import Moments
from fastdl.dense.loss import Loss

# Where BatchNorm stands relative to the activation.
Placement = Literal["before", "after"] | None
# Lists of arrays by name, with one array per layer in each list.
Arrays = dict[str, list[Array]]

ACTIVATIONS = ("relu", "tanh", "sigmoid", "identity")
BATCHNORM_EPS = 1e-5
BATCHNORM_DECAY = 0.9


class Dense(NamedTuple):
    """Multiplies by params["weights"][depth]."""

    depth: int


class Activation(NamedTuple):
    """Optionally adds params["biases"][depth], applies `kind`, and optionally applies dropout."""

    depth: int
    kind: str
    has_bias: bool
    has_dropout: bool


class Normalization(NamedTuple):
    """BatchNorm, with params["gammas"][depth] as gamma and params[beta_list][depth] as beta."""

    depth: int
    beta_list: str
    relu: bool


Layer = Dense | Activation | Normalization


class Network(NamedTuple):
    """Refers to arrays that its owner holds, and copies none.

    Attributes:
        params: The lists "weights", "biases", "gammas" and "betas". BatchNorm before the
            activation would cancel a bias, so there it uses the layer's bias as its beta, and
            "betas" is empty.
        statistics: BatchNorm's running statistics, as the lists "means" and "variances".
        input_moments: What to standardize the inputs with, if anything.
    """

    params: Arrays
    statistics: Arrays
    activation: str
    batchnorm: Placement
    loss: Loss
    input_moments: Moments | None = None

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return self.params["weights"][0].dtype

    @property
    def has_batchnorm(self) -> bool:
        """False without hidden layers too, whatever `batchnorm` says."""
        return bool(self.statistics["means"]) and self.batchnorm is not None

    def layers(self) -> Iterator[Layer]:
        """The layers in forward order."""
        last = len(self.params["weights"]) - 1
        for depth in range(last):
            yield Dense(depth)
            yield from self._layers_after_product(depth)
        yield Dense(last)
        yield Activation(last, "identity", has_bias=True, has_dropout=False)

    def _layers_after_product(self, depth: int) -> Iterator[Layer]:
        if self.batchnorm is None:
            yield Activation(depth, self.activation, has_bias=True, has_dropout=True)
        elif self.batchnorm == "before":
            relu = self.activation == "relu"  # BatchNorm's kernel applies it at no extra cost.
            yield Normalization(depth, beta_list="biases", relu=relu)
            kind = "identity" if relu else self.activation
            yield Activation(depth, kind, has_bias=False, has_dropout=True)
        else:
            yield Activation(depth, self.activation, has_bias=True, has_dropout=False)
            yield Normalization(depth, beta_list="betas", relu=False)
            yield Activation(depth, "identity", has_bias=False, has_dropout=True)

    def batchnorm_arrays(self, layer: Normalization) -> tuple[Array, Array, Array, Array]:
        """The layer's gamma, beta, running mean and running variance."""
        return (
            self.params["gammas"][layer.depth],
            self.params[layer.beta_list][layer.depth],
            self.statistics["means"][layer.depth],
            self.statistics["variances"][layer.depth],
        )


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
