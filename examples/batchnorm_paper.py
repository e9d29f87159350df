"""Ioffe and Szegedy's sigmoid network with and without BatchNorm, and what BatchNorm allows."""

from typing import Any

import fashion
import numpy as np

import fastdl

train, test = fashion.load()


def small_weights(shape: tuple[int, int], rng: np.random.Generator, **_: Any) -> Any:
    return rng.normal(0, 0.1, shape)


def trained(epochs: int, **settings: Any) -> fastdl.MLP:
    net = fastdl.MLP(
        (100, 100, 100), activation="sigmoid", init=small_weights, optimizer="sgd",
        batch_size=60, standardize=False, seed=0, **settings,
    )  # fmt: skip
    return net.fit(*train, epochs, validation_data=test)


paper, freedoms = fashion.panels("784-100-100-100-10, sigmoid, rate 0.1", "What BatchNorm allows")
fashion.plot_accuracy(paper, "BatchNorm", trained(3, lr=0.1))
fashion.plot_accuracy(paper, "plain", trained(3, lr=0.1, batchnorm=None))

for label, batchnorm, lr, dropout, l2 in [
    ("BatchNorm", "before", 0.3, 0.3, 0.005),
    ("BatchNorm, rate x30", "before", 9, 0.3, 0.005),
    ("BatchNorm, rate x30, less dropout and L2", "before", 9, 0.05, 0.001),
    ("plain, rate x30, less dropout and L2", None, 9, 0.05, 0.001),
]:
    decaying = fastdl.schedules.cosine(lr, 10 * len(train[0]) // 60)
    net = trained(10, batchnorm=batchnorm, lr=decaying, dropout=dropout, l2=l2)
    fashion.plot_accuracy(freedoms, label, net)
fashion.save(paper)
