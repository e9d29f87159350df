"""A small data set and network, and the ways to copy one."""

import copy
import pickle

import joblib
import numpy as np

from fastdl import MLP
from tests.checks import assert_same_bits

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 5)).astype(np.float32)
LABELS = np.array(["cat", "dog", "émeu"])[(X[:, 0] > 0).astype(int) + (X[:, 1] > 0)]


def small(**settings):
    """On all of X, its epochs have 7 steps."""
    return MLP(**{"hidden": (8, 8), "batch_size": 16, "seed": 0} | settings)


def assert_same_run(actual, expected):
    states = [net.__getstate__() for net in (actual, expected)]
    assert_same_bits(*([state["learned"], state["history"]] for state in states))


def through_a_file(net, path):
    net.save(path)
    return MLP.load(path)


def through_joblib(net, path):
    joblib.dump(net, path)
    return joblib.load(path, mmap_mode="r")


CLONES = {
    "itself": lambda net, _: net,
    "file": through_a_file,
    "joblib": through_joblib,
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "deepcopy": lambda net, _: copy.deepcopy(net),
}
