"""Lets signal handlers and other threads see a model between two steps, and never inside one."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from fastdl._core.signals import python_handlers, replace_python_handler

Handler = Callable[[int, FrameType | None], object]


class SafePoints:
    """The training thread runs inside `training()`, and calls `pause` between steps.

    Code that copies the model runs inside `reading()`. In another thread, it waits for the next
    pause. In a signal handler it need not wait, because handlers are postponed until a pause.
    """

    def __init__(self) -> None:
        self._model_lock = threading.RLock()
        # Python's locks are not fair. A waiting reader holds this one, so that the trainer cannot
        # take the model's lock straight back.
        self._next_in_line = threading.RLock()
        self._reader_is_waiting = False
        self._training_thread: int | None = None
        self._signals = _PostponedSignals()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        if self._training_thread == threading.get_ident():
            raise RuntimeError(
                "a model cannot be saved or copied in the middle of a training step, as from a "
                "schedule or an optimizer; do it from a callback, a signal handler or a thread"
            )
        with self._next_in_line:
            self._reader_is_waiting = True
            with self._model_lock:
                yield

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        try:
            self._begin_training()
            yield
        finally:
            self._end_training()

    def pause(self) -> None:
        """Lets waiting readers and signal handlers run. It raises whatever a handler raises."""
        if self._reader_is_waiting or self._signals.pending:
            self._end_training()
            self._begin_training()

    def _begin_training(self) -> None:
        self._signals.postpone()
        with self._next_in_line:
            self._model_lock.acquire()
            self._reader_is_waiting = False
        self._training_thread = threading.get_ident()

    def _end_training(self) -> None:
        """A second call does nothing, as is needed after a handler has raised in `pause`."""
        if self._training_thread is not None:
            self._training_thread = None
            self._model_lock.release()
        self._signals.deliver()


class _PostponedSignals:
    """Between `postpone` and `deliver`, Python's signal handlers are queued and not called."""

    def __init__(self) -> None:
        self.pending: list[Callable[[], object]] = []
        self._postponing = False
        self._replaced: dict[int, tuple[Handler, Handler]] = {}

    def postpone(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers run in the main thread, where they are ordinary readers.
        self._postponing = True
        for number, handler in python_handlers().items():
            stand_in = functools.partial(self._on_signal, handler)
            self._replaced[number] = handler, stand_in
            replace_python_handler(number, stand_in)

    def deliver(self) -> None:
        """Puts the handlers back, and calls every queued one, even if an earlier one raises."""
        if not self._postponing:
            return
        # An ExitStack runs its callbacks in reverse order. Until it starts, no handler can raise.
        with contextlib.ExitStack() as actions:
            actions.callback(self._call_pending)
            while self._replaced:
                number, (handler, stand_in) = self._replaced.popitem()
                if signal.getsignal(number) is stand_in:  # Or else the user has set a new one.
                    actions.callback(replace_python_handler, number, handler)
            self._postponing = False

    def _on_signal(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._postponing:
            self.pending.append(functools.partial(handler, number, frame))
        else:
            handler(number, frame)

    def _call_pending(self) -> None:
        calls, self.pending = self.pending, []
        with contextlib.ExitStack() as actions:
            for call in reversed(calls):
                actions.callback(call)
