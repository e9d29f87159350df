"""The multilayer perceptron that users hold."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fastdl import storage
from fastdl._core.scalars import check_integer
from fastdl._core.state import check_keys
from fastdl.dense import inference
from fastdl.dense.loss import CLASSIFICATION_LOSSES
from fastdl.mlp import checkpoint, settings
from fastdl.mlp.encoding import Dataset, read_dataset, read_features
from fastdl.mlp.fitted import Fitted, start_fitting
from fastdl.mlp.fitting import Fit
from fastdl.mlp.history import History
from fastdl.mlp.safe_points import SafePoints

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastdl._core.types import Array, Rate, Seed, State
    from fastdl.dense.network import Arrays, Placement, Precision
    from fastdl.optim import Optimizer


class MLP(settings.Settings):
    """A dense network for classification or regression.

    The cost of a batch of B rows is its mean loss plus (l2/2B)·Σ‖W‖². Each argument is also an
    attribute. `lr`, `batch_size`, `l2` and `dropout` can be assigned between epochs.

    Args:
        hidden: The widths of the hidden layers.
        loss: "cross_entropy" for one label per row, "binary_cross_entropy" for columns of 0 and
            1, "squared_error" or "mse" for regression, or "poisson" for counts.
        activation: "relu", "tanh", "sigmoid" or "identity".
        batchnorm: Where BatchNorm goes: "before" the activation, "after" it, or None.
        dropout: The share of each hidden layer's outputs that a training step drops.
        l2: The strength of the penalty on the weights.
        init: "he", "xavier" or "glorot", each also with "_uniform"; "zeros"; or a function with
            the arguments of `fastdl.init.he`. "auto" is He for ReLU, and otherwise Xavier. For
            standardized targets, it scales the output layer by 0.1.
        optimizer: "sgd", "momentum", "rmsprop", "adam" or "adamw", or a function that takes
            `(params, lr)` and returns an optimizer.
        optimizer_options: Keywords for the optimizer, such as `{"momentum": 0.9}`.
        lr: The learning rate: a number, or a function of the number of updates so far.
        batch_size: A number, a function of the epoch, or None for all rows.
        standardize: Whether to standardize the inputs, and a regression's targets, with the
            statistics of the first fit. Predictions and losses stay in the units of y.
        dtype: float32 or float64, for the weights and the arithmetic.
        precision: "bfloat16" rounds the two factors of each matrix product in training, which is
            faster on some CPUs. Sums, weights and predictions stay in float32.
        seed: Decides the initial weights, the order of the rows and the dropout.

    Attributes:
        history: The costs and validation scores of all fits so far.

    Examples:
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
        >>> net = fastdl.MLP(hidden=[16], lr=0.05, seed=0).fit(X, y, epochs=100)
        >>> net.predict(X).tolist() == y
        True
    """

    def __init__(
        self,
        hidden: Sequence[int] | int = (256, 256),
        *,
        loss: str = "cross_entropy",
        activation: str = "relu",
        batchnorm: Placement | bool = "before",
        dropout: float = 0.0,
        l2: float = 0.0,
        init: str | Callable[..., Array] = "auto",
        optimizer: str | Callable[..., Optimizer] = "adam",
        optimizer_options: Mapping[str, Any] | None = None,
        lr: Rate = 1e-3,
        batch_size: int | Callable[[int], int] | None = 128,
        standardize: bool = True,
        dtype: DTypeLike = np.float32,
        precision: Precision = None,
        seed: Seed = None,
    ) -> None:
        arguments = locals()
        self._configure({name: arguments[name] for name in MLP._declared_settings})
        if self.precision and self.dtype != np.float32:
            raise ValueError(f'precision="{self.precision}" needs dtype=float32, not {self.dtype}')
        self.history = History()
        self._fitted: Fitted | None = None
        self._fit_lock = threading.Lock()
        self._safe_points = SafePoints()

    def __repr__(self) -> str:
        return f"MLP({self._describe_settings()})"

    @property
    def params(self) -> Arrays:
        """The live lists "weights", "biases", "gammas" and "betas", with one array per layer.

        Each weight matrix has shape (inputs, outputs), in Fortran order. The first is in C order
        if the first fit's X was sparse. With BatchNorm before the activation, a hidden layer's
        bias is BatchNorm's beta.
        """
        return self._require_fitted().network.params

    @property
    def classes(self) -> Array | None:
        """The labels, in the order of `predict_proba`'s columns. None for other losses."""
        return self._require_fitted().schema.classes

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        epochs: int = 10,
        *,
        sample_weight: ArrayLike | None = None,
        validation_data: Sequence[Any] | None = None,
        early_stopping: int | None = None,
        callback: Callable[[MLP], object] | None = None,
        classes: ArrayLike | None = None,
        progress: bool | None = None,
    ) -> MLP:
        """Trains the network further, from where the last fit stopped, and returns it.

        Args:
            X: One row per example: an array of any real dtype, a memory map or a DataFrame. With
                `standardize=False` it can be a SciPy sparse matrix.
            y: One label per row for "cross_entropy", and otherwise one or more numbers per row.
            epochs: How many epochs to train for. Finishing an interrupted epoch counts as one.
            sample_weight: One weight of 0 or more per row.
            validation_data: `(X, y)` or `(X, y, sample_weight)`, evaluated after each epoch.
            early_stopping: Stops after this many epochs without a new least validation loss.
                However the fit ends, the network and its optimizer go back to the best epoch.
            callback: Called with the network after each epoch. Returning True stops the fit.
            classes: All the labels, for a first fit whose y lacks some.
            progress: Whether to show a progress bar. By default it shows on a terminal.

        Raises:
            DivergenceError: The cost, a gradient or a weight is no longer finite.
        """
        epochs = check_integer(epochs, "epochs", 0)
        if early_stopping is not None:
            early_stopping = check_integer(early_stopping, "early_stopping", 1)
        if early_stopping and validation_data is None:
            raise ValueError("early_stopping needs validation_data")
        if validation_data is not None and len(validation_data) not in (2, 3):
            raise ValueError("validation_data must be (X, y) or (X, y, sample_weight)")
        if self._fit_lock.locked():
            raise RuntimeError("this MLP is in use by another fit")

        def callback_says_stop() -> bool:
            answer = callback and callback(self)
            return answer is True or answer is np.True_

        with self._fit_lock:
            data = self._read(X, y, sample_weight)
            fitted = self._fitted or start_fitting(self, data, classes)
            training, validation = fitted.schema.encode(data, fitted.network), None
            if validation_data is not None:
                held_out = self._read(*validation_data, name="the validation X")
                validation = fitted.schema.encode(held_out, fitted.network)
            fit = Fit(self, fitted, lambda: self.history, training, validation, early_stopping)
            self._fitted = fitted
            fit.run(epochs, callback_says_stop if callback else None, progress, self._safe_points)
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest labels, 0 or 1 for "binary_cross_entropy", or the predicted values."""
        fitted = self._require_fitted()
        network, schema = fitted.network, fitted.schema
        features = read_features(X)
        X = schema.check_features(features, network)
        if schema.classes is not None:
            return schema.classes[inference.predict_classes(network, X, features.columns)]
        values = inference.predict_values(network, X, features.columns)
        if self.loss == "binary_cross_entropy":
            values = (values > 0.5).astype(int)
        return values[:, 0] if schema.flat_targets else values

    def predict_proba(self, X: Any) -> Array:
        """A column of probabilities for each of `classes`, or for each column of a binary y."""
        if self.loss not in CLASSIFICATION_LOSSES:
            raise TypeError(f"the loss {self.loss!r} gives no probabilities; use predict")
        fitted, features = self._require_fitted(), read_features(X)
        X = fitted.schema.check_features(features, fitted.network)
        return inference.predict_values(fitted.network, X, features.columns)

    def evaluate(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tuple[float, float]:
        """The mean loss, without the penalty, and the accuracy, which is NaN for regression."""
        fitted = self._require_fitted()
        examples = fitted.schema.encode(self._read(X, y, sample_weight), fitted.network)
        return inference.evaluate(fitted.network, examples)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy or, for regression, R² averaged over the targets, as in scikit-learn."""
        if self.loss in CLASSIFICATION_LOSSES:
            return self.evaluate(X, y, sample_weight)[1]
        fitted, data = self._require_fitted(), self._read(X, y, sample_weight)
        examples = fitted.schema.encode(data, fitted.network)
        predictions = inference.predict_values(fitted.network, examples.X)
        return _r_squared(data.y.reshape(predictions.shape), predictions, data.sample_weight)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all that `load` needs to go on bit for bit, atomically and without pickle.

        During a fit, it can be called from the callback, a signal handler or another thread.
        """
        state = self._stored_state()
        optimizer = self._fitted.state.optimizer if self._fitted else None
        storage.save(path, state | {"settings": settings.to_stored(state["settings"], optimizer)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> MLP:
        """Reads what `save` wrote.

        Raises:
            ValueError: The file is damaged, holds something else, or needs a newer fastdl.
        """
        state, net = storage.load(path), cls.__new__(cls)
        try:
            state = checkpoint.upgrade(state)
            check_keys(state, ["version", "settings", "history", "learned"], "its state")
            net.__setstate__(state | {"settings": settings.from_stored(state["settings"])})
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{os.fsdecode(path)} holds no usable MLP: {error}") from error
        return net

    def __getstate__(self) -> State:
        own = {"history", "_fitted", "_fit_lock", "_safe_points", *self._declared_settings}
        others = {name: value for name, value in vars(self).items() if name not in own}
        with self._safe_points.reading():
            added = checkpoint.optimizer_attributes(self._fitted) if self._fitted else {}
            return self._stored_state() | {"others": others, "optimizer_attributes": added}

    def __setstate__(self, state: State) -> None:
        state = checkpoint.upgrade(state)
        MLP.__init__(self, **state["settings"])
        vars(self).update(state.get("others", {}))
        self.history.load_state_dict(state["history"])
        if state["learned"] is not None:
            self._fitted = checkpoint.from_stored(state["learned"], self)
            added = copy.deepcopy(state.get("optimizer_attributes", {}))  # joblib's are read-only.
            vars(self._fitted.state.optimizer).update(added)

    # scikit-learn calls the next three, so that a Pipeline can end in an MLP.

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, RegressorTags, Tags, TargetTags

        target = TargetTags(required=True)
        if self.loss in CLASSIFICATION_LOSSES:
            return Tags("classifier", target, classifier_tags=ClassifierTags())
        return Tags("regressor", target, regressor_tags=RegressorTags())

    def __sklearn_clone__(self) -> NoReturn:
        raise TypeError(
            "fastdl.MLP is not a scikit-learn estimator, so it cannot be cross-validated or "
            "searched; use fastdl.sklearn.MLPClassifier or fastdl.sklearn.MLPRegressor"
        )

    def _read(self, X: Any, y: Any, sample_weight: Any = None, *, name: str = "X") -> Dataset:
        return read_dataset(X, y, sample_weight, loss=self.loss, dtype=self.dtype, name=name)

    def _require_fitted(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError("this MLP has no weights yet; call fit first")
        return self._fitted

    def _stored_state(self) -> State:
        with self._safe_points.reading():
            return {
                "version": checkpoint.VERSION,
                "settings": self._settings(),
                "history": self.history.state_dict(),
                "learned": self._fitted and checkpoint.to_stored(self._fitted),
            }


def _r_squared(y: Array, predictions: Array, sample_weight: Array | None) -> float:
    y = y.astype(np.float64)
    error = np.average((y - predictions) ** 2, axis=0, weights=sample_weight)
    mean = np.average(y, axis=0, weights=sample_weight)
    variance = np.average((y - mean) ** 2, axis=0, weights=sample_weight)
    # A constant target scores 1 if it is predicted exactly, and otherwise 0.
    unexplained = np.divide(error, variance, out=np.sign(error), where=variance > 0)
    return float(np.mean(1 - unexplained))
