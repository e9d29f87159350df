"""The same values in every form that users hold them in."""

import ctypes
import mmap

import numpy as np
from hypothesis import strategies as st


def _filled(view, values):
    view[...] = values
    return view


def _permuted(values):
    order = np.roll(np.arange(values.ndim), -1)
    return np.array(values.transpose(order), order="C").transpose(np.argsort(order))


def _reversed(values):
    flip = (*[slice(None, None, -1)] * values.ndim, ...)
    return _filled(np.empty_like(values)[flip], values)


def _stepped(values):
    return _filled(np.zeros((*values.shape, 2), values.dtype)[..., 0], values)


def _cropped(values):
    base = np.zeros([length + 2 for length in values.shape], values.dtype)
    return _filled(base[(*[slice(1, -1)] * values.ndim, ...)], values)


def _unaligned(values):
    return _filled(np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1), values)


def _unaligned_field(values):
    """A field of packed records, whose strides are no multiple of its item size."""
    records = np.zeros(values.shape, [("padding", np.uint8), ("value", values.dtype)])
    return _filled(records["value"], values)


def _read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def _before_guard_page(values):
    """Touching even one byte past the end kills the process."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return _filled(np.ndarray(values.shape, values.dtype, memory, size - values.nbytes), values)


WRITABLE = {
    "c_order": lambda values: values.copy(),
    "fortran": lambda values: values.copy(order="F"),
    "permuted": _permuted,
    "reversed": _reversed,
    "stepped": _stepped,
    "cropped": _cropped,
    "guarded": _before_guard_page,
}
# Optimizers also update unaligned arrays in place.
UPDATABLE = WRITABLE | {
    "unaligned": _unaligned,
    "unaligned_field": _unaligned_field,
}
READABLE = UPDATABLE | {
    "byte_swapped": lambda values: values.astype(values.dtype.newbyteorder()),
    "read_only": _read_only,
}

writable = st.sampled_from(list(WRITABLE)).map(WRITABLE.get)
updatable = st.sampled_from(list(UPDATABLE)).map(UPDATABLE.get)
readable = st.sampled_from(list(READABLE)).map(READABLE.get)
generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def shapes(draw, min_dims=0, max_dims=4, min_side=0, max_size=30_000):
    sides = [0, 1, 2, 3, 5, 7, 15, 16, 17, 31, 33, 64, 100, 131, 300, 1100]
    shape = []
    for _ in range(draw(st.integers(min_dims, max_dims))):
        room = max(max_size // max(int(np.prod(shape)), 1), min_side)
        shape.append(draw(st.sampled_from([side for side in sides if min_side <= side <= room])))
    return tuple(draw(st.permutations(shape)))


def normal(rng, shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape), dtype)
