from collections.abc import Sequence

from numpy.typing import DTypeLike

from fastdl._core.types import Array, Seed

def weight_axes(ndim: int, layout: str) -> tuple[int, int]: ...
def draw(
    shape: Sequence[int],
    layout: str,
    distribution: str,
    rng: Seed,
    dtype: DTypeLike,
    *,
    fan_in_factor: float,
    fan_out_factor: float,
) -> Array: ...
