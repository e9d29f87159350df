"""What the classifier and the regressor share: setting up a fit, and the fitted attributes."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from fastdl._core.scalars import check_below_one
from fastdl._core.tables import Labels, check_same_labels, column_labels, refuse_non_numeric_column
from fastdl._core.types import Array, State
from fastdl.dense.finite import check_finite
from fastdl.dense.gradients import Gradients
from fastdl.dense.inputs import Examples, Matrix
from fastdl.dense.loss import Loss
from fastdl.dense.network import (
    Network,
    Placement,
    allocate_weights,
    check_placement,
    check_precision,
    new_batchnorm_arrays,
)
from fastdl.mlp.encoding import checksum
from fastdl.mlp.inputs import read_matrix, read_sample_weight
from fastdl.mlp.safe_points import SafePoints
from fastdl.mlp.state import TrainingState
from fastdl.optim import Optimizer
from fastdl.sklearn.lbfgs import LbfgsFit
from fastdl.sklearn.policy import StochasticFit, new_optimizer

_FLOATS = _FLOAT64, _FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
_NO_BATCHNORM: State = {"gammas": [], "betas": [], "means": [], "variances": []}
# By scikit-learn's name for the output's activation.
_LOSSES = {
    "softmax": Loss("cross_entropy"),
    "logistic": Loss("binary_cross_entropy"),
    "identity": Loss("squared_error"),
    "exp": Loss("poisson"),
}


class BaseMLP(BaseEstimator):  # type: ignore[misc]
    """Goes before scikit-learn's own class, which keeps the arguments, tags and initialization."""

    # These defaults serve an estimator whose weights were assigned, or that is from an old pickle.
    precision: Any = None
    _placement: Placement = None
    _optimizer: Optimizer | State | None = None  # A pickle holds its state.
    _columns: Labels = None
    _samples_before_optimizer = 0
    _validated_data: int | None = None  # A checksum of what early stopping last ran on.
    _safe_points: SafePoints | None = None  # Set only while a fit runs.

    coefs_: list[Array]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _encode_targets(self, y: Any, first: bool, dtype: np.dtype[Any]) -> Array:
        """The targets for the loss. The first call sets `out_activation_` and `n_outputs_`."""
        raise NotImplementedError

    def _train(self, X: Any, y: Any, sample_weight: Any, *, incremental: bool) -> None:
        before, safe_points = dict(vars(self)), SafePoints()
        try:
            self._safe_points = safe_points
            with safe_points.training():
                try:
                    run = self._set_up_fit(X, y, sample_weight, incremental)
                except Exception:  # Bad input leaves a fitted model as it was.
                    self.__dict__ = before
                    raise
            run(safe_points)
        finally:
            self.__dict__.pop("_safe_points", None)

    def _set_up_fit(
        self, X: Any, y: Any, sample_weight: Any, incremental: bool
    ) -> Callable[[SafePoints], None]:
        """Checks the arguments and the data, and returns the call that trains."""
        self._validate_params()
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if check_below_one(self.dropout, "dropout") and self.solver == "lbfgs":
            raise ValueError("L-BFGS needs a cost that is the same each time, so no dropout")
        if check_precision(self.precision) and self.solver == "lbfgs":
            raise ValueError("L-BFGS needs a smooth cost, so no precision")
        first = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        examples, y = self._read_examples(X, y, sample_weight, first)
        random = check_random_state(self.random_state)
        if first:
            self._initialize_network(examples.X, random)
        elif check_placement(self.batchnorm) != self._placement:
            raise ValueError("batchnorm cannot change once training has begun")
        network = self._trainable_network(self._training_dtype(examples.X, first))
        if self.solver == "lbfgs":
            return LbfgsFit(self, Gradients(network, examples, seed=0)).run

        state = TrainingState(network, self._optimizer_for(network, keep=incremental))
        gradients = Gradients(network, examples, self._dropout_seed(random))
        rows, validation_score = np.arange(len(examples.targets)), None
        if self.early_stopping:
            rows, validation_score = self._hold_out(examples, y, random)
        self._prepare_records(examples, first)
        fit = StochasticFit(self, state, gradients, rows, random, validation_score)
        return functools.partial(fit.run, one_epoch=incremental)

    def _read_examples(
        self, X: Any, y: Any, sample_weight: Any, first: bool
    ) -> tuple[Examples, Any]:
        """Returns the examples, and y as scikit-learn has checked it."""
        columns = column_labels(X)
        X, y = self._validate_with_sklearn(
            X, y, reset=first, dtype=_FLOATS, multi_output=True, y_numeric=not is_classifier(self)
        )
        if first:
            self._columns = columns
        X = self._read_matrix(X, columns)
        check_finite(X, "X", columns)
        dtype = self._training_dtype(X, first)
        if np.isscalar(sample_weight):
            sample_weight = np.full(X.shape[0], sample_weight)
        weights = read_sample_weight(sample_weight, X.shape[0], dtype)
        return Examples(X, self._encode_targets(y, first, dtype), weights), y

    def _validate_with_sklearn(self, X: Any, *y: Any, **options: Any) -> Any:
        try:
            return validate_data(
                self, X, *y, accept_sparse="csr", ensure_all_finite=False, **options
            )
        except ValueError as error:
            if "could not convert" in str(error):  # NumPy's message does not say which column.
                refuse_non_numeric_column(X, "X", ValueError)
            raise

    def _read_matrix(self, X: Matrix, columns: Labels) -> Matrix:
        # scikit-learn compares column labels only if they are strings.
        check_same_labels(columns, self._columns, "X")
        return read_matrix(X, "X")

    def _initialize_network(self, X: Matrix, random: np.random.RandomState) -> None:
        hidden = np.ravel(self.hidden_layer_sizes).tolist()
        if any(width < 1 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        self._placement, self._random_state = check_placement(self.batchnorm), random
        self.coefs_ = allocate_weights(
            X, [*hidden, self.n_outputs_], self._training_dtype(X, first=True)
        )
        self.intercepts_ = []
        for W in self.coefs_:
            W[...], biases = self._init_coef(*W.shape, W.dtype)  # Subclasses like to override it.
            self.intercepts_.append(biases)
        params, statistics = new_batchnorm_arrays(self.coefs_, self._placement)
        self.batchnorm_ = params | statistics
        self.n_layers_, self.n_iter_, self.t_ = len(hidden) + 2, 0, 0
        self._optimizer = None

    def _optimizer_for(self, network: Network, keep: bool) -> Optimizer:
        kept = self._optimizer if keep else None
        optimizer = kept if isinstance(kept, Optimizer) else new_optimizer(self, network.params)
        optimizer.params.update(network.params)  # The user may have assigned to coefs_.
        if isinstance(kept, dict) and kept["optimizer"] == type(optimizer).__name__:
            optimizer.load_state_dict(kept)
        if not optimizer.steps:
            self._samples_before_optimizer = self.t_
        self._optimizer = optimizer
        return optimizer

    def _dropout_seed(self, random: np.random.RandomState) -> int:
        """Masks follow the optimizer's step count, so each new optimizer needs a new seed."""
        if not self.dropout:
            return 0  # Without a draw, the stream stays in step with scikit-learn's.
        return int(random.randint(2**31)) + self._samples_before_optimizer * 2**31

    def _hold_out(
        self, examples: Examples, y: Any, random: np.random.RandomState
    ) -> tuple[Array, Callable[[], float]]:
        """Returns the rows to train on, and a function that scores the network on the others."""
        X, _, weights = examples
        is_binary = is_classifier(self) and self.n_outputs_ == 1
        training_rows, held_rows = train_test_split(
            np.arange(X.shape[0]),
            test_size=self.validation_fraction,
            stratify=np.ravel(y) if is_binary else None,
            random_state=random,
        )
        if len(held_rows) < 2:
            raise ValueError("The validation set is too small; raise validation_fraction.")
        for split, rows in (("validation", held_rows), ("training", training_rows)):
            if weights is not None and not weights[rows].any():
                raise ValueError(
                    f"every row of the {split} split has a sample_weight of 0; leave out the "
                    "rows of weight 0, or change validation_fraction"
                )
        X, y = X[held_rows], y[held_rows]
        weights = None if weights is None else weights[held_rows]
        return training_rows, lambda: self._metric(
            y, self._predict_matrix(X), sample_weight=weights
        )

    def _prepare_records(self, examples: Examples, first: bool) -> None:
        if first or not hasattr(self, "loss_curve_"):
            self.loss_curve_: list[float] = []
            self.best_loss_: float | None = None
            self.validation_scores_: list[float] | None = None
            self.best_validation_score_: float | None = None
            self._stalled = 0  # Epochs in a row without improvement.
            self._validated_data = None
        if not self.early_stopping:
            self.best_loss_ = np.inf if self.best_loss_ is None else self.best_loss_
            return
        if self.validation_scores_ is None:
            self.validation_scores_ = []
        data = checksum(examples)
        if data != self._validated_data:  # Scores on other data cannot be compared with these.
            self.best_validation_score_, self._stalled, self._validated_data = -np.inf, 0, data

    def _training_dtype(self, X: Matrix, first: bool) -> np.dtype[Any]:
        """The dtype to train in: X's in a first fit, and the weights' after that."""
        if first:
            return _FLOAT32 if self.precision else X.dtype
        dtype = np.result_type(np.float32, *map(np.asarray, self.coefs_))
        if self.precision and dtype != _FLOAT32:
            raise ValueError(
                f'precision="{self.precision}" needs float32 weights, but this model has {dtype}; '
                "set precision before the first fit"
            )
        return dtype

    def _trainable_network(self, dtype: np.dtype[Any]) -> Network:
        """Makes the fitted attributes the very arrays that training will update."""
        network = self._network(dtype)
        for lists in (network.params, network.statistics):
            for name, arrays in lists.items():
                lists[name] = [_updatable(array, network.dtype) for array in arrays]
        self.coefs_, self.intercepts_ = network.params["weights"], network.params["biases"]
        all_lists = network.params | network.statistics
        self.batchnorm_ = {name: all_lists[name] for name in _NO_BATCHNORM}
        return network

    def _network(self, dtype: np.dtype[Any]) -> Network:
        """A network over the fitted arrays as they are now. A user may have assigned them."""
        batchnorm = self.batchnorm_ if self._placement else _NO_BATCHNORM
        params = {
            "weights": list(map(np.asarray, self.coefs_)),
            "biases": [b if b.ndim == 1 else b.ravel() for b in map(np.asarray, self.intercepts_)],
            "gammas": batchnorm["gammas"],
            "betas": batchnorm["betas"],
        }
        statistics = {"means": batchnorm["means"], "variances": batchnorm["variances"]}
        activation = "sigmoid" if self.activation == "logistic" else self.activation
        loss = _LOSSES[self.out_activation_]
        return Network(
            params, statistics, activation, self._placement, loss, dtype, None, self.precision
        )

    def _network_for(self, X: Matrix) -> Network:
        dtype = np.promote_types(X.dtype, np.asarray(self.coefs_[0]).dtype)
        return self._network(_FLOAT32 if dtype == _FLOAT32 else _FLOAT64)

    def _read_queries(self, X: Any) -> Matrix:
        """Checks the form of a prediction's X. The prediction itself checks the values."""
        # scikit-learn's checks take longer than predicting a row, and always pass such an array.
        is_plain = type(X) is np.ndarray and X.dtype in _FLOATS and X.ndim == 2 and len(X)
        fits = is_plain and hasattr(self, "coefs_") and X.shape[1] == len(self.coefs_[0])
        if fits and not hasattr(self, "feature_names_in_"):
            return X
        check_is_fitted(self, "coefs_")
        return self._read_matrix(self._validate_with_sklearn(X, reset=False), column_labels(X))

    def __getstate__(self) -> State:
        safe_points = self._safe_points
        if safe_points is None:
            return self._stored_state()
        with safe_points.reading():  # The arrays will change as soon as the fit goes on.
            return copy.deepcopy(self._stored_state())

    def _stored_state(self) -> State:
        state = dict(super().__getstate__(), _sklearn_version=sklearn.__version__)
        state.pop("_safe_points", None)
        if isinstance(self._optimizer, Optimizer):
            state["_optimizer"] = self._optimizer.state_dict()
        return state

    def __setstate__(self, state: State) -> None:
        # scikit-learn does this only for classes in its own package.
        version = state.pop("_sklearn_version", sklearn.__version__)
        if version != sklearn.__version__:
            warning = InconsistentVersionWarning(
                estimator_name=type(self).__name__,
                current_sklearn_version=sklearn.__version__,
                original_sklearn_version=version,
            )
            warnings.warn(warning, stacklevel=2)
        super().__setstate__(state)


def _updatable(values: Any, dtype: np.dtype[Any]) -> Array:
    """The array itself if the kernels can update it, in C or Fortran order, or else a copy."""
    array = np.asarray(values, dtype)
    return array if array.flags.forc and array.flags.behaved else array.copy("K")
