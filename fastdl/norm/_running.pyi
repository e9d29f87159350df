from fastdl._core.types import Array
from fastdl.norm._batchnorm import Saved

def accumulate(
    saved: Saved,
    means: Array,
    variances: Array,
    keep: float,
    take: float,
    unbiased: bool,
    check_finite: bool = True,
) -> None: ...
