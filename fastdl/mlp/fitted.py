"""What an `MLP` holds from its first fit on, and how that fit creates it."""

from typing import Any

import numpy as np

from fastdl._core.state import copy_for
from fastdl._core.types import Array
from fastdl.dense.inputs import Moments
from fastdl.dense.loss import CLASSIFICATION_LOSSES, Loss, StandardizedLoss
from fastdl.dense.network import Network, allocate_weights, new_batchnorm_arrays
from fastdl.mlp import targets
from fastdl.mlp.classes import check_storable
from fastdl.mlp.early_stopping import EarlyStopping
from fastdl.mlp.encoding import Dataset, Schema, check_can_standardize
from fastdl.mlp.inputs import column_moments
from fastdl.mlp.settings import Settings, initializer, new_optimizer
from fastdl.mlp.state import TrainingState

# Small output weights make a regression start from the mean of its targets. At full size they add
# noise as large as the targets themselves, which a short fit does not unlearn.
_REGRESSION_OUTPUT_SCALE = 0.1


class Fitted:
    """Builds a network and its optimizer around `weights`.

    Attributes:
        early_stopping: That of a fit which is under way, or ended before its patience ran out.
    """

    def __init__(
        self,
        settings: Settings,
        schema: Schema,
        weights: list[Array],
        input_moments: Moments | None,
        target_moments: Moments | None,
    ) -> None:
        biases = [np.zeros(W.shape[1], settings.dtype) for W in weights]
        batchnorm_params, statistics = new_batchnorm_arrays(weights, settings.batchnorm)
        params = {"weights": weights, "biases": biases, **batchnorm_params}
        loss = Loss(settings.loss)
        if target_moments:
            loss = StandardizedLoss(settings.loss, target_moments, settings.dtype)
        self.schema, self.target_moments = schema, target_moments
        self.network = Network(
            params,
            statistics,
            settings.activation,
            settings.batchnorm,
            loss,
            settings.dtype,
            input_moments,
            settings.precision,
        )
        self.state = TrainingState(self.network, new_optimizer(settings, params))
        self.early_stopping: EarlyStopping | None = None


def start_fitting(settings: Settings, data: Dataset, declared_classes: Any) -> Fitted:
    """An untrained network for this data."""
    X, classes = data.features.X, None
    if settings.loss == "cross_entropy":
        classes = _classes_for(data.y, declared_classes)
    schema = Schema(data.features.columns, data.y_columns, data.y.ndim == 1, classes)

    input_moments = target_moments = None
    if settings.standardize:
        check_can_standardize(X)
        input_moments = column_moments(X, data.sample_weight)
        if settings.loss not in CLASSIFICATION_LOSSES:
            y = targets.as_columns(data.y).astype(np.float64, copy=False)
            target_moments = column_moments(y, data.sample_weight)

    outputs = targets.as_columns(data.y).shape[1] if classes is None else len(classes)
    weights = allocate_weights(X, [*settings.hidden, outputs], settings.dtype)
    _draw_weights(settings, weights)
    if target_moments and settings.init == "auto":
        weights[-1] *= _REGRESSION_OUTPUT_SCALE
    return Fitted(settings, schema, weights, input_moments, target_moments)


def _classes_for(labels: Array, declared_classes: Any) -> Array:
    declared = declared_classes is not None
    if declared:
        labels = targets.read_labels(declared_classes, "classes")
    classes = targets.find_classes(labels, declared=declared)
    check_storable(classes)
    return classes


def _draw_weights(settings: Settings, weights: list[Array]) -> None:
    draw, rng = initializer(settings), np.random.default_rng(settings.seed)
    for W in weights:
        W[...] = copy_for(W, draw(W.shape, layout="in_out", rng=rng, dtype=W.dtype), "init")
