"""The environment of every benchmark process, and a description of the machine.

`python -m bench.harness.environment ARGUMENTS` runs `python ARGUMENTS` in that environment.
"""

import importlib.metadata
import os
import sys

PACKAGES = [
    *("numpy", "torch", "transformers", "deepspeed", "jax", "optax"),
    *("onnxruntime", "numba", "scikit-learn"),
]
_LARGER_THAN_ANY_ARRAY = str(2**36)


def configure_child_processes() -> None:
    """Sets the variables that libraries read as they load. Only later processes see the effect."""
    # glibc would return large blocks to the system, and each call would pay to fault them in.
    os.environ["MALLOC_TRIM_THRESHOLD_"] = _LARGER_THAN_ANY_ARRAY
    os.environ["MALLOC_MMAP_THRESHOLD_"] = _LARGER_THAN_ANY_ARRAY
    # These stop OpenBLAS from choosing the best kernels for the CPU.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    # DeepSpeed compiles its kernel with the ninja that is installed beside this Python.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def describe() -> str:
    """The CPU, the kernels that this process chose for it, and the versions of the libraries."""
    import cpuinfo
    import threadpoolctl

    import fastdl
    from fastdl._core import runtime

    cpu = cpuinfo.get_cpu_info()
    blas = ", ".join(
        f"{each['internal_api']} {each['version']} with {each.get('architecture', 'its')} kernels"
        for each in threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    )
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    return (
        f"{cpu.get('brand_raw')} (family {cpu.get('family')}), {runtime.get_isa()}, "
        f"{fastdl.get_num_threads()} threads. NumPy's BLAS is {blas or 'unknown'}. "
        f"Versions: {versions}."
    )


if __name__ == "__main__":
    configure_child_processes()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
