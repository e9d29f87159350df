import copy
import pickle

import numpy as np
import pytest

import fastdl
from fastdl.reference.optim import average_update
from tests import awkward
from tests.checks import assert_same_bits, peak_allocation
from tests.storage.interrupting import at_every_bytecode


@pytest.mark.parametrize("beta", [0, 0.5, 0.98])
@pytest.mark.parametrize("corrected", [False, True])
def test_follows_the_formula(beta, corrected, isa, dtype, rng):
    ema, expected = fastdl.EMA(beta, bias_correction=corrected), 0
    for step, layout in enumerate(awkward.READABLE.values(), 1):
        values = awkward.normal(rng, (7, 9), dtype)
        ema.update({"W": layout(values), "loss": float(values[0, 0])})
        expected = beta * expected + (1 - beta) * values.astype(float)
        wanted = expected / (1 - corrected * beta**step)
        np.testing.assert_allclose(ema.value["W"], wanted, atol=16 * np.finfo(dtype).eps)
        assert ema.value["loss"] == pytest.approx(wanted[0, 0], abs=1e-14)
    assert (ema.value["W"].dtype, type(ema.value["loss"])) == (dtype, float)


@pytest.mark.parametrize("beta", [0.9, 0.999])
def test_equals_the_reference(beta, isa, dtype, rng):
    ema, average = fastdl.EMA(beta, bias_correction=False), np.zeros(77, dtype)
    residual = np.zeros_like(average) if (beta, dtype) == (0.999, np.float32) else None
    for value in awkward.normal(rng, (5, 77), dtype):
        ema.update(value)
        average_update(average, value, residual, 1 - beta)
    assert_same_bits(ema.value, average)


def test_a_constant_comes_out_exactly():
    ema, weights = fastdl.EMA(0.9999), np.float32([0.1, 1234.567])
    for _ in range(100):
        ema.update(weights)
    assert_same_bits(ema.value, weights)


def test_value_is_a_copy_and_updates_allocate_none():
    ema, weights = fastdl.EMA(), np.ones(10**5)
    ema.update(weights)
    ema.value[...] = 7
    assert peak_allocation(lambda: ema.update(weights)) < 10_000
    assert (ema.value == 1).all()


def test_resumes_exactly(tmp_path, rng):
    original, loaded = fastdl.EMA(0.7), fastdl.EMA()
    assert copy.deepcopy(original).steps == 0
    for _ in range(3):
        original.update([awkward.normal(rng, 5), np.float32(rng.normal())])
    fastdl.save(tmp_path / "ema", original.state_dict())
    loaded.load_state_dict(fastdl.load(tmp_path / "ema"))
    clones = [loaded, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for ema in [original, *clones]:
        ema.update([np.arange(5), 2])
    for ema in clones:
        assert_same_bits(ema.state_dict(), original.state_dict())


def test_bad_values_change_nothing():
    ema = fastdl.EMA()
    with pytest.raises(RuntimeError, match="first update"):
        ema.value  # noqa: B018
    ema.update([1.0, np.ones(2)])
    before = ema.state_dict()
    for values in ([5.0, np.ones(3)], [5.0, None], [5.0], 5.0):
        with pytest.raises((TypeError, ValueError), match="values"):
            ema.update(values)
    with pytest.raises(ValueError, match="shape"):
        ema.load_state_dict(before | {"beta": 0.1, "value": [5.0, np.ones(3)]})
    assert_same_bits(ema.state_dict(), before)


def test_moves_below_rounding_add_up(isa):
    ema, start = fastdl.EMA(0.9999), np.float32([1])
    for value in [start] * 20_000 + [start + np.float32(0.0005)] * 20_000:
        ema.update(value)
    assert ema.value - 1 == pytest.approx([0.0005 / (1 + 0.9999**20_000)], abs=1.2e-7)


@pytest.mark.parametrize(
    ("beta", "values", "expected"),
    [
        (0, [1e8, 1], 1),
        (0, [np.inf, 1], 1),
        (0.5, [np.inf, 1], np.inf),
        (0.5, [3e38, -3e38], -1e38),
    ],
)
def test_extreme_values(beta, values, expected, isa):
    ema = fastdl.EMA(beta)
    for value in values:
        ema.update(np.float32([value]))
    assert ema.value[0] == pytest.approx(expected)


class NamedEMA(fastdl.EMA):
    def __init__(self, name):
        super().__init__(0.5)
        self.name = name


@pytest.mark.parametrize("clone", [copy.copy, lambda ema: pickle.loads(pickle.dumps(ema))])
def test_a_copy_keeps_its_class_and_attributes(clone):
    original = NamedEMA("loss")
    original.update(4.0)
    copied = clone(original)
    copied.update(1.0)
    assert (type(copied), copied.name, copied.value, original.value) == (NamedEMA, "loss", 2, 4)


@pytest.mark.parametrize("updates", [0, 1])
@pytest.mark.parametrize(
    "action",
    [
        lambda ema: ema.update([3.0, np.zeros(2)]),
        lambda ema: ema.load_state_dict(
            {"beta": 0.1, "bias_correction": False, "steps": 7}
            | {"value": [5.0, [6, 7]], "residual": [0.0, [0, 0]]}
        ),
        fastdl.EMA.state_dict,
    ],
    ids=["update", "load_state_dict", "state_dict"],
)
def test_an_interruption_leaves_the_state_before_or_after(updates, action):
    def make():
        ema = fastdl.EMA()
        for _ in range(updates):
            ema.update([1.0, np.ones(2)])
        return ema

    at_every_bytecode(make, action, fastdl.EMA.state_dict)
