"""Which CPUs the pool counts and runs on, when OpenMP or the user restricts the main thread."""

import pytest

from fastdl._core.cpus import usable_cpus
from tests.threads.openmp import CPUS, PINNING, find_runtime, needs_two_cpus, run_with_probes

pytestmark = needs_two_cpus


@pytest.fixture(params=["gomp", "omp", "iomp5"])
def start_openmp(request):
    """A line of code that runs an empty parallel region, by when OpenMP has pinned its threads."""
    runtime = f"ctypes.CDLL({find_runtime(request.param)!r})"
    return f"import ctypes; {runtime}.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)"


def check_that_all_cpus_are_used(first, second, environment):
    code = f"""
        import os
        {first}
        {second}
        from tests.threads.probes import worker_cpus
        pinned = os.sched_getaffinity(0)
        assert len(pinned) == 1
        assert fastdl.get_num_threads() == {usable_cpus()}
        fastdl.set_num_threads(2)
        assert worker_cpus() == set({CPUS}) - pinned
        assert os.sched_getaffinity(0) == pinned
    """
    run_with_probes(code, **environment)


@pytest.mark.parametrize("environment", PINNING)
def test_openmp_pins_the_main_thread_before_the_import(start_openmp, environment):
    check_that_all_cpus_are_used(start_openmp, "import fastdl", environment)


@pytest.mark.parametrize("environment", PINNING)
def test_openmp_pins_the_main_thread_after_the_import(start_openmp, environment):
    check_that_all_cpus_are_used("import fastdl", start_openmp, environment)


@pytest.mark.parametrize("start_openmp", ["omp", "iomp5"], indirect=True)
@pytest.mark.parametrize("policy", ["compact", "compact,0,1", "scatter"])
def test_kmp_affinity(start_openmp, policy):
    environment = {"KMP_AFFINITY": f"granularity=fine,{policy}"}
    check_that_all_cpus_are_used(start_openmp, "import fastdl", environment)


@pytest.mark.parametrize("mask_comes_first", [True, False], ids=["as taskset does", "after OpenMP"])
def test_the_users_mask_is_obeyed(start_openmp, mask_comes_first):
    restrict = f"os.sched_setaffinity(0, [{CPUS[-1]}])"
    code = f"""
        import os
        {restrict if mask_comes_first else start_openmp}
        {start_openmp if mask_comes_first else restrict}
        import fastdl
        from tests.threads.probes import worker_cpus
        assert fastdl.get_num_threads() == 1
        fastdl.set_num_threads(2)
        assert worker_cpus() == os.sched_getaffinity(0) == {{{CPUS[-1]}}}
    """
    run_with_probes(code, OMP_PROC_BIND="true", OMP_PLACES="threads")


def test_running_workers_follow_a_new_mask():
    code = f"""
        import os, fastdl
        from tests.threads.probes import worker_cpus
        fastdl.set_num_threads(2)
        worker_cpus()
        for cpu in {CPUS[:2]}:
            os.sched_setaffinity(0, [cpu])
            assert worker_cpus() == {{cpu}}
    """
    run_with_probes(code)


def test_a_thread_that_inherits_the_pinned_mask(start_openmp):
    code = f"""
        import os
        from concurrent.futures import ThreadPoolExecutor
        {start_openmp}
        import fastdl
        from tests.threads.probes import worker_cpus
        fastdl.set_num_threads(2)
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(worker_cpus).result() == set({CPUS}) - os.sched_getaffinity(0)
    """
    run_with_probes(code, OMP_PROC_BIND="true", OMP_PLACES="threads")
