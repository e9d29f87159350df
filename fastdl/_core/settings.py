"""Attributes that are checked whenever they are assigned."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from fastdl._core.types import State

Value = TypeVar("Value")


class Setting(Generic[Value]):
    """Declares a setting in the body of a `Configurable` class.

    Args:
        check: Takes a value and the setting's name. It returns the value to store, or raises.
        fixed: Whether only the constructor can set it.
    """

    def __init__(self, check: Callable[[Any, str], Value], *, fixed: bool = False) -> None:
        self.check, self.fixed = check, fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: "Configurable", value: object) -> None:
        if self.fixed:
            kind = type(instance).__name__
            raise AttributeError(f"{self.name} is fixed; make a new {kind} to change it")
        instance._configure({self.name: value})

    # With no __get__ at run time, Python reads a setting straight from the instance's dict.
    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type | None = None) -> Value: ...


class Configurable:
    """The base of classes that declare `Setting`s."""

    _declared_settings: ClassVar[dict[str, Setting[Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = {name: value for name, value in vars(cls).items() if isinstance(value, Setting)}
        cls._declared_settings = cls._declared_settings | own

    def _settings(self) -> State:
        """The current value of every setting, in the order of declaration."""
        return {name: vars(self)[name] for name in self._declared_settings}

    def _check_settings(self, values: Mapping[str, Any]) -> State:
        declared = self._declared_settings
        return {name: declared[name].check(value, name) for name, value in values.items()}

    def _configure(self, values: Mapping[str, Any]) -> None:
        """Stores all of these settings, or raises with none stored."""
        vars(self).update(self._check_settings(values))

    def _describe_settings(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


def optional(check: Callable[[Any, str], Value]) -> Callable[[Any, str], Value | None]:
    """Extends a check to accept None."""
    return lambda value, name: None if value is None else check(value, name)


def one_of(choices: Collection[str], *, or_function: bool = False) -> Callable[[Any, str], Any]:
    """A check that accepts only these names or, with `or_function`, any function as well."""

    def check(value: Any, name: str) -> Any:
        if (isinstance(value, str) and value in choices) or (or_function and callable(value)):
            return value
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")

    return check
