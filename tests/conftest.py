import hypothesis
import numpy as np
import pytest

import fastdl
from fastdl._core import runtime

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"fastdl instruction sets: {', '.join(runtime.supported_isas())}"


@pytest.fixture(autouse=True)
def _restore_runtime():
    isa, threads = runtime.get_isa(), fastdl.get_num_threads()
    yield
    runtime.set_isa(isa)
    fastdl.set_num_threads(threads)


@pytest.fixture(params=runtime.supported_isas())
def isa(request, _restore_runtime):
    runtime.set_isa(request.param)
    yield request.param
    assert runtime.get_isa() == request.param
    assert runtime.vector_bytes() == {"avx512": 64, "avx2": 32}.get(request.param, 16)


@pytest.fixture(params=[1, 2, 5], ids="{}-threads".format)
def threads(request, _restore_runtime):
    fastdl.set_num_threads(request.param)
    return request.param


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
