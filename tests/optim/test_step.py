"""What a step does: known values, nesting, clipping, and the check of gradients."""

import numpy as np
import pytest

import fastdl
from fastdl import reference
from tests.awkward import normal
from tests.checks import assert_same_bits, exact_norm, peak_allocation
from tests.optim.table import every_form, every_loop


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(("lr_in_velocity", "expected"), [(False, -1.19), (True, -2.0)])
def test_the_velocity_forms_differ_when_the_rate_changes(lr_in_velocity, expected):
    param = 0 * ones(1)
    optimizer = fastdl.SGD(param, 1, momentum=0.9, lr_in_velocity=lr_in_velocity)
    optimizer.step([1])
    optimizer.lr = 0.1
    optimizer.step([1])
    assert param[0] == pytest.approx(expected)


def test_one_minus_beta_is_computed_in_float64():
    param = 0 * ones(1)
    optimizer = fastdl.Adam(param, 0.5, beta2=0.99999999)
    optimizer.step([1])
    assert optimizer.state_dict()["state"]["v"][0] == pytest.approx(1e-8, rel=1e-6, abs=0)
    assert param[0] == pytest.approx(-0.5)


def test_adamw_decouples_its_decay():
    param = ones(1)
    fastdl.AdamW(param, 0.5).step([0])
    assert param[0] == np.float32(1 - 0.5 * 0.01)


@every_form
def test_state_never_sticks_at_a_subnormal(form, isa):
    optimizer = form.optimizer(ones(19))
    optimizer.step(ones(19))
    for _ in range(3000):
        optimizer.step(0 * ones(19))
    for array in optimizer.state_dict()["state"].values():
        assert ((array == 0) | (abs(array) >= np.finfo(np.float32).tiny)).all()
    assert np.float32(1e-37) * np.float32(1e-3) > 0  # The caller still has subnormals.


def test_centered_variance_does_not_go_negative(isa, rng):
    grad = rng.uniform(1, 1000, 500).astype(np.float32)
    optimizer = fastdl.RMSprop(ones(500), centered=True, beta=0.5)
    for _ in range(60):
        optimizer.step(grad)
    assert np.isfinite(optimizer.params).all()


def test_rate_zero_moves_only_the_moments():
    optimizer = fastdl.Adam(ones(3), 0)
    optimizer.step(ones(3))
    assert (optimizer.params == 1).all()
    assert optimizer.state_dict()["state"]["m"] == pytest.approx([0.1] * 3)


def test_a_schedule_counts_from_zero():
    optimizer = fastdl.SGD(np.zeros(1), lambda k: 10.0**k)
    optimizer.step([1])
    optimizer.step([1])
    assert (optimizer.params[0], optimizer.steps, optimizer.current_lr) == (-11, 2, 100)
    optimizer.lr = lambda k: np.nan
    with pytest.raises(ValueError, match="schedule must be finite"):
        optimizer.step([1])
    assert (optimizer.params[0], optimizer.steps) == (-11, 2)


def test_dicts_pair_by_key_and_sequences_by_place():
    params = {"a": [np.zeros(1), (np.zeros(2),)], 5: np.zeros(())}
    fastdl.SGD(params, 1).step({5: 3, "a": ([1], [[2, 2]])})
    assert_same_bits(params, {"a": [np.full(1, -1.0), (np.full(2, -2.0),)], 5: np.array(-3.0)})


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"W1": [1]}, ValueError, r"lacks the keys \['b'\]"),
        ({"W1": [1], "b": [[1]], "c": 1}, ValueError, r"unexpected keys \['c'\]"),
        ({"dW1": [1], "db": [[1]]}, ValueError, r'\{key: grads\["d" \+ key\] for key in params\}'),
        ({"W1": [1], "b": []}, ValueError, r"grads\['b'\] has 0 items"),
        ({"W1": [1], "b": ones(1, 1)}, TypeError, r"grads\['b'\] must be a list"),
        ([[1], [[1]]], TypeError, "grads must be a dict"),
    ],
)
def test_other_nesting_is_refused(grads, error, message):
    optimizer = fastdl.SGD({"W1": ones(1), "b": [ones(1)]}, 1)
    with pytest.raises(error, match=message):
        optimizer.step(grads)
    assert_same_bits(optimizer.params, {"W1": ones(1), "b": [ones(1)]})


@every_form
def test_none_leaves_a_parameter_and_its_count_alone(form):
    together, alone = form.optimizer([ones(2), {"b": ones(2)}]), form.optimizer(ones(2))
    for grads in ([[1, 2], None], [[1, 2], {"b": None}], None):
        together.step(grads)
    together.step([[1, 2], {"b": [3, 4]}])
    alone.step([3, 4])
    assert_same_bits(together.params[1]["b"], alone.params)
    assert together.steps == 4


def test_decay_nests_like_the_parameters():
    params = {"W": [ones(1), ones(1)], "b": ones(1)}
    optimizer = fastdl.SGD(params, 1, weight_decay={"W": 0.5, "b": 0})
    optimizer.step({"W": [[0], [0]], "b": [0]})
    assert_same_bits(params, {"W": [ones(1) / 2, ones(1) / 2], "b": ones(1)})


def test_an_array_that_replaces_a_parameter_is_updated():
    params = {"W": ones(2, 3)}
    optimizer, old = fastdl.SGD(params, 1, momentum=0.5), params["W"]
    params["W"] = np.asfortranarray(5 * old)
    optimizer.step({"W": np.arange(6).reshape(2, 3)})
    assert params["W"].tolist() == [[5, 4, 3], [2, 1, 0]]
    assert (old == 1).all()
    for replacement, error in [(ones(3, 2), ValueError), (np.ones((2, 3)), TypeError)]:
        params["W"] = replacement
        with pytest.raises(error, match=r"params\['W'\].*replaced"):
            optimizer.step({"W": replacement.copy()})


def test_settings_can_be_assigned_and_are_checked():
    optimizer = fastdl.SGD(np.zeros(1), 1)
    optimizer.momentum = 0.5
    optimizer.step([1])
    with pytest.raises(ValueError, match="momentum"):
        optimizer.momentum = -1
    optimizer.step([1])
    assert (optimizer.params[0], optimizer.momentum) == (-2.5, 0.5)


@pytest.mark.parametrize(
    ("kind", "setting", "value", "error"),
    [
        ("Adam", "eps", 1e-50, ValueError),
        ("RMSprop", "eps", 0, ValueError),
        ("Adam", "beta1", 1, ValueError),
        ("Adam", "beta2", np.nan, ValueError),
        ("Adam", "lr", -1, ValueError),
        ("SGD", "lr", 1e39, ValueError),
        ("Adam", "lr", "0.1", TypeError),
        ("Adam", "lr", np.complex64(1), TypeError),
        ("Adam", "amsgrad", "False", TypeError),
        ("Adam", "weight_decay", -1, ValueError),
        ("Adam", "max_grad_norm", 0, ValueError),
        ("SGD", "dampening", 2, ValueError),
    ],
)
def test_bad_settings_are_named(kind, setting, value, error):
    with pytest.raises(error, match=setting):
        getattr(fastdl, kind)(ones(1), **{"lr": 1, setting: value})


def test_functions_ask_for_missing_state():
    param, m, v = ones(3, 2)
    with pytest.raises(ValueError, match="max_v"):
        fastdl.adam_update(param, [1, 1], m, v, 1, lr=1, amsgrad=True)
    with pytest.raises(ValueError, match="velocity"):
        fastdl.rmsprop_update(param, [1, 1], v, lr=1, momentum=0.5)
    with pytest.raises(ValueError, match="step must be at least 1"):
        fastdl.adam_update(param, [1, 1], m, v, 0, lr=1)


@every_loop
def test_clipping_precedes_decay(form, isa, dtype, rng):
    expected = [normal(rng, size, dtype) for size in (5, 30_001)]
    grads = [normal(rng, w.shape, dtype) for w in expected]
    optimizer = form.optimizer([w.copy() for w in expected], max_grad_norm=2, weight_decay=0.1)
    optimizer.step(grads)
    norm = exact_norm(np.concatenate(grads))
    assert optimizer.grad_norm == pytest.approx(norm, rel=2 * float(np.finfo(dtype).eps))
    for w, grad, actual in zip(expected, grads, optimizer.params, strict=True):
        form.update(reference, w, grad * dtype(2 / norm), form.zeros(w), 1, weight_decay=0.1)
        np.testing.assert_allclose(actual, w, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("exponent", [-0.99, -0.6, 0, 0.6, 0.97])
def test_the_norm_neither_overflows_nor_vanishes(exponent, isa, dtype):
    size = float(np.finfo(dtype).max) ** exponent
    optimizer = fastdl.SGD(np.zeros(100, dtype), 1, max_grad_norm=1)
    optimizer.step(np.full(100, size, dtype))
    assert optimizer.grad_norm == pytest.approx(10 * size, rel=1e-6, abs=0)
    np.testing.assert_allclose(optimizer.params, -min(size, 0.1), rtol=1e-6)


def test_the_norm_does_not_depend_on_threads(isa, rng):
    grad, norms = normal(rng, 3_000_001), set()
    for count in (1, 2, 3):
        fastdl.set_num_threads(count)
        optimizer = fastdl.SGD(np.zeros_like(grad), 1)
        optimizer.step(grad)
        norms.add(optimizer.grad_norm)
    assert len(norms) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30, 1e300])
@pytest.mark.parametrize("size", [1, 70, 300_001])
def test_a_bad_gradient_changes_nothing(bad, size, isa):
    optimizer = fastdl.Adam({"first": np.ones(3), "last": ones(size)})
    grads = {"first": np.full(3, 1e30), "last": np.ones(size, "f8" if bad == 1e300 else "f4")}
    optimizer.step(grads)
    before = [optimizer.state_dict(), [w.copy() for w in optimizer.params.values()]]
    for place in (-1, 0):
        grads["last"][place] = bad
        with pytest.raises(FloatingPointError, match=r"params\['last'\]"):
            optimizer.step(grads)
        grads["last"][place] = 1
    assert_same_bits([optimizer.state_dict(), list(optimizer.params.values())], before)
    optimizer.step(grads)
    assert optimizer.steps == 2


def test_clipping_does_not_hide_infinity():
    optimizer = fastdl.SGD([ones(1), ones(1)], 1, max_grad_norm=1)
    with pytest.raises(FloatingPointError, match=r"params\[1\] holds NaN or infinity"):
        optimizer.step([[1e30], [np.inf]])


@pytest.mark.parametrize("layout", [np.copy, np.asfortranarray, np.float64, np.flip])
def test_a_step_allocates_nothing_of_the_models_size(layout):
    optimizer = fastdl.Adam(ones(1000, 1000), amsgrad=True, weight_decay=0.1, max_grad_norm=1)
    grad = layout(ones(1000, 1000))
    assert peak_allocation(lambda: optimizer.step(grad)) < 10_000


def test_the_norm_is_right_at_every_scale(isa, dtype):
    info = np.finfo(dtype)
    optimizer = fastdl.SGD(np.zeros(1000, dtype), 0, max_grad_norm=1)
    grad = np.float32([1.9, *[2**-11] * 499, *[1] * 500]).astype(dtype)
    norm = exact_norm(grad)
    for exponent in range(info.minexp + 11, info.maxexp - 6):
        optimizer.step(np.ldexp(grad, exponent))
        assert np.ldexp(optimizer.grad_norm, -exponent) == pytest.approx(
            norm, rel=4 * float(info.eps)
        )


def test_settings_are_held_as_plain_values_that_only_assignment_changes():
    optimizer = fastdl.Adam(
        {"W": [ones(1)]}, beta1=np.array(0.5), weight_decay={"W": np.array(0.25)}
    )
    assert_same_bits(optimizer.state_dict()["settings"]["beta1"], 0.5)
    with pytest.raises(TypeError):
        optimizer.weight_decay["W"] = 0
    optimizer.weight_decay = dict(optimizer.weight_decay) | {"W": [0.5]}
    assert optimizer.weight_decay["W"] == (0.5,)


@every_form
def test_an_l2_penalty_equals_coupled_decay_inside_its_block(form, rng):
    grads = {"W": [normal(rng, 5), normal(rng, 3)], "b": normal(rng, 2)}
    penalized, decayed = (
        form.optimizer({"W": [ones(5), ones(3)], "b": ones(2)}, max_grad_norm=1) for _ in "ab"
    )
    with penalized.l2_penalty({"W": 0.25, "b": 0}), penalized.l2_penalty(np.float32(0.5)):
        penalized.step(grads)
    decayed.weight_decay = {"W": 0.75, "b": 0.5}
    decayed.step(grads)
    decayed.weight_decay = 0.0
    penalized.step(grads)
    decayed.step(grads)
    assert_same_bits(penalized.params, decayed.params)


def test_an_l2_penalty_is_coupled_in_adamw_and_is_not_saved():
    optimizer = fastdl.AdamW(ones(1), 0.5, weight_decay=0)
    before = optimizer.state_dict()
    with optimizer.l2_penalty(0.001):
        assert_same_bits(optimizer.state_dict(), before)
        optimizer.step([0])
    assert optimizer.params[0] == pytest.approx(0.5, rel=1e-4)


def test_an_l2_penalty_is_checked_and_ends_with_an_error():
    optimizer = fastdl.SGD([ones(1)], 1)
    for coefficients in (-1, [np.nan], [1, 2]):
        with pytest.raises(ValueError, match="coefficients"):
            optimizer.l2_penalty(coefficients)
    with pytest.raises(FloatingPointError), optimizer.l2_penalty(1):
        optimizer.step([[np.nan]])
    optimizer.step([[0]])
    assert optimizer.params[0] == 1
