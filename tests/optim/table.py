"""Every form of every optimizer, for the tests that they all must pass."""

import inspect
from typing import NamedTuple

import numpy as np
import pytest

import fastdl


class Form(NamedTuple):
    kind: str
    options: dict
    state_names: tuple

    def optimizer(self, params, lr=0.01, **more):
        return getattr(fastdl, self.kind)(params, lr, **self.options | more)

    def zeros(self, param):
        return {name: np.zeros(param.shape, param.dtype) for name in self.state_names}

    def update(self, module, param, grad, state, step, lr=0.01, **more):
        function = getattr(module, f"{self.kind.lower()}_update")
        arguments = self.options | more | state
        if "step" in inspect.signature(function).parameters:
            arguments["step"] = step
        if self.kind == "SGD":
            arguments.setdefault("velocity", None)
        function(param, grad, lr=lr, **arguments)


FORMS = {
    "sgd": Form("SGD", {}, ()),
    "sgd-momentum": Form("SGD", {"momentum": 0.9}, ("velocity",)),
    "sgd-dampened": Form("SGD", {"momentum": 0.8, "dampening": 0.3}, ("velocity",)),
    "sgd-nesterov": Form("SGD", {"momentum": 0.9, "nesterov": True}, ("velocity",)),
    "sgd-keras": Form("SGD", {"momentum": 0.9, "lr_in_velocity": True}, ("velocity",)),
    "sgd-keras-nesterov": Form(
        "SGD", {"momentum": 0.7, "lr_in_velocity": True, "nesterov": True}, ("velocity",)
    ),
    "momentum": Form("Momentum", {}, ("velocity",)),
    "rmsprop": Form("RMSprop", {}, ("mean_square",)),
    "rmsprop-outside": Form("RMSprop", {"eps_inside_root": False, "eps": 0.01}, ("mean_square",)),
    "rmsprop-centered": Form(
        "RMSprop", {"centered": True, "momentum": 0.5}, ("mean_square", "mean_grad", "velocity")
    ),
    "rmsprop-keras": Form(
        "RMSprop", {"momentum": 0.9, "lr_in_velocity": True}, ("mean_square", "velocity")
    ),
    "adam": Form("Adam", {}, ("m", "v")),
    "adam-keras": Form("Adam", {"eps_before_correction": True, "eps": 0.01}, ("m", "v")),
    "amsgrad": Form("Adam", {"amsgrad": True, "beta2": 0.5}, ("m", "v", "max_v")),
}
SHARED_OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"weight_decay": 0.1, "decoupled_decay": True},
    {"weight_decay": 0.1, "maximize": True, "check_finite": False},
]


def forms(*names):
    names = names or list(FORMS)
    return pytest.mark.parametrize("form", [FORMS[name] for name in names], ids=names)


every_form = forms()
every_loop = forms("sgd-nesterov", "rmsprop-centered", "amsgrad")
