"""What the layers share: their arrays, their state, and the pairing of backward with forward."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastdl._core.arrays import MAX_DIMENSIONS, float_dtype
from fastdl._core.layers import register_layer
from fastdl._core.scalars import check_integer
from fastdl._core.settings import Configurable
from fastdl._core.state import apply_changes, check_keys, copy_for, plan_copies
from fastdl._core.tables import Labels, check_same_labels
from fastdl._core.types import Array, State
from fastdl.norm import _batchnorm as kernels
from fastdl.norm.labels import feature_labels, label_keys_in, labels_from_state, labels_to_state


class AffineMap(NamedTuple):
    """What a layer does in inference: y = gamma·(x - mean)/√(var + eps) + beta.

    A layer leaves out the parts that it does not have.
    """

    gamma: Array | None = None
    beta: Array | None = None
    mean: Array | None = None
    var: Array | None = None
    eps: float = 0.0


class InPlaceArray:
    """An attribute for the array `layer.<dict_name>[key]`. Assigning to it copies into it."""

    def __init__(self, dict_name: str, key: str) -> None:
        self._dict_name = dict_name
        self._key = key

    def __get__(self, layer: object, owner: type | None = None) -> Array:
        if layer is None:
            return self  # type: ignore[return-value]
        array: Array = getattr(layer, self._dict_name)[self._key]
        return array

    def __set__(self, layer: object, value: object) -> None:
        target = self.__get__(layer)
        target[...] = copy_for(target, value, self._key)


class Layer(Configurable):
    """The base of the layers. Assigning to one of their settings checks it.

    A layer keeps only its last forward pass, so passes with no backward take no memory. The first
    backward after it is for that pass. A further backward could be for the same pass or for an
    earlier one, so it is refused if any earlier pass has gone without its backward.
    """

    # The attributes that are dicts of arrays, and the `InPlaceArray`s that a state holds.
    _array_dicts: ClassVar[tuple[str, ...]]
    _state_arrays: ClassVar[tuple[str, ...]]

    _labels: Labels = None
    _saved: kernels.Saved | None = None
    _saved_awaits_backward = False
    _forwards_without_backward = 0

    def __init__(self, **settings: Any) -> None:
        self._configure(settings)
        register_layer(self)

    def clear_saved(self) -> None:
        """Forgets all forward passes so far, and releases the last one's x.

        Call it after passes that will get no backward, if you repeat `backward` on later ones.
        """
        self._saved = None
        self._saved_awaits_backward = False
        self._forwards_without_backward = 0

    def state_dict(self) -> State:
        """Returns a copy of the settings and of all that the layer has learned."""
        arrays = {name: np.array(getattr(self, name)) for name in self._state_arrays}
        return self._settings() | arrays | labels_to_state(self._labels)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, settings included. If it raises, nothing has changed.

        Args:
            state: From a layer of the same class and number of features.
        """
        check_keys(state, [*self._declared_settings, *self._state_arrays, *label_keys_in(state)])
        settings = self._check_settings({name: state[name] for name in self._declared_settings})
        labels = labels_from_state(state, self._num_features())
        copies = plan_copies(
            [getattr(self, name) for name in self._state_arrays],
            [state[name] for name in self._state_arrays],
            [f"state[{name!r}]" for name in self._state_arrays],
        )
        apply_changes([*copies, partial(vars(self).update, settings, _labels=labels)])

    def __getstate__(self) -> State:
        about_passes = ("_saved", "_saved_awaits_backward", "_forwards_without_backward")
        return {name: value for name, value in vars(self).items() if name not in about_passes}

    def __setstate__(self, pickled: State) -> None:
        vars(self).update(pickled)
        register_layer(self)
        self.clear_saved()
        for name in self._array_dicts:
            make_writable(getattr(self, name))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._num_features()}, {self._describe_settings()})"

    def _affine_map(self) -> AffineMap:
        raise NotImplementedError

    def _num_features(self) -> int:
        return len(getattr(self, self._state_arrays[0]))

    def _checked_labels(self, x: object, axis: int) -> Labels:
        """Refuses a table with other features than before. Returns the labels to remember."""
        labels = feature_labels(x, axis)
        check_same_labels(labels, self._labels, "x")
        return labels if self._labels is None else self._labels

    def _save_for_backward(self, saved: kernels.Saved) -> None:
        self._saved = saved
        self._saved_awaits_backward = True
        self._forwards_without_backward += 1

    def _backward(
        self, dy: Any, out: Array | None, dgamma: Array | None, dbeta: Array | None
    ) -> Array:
        if self._saved is None:
            raise RuntimeError("backward must follow a forward with training=True")
        if not self._saved_awaits_backward and self._forwards_without_backward:
            self.clear_saved()
            raise RuntimeError(
                "this layer keeps only its last forward pass, which has had its backward, and this "
                "backward may be meant for an earlier one. To share a layer between inputs, use "
                "batchnorm_forward and batchnorm_backward. To repeat a backward, call "
                "clear_saved() after any forward that gets none"
            )
        dx = kernels.backward(dy, self._saved, out, dgamma, dbeta)[0]
        if self._saved_awaits_backward:
            self._saved_awaits_backward = False
            self._forwards_without_backward -= 1
        return dx


class TrainableLayer(Layer):
    """A layer with gamma and beta. `params` and `grads` are dicts for an optimizer."""

    gamma = InPlaceArray("params", "gamma")
    beta = InPlaceArray("params", "beta")
    dgamma = InPlaceArray("grads", "gamma")
    dbeta = InPlaceArray("grads", "beta")

    def __init__(self, zeros: Array, **settings: Any) -> None:
        super().__init__(**settings)
        self.params: dict[str, Array] = {"gamma": zeros + 1, "beta": zeros.copy()}
        self.grads: dict[str, Array] = {"gamma": zeros.copy(), "beta": zeros.copy()}

    def backward(self, dy: Any, *, out: Array | None = None) -> Array:
        """Returns dx for the last forward pass, and overwrites `dgamma` and `dbeta`.

        Args:
            dy: The gradient with respect to that pass's output.
            out: Where to write dx. It may be `dy` itself.

        Raises:
            RuntimeError: x has changed since that pass. Or the pass has already had a backward,
                while an earlier pass has had none.
        """
        return self._backward(dy, out, self.grads["gamma"], self.grads["beta"])


def make_writable(arrays: dict[str, Array]) -> None:
    """Replaces read-only arrays, such as joblib's memory maps, with copies.

    The dict stays the same object, so an optimizer that holds it stays linked.
    """
    for key, array in arrays.items():
        if isinstance(array, np.ndarray) and not (array.flags.writeable and array.flags.aligned):
            arrays[key] = np.array(array)


def feature_zeros(num_features: int, dtype: Any) -> Array:
    return np.zeros(check_integer(num_features, "num_features", 1), float_dtype(dtype))


def check_axis(value: Any, name: str) -> int:
    return check_integer(value, name, -MAX_DIMENSIONS)


def check_count(value: Any, name: str) -> int:
    return check_integer(value, name, 0)
