import itertools
import subprocess
import sys
from pathlib import Path

import pytest

import fastdl
from tests.checks import run_python


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["fastdl", "torch", "sklearn.cluster"]))
)
def test_all_work_in_any_order_of_import(order):
    code = f"""
        import {", ".join(order)}, numpy as np
        x = np.random.default_rng(0).standard_normal((4000, 300), np.float32)
        for _ in range(2):
            ours = fastdl.batchnorm_forward(x)[0]
            theirs = torch.nn.functional.batch_norm(torch.from_numpy(x), None, None, training=True)
            sklearn.cluster.KMeans(2, n_init=1, max_iter=2).fit(x)
        assert np.allclose(ours, theirs.numpy(), atol=1e-4)
    """
    assert run_python(code).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="asks ldd")
def test_no_openmp_runtime_is_linked():
    modules = list(Path(fastdl.__file__).parent.glob("*/*.so"))
    linked = subprocess.run(["ldd", *modules], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in linked
    assert not any(name in linked for name in ("libgomp", "libomp", "libiomp"))
