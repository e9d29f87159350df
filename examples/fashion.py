"""What the Fashion-MNIST examples share: the command line, the data and the figure.

Fashion-MNIST is by Xiao, Rasul and Vollgraf of Zalando Research. Debian's package
`dataset-fashion-mnist` installs it in /usr/share/datasets/fashion-mnist.
"""

import argparse
import gzip
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

Split = tuple[NDArray[np.float32], NDArray[np.uint8]]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's four .gz files")
    parser.add_argument("--output", type=Path, default=".", help="the folder to write into")
    return parser.parse_args()


def load() -> tuple[Split, Split]:
    """The training and test sets, one image per row, with pixels from 0 to 1."""

    def read(name: str, header_bytes: int) -> NDArray[np.uint8]:
        with gzip.open(arguments().data / f"{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header_bytes)

    def split(name: str) -> Split:
        images = read(f"{name}-images-idx3", 16).reshape(-1, 784)
        return images / np.float32(255), read(f"{name}-labels-idx1", 8)

    return split("train"), split("t10k")


def panels(*titles: str) -> list[Any]:
    figure = Figure((4.8 * len(titles), 3.4), layout="constrained")
    return [figure.add_subplot(1, len(titles), k, title=title) for k, title in enumerate(titles, 1)]


def plot_accuracy(axes: Any, label: str, net: Any, by_updates: bool = False) -> None:
    """Plots and prints a network's accuracy on its validation data."""
    history = net.history
    print(f"{label}: {history.validation_accuracy[-1]:.2%} after {history.steps[-1]} updates")
    across = history.steps if by_updates else range(1, len(history.steps) + 1)
    axes.plot(across, history.validation_accuracy, ".-", label=label)
    axes.set(xlabel="updates" if by_updates else "epoch", ylabel="test accuracy")
    axes.locator_params(axis="x", integer=True)
    axes.legend(fontsize="small")


def save(axes: Any) -> None:
    path = arguments().output / Path(sys.argv[0]).with_suffix(".png").name
    axes.figure.savefig(path, dpi=90)
    print(f"wrote {path}")
