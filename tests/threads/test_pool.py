import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastdl
from fastdl._core import runtime
from tests.checks import assert_same_bits, run_python

X = np.random.default_rng(0).standard_normal((2000, 700), np.float32)


def run_each_kind_of_kernel():
    param = X.copy()
    fastdl.Adam(param, max_grad_norm=1).step(X)
    y, saved = fastdl.batchnorm_forward(X)
    return [param, y, *fastdl.batchnorm_backward(param, saved), fastdl.shuffle(X, seed=0)]


def workers_help():
    before, deadline = runtime.helped_chunks(), time.monotonic() + 60
    while runtime.helped_chunks() == before and time.monotonic() < deadline:
        run_each_kind_of_kernel()
    return runtime.helped_chunks() > before


def test_one_thread_works_alone_and_more_get_help():
    fastdl.set_num_threads(1)
    before = runtime.helped_chunks()
    expected = run_each_kind_of_kernel()
    assert runtime.helped_chunks() == before
    for count in (64, 2):
        fastdl.set_num_threads(count)
        assert workers_help() or os.cpu_count() == 1
        assert_same_bits(run_each_kind_of_kernel(), expected)


@pytest.mark.parametrize("busy", [False, True], ids=["idle pool", "busy pool"])
def test_a_forked_child_has_a_working_pool(busy):
    fastdl.set_num_threads(3)
    expected, stop = run_each_kind_of_kernel(), threading.Event()

    def keep_busy():
        while busy and not stop.is_set():
            run_each_kind_of_kernel()

    with ThreadPoolExecutor(1) as background, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on fork with threads.
        background.submit(keep_busy)
        children = []
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    signal.alarm(120)
                    assert_same_bits(run_each_kind_of_kernel(), expected)
                    os._exit(0 if os.cpu_count() == 1 or workers_help() else 2)
                finally:
                    os._exit(1)
            children.append(child)
        stop.set()
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 5


def test_concurrent_callers_with_their_own_objects_get_the_same_results(threads):
    expected = run_each_kind_of_kernel()
    with ThreadPoolExecutor(4) as callers:
        list(
            callers.map(lambda _: assert_same_bits(run_each_kind_of_kernel(), expected), range(12))
        )


def count_successes(call, times=40):
    """Makes the call from several threads at once, and counts those that were not refused."""

    def attempt(_):
        try:
            call()
        except RuntimeError as error:
            if "in use" not in str(error):
                raise
            return 0
        return 1

    with ThreadPoolExecutor(4) as callers:
        successes = sum(callers.map(attempt, range(times)))
    assert successes
    return successes


class InputThatMakesASecondCall:
    """An input that, while it is being read, has another thread make a call."""

    def __init__(self, call):
        self.call, self.errors = call, []

    def __array__(self, dtype=None, copy=None):
        with ThreadPoolExecutor(1) as other:
            self.errors.append(other.submit(self.call, np.ones(3)).exception())
        return np.ones(3)


@pytest.mark.parametrize(
    "make", [lambda: fastdl.Adam(np.ones(3)).step, lambda: fastdl.EMA().update]
)
def test_a_second_caller_is_refused(make):
    call = make()
    call(values := InputThatMakesASecondCall(call))
    assert {str(error).partition(" is ")[2] for error in values.errors} == {
        "in use by another call"
    }
    assert call.__self__.steps == 1


def test_callers_on_one_optimizer_step_wholly_or_not_at_all(threads):
    shared, alone = fastdl.Adam(X.copy()), fastdl.Adam(X.copy())
    for _ in range(count_successes(lambda: shared.step(X))):
        alone.step(X)
    assert_same_bits([shared.params, shared.state_dict()], [alone.params, alone.state_dict()])


def test_callers_on_one_epoch_never_share_a_batch(threads):
    epoch, seen = iter(fastdl.Batches(X, np.arange(2000), batch_size=50, seed=0)), []
    count = count_successes(lambda: seen.extend(next(epoch)[1]))
    assert sorted(seen) == sorted(fastdl.permutation(2000, 0)[: 50 * count])


def test_workers_start_lazily_and_do_not_hold_up_exit():
    code = """
        import os, numpy as np
        count = lambda: len(os.listdir("/proc/self/task"))
        before = count()
        import fastdl
        fastdl.set_num_threads(3)
        fastdl.Adam(np.ones(1000)).step(np.ones(1000))
        small = count()
        fastdl.Adam(np.ones(10**6)).step(np.ones(10**6))
        print(small - before, count() - before >= 2)
    """
    if not os.path.exists("/proc/self/task"):
        pytest.skip("counts threads through /proc")
    assert run_python(code).stdout.split() == ["0", "True"]


@pytest.mark.measures_memory
def test_kernels_run_on_a_thread_with_the_smallest_stack():
    code = """
        import os, threading, numpy as np, fastdl
        x = np.ones((50, 50))
        threading.stack_size(max(64 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
        def work():
            fastdl.SGD(x, 1).step(x.copy().T)
            print(fastdl.batchnorm_forward(x)[0].max())
        threading.Thread(target=work).start()
    """
    assert run_python(code).stdout == "0.0\n"
