"""Early stopping goes back to the whole of the best epoch, and survives a stop."""

import copy
import signal

import numpy as np
import pytest

import fastdl
from fastdl import schedules
from tests.checks import assert_same_bits
from tests.mlp.networks import CLONES, LABELS, RNG, X, assert_same_run, small

NOISE = X[50:], np.random.default_rng(1).permutation(LABELS[50:])
OVERFITTING = {"X": X[:50], "y": LABELS[:50], "validation_data": NOISE}


def test_early_stopping_restores_the_best_weights():
    held_out = X[50:], RNG.permutation(LABELS[50:])
    net = small(lr=0.02).fit(X[:50], LABELS[:50], 99, validation_data=held_out, early_stopping=3)
    losses = net.history.validation_loss
    assert np.argmin(losses) == len(losses) - 4
    assert net.evaluate(*held_out) == (min(losses), net.history.validation_accuracy[-4])


@pytest.mark.parametrize("last_step", [6, 10], ids=["at an epoch's end", "in mid-epoch"])
def test_ctrl_c_with_early_stopping_ends_at_the_best_epoch(last_step, ctrl_c_works):
    def rate(step):
        if step == last_step and not interrupts:
            interrupts.append(signal.raise_signal(signal.SIGINT))
        return 0.01

    interrupts, net = [], small(lr=rate)
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, LABELS, 5, validation_data=(X, LABELS), early_stopping=3)
    assert [net.evaluate(X, LABELS)[0]] == list(net.history.validation_loss)
    assert net.fit(X, LABELS, 1).history.steps[-1] == last_step + 1 + 7


def test_the_best_weights_outlast_divergence_and_a_second_fit():
    data, net = (X, X[:, 0]), small(loss="mse", optimizer="sgd", lr=0.01)
    best = net.fit(*data, 3, validation_data=data, early_stopping=9).evaluate(*data)[0]
    net.lr = 1e6
    with pytest.raises(fastdl.DivergenceError):
        net.fit(*data, 9, validation_data=data, early_stopping=9)
    assert net.evaluate(*data)[0] == best


def overfitting_network(**settings):
    return small(**{"lr": schedules.exponential(0.02, 0.9, 4), "dropout": 0.1} | settings)


def test_the_optimizer_and_the_epoch_go_back_with_the_weights():
    stopped = overfitting_network().fit(**OVERFITTING, epochs=99, early_stopping=3)
    best_epochs = np.argmin(stopped.history.validation_loss) + 1
    expected = overfitting_network().fit(**OVERFITTING, epochs=best_epochs + 2)
    assert_same_bits(stopped.fit(**OVERFITTING, epochs=2).params, expected.params)
    assert stopped.history.steps[-1] == len(stopped.history.batch_cost)


@pytest.mark.parametrize("clone", list(CLONES.values())[1:], ids=list(CLONES)[1:])
def test_a_checkpoint_from_any_epoch_ends_as_the_whole_run_does(clone, tmp_path):
    def keep(net):
        checkpoints.append(clone(net, tmp_path / str(len(checkpoints))))

    checkpoints = []
    whole = overfitting_network().fit(**OVERFITTING, epochs=99, early_stopping=3, callback=keep)
    assert len(checkpoints) > 3
    for checkpoint in checkpoints:
        assert_same_run(checkpoint.fit(**OVERFITTING, epochs=99, early_stopping=3), whole)


@pytest.mark.parametrize("clone", [CLONES["itself"], CLONES["file"]], ids=["itself", "file"])
def test_fits_of_one_epoch_add_up_to_the_whole_run(clone, tmp_path):
    whole = overfitting_network().fit(**OVERFITTING, epochs=99, early_stopping=3)
    net = overfitting_network()
    for _ in whole.history.cost:
        net = clone(net.fit(**OVERFITTING, epochs=1, early_stopping=3), tmp_path / "net")
        assert net.evaluate(*NOISE)[0] == min(net.history.validation_loss)
    assert_same_run(net, whole)


def test_ctrl_c_at_any_step_does_not_change_the_result(ctrl_c_works):
    def rate(step):
        if step in stops:
            stops.remove(step)
            signal.raise_signal(signal.SIGINT)
        return 0.02

    stops = []
    whole = overfitting_network(lr=rate).fit(**OVERFITTING, epochs=99, early_stopping=3)
    for step in range(whole.history.steps[-1]):
        stops, net = [step], overfitting_network(lr=rate)
        with pytest.raises(KeyboardInterrupt):
            net.fit(**OVERFITTING, epochs=99, early_stopping=3)
        assert_same_run(net.fit(**OVERFITTING, epochs=99, early_stopping=3), whole)


@pytest.mark.parametrize("change", ["weights", "rate", "data"])
def test_after_a_change_the_next_fit_starts_from_the_live_weights(change):
    net = overfitting_network().fit(**OVERFITTING, epochs=12, early_stopping=50)
    assert np.argmin(net.history.validation_loss) < 11
    arguments = OVERFITTING | ({"X": -X[:50]} if change == "data" else {})
    if change == "weights":
        net.params["weights"][0][0] = 0
    if change == "rate":
        net.lr = 0.001
    expected = copy.deepcopy(net).fit(**arguments, epochs=1)
    net.fit(**arguments, epochs=1, early_stopping=50)
    assert net.history.cost[-1] == expected.history.cost[-1]
