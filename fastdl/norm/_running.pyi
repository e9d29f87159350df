from fastdl._core.types import Array
from fastdl.norm._batchnorm import Saved

def accumulate(
    saved: Saved,
    running_mean: Array,
    running_var: Array,
    old_weight: float,
    batch_weight: float,
    unbiased: bool = True,
    check_finite: bool = True,
) -> None: ...
