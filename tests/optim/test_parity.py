"""The kernels against the reference, bit for bit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastdl
from fastdl import reference
from fastdl.optim._elementwise import plan_chunks
from tests import awkward
from tests.awkward import normal
from tests.checks import assert_same_bits, exact_norm
from tests.optim.table import FORMS, SHARED_OPTIONS, every_form, every_loop


@every_form
@pytest.mark.parametrize("shared", SHARED_OPTIONS)
def test_class_and_function_equal_the_reference(form, shared, isa, dtype, rng):
    expected = normal(rng, 203, dtype)
    by_class, by_function = expected.copy(), expected.copy()
    optimizer = form.optimizer(by_class, lambda k: 0.1 / (k + 1), **shared)
    state, expected_state = form.zeros(expected), form.zeros(expected)
    for step in range(1, 6):
        grad = normal(rng, 203, dtype) * np.logspace(-25, 5, 203, dtype=dtype)
        grad[::17], grad[::19] = 0.0, -0.0
        optimizer.step(grad)
        form.update(fastdl, by_function, grad, state, step, 0.1 / step, **shared)
        form.update(reference, expected, grad, expected_state, step, 0.1 / step, **shared)
    assert_same_bits([by_class, optimizer.state_dict()["state"]], [expected, expected_state])
    assert_same_bits([by_function, state], [expected, expected_state])


@every_loop
def test_every_length_and_offset(form, isa, dtype, rng):
    chunk, _ = plan_chunks(1)
    lengths = [*range(131), *[k * chunk + extra for k in (1, 2) for extra in (-1, 0, 1)]]
    for length in lengths:
        start = rng.uniform(1, 2, (5, length)).astype(dtype)
        expected = start.copy()
        form.update(
            reference, *expected[:2], dict(zip(form.state_names, expected[2:], strict=False)), 3
        )
        for offset in range(16):
            arena = np.full((5, length + 35), 7.0, dtype)
            arrays = arena[:, offset + 1 : offset + 1 + length]
            arrays[...] = start
            form.update(
                fastdl, *arrays[:2], dict(zip(form.state_names, arrays[2:], strict=False)), 3
            )
            assert arrays.tobytes() == expected.tobytes()
            arrays[...] = 7
            assert (arena == 7).all()


@every_loop
@pytest.mark.parametrize("offset", [1, 2, 3, 61, 63])
def test_unaligned_arrays_are_updated_in_place(form, offset, isa, dtype, rng):
    for length in (1, 7, 16, 67, 20_000):
        expected = rng.uniform(1, 2, (5, length)).astype(dtype)
        memory = bytearray(offset + expected.nbytes + 64)
        arrays = np.ndarray(expected.shape, dtype, memory, offset)
        arrays[...] = expected
        for module, (param, grad, *state) in [(fastdl, arrays), (reference, expected)]:
            form.update(module, param, grad, dict(zip(form.state_names, state, strict=False)), 3)
        assert memory == bytes(offset) + expected.tobytes() + bytes(64)


@given(
    form=st.sampled_from(list(FORMS.values())),
    shape=awkward.shapes(),
    layouts=st.lists(awkward.updatable, min_size=4, max_size=4),
    grad_layout=awkward.readable,
    grad_dtype=st.sampled_from(["f4", "f8", "f2", "i2"]),
    rng=awkward.generators,
)
def test_any_layout(form, shape, layouts, grad_layout, grad_dtype, rng, isa, dtype):
    expected, grad = normal(rng, shape, dtype), np.asarray(5 * normal(rng, shape, "f8"), grad_dtype)
    expected_state = form.zeros(expected)
    param, by_class = layouts[0](expected), layouts[0](expected)
    state = {name: layouts[k](expected_state[name]) for k, name in enumerate(form.state_names, 1)}
    optimizer = form.optimizer(by_class)
    for step in (1, 2):
        form.update(reference, expected, grad, expected_state, step)
        form.update(fastdl, param, grad_layout(grad), state, step)
        optimizer.step(grad_layout(grad))
    assert_same_bits([param, state, by_class], [expected, expected_state, expected])
    norm = exact_norm(grad.astype(dtype))
    assert optimizer.grad_norm == pytest.approx(norm, rel=4 * float(np.finfo(dtype).eps))


@every_loop
def test_a_large_mixed_model(form, isa, threads, rng):
    shapes = [(700, 901), (3,), (), (0, 4), (64, 33, 3, 3), (40_001,), (513, 300)]
    expected = [normal(rng, shape, "f8" if k % 2 else "f4") for k, shape in enumerate(shapes)]
    params, states = [w.copy() for w in expected], [form.zeros(w) for w in expected]
    optimizer = form.optimizer(params)
    for step in (1, 2):
        grads = [normal(rng, shape).copy("F" if step == 2 else "C") for shape in shapes]
        optimizer.step(grads)
        for arguments in zip(expected, grads, states, strict=True):
            form.update(reference, *arguments, step)
    assert_same_bits(params, expected)


@every_form
def test_unchecked_values_propagate_as_in_numpy(form, isa, dtype):
    param, expected = np.ones((2, 5), dtype)
    state, expected_state = form.zeros(param), form.zeros(param)
    huge = np.finfo(dtype).max
    for step, grad in enumerate([[np.nan, np.inf, -np.inf, huge, 1], np.ones(5)], 1):
        form.update(fastdl, param, grad, state, step, check_finite=False)
        with np.errstate(all="ignore"):
            form.update(reference, expected, grad, expected_state, step, check_finite=False)
    assert_same_bits([param, state], [expected, expected_state])
    assert np.isnan(param[0])


def test_chunks_cover_more_than_2_to_the_31():
    for size in (2**31 - 1, 2**31 + 1, 2**32 + 5, 2**40 + 1):
        chunk, count = plan_chunks(size)
        assert chunk * (count - 1) < size <= chunk * count


@pytest.mark.huge
def test_more_than_2_to_the_31_values_move():
    param = np.zeros(2**31 + 17, np.float32)
    fastdl.SGD(param, 1.0).step(np.broadcast_to(np.float32(1), param.shape))
    fastdl.SGD(param, 0.5).step(param)
    assert param.min() == param.max() == -0.5
