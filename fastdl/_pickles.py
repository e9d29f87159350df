"""Keeps pickles loadable when code moves between modules.

A pickle names each class and function by its module. New pickles name only public paths, which
do not change. Pickles from release 0.1.0 name that release's internal modules.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Iterable
from types import ModuleType

# What release 0.1.0 pickled under each module that no longer exists, and where it is now.
_MOVED = {
    "fastdl._kernels": [],
    "fastdl._kernels.batchnorm": ["fastdl:Saved"],
    "fastdl._kernels.epoch": ["fastdl.data._epoch:Dataset"],
    "fastdl._kernels.gather": ["fastdl:take"],
    "fastdl._optimizer": ["fastdl:Optimizer"],
    "fastdl.batches": ["fastdl:Batches"],
    "fastdl.batchnorm": [
        "fastdl:batchnorm_backward",
        "fastdl:batchnorm_forward",
        "fastdl:batchnorm_inference",
    ],
    "fastdl.batchnorm_layer": ["fastdl:BatchNorm"],
    "fastdl.ema": ["fastdl:EMA"],
    "fastdl.folding": ["fastdl:fold_batchnorm"],
    "fastdl.mlp.descent": ["fastdl:DivergenceError"],
    "fastdl.runtime": [
        "fastdl:clear_output_cache",
        "fastdl:get_num_threads",
        "fastdl:set_num_threads",
        "fastdl:set_output_cache",
        "fastdl:show_config",
    ],
    "fastdl.shuffling": ["fastdl:permutation", "fastdl:shuffle"],
    "fastdl.standardizer": ["fastdl:Standardizer"],
    "fastdl.updates": [
        "fastdl:adam_update",
        "fastdl:momentum_update",
        "fastdl:rmsprop_update",
        "fastdl:sgd_update",
    ],
}


def register_moved_names() -> None:
    """Adds a stand-in for each old module to `sys.modules`, where `pickle` looks for it."""
    for old_module, new_paths in _MOVED.items():
        stand_in = sys.modules[old_module] = ModuleType(old_module)
        for path in new_paths:
            setattr(stand_in, path.partition(":")[2], pkgutil.resolve_name(path))


def publish(package: str, names: Iterable[str]) -> None:
    """Makes pickles name a package's classes and functions by that package."""
    for name in names:
        value = getattr(sys.modules[package], name)
        if callable(value):
            with contextlib.suppress(TypeError):  # A compiled class cannot be changed.
                value.__module__ = package
