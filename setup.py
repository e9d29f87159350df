"""Builds the Cython drivers, and the C loops once per instruction set and precision."""

import os
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path
from typing import NamedTuple

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class System(NamedTuple):
    source: str  # The file that implements src_c/platform/os.h.
    libraries: list[str]  # What that file needs to be linked with.
    flags: list[str]  # For both the compiler and the linker.


# The operating systems, by `os.name`.
SYSTEMS = {
    "posix": System("src_c/platform/os_posix.c", libraries=["dl"], flags=["-pthread"]),
}

# The instruction sets of each CPU architecture. src_c/core/dispatch.c lists the same ones.
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
ISA_FLAGS = {
    "x86_64": {"sse2": [], "avx2": AVX2, "avx512": [*AVX512, "-mprefer-vector-width=512"]},
    "aarch64": {"neon": []},
    "arm64": {"neon": []},
}

if os.name not in SYSTEMS:
    raise SystemExit(f"fastdl builds on {', '.join(SYSTEMS)} systems, not on {os.name}")
SYSTEM = SYSTEMS[os.name]

FLAGS = [
    "-O3",
    "-g0",
    # The compiler must not fuse a multiply and an add, or results would differ from NumPy's.
    "-ffp-contract=off",
    # These two let square roots and conditionals vectorize. Neither changes a value.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    *SYSTEM.flags,
]

# The one module that links the pool and the loops. The others reach them through it.
RUNTIME = "fastdl._core.runtime"
# By module, the C files that are compiled only once, for the baseline instruction set.
C_SOURCES = {
    RUNTIME: [
        "src_c/core/dispatch.c",
        "src_c/platform/cpu_features.c",
        SYSTEM.source,
        *sorted(glob("src_c/threads/*.c")),
    ],
    "fastdl.dense._chain": ["src_c/dense/chain.c", "src_c/dense/update.c", "src_c/dense/predict.c"],
}


class LoopVariant(NamedTuple):
    """One compilation of a file of loops."""

    source: str
    table_type: str
    isa: str
    isa_flags: list[str]
    bits: int


def loop_variants() -> list[LoopVariant]:
    """Each file of FDL_LOOP_FILES in loops.h, for each instruction set and precision."""
    machine = sysconfig.get_platform().rpartition("-")[2]
    if machine not in ISA_FLAGS:
        raise SystemExit(f"fastdl builds for {', '.join(ISA_FLAGS)}, not for {machine}")
    header = Path("src_c/core/loops.h").read_text()
    files = re.findall(r'(TYPED|UNTYPED)\(isa, (\w+), "(.+)"\)', header)
    return [
        LoopVariant(f"src_c/{source}", table_type, isa, flags, bits)
        for kind, table_type, source in files
        for bits in ((32, 64) if kind == "TYPED" else (32,))
        for isa, flags in ISA_FLAGS[machine].items()
    ]


class BuildWithLoops(build_ext):
    def build_extensions(self) -> None:
        runtime = next(module for module in self.extensions if module.name == RUNTIME)
        self.parallel = self.parallel or os.cpu_count()
        with ThreadPoolExecutor(self.parallel) as compilers:
            runtime.extra_objects = list(compilers.map(self.compile_loops, loop_variants()))
        super().build_extensions()

    def compile_loops(self, variant: LoopVariant) -> str:
        suffix = f"{variant.isa}_{variant.bits}"
        (object_file,) = self.compiler.compile(
            [variant.source],
            output_dir=os.path.join(self.build_temp, suffix),
            macros=[
                ("FDL_TABLE", f"{variant.table_type}_{suffix}"),
                ("FDL_REAL_BITS", str(variant.bits)),
            ],
            include_dirs=["src_c"],
            extra_postargs=FLAGS + variant.isa_flags,
        )
        return object_file


def extension(source: Path) -> Extension:
    name = ".".join(source.with_suffix("").parts)
    is_runtime = name == RUNTIME
    return Extension(
        name,
        [str(source), *C_SOURCES.get(name, [])],
        depends=sorted(glob("src_c/*/*.[ch]" if is_runtime else "src_c/*/*.h")),
        include_dirs=["src_c", np.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION"),
            ("NPY_TARGET_VERSION", "NPY_1_23_API_VERSION"),
        ],
        libraries=["m", *(SYSTEM.libraries if is_runtime else [])],
        extra_compile_args=FLAGS,
        extra_link_args=SYSTEM.flags,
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
