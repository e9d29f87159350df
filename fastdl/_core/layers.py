"""Tracks which dicts are a layer's `params`, so that an optimizer can put back a replaced one."""

import weakref
from typing import Any

_LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register_layer(layer: object) -> None:
    """Notes a layer that reads its parameters from its `params` dict, for as long as it lives."""
    _LAYERS[id(layer)] = layer


def layer_params_ids() -> set[int]:
    """The `id` of the `params` dict of every layer that is alive."""
    layers = [reference() for reference in _LAYERS.valuerefs()]
    return {id(layer.params) for layer in layers if layer is not None and "params" in vars(layer)}
