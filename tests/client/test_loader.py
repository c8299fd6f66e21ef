"""One trainer's epochs and batches."""

import gc
import itertools
import pickle
import weakref

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Loader
from tests.client.data import BAD_SAMPLE, CROPS, ROWS, labels, order, records
from tests.daemons import wait_for


@pytest.fixture
def epochs(rows):
    """The first four epochs under the default seed."""
    with Loader(rows, 50, shuffle=True) as loader:
        return [order(loader) for _ in range(4)]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("size", "drop_last", "sizes"),
    [
        (30, False, [30, 30, 30, 10]),
        (30, True, [30, 30, 30]),
        (50, True, [50, 50]),
        (2**20, False, [100]),
        (101, True, []),
    ],
)
def test_an_epoch_has_len_batches(connect, transport, size, drop_last, sizes):
    loader = Loader(connect("rows", transport), size, drop_last=drop_last)
    assert len(loader) == len(sizes)
    for epoch in range(2):
        assert loader.epoch == epoch
        batches = list(loader)
        assert [len(batch["y"]) for batch in batches] == sizes
        assert order(batches) == list(range(sum(sizes)))


def test_each_seed_and_epoch_has_an_order_of_its_own(rows, epochs):
    others = [order(Loader(rows, 50, shuffle=True, seed=seed)) for seed in (1, 2, 2**64 - 1)]
    assert len(set(map(tuple, epochs + others))) == 7
    assert all(sorted(one) == list(range(ROWS)) for one in epochs + others)


@pytest.mark.parametrize("prefetch", [None, 1, 2, 256])
def test_transport_and_prefetch_change_no_batch(connect, transport, epochs, prefetch):
    loader = Loader(connect("rows", transport), 7, shuffle=True, prefetch=prefetch)
    assert [order(loader) for _ in range(3)] == epochs[:3]


def test_a_pass_after_a_break_is_the_next_epoch(rows, epochs):
    loader = Loader(rows, 10, shuffle=True)
    for epoch in range(3):
        assert order(itertools.islice(loader, 2)) == epochs[epoch][:20]
        assert loader.epoch == epoch
    assert order(loader) == epochs[3]


def test_the_epoch_is_bound_at_the_first_next(rows, epochs):
    loader = Loader(rows, 10, shuffle=True)
    early = [iter(loader) for _ in range(3)]
    loader.set_epoch(2)
    assert order(early[1]) == epochs[2]
    assert list(early[1]) == []
    assert order(early[0]) == epochs[3]


def test_the_epoch_moves_on_with_the_last_batch(rows):
    loader = Loader(rows, 40)
    assert [loader.epoch for _ in range(2) for _ in loader] == [0, 0, 1, 1, 1, 2]


def test_set_epoch_picks_the_next_pass_and_spares_the_one_under_way(rows, epochs):
    loader = Loader(rows, 10, shuffle=True)
    for epoch in (3, 3, 0):
        loader.set_epoch(np.int64(epoch))
        assert loader.epoch == epoch
        assert order(loader) == epochs[epoch]
    first = next(batches := iter(loader))
    loader.set_epoch(1)
    assert order([first, *batches]) == order(loader) == epochs[1]


def test_a_fixed_epoch_is_every_pass(rows, epochs):
    loader = Loader(rows, 10, shuffle=True, fixed_epoch=2)
    next(iter(loader))
    assert order(loader) == epochs[2]
    loader.set_epoch(0)
    assert (order(loader), loader.epoch) == (epochs[2], 2)


def test_two_passes_at_once_each_keep_their_epoch(rows, epochs):
    loader = Loader(rows, 10, shuffle=True)
    assert list(map(order, zip(*zip(loader, loader, strict=True), strict=True))) == epochs[:2]


@pytest.mark.parametrize("name", ["crops", "noisy"])
def test_random_choices_follow_from_seed_epoch_and_sample(connect, name):
    def by_sample(size, **options):
        found = records(Loader(connect(name), size, meta=True, **options))
        return sorted(found, key=lambda record: record["_index"])

    first = by_sample(7)
    assert by_sample(16, shuffle=True) == first
    assert by_sample(1, batch_sampler=[range(len(first))[::-1]]) == first
    assert first != by_sample(7, seed=1) != by_sample(7, fixed_epoch=1) != first


def test_prefetch_runs_on_into_the_next_epoch(connect, daemon):
    def trainers():
        return [one for one in daemon.status()["trainers"] if one["dataset"] == "tiny"]

    with Loader(connect("tiny"), 3, prefetch=5) as loader:
        assert len(list(loader)) == 1
        wait_for(lambda: any(one["samples"] > 3 for one in trainers()))


def test_batches_are_plain_dicts_of_plain_arrays(connect, daemon, transport):
    with h5py.File(daemon.folder / "kinds.h5") as file:
        stored = {name: array[()] for name, array in file.items()}
    for batch in Loader(connect("kinds", transport), 23, shuffle=True, meta=True):
        assert type(batch) is dict
        index = batch["_index"].copy()
        assert batch.pop("text") == [f"é{at}" for at in index]
        ragged = batch.pop("ragged")
        assert type(ragged) is list
        assert all(map(np.array_equal, ragged, stored["ragged"][index]))
        assert all(np.array_equal(batch[n], stored[n][index]) for n in ("odd", "big", "pair"))
        for array in (*batch.values(), *ragged):
            assert type(array) is np.ndarray and array.dtype.isnative
            assert array.flags.writeable and array.flags.aligned and array.flags.c_contiguous


@pytest.mark.parametrize("name", ["rows", "whole"])
def test_writing_to_a_batch_changes_no_other(connect, transport, name):
    loader = Loader(connect(name, transport), 64)
    for batch in itertools.chain(loader, loader):
        labels(batch)
        batch["x"][:] = batch["y"][:] = -1


def test_fields_keeps_only_those_named(connect, rows):
    assert next(iter(Loader(rows, fields=["y"]))).keys() == {"y"}
    assert next(iter(Loader(rows, fields="x"))).keys() == {"x"}
    assert next(iter(Loader(connect("noisy"), fields=["noise"]))).keys() == {"noise"}
    with pytest.raises(h5feed.ConfigError, match='"yy"'):
        Loader(rows, fields=["yy"])


def test_meta_says_where_each_sample_is_from(connect, rows):
    [batch] = Loader(rows, ROWS, shuffle=True, meta=True)
    assert batch.keys() == {"x", "y", "_index", "_item", "_row", "_valid"}
    assert batch["_index"].tolist() == batch["_row"].tolist() == labels(batch)
    assert batch["_valid"].dtype == bool and batch["_valid"].all()
    [batch] = Loader(connect("crops"), CROPS, shuffle=True, meta=True)
    assert np.array_equal(batch["_item"], batch["_index"] // 10)
    assert np.array_equal(batch["v"][:, 0, 0], 10_000 * batch["_item"] + batch["_origin"] @ [40, 1])


@pytest.mark.parametrize("length", [40, 20])
def test_a_data_error_consumes_its_batch(connect, transport, length):
    loader = Loader(connect("picky", transport), 10, indices=range(length))
    batches = iter(loader)
    assert labels(next(batches)) == list(range(10))
    with pytest.raises(h5feed.DataError, match=r"(?s)narrow\.h5.*Traceback.*unlucky") as caught:
        next(batches)
    assert f"sample {BAD_SAMPLE}" in str(caught.value)
    assert loader.state_dict()["position"] == 20 % length
    assert order(batches) == list(range(20, length))
    assert loader.epoch == 1


def test_stats_count_what_was_handed_out(rows):
    loader = Loader(rows, 30, prefetch=8)
    assert set(loader.stats.values()) == {0}
    list(loader)
    stats = loader.stats
    assert (stats["batches"], stats["samples"], stats["reconnects"]) == (4, ROWS, 0)
    assert 0 < stats["waited"] <= stats["seconds"]
    assert stats["rate"] == ROWS / stats["seconds"]
    assert stats["waiting"] == stats["waited"] / stats["seconds"]


def test_a_pickled_loader_goes_on_by_itself(rows, epochs):
    loader = Loader(rows, 10, shuffle=True)
    list(loader)
    other = pickle.loads(pickle.dumps(loader))
    with other.dataset:
        assert order(other) == order(loader) == epochs[1]


def test_closing_a_loader_leaves_its_dataset_open(rows):
    with Loader(rows, 10) as loader:
        next(batches := iter(loader))
    state = loader.state_dict()
    for use in (lambda: next(batches), lambda: loader.load_state_dict(state | {"seed": 1})):
        with pytest.raises(ValueError, match="closed"):
            use()
    assert order(Loader(rows, 50)) == list(range(ROWS))


def test_a_loader_that_is_dropped_does_not_wait_for_the_collector(rows):
    gc.disable()
    try:
        next(iter(loader := Loader(rows, 10)))
        queue = weakref.ref(loader._prefetcher.queues[0])
        del loader
        assert queue() is None
    finally:
        gc.enable()


def test_bad_arguments_are_named_at_once(rows):
    bad = {
        "batch_size": [0, -1, 2.0, "8", True, 2**20 + 1, np.array([1, 2])],
        "seed": [-1, 2**64, 0.5, None],
        "fields": [[], [1], 5],
        "fixed_epoch": [-1, True],
        "prefetch": [0, 257],
        "rank": [-1, "0"],
        "world_size": [0],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                Loader(rows, **{name: value})
    with pytest.raises(ValueError, match="epoch"):
        Loader(rows).set_epoch(-1)
    with pytest.raises(ValueError, match=r"h5feed\.open"):
        Loader("train.h5")
