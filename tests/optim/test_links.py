"""An optimizer goes on training its model after a restore or a copy, or says that it cannot."""

import collections
import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import cloudpickle
import joblib
import numpy as np
import pytest

import fastdl
from tests.checks import assert_same_bits

X = np.sin(np.arange(24.0) ** 2).reshape(8, 3)
Pair = collections.namedtuple("Pair", "first second")


def through_joblib(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    file.seek(0)
    return joblib.load(file)


def out_of_band(value):
    buffers = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(pickled, buffers=[bytearray(buffer.raw()) for buffer in buffers])


COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 0": lambda value: pickle.loads(pickle.dumps(value, 0)),
    "protocol 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "out of band": out_of_band,
    "cloudpickle": lambda value: pickle.loads(cloudpickle.dumps(value)),
    "multiprocessing": lambda value: pickle.loads(ForkingPickler.dumps(value)),
    "deepcopy": copy.deepcopy,
    "joblib": through_joblib,
}
every_copier = pytest.mark.parametrize("clone", COPIERS.values(), ids=COPIERS)

# The array that a model holds, and the one that its optimizer gets, from an array of 6 numbers.
VIEWS = {
    "the same": lambda flat: (flat, flat),
    "the same view": lambda flat: (flat.reshape(2, 3),) * 2,
    "a view of the owner": lambda flat: (flat, flat.reshape(2, 3).T),
    "reversed": lambda flat: (flat, flat[::-1]),
    "two views": lambda flat: (flat.reshape(2, 3), flat.reshape(2, 3).T),
    "the owner of a view": lambda flat: (flat.reshape(2, 3).T, flat),
}


@every_copier
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_a_copy_trains_the_copied_array(clone, views, order):
    W, param = views(np.arange(6.0))
    optimizer, grad = fastdl.SGD(param, 1.0), np.arange(6.0).reshape(param.shape) ** 2
    copied_W, copied = clone((W, optimizer)[::order])[::order]
    for _ in range(2):
        copied.step(grad)
        assert not np.array_equal(copied_W, W)
        optimizer.step(grad)
        assert_same_bits(copied_W, W)


@every_copier
@pytest.mark.parametrize("container", [list, tuple, Pair._make])
@pytest.mark.parametrize("model_holds_optimizer", [False, True])
def test_a_new_container_of_a_models_arrays(clone, container, model_holds_optimizer):
    model = SimpleNamespace(W=np.zeros((2, 2)), biases=[np.zeros(2)])
    optimizer = fastdl.SGD(container([model.W, model.biases[0]]), 1.0)
    if model_holds_optimizer:
        model.optimizer = optimizer
    for step in (1, 2):  # The second round copies a copy.
        model, optimizer = clone((model, optimizer))
        optimizer.step([np.ones((2, 2)), [2, 2]])
        assert (model.W.mean(), model.biases[0].mean()) == (-step, -2 * step)
    assert type(optimizer.params) is type(container([0, 0]))


@every_copier
def test_a_shared_container_beside_a_copy_of_its_values(clone):
    W = np.zeros(2)
    params = {"W": W}
    params, best, optimizer = clone((params, copy.deepcopy(params), fastdl.SGD(params, 1.0)))
    optimizer.step({"W": [1, 1]})
    assert (params["W"].tolist(), best["W"].tolist()) == ([-1, -1], [0, 0])


@every_copier
@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_an_optimizer_copied_alone_trains_its_own_arrays(clone, views):
    W, param = views(np.zeros(6))
    trainer = SimpleNamespace(W=W, optimizer=fastdl.SGD([param], 1.0))
    copied = clone(trainer.optimizer)
    copied.step([np.ones(param.shape)])
    assert (copied.params[0] == -1).all()
    assert not W.any()


@every_copier
@pytest.mark.parametrize(
    "held", [lambda flat: [flat[:3], flat[3:]], lambda flat: [flat, flat.reshape(2, 3)]]
)
def test_what_cannot_be_linked_is_refused(clone, held):
    flat = np.zeros(6)

    def copy_and_step():
        _, optimizer = clone((held(flat), fastdl.SGD(flat, 1.0)))
        optimizer.step(np.ones(6))

    with pytest.raises((TypeError, RuntimeError), match=r"params.*state_dict"):
        copy_and_step()


@every_copier
def test_a_row_kept_from_the_last_pass_is_no_obstacle(clone):
    model = SimpleNamespace(params={"table": np.zeros((3, 2))})
    model.row = model.params["table"][0]
    model, optimizer = clone((model, fastdl.SGD(model.params, 1.0)))
    model.row = model.params["table"][1]
    optimizer.step({"table": np.ones((3, 2))})
    assert model.row.tolist() == [-1, -1]


def test_joblibs_memory_maps(tmp_path):
    model = SimpleNamespace(W=np.zeros(3))
    joblib.dump((model, fastdl.SGD([model.W], 1.0)), tmp_path / "pair")
    model, optimizer = joblib.load(tmp_path / "pair", mmap_mode="c")
    optimizer.step([np.ones(3)])
    assert (model.W == -1).all()
    with pytest.raises(ValueError, match="read-only"):
        joblib.load(tmp_path / "pair", mmap_mode="r")


def test_a_shallow_copy_trains_the_same_arrays_with_its_own_state():
    flat = np.zeros(4)
    optimizer = fastdl.SGD(flat[:2], 1.0, momentum=0.5)
    copy.copy(optimizer).step([1, 1])
    assert (flat.tolist(), optimizer.steps) == ([-1, -1, 0, 0], 0)


NESTINGS = {
    "dict": lambda inner: {"bn": inner},
    "list": lambda inner: {"layers": [inner]},
    "tuple": lambda inner: {"layers": (inner,)},
}


def train(layer, optimizer, nest, steps):
    for _ in range(steps):
        layer.forward(X, training=True)
        layer.backward(X[::-1])
        optimizer.step(nest(layer.grads))


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("clone", [lambda pair: pair, copy.deepcopy], ids=["new", "copied"])
def test_updating_params_from_a_checkpoint_keeps_a_layer_training(nest, clone, tmp_path):
    def make():
        layer = fastdl.BatchNorm(3, relu=True, dtype=float)
        return clone((fastdl.Adam(nest(layer.params), 0.1), layer))[::-1]

    (original, optimizer), (layer, resumed) = make(), make()
    for _ in range(2):
        train(original, optimizer, nest, 2)
        fastdl.save(tmp_path / "c", {"params": optimizer.params, "state": optimizer.state_dict()})
        saved = fastdl.load(tmp_path / "c")
        resumed.params.update(saved["params"])
        resumed.load_state_dict(saved["state"])
        assert_same_bits(layer.params, original.params)
        train(original, optimizer, nest, 2)
        train(layer, resumed, nest, 2)
        assert_same_bits(layer.params, original.params)


def test_a_step_also_notices_a_replaced_dict_of_a_layer():
    layer = fastdl.BatchNorm(1)
    params = {"bn": layer.params}
    optimizer, grads = fastdl.SGD(params, 1.0), {"bn": {"gamma": [1], "beta": [1]}}
    optimizer.step(grads)
    params["bn"] = {"gamma": np.float32([5]), "beta": np.float32([7, 7])}
    with pytest.raises(ValueError, match=r"params\['bn'\]\['beta'\] has shape"):
        optimizer.step(grads)
    params["bn"]["beta"] = np.float32([7])
    optimizer.step(grads)
    assert (layer.gamma[0], layer.beta[0], params["bn"] is layer.params) == (4, 6, True)


@pytest.mark.parametrize("new", [lambda: fastdl.BatchNorm(1), lambda: None], ids=["layer", "plain"])
def test_other_replacements_train_the_new_arrays_and_leave_the_old(new):
    layers = new(), new()
    old, replacement = [
        layer.params if layer else {"gamma": np.ones(1), "beta": np.zeros(1)} for layer in layers
    ]
    params = {"inner": old}
    optimizer = fastdl.SGD(params, 1.0)
    params["inner"] = replacement
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step({"inner": {"gamma": [1], "beta": [1]}})
    assert (old["gamma"][0], replacement["gamma"][0]) == (1, 0)
