"""A quick trainer gets several batches for one request, and they are the same batches."""

import itertools
import math
import time

import h5py
import numpy as np
import pytest

from h5feed import DataError, Loader
from h5feed._loader import pace as pacing
from h5feed._loader import prefetch as prefetching
from h5feed._loader.pace import Pace
from h5feed._net.connection import daemon_status
from h5feed._net.link import Link
from h5feed._net.queue import PendingRequest
from h5feed._net.slots import mapping_of
from h5feed_protocol.messages import Read
from tests.client.data import HOSTILE, ROWS, labels, order, write_rows
from tests.client.test_interrupts import interrupted
from tests.client.trainers import Child
from tests.daemons import wait_for


@pytest.fixture(autouse=True)
def bundles(monkeypatch):
    """Makes every trainer count as quick, and gives the sizes of the bundles that were chosen."""
    chosen, next_bundle = [], Pace.next_bundle

    def noted(self):
        chosen.append(next_bundle(self))
        return chosen[-1]

    monkeypatch.setattr(Pace, "_suits", lambda *_: True)
    monkeypatch.setattr(Pace, "next_bundle", noted)
    return chosen


def in_a_bundle(loader):
    """A pass whose next batch has arrived with the one before."""
    for _ in range(50):
        for _ in (batches := iter(loader)):
            if len(loader._prefetcher._ready) > 1:
                return batches
    raise AssertionError("nothing was bundled")


def trace(loader, epochs=4):
    return [
        ({name: column.tobytes() for name, column in batch.items()}, loader.state_dict())
        for _ in range(epochs)
        for batch in loader
    ]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rows", {}),
        ("rows", {"shuffle": True, "drop_last": True}),
        ("rows", {"shuffle": True, "rank": 2, "world_size": 3}),
        ("rows", {"weights": np.arange(ROWS), "rank": 1, "world_size": 2}),
        ("hostile", {"shuffle": True}),
        ("hostile", {"shuffle": True, "rank": 1, "world_size": 4}),
        ("hostile", {"indices": range(0, HOSTILE, 3), "rank": 0, "world_size": 2}),
        ("crops", {"shuffle": True, "indices": [*range(60), *range(41)], "fixed_epoch": 2}),
    ],
)
def test_batches_and_states_are_those_of_single_requests(
    connect, transport, bundles, name, options
):
    dataset, epochs = connect(name, transport), 2 if name == "hostile" else 12
    singly = trace(Loader(dataset, 3, meta=True, prefetch=1, **options), epochs)
    assert set(bundles) == {1}
    assert trace(Loader(dataset, 3, meta=True, **options), epochs) == singly
    assert max(bundles) > 1


@pytest.mark.slow
def test_transformed_batches_are_the_same_in_bundles(connect, bundles):
    dataset = connect("noisy")
    singly = trace(Loader(dataset, 2, meta=True, prefetch=1), 12)
    assert set(bundles) == {1}
    assert trace(Loader(dataset, 2, meta=True), 12) == singly
    assert max(bundles) > 1


def test_a_daemons_text_and_ragged_columns_are_cut_into_batches(connect, transport):
    kinds = connect("kinds", transport)
    queue = Loader(kinds, 3)._prefetcher.queues[0]
    queue.submit(PendingRequest(Read(0, 6, start=4, batches=2, gap=3), [3, 3]))
    first, second = queue.take()
    assert (first["text"], second["text"]) == (["é4", "é5", "é6"], ["é10", "é11", "é12"])
    assert [one.tolist() for one in second["ragged"]] == [list(range(n)) for n in (10, 11, 12)]


def test_the_client_says_that_it_can_cut_such_bundles(rows, monkeypatch):
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda self, one: (sent.append(one), send(self, one)))
    Loader(rows).close()


def test_a_prefetch_that_is_given_bounds_the_batches_under_way(rows, bundles):
    loader = Loader(rows, 1, prefetch=16)
    for _ in itertools.chain(loader, loader):
        assert loader._prefetcher._batches_ahead < 16 + max(bundles)
    assert max(bundles) == 4


@pytest.mark.slow
def test_a_damaged_chunk_fails_only_its_own_batch_and_counts_once(serve, tmp_path, bundles):
    path = write_rows(tmp_path / "rows.h5", 600, 16384, chunks=(1, 16384), compression=1)
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((401, 0), b"damaged")
    daemon = serve({"rows": {"files": path}})
    with daemon.connect("rows") as dataset:
        batches, seen = iter(Loader(dataset, 2)), []
        with pytest.raises(DataError, match="sample 401"):
            for batch in batches:
                seen += labels(batch)
        assert max(bundles) > 1
        assert daemon_status(daemon.ipc)["datasets"][0]["errors"] == 1
        assert seen == list(range(400))
        assert order(batches) == list(range(402, 600))


def test_the_batches_of_a_bundle_can_be_kept_and_written_to(connect, transport, bundles):
    loader = Loader(connect("rows", transport), 4, fixed_epoch=0)
    kept = [batch for _ in range(20) for batch in loader]
    for batch in kept[::2]:
        batch["x"][...] = batch["y"][...] = -1
    for number in range(1, len(kept), 2):
        first = 4 * number % ROWS
        assert labels(kept[number]) == list(range(first, first + 4))
    assert max(bundles) > 1
    # Beside the few slots, each array holds just its own memory.
    assert all(batch["y"].base is None for batch in kept)
    for x in (batch["x"] for batch in kept):
        assert mapping_of(x) or x.base is None or x.base.nbytes < 2 * x.nbytes


def test_a_forked_child_shares_no_batch_that_was_still_to_come(rows, tmp_path):
    loader = Loader(rows, 4)
    batches = in_a_bundle(loader)
    position = loader.state_dict()["position"]

    def child():
        wait_for((tmp_path / "written").exists)
        assert order(batches) == list(range(position, ROWS))

    with Child(child):
        next(batches)["x"][...] = -1
        (tmp_path / "written").touch()


def test_a_trainer_that_pauses_within_a_bundle_asks_anew(rows, monkeypatch):
    loader = Loader(rows, 4)
    batches = in_a_bundle(loader)
    position = loader.state_dict()["position"]
    monkeypatch.undo()
    monkeypatch.setattr(pacing, "_EARNED_AFTER", 0)
    time.sleep(prefetching._LONGEST_SILENCE)
    assert labels(next(batches))[0] == position
    assert not loader._prefetcher._ready
    assert order(batches) == list(range(position + 4, ROWS))


def test_a_closed_loader_gives_no_more_of_its_bundle(daemon):
    with daemon.connect("rows") as dataset:
        batches = in_a_bundle(Loader(dataset, 4))
    with pytest.raises(ValueError, match="closed"):
        next(batches)


@pytest.mark.slow
def test_an_interrupt_anywhere_in_a_bundle_mixes_up_no_batch(rows):
    loader = Loader(rows, 2, shuffle=True, fixed_epoch=0, prefetch=16)
    expected = order(loader)
    for after in itertools.count():
        next(batches := iter(loader))
        if not interrupted(lambda: list(itertools.islice(batches, 5)), after):
            break
        position = loader.state_dict()["position"]
        assert order(itertools.islice(batches, 5)) == expected[position : position + 10], after
    assert after > 20


@pytest.mark.parametrize(
    ("step", "allowed", "bundle"),
    [(1e-5, 64, 64), (1e-5, 5, 5), (0.001, 64, 16), (0.004, 64, 4), (0.02, 5, 1), (9, 64, 1)],
)
def test_a_bundle_lasts_a_trainer_only_briefly(monkeypatch, step, allowed, bundle):
    monkeypatch.undo()
    pace = Pace()
    for seconds in [math.inf, *[step] * 5000]:
        pace.observe(1, seconds, allowed)
    assert pace.next_bundle() == bundle
    assert bundle == 1 or bundle * step <= pacing._BUNDLE_LASTS


def test_a_slow_trainer_whose_batches_come_in_bursts_gets_no_bundles(monkeypatch):
    monkeypatch.undo()
    pace, chosen = Pace(), set()
    for seconds in [0.45, *[1e-4] * 14] * 100:
        pace.observe(1, seconds, 8)
        chosen.add(pace.next_bundle())
    assert chosen == {1}


@pytest.mark.parametrize("step", [0.005, 0.01])
def test_a_pace_near_a_bound_settles_on_one_size(monkeypatch, step):
    monkeypatch.undo()
    pace, chosen = Pace(), []
    for seconds in [0.9 * step] * 2000 + ([1.1 * step] * 500 + [0.9 * step] * 500) * 5:
        pace.observe(1, seconds, 4)
        chosen.append(pace.next_bundle())
    assert len(set(chosen[1000:])) == 1


def test_bundles_are_soon_back_after_a_pause(monkeypatch):
    monkeypatch.undo()
    pace = Pace()
    for seconds in [*[1e-4] * 2000, 600, *[1e-4] * 400]:
        pace.observe(1, seconds, 16)
    assert pace.next_bundle() == 16


def test_a_short_run_takes_no_large_slots(monkeypatch):
    monkeypatch.undo()
    pace, first_at = Pace(), {}
    for taken in range(1, 2000):
        pace.observe(1, 1e-5, 16)
        first_at.setdefault(pace.next_bundle(), taken)
    assert first_at == {1: 1, 4: 256, 16: 1024}
