"""Stores states in one file that NumPy can read, without pickle.

docs/saving.md specifies the file format.
"""

import os
from typing import Any

from fastdl.storage.archive import read_state, write_state
from fastdl.storage.restore import restore_into

__all__ = ["load", "save"]


def save(path: str | os.PathLike[str], state: object) -> None:
    """Writes a state to a file, which holds either its old or its new content at every moment.

    Args:
        path: The file to write. No suffix is added.
        state: Any nesting of dicts (with string or integer keys), lists and tuples that holds
            arrays, strings, numbers and None.

    Raises:
        TypeError: `load` could not return some part of the state equal. Nothing was written.

    Examples:
        >>> path = folder / "checkpoint.npz"
        >>> fastdl.save(path, {"W": np.ones(2), "epoch": 3})
        >>> fastdl.load(path)
        {'W': array([1., 1.]), 'epoch': 3}
    """
    write_state(path, state)


def load(path: str | os.PathLike[str], *, into: Any = None) -> Any:
    """Reads what `save` wrote. It runs no code from the file.

    Args:
        path: The file to read.
        into: Where to put the saved values, nested like the saved state. Each array in it is
            overwritten in place, each object with a `load_state_dict` method is given its saved
            state, and other items of its dicts and lists are replaced. A dict may leave out
            saved entries, except those that hold only arrays. If `load` raises, nothing in
            `into` has changed.

    Returns:
        The whole saved state, in new containers and arrays.

    Raises:
        ValueError: The file is damaged, was not written by `save`, needs a newer fastdl, or has
            other keys or shapes than `into`.
        TypeError: Something in `into` cannot hold the value that was saved for it.

    Examples:
        >>> path, W = folder / "checkpoint.npz", np.zeros(2)
        >>> fastdl.save(path, {"W": np.ones(2), "epoch": 3})
        >>> fastdl.load(path, into={"W": W})["epoch"]
        3
        >>> W
        array([1., 1.])
    """
    state = read_state(path)
    if into is not None:
        restore_into(into, state)
    return state
