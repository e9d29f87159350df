"""Takes the measurements that have no peer, such as memory and accuracy, and saves them."""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import traceback

from bench.data.probes import memory_map
from bench.harness import results
from bench.harness.process import CHECKOUT, Process
from bench.mlp.probes import concurrent_fits, products
from bench.norm.probes import accuracy, memory
from bench.threads.probes import contention

_TIMED_IMPORT = """
import sys
sys.dont_write_bytecode = False  # An installed package has its bytecode.
import time, numpy
start = time.perf_counter()
import fastdl
print(time.perf_counter() - start)
"""


def import_time() -> str:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-X", f"pycache_prefix={cache}", "-c", _TIMED_IMPORT]
        times = [float(subprocess.check_output(command, cwd=CHECKOUT)) for _ in range(15)]
    return f"`import fastdl` adds {statistics.median(times) * 1e3:.0f} ms to NumPy's own import."


# Each returns the Markdown for the generated block of its name.
PROBES = {
    probe.__name__: probe
    for probe in (accuracy, concurrent_fits, contention, import_time, memory, memory_map, products)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.probes", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help=f"a regular expression for {', '.join(PROBES)}"
    )
    pattern = parser.parse_args().pattern
    names = [name for name in PROBES if re.search(pattern, name)]
    if not names:
        parser.error(f"no probe matches {pattern!r}")
    failed = []
    for name in names:
        try:
            with contextlib.closing(Process()) as process:
                text = process.run(PROBES[name])
        except Exception:  # It is reported, and the other probes still run.
            traceback.print_exc()
            failed.append(name)
            text = None
        else:
            print(text, end="\n\n")
        results.replace_entry(results.DOCS_PROBES, name, text)
    if failed:
        sys.exit(f"These probes failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
