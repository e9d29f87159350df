"""A converted layer keeps PyTorch's class, and is copied, pickled and freed like PyTorch's."""

import abc
import copy
import gc
import inspect
import io
import pickle
import re
import weakref

import cloudpickle
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import fastdl.torch
from tests.checks import ROOT
from tests.torch.layers import assert_fell_back, assert_on_kernels, both_passes, images, layer_pair

pytestmark = pytest.mark.usefixtures("_kernels_at_any_size")


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"])
def test_the_class_is_pytorchs(name):
    ours, theirs = getattr(fastdl.torch, name), getattr(nn, name)
    for layer in (ours(3, momentum=None), fastdl.torch.convert_batchnorm(theirs(3, momentum=None))):
        assert type(layer) is theirs
        assert isinstance(layer, ours)
        assert repr(layer) == repr(theirs(3, momentum=None))
        assert inspect.signature(layer.forward) == inspect.signature(theirs(3).forward)
    assert not isinstance(theirs(3), ours)
    assert issubclass(ours, theirs)
    assert inspect.signature(ours) == inspect.signature(theirs)


def test_a_layer_is_no_instance_of_another_rank():
    assert not isinstance(fastdl.torch.BatchNorm1d(3), fastdl.torch.BatchNorm2d)


def test_converting_keeps_the_objects_and_leaves_other_classes_alone():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2)), nn.SyncBatchNorm(2), nn.BatchNorm3d(2))
    before = [*model.modules(), *model.state_dict(keep_vars=True).values()]
    assert fastdl.torch.convert_batchnorm(fastdl.torch.convert_batchnorm(model)) is model
    after = [*model.modules(), *model.state_dict(keep_vars=True).values()]
    assert list(map(id, after)) == list(map(id, before))
    assert isinstance(model[0][0], fastdl.torch.BatchNorm1d)
    assert isinstance(model[2], fastdl.torch.BatchNorm3d)
    assert "forward" not in vars(model[1])


def test_converting_needs_a_module():
    with pytest.raises(TypeError, match="not list"):
        fastdl.torch.convert_batchnorm([nn.BatchNorm1d(2)])


class Doubled(fastdl.torch.BatchNorm2d, abc.ABC):
    def forward(self, input):
        return 2 * super().forward(input)


def test_a_subclass_runs_on_the_kernels():
    layer = pickle.loads(pickle.dumps(Doubled(6, dtype=torch.float64)))
    assert type(layer) is Doubled
    assert isinstance(layer, fastdl.torch.BatchNorm2d)
    assert not isinstance(fastdl.torch.BatchNorm2d(6), Doubled)
    plain = nn.BatchNorm2d(6, dtype=torch.float64)
    assert_close(both_passes(layer, images()), both_passes(plain, images(), lambda f, x: 2 * f(x)))
    assert_on_kernels(layer)


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def replica_of(layer):
    replica = layer._replicate_for_data_parallel()
    replica._parameters = layer._parameters.copy()
    return replica


FULL_COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "cloudpickle": lambda layer: pickle.loads(cloudpickle.dumps(layer)),
    "torch.save": saved_and_loaded,
}
COPIES = FULL_COPIES | {"copy": copy.copy, "DataParallel": replica_of}


def run_changed(duplicate):
    """Runs a copy in a mode and with tensors that the original does not have."""
    duplicate.eval()
    duplicate._buffers = duplicate._buffers | {"running_var": torch.full([6], 9.0).double()}
    return both_passes(duplicate, images())


@pytest.mark.parametrize("keep_original", [True, False])
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_computes_with_its_own_mode_and_tensors(how, keep_original):
    pair = list(layer_pair())
    ours, theirs = (COPIES[how](COPIES[how](layer)) for layer in pair)
    if not keep_original:
        pair.clear()
    assert type(ours) is nn.BatchNorm2d
    assert_close(run_changed(ours), run_changed(theirs))
    assert_on_kernels(ours)
    if keep_original:
        assert_fell_back(pair[0], "has not run yet")
        assert_close(*(both_passes(layer, images()) for layer in pair))


@pytest.mark.parametrize("how", ["as built", *COPIES])
def test_deleting_a_layer_frees_it_without_the_garbage_collector(how):
    layer = COPIES.get(how, lambda layer: layer)(layer_pair()[0])
    layer(images()).sum().backward()
    assert_on_kernels(layer)
    references = [weakref.ref(each) for each in (layer, layer.weight, layer.running_mean)]
    gc.disable()
    try:
        del layer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_forward_outlives_its_layer():
    ours, theirs = [layer.eval().forward for layer in layer_pair()]
    assert_close(ours(input=images()), theirs(images()))
    assert "Normalize" in ours(images()).grad_fn.name()


def test_pickles_name_only_public_paths():
    model = nn.Sequential(layer_pair()[0], layer_pair(2)[0])
    model.shortcut = model[0].forward
    model[1](torch.randn(3, 6, dtype=torch.float64))
    names = set(re.findall(rb"fastdl[\w.]*\n\w+", pickle.dumps(model, protocol=2)))
    assert names == {b"fastdl.torch\nBatchNorm1d", b"fastdl.torch\nBatchNorm2d"}


def test_layers_pickled_by_the_first_release_come_back_converted():
    model, _ = pickle.loads((ROOT / "tests/storage/format_1/torch_sgd.pickle").read_bytes())
    assert [type(layer) for layer in model[1:]] == [nn.BatchNorm1d] * 2
    model(torch.randn(5, 3, dtype=torch.float64)).sum().backward()
    assert_on_kernels(model)


class CountedSquare(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight**2


@pytest.mark.parametrize("copied", [False, True])
def test_parametrizations(copied):
    pair = layer_pair()
    for layer in pair:
        parametrize.register_parametrization(layer, "weight", CountedSquare())
    originals, pair = pair, copy.deepcopy(pair) if copied else pair
    assert_close(*map(run_changed, pair))
    assert_on_kernels(pair[0])
    assert originals[0].training == copied
    for layer in pair:
        layer(images().transpose(2, 3))
    assert_fell_back(pair[0], "neither contiguous")
    assert len({layer.parametrizations.weight[0].calls for layer in pair}) == 1


def test_pruning():
    pair = [prune.l1_unstructured(layer, "weight", amount=2) for layer in layer_pair()]
    assert_close(*(both_passes(layer, images()) for layer in pair))
    assert_on_kernels(pair[0])


class AddOne(ModelHook):
    def post_forward(self, module, output):
        return output + 1


@pytest.mark.parametrize("how", FULL_COPIES)
def test_accelerates_hooks(how):
    originals = [add_hook_to_module(layer, AddOne()) for layer in layer_pair()]
    if how in ("pickle", "torch.save"):  # PyTorch's own layer cannot be pickled with a hook either.
        originals = [remove_hook_from_module(layer) for layer in originals]
    pair = [FULL_COPIES[how](layer) for layer in originals]
    assert_close(*map(run_changed, pair))
    assert_on_kernels(pair[0])
    pair = [copy.deepcopy(remove_hook_from_module(layer)) for layer in pair]
    assert_close(*map(run_changed, pair))
    assert_on_kernels(pair[0])


def test_a_forward_that_other_code_replaced_is_kept():
    plain = layer_pair()[1]
    layer = fastdl.torch.convert_batchnorm(add_hook_to_module(copy.deepcopy(plain), AddOne()))
    assert_close(layer(images()), plain(images()) + 1)
    assert_fell_back(layer, "other code replaced")
    fastdl.torch.convert_batchnorm(remove_hook_from_module(layer))(images())
    assert_on_kernels(layer, passes=("forward",))


class Scaled(nn.BatchNorm2d):
    def forward(self, x, scale):
        return scale * x


def test_changing_the_class_after_converting_takes_effect():
    layer = layer_pair()[0]
    layer.__class__ = Scaled
    for each in (layer, copy.copy(layer), copy.deepcopy(layer)):
        assert type(each) is Scaled
        assert_close(each(images(), scale=3), 3 * images())
