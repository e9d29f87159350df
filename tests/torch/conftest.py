import pytest


@pytest.fixture
def _kernels_at_any_size(monkeypatch):
    monkeypatch.setattr("fastdl.torch.batchnorm.MIN_VALUES", 1)
