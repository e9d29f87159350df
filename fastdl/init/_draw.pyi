from collections.abc import Sequence

from numpy.typing import DTypeLike

from fastdl._core.types import Array, Seed

def weight_axes(ndim: int, layout: str) -> tuple[int, int]: ...
def draw(
    in_share: float,
    out_share: float,
    shape: Sequence[int],
    layout: str,
    distribution: str,
    rng: Seed,
    dtype: DTypeLike,
) -> Array: ...
