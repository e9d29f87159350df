"""What the classifier and the regressor share: fitted attributes, in and out of a `Network`."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fastdl._core.buffers import new_weights
from fastdl._core.scalars import check_below_one
from fastdl._core.types import Array, State
from fastdl.dense.network import Network, Placement, fresh_normalization, placement
from fastdl.mlp.descent import Descent
from fastdl.mlp.inputs import Examples, Matrix, checked_matrix, checked_weights
from fastdl.optim import Optimizer
from fastdl.sklearn.solvers import StochasticRun, new_optimizer, run_lbfgs

_FLOATS = (np.float64, np.float32)
_NO_BATCHNORM: State = {"gammas": [], "betas": [], "means": [], "variances": []}
_LOSSES = {
    "softmax": "cross_entropy",
    "logistic": "binary_cross_entropy",
    "identity": "squared_error",
    "exp": "poisson",
}


def _packed(values: Any, dtype: np.dtype[Any], written: bool) -> Array:
    """The array itself if the kernels can use it, in C or Fortran order, or else a copy."""
    array = np.asarray(values, dtype)
    flags = array.flags
    return array if flags.forc and flags.aligned and flags.writeable >= written else array.copy("K")


class OnKernels(BaseEstimator):  # type: ignore[misc]
    """Goes before scikit-learn's own class, which keeps the arguments, tags and initialization."""

    # For an estimator whose weights were assigned and not fitted.
    _placement: Placement = None
    _optimizer: Optimizer | State | None = None

    coefs_: list[Array]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _encode(self, y: Any, first: bool, dtype: np.dtype[Any]) -> Array:
        """The targets for the loss. The first call sets `out_activation_` and `n_outputs_`."""
        raise NotImplementedError

    def _train(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> None:
        before = dict(vars(self))
        try:
            run = self._prepare(X, y, sample_weight, incremental)
        except Exception:  # Bad input leaves a fitted model as it was.
            self.__dict__ = before
            raise
        run()

    def _prepare(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> Callable[[], None]:
        self._validate_params()
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if check_below_one(self.dropout, "dropout") and self.solver == "lbfgs":
            raise ValueError("L-BFGS needs a cost that is the same each time, so no dropout")
        first = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        X, y = validate_data(
            self, X, y, reset=first, accept_sparse="csr", dtype=_FLOATS, multi_output=True,
            y_numeric=not is_classifier(self), ensure_all_finite=False,
        )  # fmt: skip
        X, random = checked_matrix(X), check_random_state(self.random_state)
        dtype = X.dtype if first else np.result_type(np.float32, *self.coefs_)
        if np.isscalar(sample_weight):
            sample_weight = np.full(X.shape[0], sample_weight)
        weights = checked_weights(sample_weight, X.shape[0], dtype)
        examples = Examples(X, self._encode(y, first, dtype), weights)
        if first:
            self._start(X.shape[1], dtype, random)
        elif placement(self.batchnorm) != self._placement:
            raise ValueError("batchnorm cannot change once training has begun")
        network = self._network(dtype, trains=True)
        self.coefs_, self.intercepts_ = network.params["weights"], network.params["biases"]
        self.batchnorm_ = {
            name: (network.params | network.statistics)[name] for name in _NO_BATCHNORM
        }
        descent = Descent(network, examples, None, random.randint(2**31) if self.dropout else 0)
        descent.dropout = self.dropout
        if self.solver == "lbfgs":
            return partial(run_lbfgs, self, descent)
        rows, score = np.arange(X.shape[0]), None
        if self.early_stopping:
            rows, score = self._hold_out(examples, y, random)
        self._prepare_records(first)
        optimizer = self._optimizer_for(network, keep=incremental)
        return partial(
            StochasticRun(self, descent, optimizer, score).run, rows, random, incremental
        )

    def _start(self, features: int, dtype: np.dtype[Any], random: np.random.RandomState) -> None:
        hidden, self._placement = (
            np.ravel(self.hidden_layer_sizes).tolist(),
            placement(self.batchnorm),
        )
        if any(width < 1 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        self.coefs_, self.intercepts_, self._random_state = [], [], random
        for shape in itertools.pairwise([features, *hidden, self.n_outputs_]):
            weights, biases = self._init_coef(*shape, dtype)  # Subclasses like to override it.
            self.coefs_.append(new_weights(shape, dtype))
            self.coefs_[-1][...] = weights
            self.intercepts_.append(biases)
        params, statistics = fresh_normalization(self.coefs_, self._placement)
        self.batchnorm_ = params | statistics
        self.n_layers_, self.n_iter_, self.t_ = len(hidden) + 2, 0, 0
        self._optimizer = None

    def _prepare_records(self, first: bool) -> None:
        if first or not hasattr(self, "loss_curve_"):
            self.loss_curve_: list[float] = []
            self.best_loss_: float | None = None
            self.validation_scores_: list[float] | None = None
            self.best_validation_score_: float | None = None
            self._stalled = 0
        if self.early_stopping and self.validation_scores_ is None:
            self.validation_scores_, self.best_validation_score_ = [], -np.inf
        if not self.early_stopping and self.best_loss_ is None:
            self.best_loss_ = np.inf

    def _hold_out(
        self, examples: Examples, y: Any, random: np.random.RandomState
    ) -> tuple[Array, Any]:
        X, targets, weights = examples
        binary = is_classifier(self) and self.n_outputs_ == 1
        rows, held = train_test_split(
            np.arange(X.shape[0]),
            test_size=self.validation_fraction,
            stratify=targets if binary else None,
            random_state=random,
        )
        if len(held) < 2:
            raise ValueError("The validation set is too small; raise validation_fraction.")
        X, y, weights = X[held], y[held], None if weights is None else weights[held]
        return rows, lambda: self._metric(y, self._predict_checked(X), sample_weight=weights)

    def _optimizer_for(self, network: Network, keep: bool) -> Optimizer:
        kept = self._optimizer if keep else None
        optimizer = kept if isinstance(kept, Optimizer) else new_optimizer(self, network.params)
        optimizer.params.update(network.params)  # coefs_ may have been assigned since.
        if isinstance(kept, dict) and kept["optimizer"] == type(optimizer).__name__:
            optimizer.load_state_dict(kept)
        self._optimizer = optimizer
        return optimizer

    def _network(self, dtype: np.dtype[Any], trains: bool = False) -> Network:
        """Over the fitted arrays as they are now, copying only those that do not suit."""
        fitted = {
            "weights": self.coefs_,
            "biases": [
                np.asarray(b).reshape(-1) if np.ndim(b) != 1 else b for b in self.intercepts_
            ],
        }
        fitted |= self.batchnorm_ if self._placement else _NO_BATCHNORM
        params = {name: [_packed(a, dtype, trains) for a in fitted[name]] for name in fitted}
        statistics = {name: params.pop(name) for name in ("means", "variances")}
        activation = "sigmoid" if self.activation == "logistic" else self.activation
        return Network(
            params, statistics, activation, self._placement, _LOSSES[self.out_activation_]
        )

    def _checked(self, X: Any) -> Matrix:
        # scikit-learn's checks take longer than predicting a row, and have nothing to say of this.
        plain = type(X) is np.ndarray and X.dtype in _FLOATS and X.ndim == 2 and len(X)
        fits = plain and hasattr(self, "coefs_") and X.shape[1] == len(self.coefs_[0])
        if not fits or hasattr(self, "feature_names_in_"):
            check_is_fitted(self, "coefs_")
            X = validate_data(self, X, reset=False, accept_sparse="csr", ensure_all_finite=False)
        return checked_matrix(X)

    def _network_for(self, X: Matrix) -> Network:
        return self._network(np.result_type(X.dtype, np.asarray(self.coefs_[0]).dtype, np.float32))

    def __getstate__(self) -> State:
        state = dict(super().__getstate__())
        if isinstance(optimizer := state.get("_optimizer"), Optimizer):
            state["_optimizer"] = optimizer.state_dict()
        return state
