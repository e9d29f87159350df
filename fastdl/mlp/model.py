"""The multilayer perceptron that users hold."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastdl import storage
from fastdl._core.scalars import check_integer
from fastdl._core.state import check_keys, copy_for
from fastdl.dense.network import Arrays, Placement
from fastdl.mlp import data, prediction, settings, targets
from fastdl.mlp.history import History
from fastdl.mlp.inputs import checked_matrix, checked_weights, column_names
from fastdl.mlp.learned import Learned
from fastdl.mlp.training import Fit
from fastdl.optim import Optimizer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastdl._core.types import Array, Rate, Seed, State


class MLP:
    """A dense network for classification or regression.

    The cost of a batch of B rows is its mean loss plus (l2/2B)·Σ‖W‖². `lr`, `batch_size`, `l2` and
    `dropout` can be assigned between epochs; the other settings are fixed.

    Args:
        hidden: The widths of the hidden layers.
        loss: "cross_entropy" for one label per row, of any kind; "binary_cross_entropy" for
            columns of 0 and 1; "squared_error" (half the sum over the targets) or "poisson".
        activation: "relu", "tanh", "sigmoid" or "identity".
        batchnorm: "before" the activation, "after" it, or None.
        dropout: The share of each hidden layer's outputs that a training step drops.
        init: "he", "xavier" or "glorot", each also with "_uniform"; "zeros"; or a function with
            the arguments of `fastdl.init.he`. "auto" is He for ReLU, and otherwise Xavier.
        optimizer: "sgd", "momentum", "rmsprop", "adam" or "adamw", or a function from
            (params, lr) to an optimizer.
        optimizer_options: Keywords for the optimizer, such as `{"momentum": 0.9}`.
        lr: A number, or a schedule of the update count.
        batch_size: A number, a function of the epoch, or None for all rows.
        standardize: Whether to standardize inputs with the statistics of the first fit's X.
        seed: Decides the initial weights, the order of the rows and the dropout.

    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "differ", "differ", "same"]
    >>> net = fastdl.MLP(hidden=[16], lr=0.05, seed=0).fit(X, y, epochs=100)
    >>> net.predict(X).tolist() == y
    True
    """

    hidden: tuple[int, ...]
    loss: str
    activation: str
    batchnorm: Placement
    dropout: float
    l2: float
    init: str | Callable[..., Array]
    optimizer: str | Callable[..., Optimizer]
    optimizer_options: State
    lr: Rate
    batch_size: int | Callable[[int], int] | None
    standardize: bool
    dtype: np.dtype[Any]
    seed: int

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
        seed: Seed = None,
    ) -> None:
        arguments = locals()
        for name, check in (settings.FIXED | settings.ADJUSTABLE).items():
            vars(self)[name] = check(arguments[name], name)
        self.history = History()
        self._learned: Learned | None = None
        self._fitting = threading.Lock()

    def __setattr__(self, name: str, value: object) -> None:
        if name in settings.FIXED:
            raise AttributeError(f"{name} is fixed; make a new MLP to change it")
        check = settings.ADJUSTABLE.get(name)
        super().__setattr__(name, check(value, name) if check else value)

    def __repr__(self) -> str:
        return f"MLP({', '.join(f'{name}={value!r}' for name, value in self._settings().items())})"

    @property
    def params(self) -> Arrays:
        """The live lists "weights", each (in, out), "biases", "gammas" and "betas", by layer.

        Weights are in Fortran order. With BatchNorm before the activation, a hidden layer's bias is
        its beta.
        """
        return self._fitted().params

    @property
    def classes(self) -> Array | None:
        """The labels, in the order of `predict_proba`'s columns. None for other losses."""
        return self._fitted().classes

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
        """Trains for `epochs` more, from where the last fit stopped, even in mid-epoch.

        Args:
            X: One row per example: an array of any real dtype, a memory map or a DataFrame, or
                without `standardize` a SciPy sparse matrix.
            validation_data: `(X, y)` or `(X, y, sample_weight)`, evaluated after each epoch.
            early_stopping: Stops after this many epochs with no new least validation loss. The
                network ends with the weights that had the least, however the fit ends.
            callback: Called with the network after each epoch. Returning True stops the fit.
            classes: All the labels, for a first fit whose y lacks some.
            progress: Whether to show a bar. By default it shows on a terminal.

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
        if not self._fitting.acquire(blocking=False):
            raise RuntimeError("this MLP is in use by another fit")
        try:
            columns, known = column_names(X), self._learned
            X = data.matrix_for(known, X) if known else checked_matrix(X)
            weights = checked_weights(sample_weight, X.shape[0], self.dtype)
            learned = known or self._start(X, y, weights, classes, columns)
            examples, validation = data.examples_for(learned, X, y, weights), None
            if validation_data is not None:
                validation = data.held_out(learned, "the validation X", *validation_data)
            fit = Fit(self, learned, examples, validation)
            self._learned = learned
            fit.run(epochs, early_stopping, callback, progress)
        finally:
            self._fitting.release()
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest labels, 0 or 1 for "binary_cross_entropy", or the predicted values."""
        learned = self._fitted()
        network, X = learned.network, data.matrix_for(learned, X)
        if learned.classes is not None:
            return learned.classes[prediction.likeliest(network, X, learned.scaling)]
        values = prediction.means(network, X, learned.scaling)
        values = (values > 0.5).astype(int) if self.loss == "binary_cross_entropy" else values
        return values[:, 0] if learned.flat_targets else values

    def predict_proba(self, X: Any) -> Array:
        """A column of probabilities for each of `classes`, or for each column of a binary y."""
        if not self.loss.endswith("cross_entropy"):
            raise TypeError(f"the loss {self.loss!r} gives no probabilities; use predict")
        learned = self._fitted()
        return prediction.means(learned.network, data.matrix_for(learned, X), learned.scaling)

    def evaluate(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> tuple[float, float]:
        """The mean loss, without the penalty, and the accuracy, which is NaN for regression."""
        learned = self._fitted()
        examples = data.held_out(learned, "X", X, y, sample_weight)
        return prediction.evaluate(learned.network, examples, learned.scaling)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all that `load` needs to go on bit for bit, atomically and without pickle."""
        state = self._state()
        state["settings"] = settings.to_stored(
            state["settings"], self._learned.optimizer if self._learned else None
        )
        storage.save(path, state)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> MLP:
        """Reads what `save` wrote."""
        state, net = storage.load(path), cls.__new__(cls)
        check_keys(state, ["settings", "history", "learned"], f"the state in {os.fsdecode(path)}")
        net.__setstate__(state | {"settings": settings.from_stored(state["settings"])})
        return net

    def __getstate__(self) -> State:
        known = {"history", "_learned", "_fitting", *self._settings()}
        return self._state() | {"others": {k: v for k, v in vars(self).items() if k not in known}}

    def _state(self) -> State:
        return {
            "settings": self._settings(),
            "history": self.history.state_dict(),
            "learned": self._learned and self._learned.state_dict(),
        }

    def __setstate__(self, state: State) -> None:
        MLP.__init__(self, **state["settings"])
        vars(self).update(state.get("others", {}))
        self.history.load_state_dict(state["history"])
        if stored := state["learned"]:
            # Widths come from the arrays, so that a file cannot ask for more than it holds.
            weights = stored["arrays"]["weights"]
            widths = [len(weights[0]), *(np.shape(W)[1] for W in weights)]
            # So does the memory order, which a product's rounding follows.
            fortran = [np.asarray(W).flags.f_contiguous for W in weights]
            self._learned = self._allocate(widths, fortran)
            self._learned.load_state_dict(stored)

    def _settings(self) -> State:
        return {name: getattr(self, name) for name in settings.FIXED | settings.ADJUSTABLE}

    def _fitted(self) -> Learned:
        if self._learned is None:
            raise RuntimeError("this MLP has no weights yet; call fit first")
        return self._learned

    def _allocate(self, widths: Sequence[int], fortran: Sequence[bool]) -> Learned:
        make = self.optimizer if callable(self.optimizer) else settings.OPTIMIZERS[self.optimizer]
        lr, options = self.lr, self.optimizer_options
        return Learned(
            widths,
            fortran,
            self.activation,
            self.batchnorm,
            self.loss,
            self.standardize,
            self.dtype,
            lambda p: make(p, lr, **options),
        )

    def _start(
        self,
        X: Any,
        y: ArrayLike,
        weights: Array | None,
        classes: ArrayLike | None,
        columns: list[str] | None,
    ) -> Learned:
        given, known = targets.target_array(y, self.loss), None
        if self.loss == "cross_entropy":
            known = targets.classes_of(
                given if classes is None else targets.label_array(classes, "classes")
            )
        outputs = len(known) if known is not None else given.shape[1] if given.ndim == 2 else 1
        widths = [X.shape[1], *self.hidden, outputs]
        learned = self._allocate(widths, [True] * (len(widths) - 1))
        learned.classes, learned.flat_targets, learned.columns = known, given.ndim == 1, columns
        draw = settings.initializer(self.init, self.activation)
        rng = np.random.default_rng(self.seed)
        for W in learned.params["weights"]:
            W[...] = copy_for(W, draw(W.shape, layout="in_out", rng=rng, dtype=W.dtype), "init")
        if self.standardize:
            learned.scaling = data.scaling_of(X, weights)
        return learned
