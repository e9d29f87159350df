"""Lets Ctrl-C stop training between two steps, and never inside one."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function to call wherever it is safe to stop. The end is such a place too."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    pending: list[FrameType | None] = []

    def deliver() -> None:
        if pending:
            handler(signal.SIGINT, pending.pop())

    signal.signal(signal.SIGINT, lambda _, frame: pending.append(frame))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
    deliver()
