"""The layers, `Standardizer` and folding. The contenders at single passes are in passes.py."""

from typing import Any

import numpy as np

import fastdl
from bench.harness.contender import Calls, Contenders, input_array, input_tensor
from bench.harness.workload import Workload
from bench.norm import passes


def our_layer(workload: Workload) -> Calls:
    x = input_array(workload)
    layer = fastdl.BatchNorm(x.shape[1])
    yield lambda: layer.backward(layer.forward(x, training=True))


def our_caffe_layers(workload: Workload) -> Calls:
    x = input_array(workload)
    norm = fastdl.caffe.BatchNorm(x.shape[1])
    scale = fastdl.caffe.Scale(x.shape[1], bias_term=True)

    def both_passes() -> None:
        y = scale.forward(norm.forward(x, training=True), training=True)
        norm.backward(scale.backward(y))

    yield both_passes


def pytorch_layer(workload: Workload) -> Calls:
    import torch

    x = input_tensor(workload).requires_grad_()
    dy = input_tensor(workload)
    layer = torch.nn.BatchNorm1d(x.shape[1], dtype=x.dtype)
    yield lambda: torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], dy)


def our_standardizer(workload: Workload) -> Calls:
    x = input_array(workload)
    yield lambda: fastdl.Standardizer().fit_transform(x)


def numpy_standardizer(workload: Workload) -> Calls:
    x = input_array(workload)
    yield lambda: (x - x.mean(0)) / x.std(0)


def scikit_learn_standardizer(workload: Workload) -> Calls:
    from sklearn.preprocessing import StandardScaler

    x = input_array(workload)
    yield lambda: StandardScaler().fit_transform(x)


def our_folding(workload: Workload) -> Calls:
    W = input_array(workload)
    layer = fastdl.BatchNorm(W.shape[1])
    yield lambda: fastdl.fold_batchnorm(W, None, layer, layout="in_out")


def numpy_folding(workload: Workload) -> Calls:
    W = input_array(workload)
    gamma, beta, mean, var = np.ones((4, W.shape[1]), W.dtype)

    def fold() -> Any:
        scale = gamma / np.sqrt(var + passes.EPS)
        return W * scale, beta - mean * scale

    yield fold


CONTENDERS: Contenders = {
    "BatchNorm forward": passes.CONTENDERS,
    "BatchNorm backward": passes.CONTENDERS,
    "BatchNorm inference": passes.CONTENDERS,
    "BatchNorm layer": {"fastdl": our_layer, "PyTorch": pytorch_layer},
    "Caffe's layers": {"fastdl": our_caffe_layers, "PyTorch": pytorch_layer},
    "Standardizer": {
        "fastdl": our_standardizer,
        "NumPy": numpy_standardizer,
        "scikit-learn": scikit_learn_standardizer,
    },
    "fold_batchnorm": {"fastdl": our_folding, "NumPy": numpy_folding},
}
