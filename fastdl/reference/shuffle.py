"""The seeded permutation, in Python integers.

Words come from SplitMix64 (Steele, Lea and Flood, 2014). One word gives two unbiased bounded
draws (Brackett-Rozinsky and Lemire, 2024), which drive an inside-out Fisher-Yates shuffle.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastdl._core.types import Array, Seed

WORD = 2**64
GOLDEN = 0x9E3779B97F4A7C15
# From here on, two bounds would take so much of a word that draws were often rejected.
PAIRED_BELOW = 2**30


def mix(word: int) -> int:
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB % WORD
    return word ^ word >> 31


def first_state(seed: int, epoch: int) -> int:
    """Absorbs the seed's 64-bit words, lowest first, and then the epoch."""
    state = 0
    words = [(seed >> shift) % WORD for shift in range(0, max(seed.bit_length(), 1), 64)]
    for word in [*words, epoch]:
        state = mix((state + GOLDEN) % WORD ^ word)
    return state


def draw_below(state: int, bound: int) -> tuple[int, int]:
    """The next state, and a uniform draw from 0 to bound - 1."""
    while True:
        state = (state + GOLDEN) % WORD
        draw, remainder = divmod(mix(state) * bound, WORD)
        if remainder >= WORD % bound:
            return state, draw


def partners_at(state: int, position: int) -> tuple[int, int, int]:
    """The next state, and the swap partners of an even position and of the one after it."""
    if position < PAIRED_BELOW:
        state, both = draw_below(state, (position + 1) * (position + 2))
        return state, *divmod(both, position + 2)
    state, first = draw_below(state, position + 1)
    state, second = draw_below(state, position + 2)
    return state, first, second


def epoch_order(n: int, seed: int, epoch: int) -> Array:
    state, order = first_state(seed, epoch), list(range(n))
    partners: list[int] = []
    for position in range(0, n, 2):
        state, *pair = partners_at(state, position)
        partners += pair
    for position, partner in enumerate(partners[:n]):
        order[position], order[partner] = order[partner], order[position]
    return np.array(order, np.int64)


def permutation(n: int, seed: Seed = None) -> Array:
    if seed is None or isinstance(seed, np.random.Generator):
        seed = int.from_bytes(os.urandom(8) if seed is None else seed.bytes(8), "little")
    return epoch_order(n, int(seed), 0)


def take(X: Any, indices: ArrayLike, *, axis: int = 0, out: Array | None = None) -> Any:
    return np.take(X, np.asarray(indices, np.intp), axis, out)
