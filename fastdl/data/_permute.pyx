"""The seeded permutation. Resumed runs depend on its output, so that must never change.

fastdl/reference/shuffle.py is its specification.
"""

cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.stdint cimport UINT64_MAX, int64_t, uint64_t
from numpy cimport ndarray

from fastdl._core.outputs cimport new_output
from fastdl._core.runtime cimport release_gil, restore_gil
from fastdl._core.scalars cimport check_integer

import operator
import os

import numpy as np

cnp.import_array()


cdef extern from * nogil:
    """
    #define prefetch_to_write(address) __builtin_prefetch(address, 1)
    """
    ctypedef unsigned long long uint128 "unsigned __int128"
    void prefetch_to_write(const void* address)


cdef enum:
    # Below this position, one 64-bit word is enough for two draws.
    PAIRED_BELOW = 1 << 30
    # Draws run this far ahead of their swaps, which is enough to hide a cache miss.
    AHEAD = 64


cdef inline void draw_two(
    uint64_t* state, uint64_t first_bound, uint64_t second_bound, uint64_t* draws
) noexcept nogil:
    """Draws two unbiased numbers, each below its bound, from one random word."""
    cdef uint64_t both = first_bound * second_bound
    cdef uint128 first, second
    while True:
        state[0] += GOLDEN
        first = <uint128>mix(state[0]) * first_bound
        second = <uint128><uint64_t>first * second_bound
        if <uint64_t>second >= both or <uint64_t>second >= (UINT64_MAX - both + 1) % both:
            draws[0], draws[1] = <uint64_t>(first >> 64), <uint64_t>(second >> 64)
            return


cdef inline void draw_for(uint64_t* state, uint64_t position, uint64_t* draws) noexcept nogil:
    """Draws the positions that an even position, and the one after it, swap with."""
    cdef uint64_t single[2]
    if position < PAIRED_BELOW:
        draw_two(state, position + 1, position + 2, draws)
    else:
        draw_two(state, position + 1, 1, draws)
        draw_two(state, position + 2, 1, single)
        draws[1] = single[0]


cdef inline void insert(int64_t* order, uint64_t position, uint64_t partner) noexcept nogil:
    order[position] = order[partner]
    order[partner] = position


cdef void fill(int64_t* order, uint64_t size, uint64_t state) noexcept nogil:
    cdef uint64_t partners[AHEAD]
    cdef uint64_t* pair
    cdef uint64_t drawn = 0, position
    while drawn < size:
        pair = partners + drawn % AHEAD
        if drawn >= AHEAD:
            insert(order, drawn - AHEAD, pair[0])
            insert(order, drawn - AHEAD + 1, pair[1])
        draw_for(&state, drawn, pair)
        prefetch_to_write(order + pair[0])
        prefetch_to_write(order + pair[1])
        drawn += 2
    for position in range(max(drawn, <uint64_t>AHEAD) - AHEAD, size):
        insert(order, position, partners[position % AHEAD])


cpdef object resolve_seed(object seed):
    """An integer of any size, drawn here if the caller gave None or a Generator."""
    if seed is None:
        return int.from_bytes(os.urandom(8), "little")
    if type(seed) is not int:
        if isinstance(seed, np.random.Generator):
            return int.from_bytes(seed.bytes(8), "little")
        if not isinstance(seed, (int, np.integer)) or isinstance(seed, bool):
            raise TypeError(
                f"seed must be an integer, a Generator or None, not {type(seed).__name__}"
            )
        seed = operator.index(seed)
    if seed < 0:
        raise ValueError(f"seed must be at least 0, not {seed}")
    return seed


cpdef uint64_t first_state(object seed, uint64_t epoch) except? 0:
    cdef uint64_t state = 0
    cdef bytes digits
    if seed <= UINT64_MAX:
        state = absorb(state, seed)
    else:
        digits = seed.to_bytes((seed.bit_length() + 7) // 8, "little")
        for start in range(0, len(digits), 8):
            word = int.from_bytes(digits[start : start + 8], "little")
            state = absorb(state, word)
    return absorb(state, epoch)


def permutation(n, seed, uint64_t epoch):
    cdef cnp.npy_intp size = check_integer(n, "n", 0)
    cdef uint64_t state = first_state(resolve_seed(seed), epoch)
    cdef int axis = 0
    cdef ndarray order = new_output(1, &size, &axis, cnp.PyArray_DescrFromType(cnp.NPY_INT64))
    cdef PyThreadState* thread = release_gil(size * sizeof(int64_t))
    fill(<int64_t*>order.data, size, state)
    restore_gil(thread)
    return order


def partners_at(uint64_t state, uint64_t position):
    """The next state and two draws. Tests use it at positions too large to reach by shuffling."""
    cdef uint64_t[2] pair
    draw_for(&state, position, pair)
    return state, pair[0], pair[1]
