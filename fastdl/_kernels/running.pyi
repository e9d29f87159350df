from fastdl._kernels.batchnorm import Saved
from fastdl._types import Array

def accumulate(
    saved: Saved,
    means: Array,
    variances: Array,
    keep: float,
    take: float,
    unbiased: bool,
    check_finite: bool = True,
) -> None: ...
