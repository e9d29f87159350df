import numpy as np
import pytest
import torch
from torch import nn

import fastdl

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "identity": nn.Identity}


def same_in_pytorch(net):
    layers, weights = [], net.params["weights"]
    for W in weights:
        hidden = W is not weights[-1]
        linear = nn.Linear(*W.shape, bias=not (hidden and net.batchnorm == "before"))
        linear.weight.data = torch.tensor(W.T)
        if linear.bias is not None:
            nn.init.zeros_(linear.bias)
        norm = [nn.BatchNorm1d(W.shape[1])] if net.batchnorm else []
        rest = [*norm, ACTIVATIONS[net.activation]()] if hidden else []
        layers += [linear, *(reversed(rest) if net.batchnorm == "after" else rest)]
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize("batchnorm", [None, "before", "after"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("ours", "theirs"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_20_float64_steps(ours, theirs, activation, batchnorm, rng):
    X, y = rng.normal(size=(160, 6)), rng.integers(0, 3, 160)
    # A bias whose gradient cancels leaves only rounding, which Adam's default eps would magnify.
    options = {"eps": 1e-4} if ours == "adam" else {"momentum": 0.9}
    net = fastdl.MLP(
        (9, 7), activation=activation, batchnorm=batchnorm, l2=0.4, optimizer=ours, lr=0.02,
        optimizer_options=options, batch_size=8, standardize=False, dtype=float, seed=3,
    ).fit(X, y, 0)  # fmt: skip
    model, costs = same_in_pytorch(net), []
    optimizer = theirs(model.parameters(), lr=0.02, **options)
    for rows in fastdl.permutation(160, 3).reshape(20, 8):
        optimizer.zero_grad()
        penalty = sum(p.square().sum() for p in model.parameters() if p.ndim == 2) * 0.4 / 16
        cost = (
            nn.functional.cross_entropy(model(torch.tensor(X[rows])), torch.tensor(y[rows]))
            + penalty
        )
        cost.backward()
        optimizer.step()
        costs.append(cost.item())
    np.testing.assert_allclose(net.fit(X, y, 1).history.batch_cost, costs, rtol=1e-10)
    expected = model.eval()(torch.tensor(X)).softmax(1).detach().numpy()
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-10)
