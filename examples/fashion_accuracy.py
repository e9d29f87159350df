"""Trains 784-256-256-10 for 15 epochs, with Adam decaying by 0.8 an epoch."""

import fashion

import fastdl

train, test = fashion.load()
lr = fastdl.schedules.exponential(1e-3, 0.8, decay_steps=-(-len(train[0]) // 128), staircase=True)
net = fastdl.MLP((256, 256), lr=lr, dropout=0.1, seed=0).fit(*train, 15, validation_data=test)

cost, accuracy = fashion.panels("Cost", "Accuracy")
net.history.plot(cost).set_ylim(0, 1)
fashion.plot_accuracy(accuracy, "784-256-256-10", net)
fashion.save(accuracy)
