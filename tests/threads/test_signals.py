import signal

from tests.threads.openmp import needs_two_cpus, run_with_probes

pytestmark = needs_two_cpus


def test_workers_block_signals_from_outside_but_not_their_own_faults():
    code = """
        import re, fastdl
        from tests.threads.probes import worker_cpus, worker_ids
        fastdl.set_num_threads(2)
        worker_cpus()
        with open(f"/proc/self/task/{worker_ids()[0]}/status") as status:
            print(re.search(r"SigBlk:\\s*(\\w+)", status.read())[1])
    """
    mask = int(run_with_probes(code).stdout, 16)
    blocked = {number for number in signal.Signals if mask >> (number - 1) & 1}
    assert blocked >= {signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1}
    assert not blocked & {signal.SIGBUS, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL}


def test_faulthandler_reports_a_truncated_memory_map_that_a_worker_reads(tmp_path):
    # The missing half is the worker's share, which it reaches while the caller does the first half.
    code = f"""
        import faulthandler, os, resource, numpy as np, fastdl
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        fastdl.set_num_threads(2)
        gradient = np.memmap({str(tmp_path / "gradient")!r}, np.float32, "w+", shape=1 << 24)
        os.truncate(gradient.filename, gradient.nbytes * 5 // 8)
        fastdl.SGD(np.zeros(gradient.shape, np.float32), 0.1).step(gradient)
    """
    for _ in range(20):
        result = run_with_probes(code, check=False)
        assert result.returncode == -signal.SIGBUS
        assert "Fatal Python error: Bus error" in result.stderr
        if "Current thread" not in result.stderr:  # The fault was not in a thread of Python's.
            return
    raise AssertionError("the caller always reached the missing pages before the worker")
