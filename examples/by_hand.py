"""A course-style network written by hand, one example per column, with a checkpoint.

Stop it whenever you like, and run it again: it goes on from its last checkpoint, in mid-epoch.
"""

import fashion
import numpy as np

import fastdl

EPOCHS, HIDDEN, STEPS_PER_CHECKPOINT = 3, 100, 200
(X, y), (X_test, y_test) = fashion.load()
scaler = fastdl.Standardizer(axis=0)
X, Y, X_test = scaler.fit_transform(X.T), np.eye(10, dtype=np.float32)[:, y], X_test.T

rng, norm = np.random.default_rng(0), fastdl.BatchNorm(HIDDEN, axis=0, relu=True)
weights = {
    "W1": fastdl.init.he((HIDDEN, 784), layout="out_in", rng=rng),
    "W2": fastdl.init.xavier((10, HIDDEN), layout="out_in", rng=rng),
    "b2": np.zeros((10, 1), np.float32),
}
lr = fastdl.schedules.inverse_time(0.002, decay_rate=1, decay_steps=1000)
optimizer = fastdl.Adam([weights, norm.params], lr)
batches = fastdl.Batches(X, Y, batch_size=64, axis=1, seed=0, merge_last=True)
cost, costs = fastdl.EMA(0.98), []

parts = {"norm": norm, "optimizer": optimizer, "batches": batches, "cost": cost}
checkpoint = fashion.arguments().output / "by_hand.npz"
if checkpoint.exists():
    fastdl.load(checkpoint, into={"weights": weights, "costs": costs, **parts})
    print(f"resuming at step {optimizer.steps}")

for _ in range(batches.epoch, EPOCHS):
    for A0, Y_batch in batches:
        A1 = norm.forward(weights["W1"] @ A0, training=True)
        Z2 = weights["W2"] @ A1 + weights["b2"]
        log_p = Z2 - np.logaddexp.reduce(Z2, axis=0)
        cost.update(-(Y_batch * log_p).sum(axis=0).mean())
        costs.append(cost.value)

        dZ2 = (np.exp(log_p) - Y_batch) / A0.shape[1]
        dZ1 = norm.backward(weights["W2"].T @ dZ2)
        grads = {"W1": dZ1 @ A0.T, "W2": dZ2 @ A1.T, "b2": dZ2.sum(axis=1, keepdims=True)}
        optimizer.step([grads, norm.grads])

        if optimizer.steps % STEPS_PER_CHECKPOINT == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            fastdl.save(checkpoint, {"weights": weights, "costs": costs, **states})

W1, b1 = fastdl.fold_batchnorm(weights["W1"], None, norm, layout="out_in")
A1 = np.maximum(W1 @ scaler.transform(X_test) + b1[:, None], 0)
accuracy = np.mean((weights["W2"] @ A1 + weights["b2"]).argmax(axis=0) == y_test)
print(f"{accuracy:.2%} after {optimizer.steps} updates, with the cost at {cost.value}")

(axes,) = fashion.panels("784-100-10, by hand")
axes.plot(costs)
axes.set(xlabel="updates", ylabel="moving average of the cost")
fashion.save(axes)
