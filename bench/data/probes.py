"""How an epoch of mini-batches scales to large data sets."""

import tempfile
import timeit
import tracemalloc

import numpy as np

import fastdl
from bench.data.contenders import consume
from bench.harness.markdown import table
from bench.harness.results import Result

SCALED_EPOCHS = [
    "epoch of 60,000x784, batch 128",
    "epoch of 600,000x784, batch 128",
    "epoch of 2,000,000x16, batch 256",
    "epoch of 20,000,000x16, batch 256",
]


def time_per_row(results: list[Result]) -> str:
    rows = []
    for name in SCALED_EPOCHS:
        for result in results:
            if result.workload.name == name and "fastdl" in result.seconds:
                seconds = result.seconds["fastdl"] / result.workload.spec["shape"][0]
                rows.append([name, f"{seconds * 1e9:.1f}"])
    return table(["two data sets, each at two sizes", "ns per row"], rows)


def memory_map() -> str:
    count, width = 1_500_000, 784
    with tempfile.NamedTemporaryFile() as file:
        X = np.memmap(file, np.float32, "w+", shape=(count, width))
        X[...] = np.arange(count, dtype=np.float32)[:, None]
        X.flush()
        times_seen = np.zeros(count, np.uint8)
        batches = fastdl.Batches(X, batch_size=128, seed=0)
        tracemalloc.start()
        for batch in batches:
            times_seen[batch[:, -1].astype(int)] += 1
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        seconds = timeit.timeit(lambda: consume(batches), number=1)
    return (
        f"An epoch over a memory map of {count:,} rows of {width} ({X.nbytes / 2**30:.1f} GiB, "
        f"in the page cache) delivered {(times_seen == 1).sum():,} rows exactly once, at "
        f"{seconds / count * 1e9:.0f} ns per row. It allocated at most {peak / 1e6:.1f} MB, of "
        f"which the order of the rows took {count * 8e-6:.1f} MB."
    )
