"""The BatchNormalization cases of the onnx package's own test suite."""

import importlib

import numpy as np
import pytest
from onnx.backend.test.case import node
from onnx.helper import get_attribute_value

import fastdl

importlib.import_module("onnx.backend.test.case.node.batch_normalization")  # Registers the cases.
CASES = [case for case in node._NodeTestCases if case.name.startswith("test_batchnorm")]


def test_both_modes_are_covered():
    assert {"training_mode" in case.name for case in CASES} == {False, True}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    (operator,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    settings = {attribute.name: get_attribute_value(attribute) for attribute in operator.attribute}
    x, *arrays = inputs
    layer = fastdl.BatchNorm(
        x.shape[1],
        eps=settings.get("epsilon", 1e-5),
        decay=settings.get("momentum", 0.9),
        unbiased=False,
    )
    layer.gamma, layer.beta, layer.running_mean, layer.running_var = arrays
    y = layer.forward(x, training=settings.get("training_mode", 0))
    for actual, wanted in zip([y, layer.running_mean, layer.running_var], expected, strict=False):
        np.testing.assert_allclose(actual, wanted, rtol=case.rtol, atol=case.atol)
