"""A decaying rate against a growing batch (Smith et al.): the same accuracy in fewer updates."""

import fashion

import fastdl
from fastdl import schedules

train, test = fashion.load()
rows = len(train[0])
decaying = schedules.exponential(0.05, 0.25, decay_steps=4 * -(-rows // 100), staircase=True)
growing = schedules.grow_batch(decaying, batch_size=100, max_batch_size=2000, num_samples=rows)

(axes,) = fashion.panels("784-256-10, momentum")
for label, (lr, batch_size) in {"decaying rate": (decaying, 100), "growing batch": growing}.items():
    net = fastdl.MLP(
        256,
        optimizer="sgd",
        optimizer_options={"momentum": 0.9},
        lr=lr,
        batch_size=batch_size,
        seed=0,
    )
    fashion.plot_accuracy(axes, label, net.fit(*train, 12, validation_data=test), by_updates=True)
fashion.save(axes)
