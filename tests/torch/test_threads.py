"""fastdl.torch on PyTorch's OpenMP threads: across forks, with other runtimes, and when pinned."""

import textwrap

import pytest

from fastdl._core.cpus import usable_cpus
from tests.threads.openmp import CPUS, find_runtime, needs_two_cpus, run_with_probes

pytestmark = needs_two_cpus

# Every tensor of this model is too small for PyTorch to use its threads, but the whole is not.
PRELUDE = """
    import os, signal, sys, traceback, torch
    from tests.threads.probes import thread_ids, worker_ids
    torch.set_num_threads(2)

    def step():
        import fastdl.torch
        params = [torch.zeros(32, 32, requires_grad=True) for _ in range(40)]
        for param in params:
            param.grad = torch.ones(32, 32)
        fastdl.torch.Adam(params, lr=0.5).step()
        assert all(torch.allclose(param, torch.tensor(-0.5)) for param in params)

    def parallel_operation():
        assert torch.ones(1 << 20).sum() == 1 << 20

    def step_starts_the_team():
        before = thread_ids()
        step()
        with_team = thread_ids()
        assert len(with_team - before) == 1 and not worker_ids()
        parallel_operation()
        assert thread_ids() == with_team

    def in_child(*calls):
        child = os.fork()
        if not child:
            signal.alarm(120)  # Ends a child that hangs.
            try:
                for call in calls:
                    call()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
"""


def run(code, **environment):
    run_with_probes(textwrap.dedent(PRELUDE) + textwrap.dedent(code), **environment)


@pytest.fixture(params=["PyTorch's own", "omp", "iomp5"])
def preload(request):
    """The environment that gives PyTorch each OpenMP runtime."""
    if request.param == "PyTorch's own":
        return {}
    return {"LD_PRELOAD": find_runtime(request.param)}


def test_the_kernels_run_on_the_team_that_pytorch_uses(preload):
    run("import fastdl.torch; step_starts_the_team()", **preload)


def test_parent_and_child_go_on_after_a_fork(preload):
    code = """
        step()
        in_child(step, parallel_operation, lambda: in_child(step))
        in_child(parallel_operation, step)
        assert torch.get_num_threads() == 2
        step()
        parallel_operation()
    """
    run(code, **preload)


def test_a_child_steps_though_scikit_learn_has_turned_off_the_runtimes_fork_hook(preload):
    run("step(); in_child(step, lambda: in_child(step))", KMP_INIT_AT_FORK="FALSE", **preload)


def test_a_child_gets_a_team_of_its_own():
    code = """
        import fastdl.torch
        parallel_operation()
        in_child(step_starts_the_team)
    """
    run(code)


def test_a_fork_from_another_thread():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        step()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()
            thread.submit(in_child, step, parallel_operation).result()
    """
    run(code)


def test_a_child_that_imports_fastdl_after_its_parent_used_the_team():
    run("parallel_operation(); in_child(step, lambda: in_child(step))")


def test_a_child_that_imports_pytorch_itself_uses_the_team():
    before_pytorch = """
        import os, sys
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    parts = before_pytorch, PRELUDE, "import fastdl.torch; step_starts_the_team()"
    run_with_probes("".join(map(textwrap.dedent, parts)))


def test_data_loader_workers_and_multiprocessing():
    code = """
        import multiprocessing
        context = multiprocessing.get_context("fork")

        def collate(items):
            step()
            torch.set_num_threads(2)  # A loader's worker starts with one thread.
            step()
            return items

        step()
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, collate_fn=collate, timeout=120,
            multiprocessing_context=context
        )
        assert list(loader) == [[0], [1]]
        step()
        with context.Pool(1) as pool:
            pool.apply_async(step).get(timeout=120)
    """
    run(code)


@pytest.mark.parametrize("imports", ["torch, fastdl", "fastdl, torch"])
def test_the_pool_uses_all_cpus_when_pytorch_pins_the_main_thread(imports, preload):
    code = f"""
        import os, {imports}
        from tests.threads.probes import worker_cpus
        torch.ones(1 << 20).sum()
        pinned = os.sched_getaffinity(0)
        assert len(pinned) == 1
        assert fastdl.get_num_threads() == {usable_cpus()}
        fastdl.set_num_threads(2)
        assert worker_cpus() == set({CPUS}) - pinned
    """
    run_with_probes(code, OMP_PROC_BIND="true", OMP_PLACES="threads", **preload)
