"""Checks of single numbers, with errors that name the argument."""

from cpython.float cimport PyFloat_AsDouble
from cpython.number cimport PyNumber_Index
from libc.float cimport FLT_MAX
from libc.math cimport isfinite

import sys

import numpy as np


cpdef double finite(object value, str name) except? -1:
    cdef double number
    try:
        if type(value) is not float and isinstance(value, np.complexfloating):
            raise TypeError
        number = PyFloat_AsDouble(value)
    except TypeError:
        raise TypeError(f"{name} must be a real number, not {type(value).__name__}") from None
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None
    if not isfinite(number):
        raise ValueError(f"{name} must be finite, not {value}")
    return number


cpdef double non_negative(object value, str name) except? -1:
    cdef double number = finite(value, name)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    if number > FLT_MAX:
        raise ValueError(f"{name} must be within the range of float32, not {value}")
    return number


cpdef double positive(object value, str name) except? -1:
    cdef double number = finite(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number


cpdef double fraction(object value, str name) except? -1:
    """A weight of the past in an average, which at 1 would never move."""
    cdef double number = non_negative(value, name)
    if number >= 1:
        raise ValueError(f"{name} must be below 1, not {value}")
    return number


cpdef double proportion(object value, str name) except? -1:
    cdef double number = non_negative(value, name)
    if number > 1:
        raise ValueError(f"{name} must be at most 1, not {value}")
    return number


cpdef object rate(object value, str name):
    """A number from 0, or a schedule of them."""
    return value if callable(value) else non_negative(value, name)


cpdef Py_ssize_t integer(object value, str name, Py_ssize_t least) except? -1:
    cdef Py_ssize_t number
    try:
        if isinstance(value, bool):
            raise TypeError
        number = PyNumber_Index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    except OverflowError:
        raise ValueError(f"{name} must be from {least} to {sys.maxsize}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return number


cpdef bint flag(object value, str name) except -1:
    # Truthiness would read the text "False" as True.
    if value is True or value is False:
        return value is True
    if isinstance(value, (np.bool_, np.integer, int)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def size_or_schedule(value, str name):
    return value if callable(value) else integer(value, name, 1)


def size_in(batch_size, epoch):
    if callable(batch_size):
        return integer(batch_size(epoch), f"batch_size({epoch})", 1)
    return batch_size
