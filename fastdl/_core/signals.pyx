"""Reads and replaces Python's signal handlers, without disturbing those that C code installed."""

# `signal` wraps `_signal` to return enums, which makes reading all the handlers ten times slower.
import _signal

from fastdl._core.runtime cimport fdl_signal_action, get_signal_action, set_signal_action


def python_handlers():
    """The handlers that are Python functions, by signal number."""
    getsignal, handlers = _signal.getsignal, {}
    for number in range(1, _signal.NSIG):
        handler = getsignal(number)
        if callable(handler):
            handlers[number] = handler
    return handlers


def replace_python_handler(int number, handler):
    """Changes the function that Python calls for a signal that already has a Python handler.

    `signal.signal` alone would also remove a handler that a C library has put in front of Python's.
    """
    cdef fdl_signal_action action
    get_signal_action(number, &action)
    try:
        _signal.signal(number, handler)
    finally:
        set_signal_action(number, &action)
