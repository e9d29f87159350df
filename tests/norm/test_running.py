"""The update of running statistics, on arrays that other libraries own."""

import numpy as np
import pytest

import fastdl
from fastdl.norm._running import accumulate
from tests import awkward

SAVED = fastdl.batchnorm_forward([[0.0, 2.0], [2.0, 6.0]])[1]


@pytest.mark.parametrize("layout", ["c_order", "reversed", "stepped", "unaligned"])
def test_statistics_are_updated_where_they_lie(layout, dtype):
    mean, var = (awkward.READABLE[layout](np.ones(2, dtype)) for _ in range(2))
    accumulate(SAVED, mean, var, old_weight=0.5, batch_weight=0.25)
    assert mean.tolist() == [0.75, 1.5]
    assert var.tolist() == [1, 2.5]


@pytest.mark.parametrize("layout", ["byte_swapped", "read_only"])
def test_a_variance_that_cannot_be_written_leaves_the_mean_alone(layout):
    mean, var = np.ones(2), awkward.READABLE[layout](np.ones(2))
    with pytest.raises((TypeError, ValueError), match="running variance"):
        accumulate(SAVED, mean, var, old_weight=0.5, batch_weight=0.5)
    assert mean.tolist() == [1, 1]
