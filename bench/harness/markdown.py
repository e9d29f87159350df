"""Markdown tables, padded so that they read well on a terminal too."""

from collections.abc import Iterable


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """Leaves out empty columns. The first column is aligned left, and the others right."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = []
    for index, (title, *cells) in enumerate(columns):
        width = max(3, len(title), *map(len, cells))
        pad = str.rjust if index else str.ljust
        rule = "-" * (width - 1) + (":" if index else "-")
        padded.append([pad(cell, width) for cell in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def _three_digits(value: float) -> str:
    decimals = 2 if value < 10 else 1 if value < 100 else 0
    return f"{value:,.{decimals}f}"


def microseconds(seconds: float | None) -> str:
    return "" if seconds is None else _three_digits(seconds * 1e6)


def duration(seconds: float) -> str:
    """A time with the unit that suits it."""
    if seconds < 1e-3:
        return f"{_three_digits(seconds * 1e6)} µs"
    if seconds < 1:
        return f"{_three_digits(seconds * 1e3)} ms"
    return f"{_three_digits(seconds)} s"


def times_faster(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"
