import shutil
from pathlib import Path

import numpy as np
import pytest

import fastdl
from fastdl._core import cpus, outputs, runtime
from tests.checks import run_python

SHOW = "import fastdl; fastdl.show_config()"


def test_the_widest_instruction_set_is_the_default():
    assert f"instruction set: {runtime.supported_isas()[-1]} " in run_python(SHOW).stdout


def test_the_environment_chooses_the_instruction_set(isa):
    assert f"instruction set: {isa} " in run_python(SHOW, FASTDL_ISA=isa.upper()).stdout


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, cpus.usable_cpus()),
        ({"OMP_NUM_THREADS": "1,4"}, 1),
        ({"OMP_NUM_THREADS": "9999"}, cpus.usable_cpus()),
        ({"OMP_NUM_THREADS": "9" * 5000}, cpus.usable_cpus()),
        ({"OMP_NUM_THREADS": "-1,\N{SUPERSCRIPT TWO},\udcff"}, cpus.usable_cpus()),
        ({"OMP_NUM_THREADS": "0", "FASTDL_NUM_THREADS": " ", "FASTDL_ISA": ""}, cpus.usable_cpus()),
        ({"OMP_NUM_THREADS": "1", "FASTDL_NUM_THREADS": "3"}, 3),
    ],
)
def test_the_environment_chooses_the_threads(environment, count):
    assert f"threads: {count} " in run_python(SHOW, **environment).stdout


@pytest.mark.parametrize("name", ["FASTDL_ISA", "FASTDL_NUM_THREADS"])
def test_a_bad_variable_is_named(name):
    assert f"ValueError: {name}" in run_python(SHOW, check=False, **{name: "many"}).stderr


def test_thread_counts_are_checked():
    fastdl.set_num_threads(10**9)
    for count in (0, -1, 1.5, None):
        with pytest.raises((TypeError, ValueError), match="n must"):
            fastdl.set_num_threads(count)
    assert fastdl.get_num_threads() == 256


@pytest.mark.parametrize(
    ("membership", "files", "count"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/a", {"a/cpu.max": "5000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        (
            "4:cpu,cpuacct:/host/box",
            {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
        # Contents that make no sense set no quota, and do not hide a quota that does.
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "0"}, 64),
        ("0::/a", {"a/cpu.max": "100000 0", "cpu.max": "400 100"}, 4),
        ("0::/", {"cpu.max": "0 100000"}, 64),
        ("0::/", {"cpu.max": "100000 max"}, 64),
        ("0::/", {"cpu.max": "100000 -1"}, 64),
        ("0::/", {"cpu.max": "\N{SUPERSCRIPT TWO} 1"}, 64),
        ("0::/", {"cpu.max": "9" * 5000 + " 1"}, 64),
        ("0::/", {"cpu.max": ""}, 64),
        ("0::/", {"cpu.max/is_a_folder": ""}, 64),
        ("\nno colons\n1:cpu\n0::/a\0b", {"cpu.max": "200 100"}, 2),
        ("0::/a:b\fc", {"a:b\fc/cpu.max": "200 100"}, 2),
    ],
)
def test_a_cgroup_quota_on_a_host_of_64(membership, files, count, tmp_path, monkeypatch):
    for name, text in {"membership": f"7:memory:/x\n{membership}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", encoding="utf-8")
    quotas = list(cpus.cgroup_quotas(str(tmp_path / "membership"), str(tmp_path)))
    monkeypatch.setattr(cpus, "cgroup_quotas", lambda: quotas)
    monkeypatch.setattr(runtime, "count_allowed_cpus", lambda: 64)
    assert cpus.usable_cpus() == count


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    source = Path(fastdl.__file__).parent
    shutil.copytree(source, tmp_path / "fastdl", ignore=shutil.ignore_patterns("*.so"))
    assert "make build" in run_python(SHOW, check=False, PYTHONPATH=str(tmp_path)).stderr


def test_import_loads_nothing_heavier_than_numpy():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import fastdl
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*(name for name in added - sys.stdlib_module_names if "cython" not in name))
    """
    assert run_python(code).stdout.split() == ["fastdl"]


class TestOutputCache:
    X = np.arange(2**18, dtype=np.float32).reshape(-1, 64)

    @pytest.fixture(autouse=True)
    def _fresh(self):
        _, limit = outputs.usage()
        fastdl.clear_output_cache()
        yield
        fastdl.set_output_cache(limit)

    def output(self):
        return fastdl.shuffle(self.X, seed=0)

    def test_a_freed_output_is_reused_and_a_live_one_is_not(self):
        first = self.output()
        address, corner = first.ctypes.data, first[:1, :1]
        del first
        second = self.output()
        assert second.ctypes.data != address
        del corner
        assert self.output().ctypes.data == address

    def test_it_is_bounded_and_can_be_emptied(self):
        fastdl.set_output_cache(3 * self.X.nbytes)
        kept = [self.output() for _ in range(9)]
        del kept
        assert 2 * self.X.nbytes <= outputs.usage()[0] <= 3 * self.X.nbytes
        fastdl.clear_output_cache()
        assert outputs.usage()[0] == 0

    def test_it_can_be_turned_off(self):
        self.output()
        fastdl.set_output_cache(0)
        self.output()
        assert outputs.usage()[0] == 0

    def test_other_arrays_stay_out_of_it(self):
        kept = self.output()
        fastdl.clear_output_cache()
        kept.copy()
        assert outputs.usage()[0] == 0

    def test_outputs_are_ordinary_arrays(self):
        output, expected = self.output(), self.output().ravel()
        assert output.flags.owndata
        output.resize(2 * expected.size, refcheck=False)
        assert np.array_equal(output, np.concatenate([expected, 0 * expected]))
