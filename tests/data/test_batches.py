import copy
import itertools
import json
import pickle
from collections.abc import Iterable

import numpy as np
import pytest
from scipy import sparse
from tqdm import tqdm

import fastdl
from tests.checks import assert_same_bits, peak_allocation
from tests.storage.interrupting import at_every_bytecode

ENDINGS = [{}, {"drop_last": True}, {"merge_last": True}]


def numbers(n=10, batch_size=3, seed=0, **options):
    return fastdl.Batches(np.arange(n), batch_size=batch_size, seed=seed, **options)


def epoch_of(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    ("n", "options", "sizes"),
    [
        (10, {}, [3, 3, 3, 1]),
        (10, {"drop_last": True}, [3, 3, 3]),
        (10, {"merge_last": True}, [3, 3, 4]),
        (9, {"merge_last": True}, [3, 3, 3]),
        (2, {"merge_last": True}, [2]),
        (2, {"drop_last": True}, []),
        (0, {}, []),
        (4, {"batch_size": 2**62}, [4]),
    ],
)
def test_kept_batches_are_the_permutation_cut_up(n, options, sizes):
    batches = numbers(n, **options)
    assert len(batches) == len(sizes)
    kept = list(batches)
    assert [len(batch) for batch in kept] == sizes
    assert list(itertools.chain(*kept)) == fastdl.permutation(n, 0)[: sum(sizes)].tolist()


@pytest.mark.parametrize("reuse", [False, True])
def test_every_row_comes_once_with_its_label(reuse):
    labels = np.arange(23)
    record = np.rec.fromarrays([labels, labels / 2], names="whole,half")
    arrays = labels, labels.astype(str), labels.astype(object), record, [labels, labels]
    matrix = sparse.coo_matrix(labels[:, None])
    seen = []
    for batch in fastdl.Batches(
        *arrays, matrix, batch_size=5, axis=(0, 0, 0, 0, 1, 0), reuse=reuse
    ):
        label, text, objects, records, columns, rows = batch
        for same in (text.astype(int), objects, records["whole"], columns[1], rows.toarray()[:, 0]):
            assert same.tolist() == label.tolist()
        seen += label.tolist()
    assert sorted(seen) == labels.tolist()


def test_reuse_overwrites_the_batch_unless_that_was_tampered_with():
    expected, epoch = epoch_of(numbers(20, 4)), iter(numbers(20, 4, reuse=True))
    first = next(epoch)
    assert next(epoch) is first
    first.resize(2, 2)
    third = next(epoch)
    third.flags.writeable = False
    assert epoch_of([third, next(epoch)]) == expected[2:4]


def test_epochs_advance_and_can_be_set():
    batches = numbers(30)
    first, second = epoch_of(batches), epoch_of(batches)
    assert first != second
    assert batches.epoch == 2
    batches.epoch = 0
    next(iter(batches))
    assert batches.epoch == 0
    assert epoch_of(batches) == second


def test_without_shuffling_batches_are_copies_in_order():
    X = np.arange(5)
    batches = list(fastdl.Batches(X, batch_size=2, shuffle=False))
    assert epoch_of(batches) == [[0, 1], [2, 3], [4]]
    assert not np.shares_memory(batches[0], X)


def test_the_batch_can_grow():
    batches = numbers(8, lambda epoch: 2**epoch)
    assert [(len(batches), len(list(batches))) for _ in range(3)] == [(8, 8), (4, 4), (2, 2)]


def through_json(batches, **options):
    fresh = numbers(batch_size=7, seed=99, shard=options.get("shard"))
    fresh.load_state_dict(json.loads(json.dumps(batches.state_dict())))
    return fresh


@pytest.mark.parametrize("options", [*ENDINGS, {"shard": (1, 3), "seed": 4}, {"shuffle": False}])
def test_resumes_after_any_batch(options):
    batches, run, copies = numbers(**{"seed": None} | options), [], []

    def take_copies():
        clones = through_json(batches, **options), pickle.loads(pickle.dumps(batches))
        copies.extend((len(run), clone) for clone in [*clones, copy.deepcopy(batches)])

    for _ in range(2):
        for batch in batches:
            run.append(batch.tolist())
            take_copies()
        take_copies()
    run += epoch_of(batches)
    for done, resumed in copies:
        rest = [batch for _ in range(resumed.epoch, 3) for batch in epoch_of(resumed)]
        assert rest == run[done:]


def test_a_resumed_epoch_can_be_saved_again():
    batches, seen = numbers(), []
    for _ in range(4):
        seen.append(next(iter(batches)).tolist())
        batches = through_json(batches)
    assert seen == epoch_of(numbers())
    assert (epoch_of(batches), batches.epoch) == ([], 1)


@pytest.mark.parametrize("ending", ENDINGS)
def test_shards_cover_the_order_and_repeat_only_what_they_must(ending):
    for n, size, ranks in itertools.product(range(26), (1, 2, 5), (2, 3, 4)):
        shards = [epoch_of(numbers(n, size, shard=(r, ranks), **ending)) for r in range(ranks)]
        whole = epoch_of(numbers(n, size * ranks, **ending))
        assert {len(shard) for shard in shards} == {len(whole)}
        for parts, joint in zip(zip(*shards, strict=True), whole, strict=True):
            rows = list(itertools.chain(*parts))
            assert all(parts)
            assert set(joint) <= set(rows)
            assert len(rows) == max(len(joint), ranks)


def test_a_state_loads_on_any_rank_of_any_world():
    ranks = [numbers(21, 2, shard=(rank, 2)) for rank in range(2)]
    seen = [row for batches in ranks for row in next(iter(batches))]
    for rank in range(3):
        resumed = numbers(21, shard=(rank, 3))
        resumed.load_state_dict(ranks[1].state_dict())
        seen += itertools.chain(*resumed)
    assert sorted(seen) == list(range(21))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shard": (0, 2), "seed": None}, ValueError, "needs a seed"),
        ({"shard": (2, 2)}, ValueError, "rank"),
        ({"shard": 2}, TypeError, "shard"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 2.0}, TypeError, "batch_size"),
        ({"batch_size": lambda epoch: 0}, ValueError, r"batch_size\(0\)"),
        ({"drop_last": True, "merge_last": True}, ValueError, "not both"),
        ({"axis": (0, 0)}, ValueError, "axis has 2 entries"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        iter(numbers(**options))


def test_labels_one_short_are_refused():
    with pytest.raises(ValueError, match=r"\[10, 9\]"):
        fastdl.Batches(np.ones((10, 2)), np.ones(9), batch_size=2)


@pytest.mark.parametrize(
    "change",
    [{"rows": 11}, {"position": 11}, {"epoch": -1}, {"seed": None}, {"batch_size": 0}, {"x": 1}],
)
def test_a_bad_state_changes_nothing(change):
    batches = numbers()
    with pytest.raises((TypeError, ValueError), match=next(iter(change))):
        batches.load_state_dict(numbers(seed=5, drop_last=True).state_dict() | change)
    assert_same_bits(batches.state_dict(), numbers().state_dict())


def test_a_memory_map_past_4_gib(tmp_path):
    rows, width = 2100, 2**21
    X = np.memmap(tmp_path / "X", np.uint8, "w+", shape=(rows, width)).view(np.int64)
    X[:, 0] = X[:, 511] = np.arange(rows)  # The rest is a hole in the file.
    seen = []

    def epoch():
        for batch in fastdl.Batches(X[:, :512], batch_size=8, seed=0):
            assert (batch[:, 0] == batch[:, -1]).all()
            seen.extend(batch[:, 0].tolist())

    assert X.nbytes > 2**32
    assert peak_allocation(epoch) < 300_000
    assert sorted(seen) == list(range(rows))


def test_len_is_of_the_next_epoch_once_a_loop_is_left():
    batches = numbers(8, lambda epoch: 2**epoch)
    for _ in batches:
        assert len(batches) == 8
        break
    assert len(batches) == len(epoch_of(batches)) == 4


def resumed_in_mid_epoch():
    batches = numbers()
    next(iter(batches))
    return through_json(batches)


def after_a_break():
    batches = numbers()
    next(iter(batches))
    return batches


@pytest.mark.parametrize("make", [numbers, resumed_in_mid_epoch, after_a_break])
@pytest.mark.parametrize(
    "look",
    [
        np.iterable,
        iter,
        len,
        enumerate,
        lambda batches: isinstance(batches, Iterable),
        lambda batches: iter(tqdm(batches, disable=True)),
        lambda batches: iter(batches).__length_hint__(),
    ],
)
def test_an_iterator_that_is_never_advanced_changes_nothing(make, look):
    batches = make()
    look(batches)
    assert batches.state_dict() == make().state_dict()
    assert epoch_of(batches) == epoch_of(make())


def test_a_spare_iterator_does_not_disturb_the_loop_under_way():
    batches = numbers()
    for done, _ in enumerate(batches, 1):
        np.iterable(batches)
        assert (batches.epoch, batches.state_dict()["position"]) == (0, min(3 * done, 10))
    assert batches.epoch == 1


def test_an_iterator_starts_from_where_the_batches_are_when_it_is_advanced():
    batches = numbers()
    early = iter(batches)
    batches.load_state_dict(resumed_in_mid_epoch().state_dict())
    assert epoch_of(early) == epoch_of(numbers())[1:]


@pytest.mark.parametrize("make", [numbers, resumed_in_mid_epoch, after_a_break])
@pytest.mark.parametrize(
    "action",
    [
        lambda batches: next(iter(batches)),
        lambda batches: batches.load_state_dict(
            numbers(batch_size=2, seed=7, drop_last=True).state_dict() | {"epoch": 4}
        ),
    ],
    ids=["next", "load_state_dict"],
)
def test_an_interruption_leaves_the_state_before_or_after(make, action):
    at_every_bytecode(make, action, fastdl.Batches.state_dict)


def test_a_first_batch_that_fails_does_not_use_up_the_epoch():
    class FailsOnce(sparse.csr_matrix):
        failures = [MemoryError]  # noqa: RUF012

        def __getitem__(self, key):
            if self.failures:
                raise self.failures.pop()
            return super().__getitem__(key)

    batches = fastdl.Batches(np.arange(10), FailsOnce(np.eye(10)), batch_size=3, seed=0)
    with pytest.raises(MemoryError):
        next(iter(batches))
    assert [labels.tolist() for labels, _ in batches] == epoch_of(numbers())


def grown(schedule):
    return fastdl.schedules.grow_batch(schedule, batch_size=2, max_batch_size=4, num_samples=10)[1]


@pytest.mark.parametrize("size", [lambda epoch: 2, grown(lambda step: 1.0)])
def test_a_state_with_a_custom_batch_size_needs_a_function(size):
    state, plain, custom = numbers(10, size).state_dict(), numbers(), numbers(10, size)
    with pytest.raises(ValueError, match="batch_size was a custom function"):
        plain.load_state_dict(state)
    custom.load_state_dict(state)
    assert (plain.batch_size, custom.batch_size) == (3, size)


def test_a_stored_schedule_that_would_take_for_ever_is_refused():
    state = numbers(10, grown(fastdl.schedules.warmup(1.0, 2**62))).state_dict()
    with pytest.raises(ValueError, match="grow_batch covers"):
        numbers().load_state_dict(state | {"epoch": 2**50})


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_reuse_shard_and_attributes(clone):
    batches = numbers(12, 2, shard=(1, 2), reuse=True)
    batches.note = "train"
    copied = clone(batches)
    assert (epoch_of(copied), copied.note, batches.epoch) == (epoch_of(clone(batches)), "train", 0)
    epoch = iter(copied)
    assert next(epoch) is next(epoch)
    assert len(copied) == 3


def test_a_pickle_names_nothing_private():
    pickled = pickle.dumps(numbers(10, grown(fastdl.schedules.cosine(1, 5))))
    assert b"Dataset" not in pickled
    assert b"_rebuild" not in pickled
