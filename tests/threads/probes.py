"""What Linux shows of this process's threads. The tests' subprocesses import this module."""

import os
import time
from pathlib import Path


def thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}


def worker_ids():
    """The threads of fastdl's pool."""
    names = {tid: Path(f"/proc/self/task/{tid}/comm").read_text() for tid in thread_ids()}
    return [tid for tid, name in names.items() if name == "fastdl\n"]


def worker_cpus():
    """The CPUs that the pool's workers may run on, once they have helped with a few more jobs."""
    import numpy as np

    import fastdl
    from fastdl._core import runtime

    values = np.ones(10**6)
    optimizer = fastdl.SGD(values.copy(), 0.1)
    deadline = time.monotonic() + 120
    for _ in range(2):
        time.sleep(0.01)  # The pool looks for a new affinity mask at most once a millisecond.
        before = runtime.helped_chunks()
        while runtime.helped_chunks() == before:
            assert time.monotonic() < deadline, "no worker helped"
            optimizer.step(values)
    return set().union(*map(os.sched_getaffinity, worker_ids()))
