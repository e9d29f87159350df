"""A fit can be stopped, or saved, at any moment, and goes on exactly."""

import contextlib
import copy
import gc
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl

from tests.checks import run_python
from tests.mlp.networks import CLONES, LABELS, X, assert_same_run, small


def test_ctrl_c_leaves_a_whole_model(ctrl_c_works):
    def rate(step):
        if step == 10 and not interrupts:
            interrupts.append(signal.raise_signal(signal.SIGINT))
        return 0.01

    interrupts, net, limits = [], small(lr=rate, dropout=0.1), threadpoolctl.threadpool_info()
    with pytest.raises(KeyboardInterrupt):
        net.fit(X, LABELS, 3)
    assert (len(net.history.batch_cost), len(net.history.cost)) == (11, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert threadpoolctl.threadpool_info() == limits
    assert_same_run(
        copy.deepcopy(net).fit(X, LABELS, 2), small(lr=rate, dropout=0.1).fit(X, LABELS, 3)
    )


@pytest.fixture
def handle():
    """Installs signal handlers for the length of a test."""
    with contextlib.ExitStack() as cleanup:
        yield lambda number, handler: cleanup.callback(
            signal.signal, number, signal.signal(number, handler)
        )


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def rate_that_calls(action, step):
    """A constant rate that calls `action` once, in the middle of that step."""
    pending = [action]

    def rate(k):
        if k == step and pending:
            pending.pop()()
        return 0.01

    return rate


def uninterrupted(epochs=3):
    return small(lr=0.01, dropout=0.1).fit(X, LABELS, epochs)


def finished(net, epochs=3):
    net.lr = 0.01
    return net.fit(X, LABELS, epochs - len(net.history.cost))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM])
@pytest.mark.parametrize("step", [0, 6, 10])
def test_a_handler_that_saves_and_raises_runs_between_steps(number, step, handle):
    def save_and_stop(*_):
        copies.append(copy.deepcopy(net))
        raise Stop

    copies = []
    handle(number, save_and_stop)
    net = small(lr=rate_that_calls(lambda: signal.raise_signal(number), step), dropout=0.1)
    with pytest.raises(Stop):
        net.fit(X, LABELS, 3)
    assert signal.getsignal(number) is save_and_stop
    for stopped in (net, *copies):
        assert len(stopped.history.batch_cost) == step + 1
        assert_same_run(finished(stopped), uninterrupted())


def test_every_queued_handler_runs_though_the_first_raises(handle):
    def send_both():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)

    seen = []
    handle(signal.SIGUSR1, stop)
    handle(signal.SIGUSR2, lambda number, _: seen.append(number))
    with pytest.raises(Stop):
        small(lr=rate_that_calls(send_both, 3)).fit(X, LABELS)
    assert seen == [signal.SIGUSR2]


def test_a_handler_can_replace_itself(handle):
    handle(signal.SIGUSR1, lambda number, _: signal.signal(number, stop))
    small(lr=rate_that_calls(lambda: signal.raise_signal(signal.SIGUSR1), 3)).fit(X, LABELS, 1)
    assert signal.getsignal(signal.SIGUSR1) is stop


@pytest.fixture
def no_garbage_collection():
    """Python drops an exception raised in the collector's callbacks, and Hypothesis adds one."""
    gc.disable()
    yield
    gc.enable()


def test_a_timer_can_stop_a_fit_anywhere(handle, no_garbage_collection):
    handle(signal.SIGALRM, stop)
    net, delays = small(lr=0.01, dropout=0.1), np.random.default_rng(0)
    expected = uninterrupted(60)
    for _ in range(50):
        with contextlib.suppress(Stop):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
            finished(net, 60)
            signal.setitimer(signal.ITIMER_REAL, 0)
    assert_same_run(finished(net, 60), expected)


@pytest.mark.parametrize("progress", [None, False, True])
def test_a_signal_is_not_lost_in_the_finalizer_of_the_progress_bar(progress, handle, monkeypatch):
    handle(signal.SIGUSR1, stop)
    gc.collect()  # Other tests' bars must not send the signal.
    monkeypatch.setattr("tqdm.tqdm.__del__", lambda _: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(Stop) if progress else contextlib.nullcontext():
        small().fit(X, LABELS, 1, progress=progress)
    gc.collect()


def test_a_handler_installed_from_c_stays_installed():
    code = """
        import faulthandler, signal, numpy as np, fastdl
        signal.signal(signal.SIGINT, lambda *_: print("Python's handler"))
        faulthandler.register(signal.SIGINT, chain=True)
        rate = lambda step: signal.raise_signal(signal.SIGINT) or 0.01
        fastdl.MLP(lr=rate).fit(np.eye(2), [0, 1], 1)
        signal.raise_signal(signal.SIGINT)
    """
    result = run_python(code)
    assert result.stderr.count("Current thread") == 2
    assert result.stdout.count("Python's handler") == 2


def test_a_schedule_that_raises_leaves_a_whole_step():
    net = small(lr=rate_that_calls(stop, 10), dropout=0.1)
    with pytest.raises(Stop):
        net.fit(X, LABELS, 3)
    assert_same_run(finished(net), uninterrupted())


def test_saving_from_inside_a_step_is_refused():
    net = small(lr=rate_that_calls(lambda: copy.deepcopy(net), 3))
    with pytest.raises(RuntimeError, match="middle of a training step"):
        net.fit(X, LABELS)


@pytest.mark.parametrize("step", [0, 6, 10])
def test_another_thread_saves_a_whole_step_while_the_fit_goes_on(step):
    def start_saving():
        saves.append(other_thread.submit(copy.deepcopy, net))
        while not net._safe_points._reader_is_waiting:
            time.sleep(0.001)

    net, saves = small(lr=rate_that_calls(start_saving, step), dropout=0.1), []
    with ThreadPoolExecutor(1) as other_thread:
        net.fit(X, LABELS, 3)
    checkpoint = saves[0].result()
    assert len(checkpoint.history.batch_cost) == step + 1
    assert_same_run(net, uninterrupted())
    assert_same_run(finished(checkpoint), net)


OTHER_DATA = {
    "X": {"X": X[::-1]},
    "one value of X": {"X": np.where(np.arange(500).reshape(100, 5) == 333, 9, X)},
    "y": {"y": LABELS[::-1]},
    "weights": {"sample_weight": np.arange(1, 101)},
}


@pytest.mark.parametrize("clone", [CLONES["itself"], CLONES["file"]], ids=["itself", "file"])
@pytest.mark.parametrize(
    ("arguments", "steps"),
    [*((other, 7) for other in OTHER_DATA.values()), ({"X": pd.DataFrame(X.astype(float))}, 1)],
    ids=[*OTHER_DATA, "the same in another form"],
)
def test_only_the_same_data_finishes_an_interrupted_epoch(arguments, steps, clone, tmp_path):
    net = small(lr=rate_that_calls(stop, 6))
    with pytest.raises(Stop):
        net.fit(X, LABELS)
    net.lr = 0.01
    net = clone(net, tmp_path / "net").fit(**{"X": X, "y": LABELS} | arguments, epochs=1)
    assert net.history.steps == [6 + steps]
