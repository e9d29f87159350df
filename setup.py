"""Builds the Cython drivers, and the C loops once per instruction set and precision."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
ISA_FLAGS = {
    "x86_64": {"sse2": [], "avx2": AVX2, "avx512": [*AVX512, "-mprefer-vector-width=512"]},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}
# Each file of inner loops, and the precisions that it is compiled for.
LOOPS = {
    "data/gather": (32,),
    "dense/activations": (32, 64),
    "init/draw": (32, 64),
    "norm/batchnorm": (32, 64),
    "norm/feature_math": (32, 64),
    "optim/optim": (32, 64),
    "core/tile": (32, 64),
}
# No contraction into FMA: results equal NumPy's bit for bit. Without errno and traps, square roots
# and conditionals vectorize; neither changes a value.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"]

# The one module that links the pool and the loops; the others reach them through it.
RUNTIME = "fastdl._core.runtime"
RUNTIME_SOURCES = ["src_c/core/dispatch.c", *glob("src_c/platform/*.c"), *glob("src_c/threads/*.c")]


class BuildWithLoops(build_ext):
    def build_extensions(self) -> None:
        machine = sysconfig.get_platform().rpartition("-")[2]
        if machine not in ISA_FLAGS:
            raise SystemExit(f"fastdl builds for {', '.join(ISA_FLAGS)}, not for {machine}")
        variants = [
            (name, f"{isa}_{bits}", [*flags, f"-DFDL_REAL_BITS={bits}"])
            for name, precisions in LOOPS.items()
            for bits in precisions
            for isa, flags in ISA_FLAGS[machine].items()
        ]
        runtime = next(module for module in self.extensions if module.name == RUNTIME)
        self.parallel = self.parallel or os.cpu_count()
        with ThreadPoolExecutor(self.parallel) as compilers:
            runtime.extra_objects = list(compilers.map(lambda v: self.compile_loops(*v), variants))
        super().build_extensions()

    def compile_loops(self, name: str, variant: str, flags: list[str]) -> str:
        (compiled,) = self.compiler.compile(
            [f"src_c/{name}.c"],
            output_dir=os.path.join(self.build_temp, variant),
            macros=[("FDL_TABLE", f"fdl_{Path(name).name}_{variant}")],
            include_dirs=["src_c"],
            extra_postargs=FLAGS + flags,
        )
        return compiled


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    owns_runtime = name == RUNTIME
    return Extension(
        name,
        [str(source), *(RUNTIME_SOURCES if owns_runtime else [])],
        depends=sorted(glob("src_c/**/*.[ch]" if owns_runtime else "src_c/**/*.h", recursive=True)),
        include_dirs=["src_c", np.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_23_API_VERSION"),
        ],
        libraries=["m", "dl"] if owns_runtime else ["m"],
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
    )


setup(
    cmdclass={"build_ext": BuildWithLoops},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("fastdl").rglob("*.pyx"))],
        build_dir="build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "cdivision": True,
        },
    ),
)
