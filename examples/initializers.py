"""He against Xavier and all zeros, through 30 ReLU layers of 128."""

import fashion

import fastdl

train, test = fashion.load()
(axes,) = fashion.panels("30 ReLU layers of 128")
for init in ("he", "xavier", "zeros"):
    net = fastdl.MLP(
        [128] * 30, init=init, batchnorm=None, optimizer="sgd", lr=0.002,
        optimizer_options={"momentum": 0.9}, standardize=False, seed=0,
    )  # fmt: skip
    loss, accuracy = net.fit(*train, 2).evaluate(*test)
    print(f"{init}: {accuracy:.2%} after 2 epochs")
    axes.plot(net.history.batch_cost, label=f"{init}: {accuracy:.0%}", linewidth=0.7)
axes.set(xlabel="updates", ylabel="the batch's cost")
axes.legend()
fashion.save(axes)
