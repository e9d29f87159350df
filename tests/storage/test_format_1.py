"""What release 0.1.0 stored opens, and goes on training as it did in that release."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest

import fastdl
from tests.storage.specimens import PYTORCH_MODELS, SPECIMENS

FOLDER = Path(__file__).parent / "format_1"
READERS = {
    ".pickle": lambda path: pickle.loads(path.read_bytes()),
    ".joblib": joblib.load,
    ".npz": fastdl.MLP.load,
}
FILES = [path for path in sorted(FOLDER.iterdir()) if path.stem in SPECIMENS]


def test_every_specimen_is_stored():
    assert {path.stem for path in FILES} == set(SPECIMENS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_it_opens_and_goes_on(path):
    if path.suffix != ".npz":
        pytest.importorskip("numpy", "2", "NumPy 1 cannot read the pickles of NumPy 2")
    if path.stem in PYTORCH_MODELS:
        pytest.importorskip("torch")
    _, go_on = SPECIMENS[path.stem]
    expected = fastdl.load(FOLDER / "results.npz")[path.stem]
    for actual, wanted in zip(go_on(READERS[path.suffix](path)), expected, strict=True):
        np.testing.assert_allclose(np.asarray(actual, float), wanted, rtol=1e-9, atol=1e-12)
