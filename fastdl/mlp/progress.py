"""The progress bar of `MLP.fit`."""

import sys


class ProgressBar:
    """Counts the rows that a fit has trained on.

    A hidden bar makes no `tqdm`. Even a disabled one starts a thread and has a finalizer, and
    Python drops an exception that a signal handler raises inside a finalizer, as Ctrl-C's does.

    Args:
        show: None shows the bar only on a terminal.
    """

    def __init__(self, rows: int, show: bool | None) -> None:
        self._bar = None
        if _is_terminal(sys.stderr) if show is None else show:
            from tqdm import tqdm  # It would slow the import of fastdl.

            self._bar = tqdm(total=rows, unit="row", unit_scale=True)

    def update(self, rows: int) -> None:
        if self._bar is not None:
            self._bar.update(rows)

    def describe(self, text: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)

    def close(self) -> None:
        """Also runs the finalizer, so call it while signal handlers are postponed."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_terminal(stream: object) -> bool:
    isatty = getattr(stream, "isatty", None)
    return bool(isatty and isatty())
