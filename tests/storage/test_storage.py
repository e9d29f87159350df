import io
import json
import os
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fastdl
from tests.checks import assert_same_bits, peak_allocation, run_python

EVERYTHING = {
    "arrays": [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.arange(9, dtype=">i2")[::2],
        np.array(["é", "007"]),
        np.zeros((0, 3)),
        np.array(2.5),
        np.array([(1, 2.0)], [("a", "u1"), ("b", "f8")]),
    ],
    "numbers": (True, -1, 0.1, -(2**200), 7**9000, float("inf"), float("nan"), 1 + 2j),
    "scalars": [np.float32(0.1), np.float64(0.1), np.int8(3), np.str_("x")],
    "text": ["", "1e5", "null", "日本\x00\ud800"],
    1: np.ones(1),
    "1": np.zeros(1),
    "../a/b": {"tuple": np.ones(2), "dict": None, 2**80: ((), [], {})},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def test_everything_comes_back(path):
    fastdl.save(path, EVERYTHING)
    assert_same_bits(fastdl.load(path), EVERYTHING)
    assert os.listdir(path.parent) == ["checkpoint"]


def test_numpy_reads_it(path):
    fastdl.save(str(path), {"layer": [{"W": np.eye(2)}]})
    with np.load(path, allow_pickle=False) as archive:
        assert_same_bits(archive["state/layer/0/W"], np.eye(2))
        assert json.loads(archive["fastdl"].tobytes())["format"] == 1


def test_format_1_still_opens():
    stored = fastdl.load(Path(__file__).parent / "format_1" / "states.npz")
    assert_same_bits(stored["everything"], EVERYTHING)
    objects = {
        "adam": fastdl.Adam(stored["params"]),
        "rmsprop": fastdl.RMSprop(stored["params"]),
        "sgd": fastdl.SGD(stored["params"], 1),
        "momentum": fastdl.Momentum(stored["params"], 1),
        "ema": fastdl.EMA(),
        "batchnorm": fastdl.BatchNorm(2),
        "caffe_batchnorm": fastdl.caffe.BatchNorm(2),
        "caffe_scale": fastdl.caffe.Scale(2),
        "standardizer": fastdl.Standardizer(),
        "batches": fastdl.Batches(np.arange(10), batch_size=1),
    }
    for name, fresh in objects.items():
        fresh.load_state_dict(stored[name])
        assert_same_bits(fresh.state_dict(), stored[name])
    assert_same_bits(list(objects["batches"]), stored["remaining_batches"])


@pytest.mark.parametrize(
    "value",
    [lambda: 0, {1, 2}, np.array([None]), np.ma.ones(1), {(1, 2): 3}, fastdl.EMA()],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_named_before_writing(value, path):
    with pytest.raises(TypeError, match=r"state\['bad'\]\[0\]"):
        fastdl.save(path, {"good": np.ones(3), "bad": [value]})
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
def test_an_interrupted_save_leaves_the_old_file(killed, path):
    fastdl.save(path, "old")
    result = run_python(
        f"""
        import resource, signal, numpy, fastdl
        signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        fastdl.save({str(path)!r}, numpy.ones(100_000))
        """,
        check=False,
    )
    assert fastdl.load(path) == "old"
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"File too large: {str(path)!r}" in result.stderr
        assert os.listdir(path.parent) == ["checkpoint"]


def test_keeps_permissions_and_links(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    fastdl.save(link, 5)
    assert (link.is_symlink(), fastdl.load(path), path.stat().st_mode & 0o777) == (True, 5, 0o600)


def test_a_missing_file_or_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match="checkpoint"):
        fastdl.load(path)
    with pytest.raises(FileNotFoundError, match="checkpoint/inner'"):
        fastdl.save(path / "inner", 1)


def test_damage_is_reported_or_harmless(path):
    state = {"W": np.arange(5.0), "n": 3}
    fastdl.save(path, state)
    whole = path.read_bytes()
    for k in range(len(whole)):
        path.write_bytes(whole[:k])
        with pytest.raises(ValueError, match="damaged"):
            fastdl.load(path)
        path.write_bytes(whole[:k] + bytes([whole[k] ^ 0x81]) + whole[k + 1 :])
        try:
            loaded = fastdl.load(path)
        except ValueError:
            continue
        assert_same_bits(loaded, state)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def write_archive(path, state, entry, version=1, compression=zipfile.ZIP_STORED):
    manifest = json.dumps({"format": version, "state": state}).encode()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("fastdl.npy", npy(np.frombuffer(manifest, np.uint8)))
        archive.writestr("a.npy", entry, compression)


def test_foreign_and_newer_files_are_told_apart(path):
    with path.open("wb") as file:
        np.savez(file, a=np.ones(1))
    with pytest.raises(ValueError, match=r"not written by fastdl\.save"):
        fastdl.load(path)
    write_archive(path, None, b"", version=3)
    with pytest.raises(ValueError, match=r"format 3.*newer"):
        fastdl.load(path)


@pytest.mark.parametrize(
    ("state", "entry", "compression"),
    [
        ({"array": "a"}, npy(np.ones(1)).replace(b"(1,), }" + b" " * 9, b"(1000000000,), }"), 0),
        ({"array": "a"}, npy(np.zeros(10**6)), zipfile.ZIP_DEFLATED),
        ([{"array": "a"}] * 1000, npy(np.zeros(10**4)), 0),
        ({"array": "a"}, npy(np.array([None])), 0),
        ({"array": "a"}, b"\x93NUMPY\x01\x00\x11\x27" + b"-" * 10_000 + b"1", 0),
        ({"raw": ["a", {"dict": [["numpy", "O"]]}]}, npy(np.ones(1)), 0),
        ({"raw": ["a", {"dict": [["numpy", "V1000000000"]]}]}, npy(np.ones(1)), 0),
        ({"numpy_bytes": 10**9}, b"", 0),
    ],
    ids=["false header", "compressed", "repeated", "pickled", "deep", "pointers", "wide", "bytes"],
)
def test_a_small_file_cannot_claim_much_memory(state, entry, compression, path):
    write_archive(path, state, entry, compression=compression)

    def load():
        with pytest.raises(ValueError, match="damaged"):
            fastdl.load(path)

    assert peak_allocation(load) < 2_000_000


def test_a_record_of_many_fields(path):
    records = np.zeros(2, [(f"feature_{k}", "f4") for k in range(1000)])
    fastdl.save(path, records)
    assert_same_bits(fastdl.load(path), records)


def test_long_doubles_of_another_machine_are_refused(path, monkeypatch):
    fastdl.save(path, np.ones(2, np.longdouble))
    monkeypatch.setattr(fastdl.storage.archive, "_longdouble_bits", lambda: 1)
    with pytest.raises(ValueError, match="longdouble"):
        fastdl.load(path)
