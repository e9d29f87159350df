"""Checks of single numbers. Each returns the value, or raises an error that names the argument."""

from cpython.float cimport PyFloat_AsDouble
from cpython.number cimport PyNumber_Index
from libc.float cimport FLT_MAX
from libc.math cimport isfinite

import sys

import numpy as np


cpdef double check_real(object value, str name) except? -1:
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


cpdef double check_non_negative(object value, str name) except? -1:
    cdef double number = check_real(value, name)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, not {value}")
    if number > FLT_MAX:
        raise ValueError(f"{name} must be within the range of float32, not {value}")
    return number


cpdef double check_positive(object value, str name) except? -1:
    cdef double number = check_real(value, name)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return number


cpdef double check_below_one(object value, str name) except? -1:
    """From 0 up to, but not including, 1. An average whose decay was 1 would never move."""
    cdef double number = check_non_negative(value, name)
    if number >= 1:
        raise ValueError(f"{name} must be below 1, not {value}")
    return number


cpdef double check_unit_interval(object value, str name) except? -1:
    cdef double number = check_non_negative(value, name)
    if number > 1:
        raise ValueError(f"{name} must be at most 1, not {value}")
    return number


cpdef object check_rate(object value, str name):
    """A learning rate: a number of at least 0, or a function that returns one."""
    return value if callable(value) else check_non_negative(value, name)


cpdef Py_ssize_t check_integer(object value, str name, Py_ssize_t least) except? -1:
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


cpdef bint check_flag(object value, str name) except -1:
    # Truthiness would read the text "False" as True.
    if value is True or value is False:
        return value is True
    if isinstance(value, (np.bool_, np.integer, int)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def check_batch_size(value, str name):
    return value if callable(value) else check_integer(value, name, 1)


def batch_size_at(batch_size, epoch):
    """The size in that epoch, whether `batch_size` is a number or a function of the epoch."""
    if callable(batch_size):
        return check_integer(batch_size(epoch), f"batch_size({epoch})", 1)
    return batch_size
