"""A child process that runs functions on request, and is suspended in between."""

import contextlib
import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import Any

import psutil

from bench.harness.environment import configure_child_processes

CHECKOUT = Path(__file__).resolve().parents[2]
# Long enough to compile the largest model.
TIMEOUT_SECONDS = 900


def _import_fastdl_from(checkout: Path) -> int:
    """Runs first in the child, and returns its process id."""
    sys.path.insert(0, str(checkout))
    found = Path(importlib.import_module("fastdl").__path__[0]).resolve()
    if found.parent != checkout:
        raise ImportError(f"{checkout} is not a checkout of fastdl; {found} was imported instead")
    return os.getpid()


class Process:
    """One library's process. Left running, its idle threads would spin and slow the others.

    It starts at the first request, and again after a crash.

    Args:
        checkout: The built checkout whose fastdl it imports. The benchmarks are always this one's.
    """

    def __init__(self, checkout: Path = CHECKOUT) -> None:
        self._checkout = checkout.resolve()
        self._executor: futures.ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        executor = self._executor or self._start()
        self._signal(self._child.resume)
        try:
            return executor.submit(function, *arguments).result(TIMEOUT_SECONDS)
        except (futures.BrokenExecutor, futures.TimeoutError, KeyboardInterrupt):
            self._signal(self._child.kill)
            self.close()
            raise
        finally:
            self._signal(self._child.suspend)

    def close(self) -> None:
        if self._executor is not None:
            self._signal(self._child.resume)
            self._executor.shutdown()
            self._executor = None

    def _start(self) -> futures.ProcessPoolExecutor:
        configure_child_processes()
        executor = futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._child = psutil.Process(executor.submit(_import_fastdl_from, self._checkout).result())
        self._executor = executor
        return executor

    @staticmethod
    def _signal(send: Callable[[], None]) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            send()
