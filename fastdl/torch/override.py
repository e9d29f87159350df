"""Gives one module another `forward`, and leaves its class alone.

Quantization, `torch.fx` and Opacus look a layer up by its exact class, so the new `forward` is an
attribute of the instance. An ordinary bound method there would have three faults:

- It would form a reference cycle with the module, whose memory would then wait for the garbage
  collector. So the method is bound to a `_Handle`, which refers to the module weakly.
- A shallow copy would share it, and compute with the original module. So the instance also gets
  its own versions of the two methods that make such copies.
- `torch.jit.script` would compile its source. So it presents the source of PyTorch's `forward`.

It is still a real method of one shared function, because `torch.compile` would compile again for
each instance of any other callable.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from fastdl.torch.internals import REPLICATE_METHOD

Function = Callable[..., Any]
_METHOD_NAMES = ("forward", "__reduce_ex__", REPLICATE_METHOD)


class _Handle:
    """Stands for a module as the `self` of its attached methods, without keeping it alive."""

    def __init__(self, module: Any) -> None:
        attributes = vars(module)

        # The handle holds the attributes, which hold the handle. This breaks that cycle.
        def detach_methods(_: object) -> None:
            for name in _METHOD_NAMES:
                attributes.pop(name, None)

        self._reference: Callable[[], Any] = weakref.ref(module, detach_methods)
        self._class: Any = type(module)
        self._attributes = attributes

    def module(self) -> Any:
        module = self._reference()
        if module is None:  # The caller kept only the method, as in `make_layer().forward(x)`.
            module = self._class.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    # Wrappers such as accelerate's hooks keep the method under another name, and are copied and
    # pickled with the module. These three members bind that method to the new module.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Handle":
        return _Handle(copy.deepcopy(self.module(), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter("forward.__self__"), (self.module(),)

    @property
    def forward(self) -> Any:
        return self.module().forward


class Override:
    """A replacement for PyTorch's `forward`, which can be attached to single modules.

    Args:
        replacement: Called with the module, followed by the arguments of `forward`.
        original: The function that it replaces.
        constructors: For each class of module, a public callable and its arguments, which make
            such a module with the replacement attached. Copies and pickles start from that module.
    """

    def __init__(
        self,
        replacement: Function,
        original: Function,
        constructors: Mapping[type, tuple[Function, tuple[Any, ...]]],
    ) -> None:
        def forward(handle: _Handle, *args: Any, **kwargs: Any) -> Any:
            module = handle.module()
            class_forward = type(module).forward
            if class_forward is original:
                return replacement(module, *args, **kwargs)
            # Other code has since changed the module's class, or patched that class.
            return class_forward(module, *args, **kwargs)

        def reduce(handle: _Handle, protocol: int) -> tuple[Any, ...]:
            module = handle.module()
            kind: Any = type(module)
            constructor, arguments, state, *rest = kind.__reduce_ex__(module, protocol)
            constructor, arguments = constructors.get(kind, (constructor, arguments))
            attached = _attached_methods(module)
            state = {name: value for name, value in state.items() if name not in attached}
            return constructor, arguments, state, *rest

        functions: tuple[Function, ...] = (scripted_as(original, forward), reduce, _replicate)
        self._functions = dict(zip(_METHOD_NAMES, functions, strict=True))

    def attach(self, module: Any) -> None:
        handle = _Handle(module)
        for name, function in self._functions.items():
            vars(module)[name] = MethodType(function, handle)


def is_overridden(module: Any) -> bool:
    """Whether an `Override` is attached. Other code may have wrapped its `forward` since."""
    return "forward" in vars(module) and bool(_attached_methods(module))


def has_foreign_forward(module: Any) -> bool:
    """Whether the instance has a `forward` that is neither its class's nor an `Override`."""
    from_class = MethodType(type(module).forward, module)
    return module.forward != from_class and "forward" not in _attached_methods(module)


def scripted_as(original: Any, function: Any) -> Function:
    """A copy of `function`, for which `torch.jit.script` compiles `original`.

    TorchScript finds the source through `__wrapped__`, but the names in that source through
    `__globals__`. The copy has the globals of `original`, so `function` must use no global name.
    """
    duplicate = FunctionType(function.__code__, original.__globals__, closure=function.__closure__)
    return functools.update_wrapper(duplicate, original)


def _attached_methods(module: Any) -> dict[str, Any]:
    return {
        name: method
        for name in _METHOD_NAMES
        if isinstance(method := vars(module).get(name), MethodType)
        and isinstance(method.__self__, _Handle)
    }


def _replicate(handle: _Handle) -> Any:
    module = handle.module()
    replica = getattr(type(module), REPLICATE_METHOD)(module)
    new_handle = _Handle(replica)
    for name, method in _attached_methods(replica).items():
        vars(replica)[name] = MethodType(method.__func__, new_handle)
    return replica
