"""Four optimizers on one network, and stochastic, mini-batch and full-batch descent."""

import fashion

import fastdl

(X, y), test = fashion.load()
optimizers, sizes = fashion.panels("784-128-10", "Descent on 2,000 rows")

for name, lr, options in [
    ("sgd", 0.01, {}),
    ("sgd", 0.01, {"momentum": 0.9}),
    ("rmsprop", 0.001, {}),
    ("adam", 0.001, {}),
]:
    net = fastdl.MLP(128, optimizer=name, optimizer_options=options, lr=lr, seed=0)
    net.fit(X, y, 10, validation_data=test)
    fashion.plot_accuracy(optimizers, "momentum" if options else name, net)

for label, size, lr, epochs in [
    ("stochastic", 1, 0.001, 1),
    ("mini-batch of 64", 64, 0.02, 10),
    ("full batch", None, 0.02, 300),
]:
    net = fastdl.MLP(128, batchnorm=None, optimizer="sgd", lr=lr, batch_size=size, seed=0)
    costs = net.fit(X[:2000], y[:2000], epochs).history.batch_cost[:300]
    sizes.plot(costs, label=label, alpha=0.4 if size == 1 else 1)
sizes.set(xlabel="updates", ylabel="the batch's cost", ylim=(0, 4))
sizes.legend(fontsize="small")
fashion.save(sizes)
