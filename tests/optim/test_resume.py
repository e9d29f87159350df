import copy
import pickle

import numpy as np
import pytest

import fastdl
from tests.checks import assert_same_bits
from tests.optim.table import every_form
from tests.storage.interrupting import at_every_bytecode


def model():
    return {"W": np.ones((3, 4), np.float32, "F"), "b": [np.ones(4), np.ones(2)]}


def train(optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        late = rng.normal(size=2) if step % 2 else None
        optimizer.step({"W": rng.normal(size=(3, 4)), "b": [rng.normal(size=4), late]})
    return optimizer


def through_a_file(optimizer, folder):
    fastdl.save(folder / "state", [optimizer.params, optimizer.state_dict()])
    params, state = fastdl.load(folder / "state")
    fresh = type(optimizer)(dict(reversed(params.items())), 123.0)
    fresh.load_state_dict(state)
    return fresh


@every_form
@pytest.mark.parametrize(
    "clone",
    [
        through_a_file,
        lambda optimizer, _: copy.deepcopy(optimizer),
        lambda optimizer, _: pickle.loads(pickle.dumps(optimizer, 5)),
    ],
    ids=["file", "deepcopy", "pickle"],
)
def test_a_copy_goes_on_bit_for_bit(form, clone, tmp_path):
    lr = fastdl.schedules.warmup(fastdl.schedules.cosine(0.1, 9), 2)
    original = form.optimizer(model(), lr, weight_decay={"W": 0.1, "b": 0}, max_grad_norm=50)
    resumed = train(clone(train(original, range(3)), tmp_path), range(3, 7))
    train(original, range(3, 7))
    for key in ("W", "b"):
        assert_same_bits(resumed.params[key], original.params[key])
    assert (resumed.steps, resumed.lr) == (7, lr)


def test_a_pickle_keeps_the_link_to_the_model():
    params = model()
    params, optimizer = pickle.loads(pickle.dumps((params, fastdl.AdamW(params))))
    train(optimizer, [0])
    assert (params["W"] != 1).all()


@pytest.mark.parametrize("clone", [pickle.dumps, copy.deepcopy])
def test_partial_views_are_not_copied(clone):
    flat = np.ones(6)
    clone(fastdl.Adam(flat.reshape(2, 3)))
    with pytest.raises(TypeError, match=r"params\[0\].*state_dict"):
        clone(fastdl.Adam([flat[:3], flat[3:]]))


def test_states_are_copies():
    first, second = train(fastdl.Adam(model()), [0, 1]), fastdl.Adam(model())
    state = first.state_dict()
    snapshot = copy.deepcopy(state)
    second.load_state_dict(state)
    train(first, [2])
    assert_same_bits(second.state_dict(), snapshot)
    train(second, [3])
    assert_same_bits(state, snapshot)


@pytest.mark.parametrize("steps", [2**24, 2**31 - 1, 2**53])
def test_large_counts_advance_exactly(steps):
    optimizer = fastdl.Adam(model())
    optimizer.load_state_dict(optimizer.state_dict() | {"steps": steps})
    assert train(optimizer, [0, 1]).steps == steps + 2


def test_a_custom_schedule_stays_with_its_object():
    saved = fastdl.Adam(model(), fastdl.schedules.warmup(lambda k: 1.0, 5)).state_dict()
    optimizer = fastdl.Adam(model(), lambda k: 2.0)
    optimizer.load_state_dict(saved)
    assert optimizer.current_lr == 2


@pytest.mark.parametrize(
    "tamper",
    [
        lambda state: state["state"]["v"]["b"].__setitem__(1, np.ones(3)),
        lambda state: state["state"]["v"].update(W=np.full((3, 4), 1e300)),
        lambda state: state["state"].pop("v"),
        lambda state: state["settings"].update(amsgrad=True),
        lambda state: state["settings"].update(eps=1e-50),
        lambda state: state["settings"].update(max_grad_norm=-1),
        lambda state: state["settings"].update(weight_decay=[1]),
        lambda state: state["skipped"].update(W=99),
        lambda state: state.update(steps=-1),
        lambda state: state.update(steps=2**70),
        lambda state: state.update(lr=-1),
        lambda state: state.update(lr={"name": "eval", "arguments": {}}),
        lambda state: state.update(optimizer="SGD"),
        lambda state: state.clear(),
    ],
)
def test_a_bad_state_changes_nothing(tamper):
    state = train(fastdl.Adam(model(), 0.5, beta1=0.5), [5, 6]).state_dict()
    optimizer = train(fastdl.Adam(model()), [0])
    before = optimizer.state_dict()
    tamper(state)
    with pytest.raises((TypeError, ValueError)):
        optimizer.load_state_dict(state)
    assert_same_bits(optimizer.state_dict(), before)


def test_part_of_a_foreign_buffer_is_not_copied():
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(fastdl.Adam(np.frombuffer(bytearray(32), count=2)))


@pytest.mark.parametrize("protocol", range(6))
def test_an_unpickled_optimizer_can_be_pickled_again(protocol):
    once = pickle.loads(pickle.dumps(fastdl.Adam(model(), 0.5), protocol))
    assert pickle.loads(pickle.dumps(once, protocol)).lr == 0.5


def custom(step):
    return 0.5**step


@pytest.mark.parametrize(
    "lr",
    [
        custom,
        fastdl.schedules.warmup(custom, 5),
        fastdl.schedules.grow_batch(custom, batch_size=1, max_batch_size=2, num_samples=4)[0],
    ],
)
def test_a_state_with_a_custom_rate_needs_a_function(lr):
    optimizer = fastdl.Adam(model())
    with pytest.raises(ValueError, match="lr was a custom function"):
        optimizer.load_state_dict(train(fastdl.Adam(model(), lr), [0]).state_dict())
    assert optimizer.steps == 0


def test_a_stored_schedule_that_would_take_for_ever_is_refused():
    lr, _ = fastdl.schedules.grow_batch(0.1, batch_size=1, max_batch_size=2, num_samples=4)
    state = fastdl.Adam(model(), lr).state_dict() | {"steps": 2**60}
    with pytest.raises(ValueError, match="grow_batch covers"):
        fastdl.Adam(model()).load_state_dict(state)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_the_last_norm_and_added_attributes(clone):
    optimizer = train(fastdl.Adam(model()), [0])
    optimizer.note = "first run"
    copied = clone(optimizer)
    assert (copied.grad_norm, copied.note) == (optimizer.grad_norm, "first run")
    copied.load_state_dict(optimizer.state_dict())
    assert copied.grad_norm is None


OTHER_STATE = train(fastdl.Adam(model(), 0.5, beta1=0.5, amsgrad=True), [5, 6]).state_dict()


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer: optimizer.load_state_dict(OTHER_STATE),
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: setattr(optimizer, "amsgrad", True),
    ],
    ids=["load_state_dict", "state_dict", "setting"],
)
def test_an_interruption_leaves_the_state_before_or_after(action):
    at_every_bytecode(lambda: fastdl.Adam(model()), action, fastdl.Adam.state_dict)
