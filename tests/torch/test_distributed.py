"""Runs examples/distributed.py with torchrun, on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.checks import ROOT


def train(path, ranks, steps, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [ROOT / "examples" / "distributed.py", path, f"--steps={steps}", *options]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, *script]
    subprocess.run(command, env=os.environ | loopback, check=True, timeout=300)
    return torch.load(path)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone") / "checkpoint.pt", 1, 40)


@pytest.mark.parametrize("options", [[], ["--zero"]], ids=["DDP", "ZeRO"])
def test_two_ranks_with_a_restart_equal_one_process(options, one_process, tmp_path):
    assert train(tmp_path / "checkpoint.pt", 2, 11, *options)["batches"]["position"] == 11 * 64
    resumed = train(tmp_path / "checkpoint.pt", 2, 40, *options)
    assert resumed["batches"] == one_process["batches"] | {"batch_size": 32}
    torch.testing.assert_close(resumed["model"], one_process["model"], rtol=0, atol=1e-5)
