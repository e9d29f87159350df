"""The choice of instruction sets, from what an x86 CPU answers to `cpuid` and `xgetbv`."""

import platform
import re
from pathlib import Path

import pytest

from fastdl._core import runtime

pytestmark = pytest.mark.skipif("sse2" not in runtime.supported_isas(), reason="for x86-64")

SSE2 = ["sse2"]
AVX2 = [*SSE2, "avx2"]
AVX512 = [*AVX2, "avx512"]

# Each bit that matters, as Intel's manual numbers it, and what remains when it alone is clear.
BITS = {
    "FMA": ("leaf1_ecx", 12, SSE2),
    "OSXSAVE": ("leaf1_ecx", 27, SSE2),
    "AVX": ("leaf1_ecx", 28, SSE2),
    "AVX2": ("leaf7_ebx", 5, SSE2),
    "AVX512F": ("leaf7_ebx", 16, AVX2),
    "AVX512DQ": ("leaf7_ebx", 17, AVX2),
    "AVX512BW": ("leaf7_ebx", 30, AVX2),
    "AVX512VL": ("leaf7_ebx", 31, AVX2),
    "XMM saved": ("xcr0", 1, SSE2),
    "YMM saved": ("xcr0", 2, SSE2),
    "masks saved": ("xcr0", 5, AVX2),
    "upper ZMM halves saved": ("xcr0", 6, AVX2),
    "ZMM16 to ZMM31 saved": ("xcr0", 7, AVX2),
}
REGISTERS = ("leaf1_ecx", "leaf7_ebx", "xcr0")


@pytest.mark.parametrize("missing", BITS)
def test_each_bit_is_needed(missing):
    register, bit, expected = BITS[missing]
    answers = dict.fromkeys(REGISTERS, 0xFFFFFFFF)
    answers[register] -= 1 << bit
    assert runtime.isas_of_x86_cpu(**answers) == expected


def test_no_other_bit_is_needed():
    answers = dict.fromkeys(REGISTERS, 0)
    assert runtime.isas_of_x86_cpu(**answers) == SSE2
    for register, bit, _ in BITS.values():
        answers[register] |= 1 << bit
    assert runtime.isas_of_x86_cpu(**answers) == AVX512


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
def test_this_cpu_agrees_with_the_kernel():
    flags = set(re.search(r"flags\s*:(.*)", Path("/proc/cpuinfo").read_text())[1].split())
    isas = runtime.supported_isas()
    assert ("avx2" in isas) == (flags >= {"avx2", "fma"})
    assert ("avx512" in isas) == (flags >= {"avx512f", "avx512dq", "avx512bw", "avx512vl"})
