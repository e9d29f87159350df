"""The two estimators."""

import inspect
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import metrics, neural_network
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels
from sklearn.utils.validation import column_or_1d

from fastdl._core.tables import Labels, column_labels
from fastdl._core.types import Array
from fastdl.dense.inference import predict_classes, predict_values
from fastdl.dense.inputs import Matrix
from fastdl.dense.loss import Loss
from fastdl.mlp.targets import encode_values, read_values
from fastdl.sklearn.base import BaseMLP

_OUR_ARGUMENTS = ("batchnorm", "dropout", "precision")


def _is_stochastic(estimator: Any) -> bool:
    return bool(estimator.solver != "lbfgs")


def _with_our_arguments(cls: Any) -> Any:
    """Gives a class scikit-learn's constructor, with our three arguments added."""
    sklearn_init = cls.__bases__[-1].__init__

    def __init__(
        self: Any,
        *args: Any,
        batchnorm: Any = None,
        dropout: float = 0.0,
        precision: Any = None,
        **kwargs: Any,
    ) -> None:
        sklearn_init(self, *args, **kwargs)
        self.batchnorm, self.dropout, self.precision = batchnorm, dropout, precision

    # scikit-learn finds an estimator's arguments in the signature of its constructor.
    signature, ours = inspect.signature(sklearn_init), inspect.signature(__init__).parameters
    parameters = [*signature.parameters.values(), *(ours[name] for name in _OUR_ARGUMENTS)]
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    cls.__init__ = __init__
    return cls


def _labels_in(y: Any) -> Any:
    # scikit-learn's checks of y take as long as ten steps, and always pass an integer vector.
    plain = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iu"
    return np.unique(y) if plain else unique_labels(y)


def _flattened(y: Any) -> Array:
    dense: Array = y.toarray() if sparse.issparse(y) else y
    return column_or_1d(dense, warn=True) if dense.shape[1:] == (1,) else dense


@_with_our_arguments
class MLPClassifier(BaseMLP, neural_network.MLPClassifier):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, with its arguments and attributes, and three more.

    Args:
        batchnorm: "before" the activation, "after" it, or None. The fitted `batchnorm_` holds its
            arrays. Before the activation, a hidden layer's intercept is BatchNorm's beta.
        dropout: The share of each hidden layer's outputs that a training step drops.
        precision: "bfloat16" rounds the two factors of each matrix product in training, which is
            faster on some CPUs. The weights are then float32, whatever the dtype of X.
    """

    _metric = staticmethod(metrics.accuracy_score)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MLPClassifier":
        """Trains until the stopping rule or `max_iter`."""
        self._declared_classes: Any = None
        self._train(X, y, sample_weight, incremental=False)
        return self

    @available_if(_is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None
    ) -> "MLPClassifier":
        """Trains for one epoch. The first call needs `classes`."""
        if not hasattr(self, "coefs_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
        elif classes is not None and not np.array_equal(_labels_in(classes), self.classes_):
            raise ValueError(f"classes={classes!r} is not the same as before: {self.classes_!r}")
        self._declared_classes = self.classes_ if classes is None else classes
        self._train(X, y, sample_weight, incremental=True)
        return self

    def predict(self, X: Any) -> Any:
        """The likeliest labels."""
        return self._predict_matrix(self._read_queries(X), column_labels(X))

    def predict_proba(self, X: Any) -> Array:
        """A column of probabilities for each of `classes_`."""
        X, columns = self._read_queries(X), column_labels(X)
        probabilities = predict_values(self._network_for(X), X, columns)
        return (
            np.hstack([1 - probabilities, probabilities]) if self.n_outputs_ == 1 else probabilities
        )

    def _predict_matrix(self, X: Matrix, columns: Labels = None) -> Any:
        network = self._network_for(X)
        if self.out_activation_ == "softmax":
            return self.classes_[predict_classes(network, X, columns)]
        chosen = predict_values(network, X, columns) > 0.5
        if self.n_outputs_ == 1:
            return np.where(chosen[:, 0], self.classes_[-1:], self.classes_[:1])
        return self._label_binarizer.inverse_transform(chosen.astype(int))

    def _encode_targets(self, y: Any, first: bool, dtype: np.dtype[Any]) -> Array:
        original, y = y, _flattened(y)
        if first:  # A sparse y stays sparse for the binarizer, so that predictions are sparse too.
            self._learn_classes(original if y.ndim == 2 else y)
        self._check_classes(y, first)
        if self.out_activation_ == "softmax":
            return np.asarray(np.searchsorted(self.classes_, y), np.int64)
        return np.array(self._label_binarizer.transform(y), dtype, order="C")

    def _learn_classes(self, y: Any) -> None:
        if self._declared_classes is not None and type_of_target(y) != "multilabel-indicator":
            y = self._declared_classes
        self._label_binarizer = LabelBinarizer().fit(y)
        self.classes_, kind = self._label_binarizer.classes_, self._label_binarizer.y_type_
        self.out_activation_ = "softmax" if kind == "multiclass" else "logistic"
        self.n_outputs_ = 1 if kind == "binary" else len(self.classes_)

    def _check_classes(self, y: Array, first: bool) -> None:
        kind = self._label_binarizer.y_type_
        if (y.ndim == 2) != (kind == "multilabel-indicator"):
            raise ValueError(f"y has shape {y.shape}, but was {kind} before")
        is_partial_fit = self._declared_classes is not None
        if first and not is_partial_fit:
            return
        present, known = set(_labels_in(y)), set(self.classes_)
        if not (present <= known if is_partial_fit else present == known):
            raise ValueError(
                f"y has the classes {unique_labels(y)}, but classes_ is {self.classes_}. "
                "warm_start needs all of those and no others; partial_fit needs some of them."
            )


@_with_our_arguments
class MLPRegressor(BaseMLP, neural_network.MLPRegressor):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, plus `MLPClassifier`'s three arguments."""

    _metric = staticmethod(metrics.r2_score)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MLPRegressor":
        """Trains until the stopping rule or `max_iter`."""
        self._train(X, y, sample_weight, incremental=False)
        return self

    @available_if(_is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MLPRegressor":
        """Trains for one epoch."""
        self._train(X, y, sample_weight, incremental=True)
        return self

    def predict(self, X: Any) -> Array:
        """The predicted values: a vector for one target."""
        return self._predict_matrix(self._read_queries(X), column_labels(X))

    def _predict_matrix(self, X: Matrix, columns: Labels = None) -> Array:
        values = predict_values(self._network_for(X), X, columns)
        return values[:, 0] if values.shape[1] == 1 else values

    def _encode_targets(self, y: Any, first: bool, dtype: np.dtype[Any]) -> Array:
        values = encode_values(read_values(_flattened(y), self.loss), Loss(self.loss), dtype)
        if first:
            self.out_activation_ = "exp" if self.loss == "poisson" else "identity"
            self.n_outputs_ = values.shape[1]
        if values.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {values.shape[1]} targets, but had {self.n_outputs_} before")
        return values
