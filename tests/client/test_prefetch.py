"""Requests go out in bursts, and never beyond what a daemon accepts.

The later tests drive the prefetcher without sockets, threads or the wall clock.
"""

import time

import h5py
import numpy as np
import pytest

from h5feed import DataError, Loader, ServerUnavailable
from h5feed._loader import prefetch as prefetching
from h5feed._net.connection import daemon_status
from h5feed._net.slots import SlotMapping
from h5feed._net.transport import ConnectionLost
from h5feed._order.stepper import Cursor
from h5feed_protocol.columns import Dense, pack_layout
from h5feed_protocol.messages import Batch, Cancel, Failure, Read, Release, Started
from h5feed_protocol.order import Plan
from tests.client.data import write_rows
from tests.client.simulated import SimulatedTrainer, SimulatedTransport
from tests.daemons import wait_for


def served(daemon):
    return daemon_status(daemon.ipc)["datasets"][0]["batches"]


@pytest.mark.slow
def test_a_batch_sampler_of_huge_batches_loses_none(serve, tmp_path):
    with h5py.File(tmp_path / "bytes.h5", "w") as file:
        file["x"] = np.arange(200, dtype="u1")
    daemon = serve({"bytes": {"files": tmp_path / "bytes.h5"}}, workers=1)
    sampler = (np.full(100_000, number) for number in range(200))
    with daemon.connect("bytes", "tcp") as dataset:
        batches = Loader(dataset, batch_sampler=sampler)
        assert [int(batch["x"][-1]) for batch in batches] == list(range(200))


@pytest.mark.slow
def test_a_slow_trainer_asks_again_before_it_would_seem_idle(serve, tmp_path):
    daemon = serve({"rows": {"files": write_rows(tmp_path / "rows.h5")}}, workers=1)
    with daemon.connect("rows") as dataset:
        batches = iter(Loader(dataset, prefetch=32))
        next(batches)
        wait_for(lambda: served(daemon) >= 32)
        before = served(daemon)
        time.sleep(prefetching._LONGEST_SILENCE)
        next(batches)
        wait_for(lambda: served(daemon) > before)


def test_slots_come_back_before_the_trainer_has_to_wait_for_them(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(prefetching, "_LONGEST_SILENCE", np.inf)
    path = write_rows(tmp_path / "rows.h5", 640)
    daemon = serve({"rows": {"files": path}}, workers=1, memory="1100KiB")  # Four slots.
    with daemon.connect("rows") as dataset:
        batches = iter(Loader(dataset, 16, prefetch=32))
        for taken in range(1, 12):
            next(batches)
            wait_for(lambda taken=taken: served(daemon) > taken)


class World:
    """One simulated trainer with batches of two, and a daemon that answers when it is told to."""

    def __init__(self, started, samples=1000, bundle=1):
        self.now, self.bundle, self.started = 0.0, bundle, started
        self.sent, self.open, self.connections = [], {}, 0
        self.trainer = SimulatedTrainer(self.connect, lambda: self.now, Plan(samples), 2)

    def connect(self, lost):
        self.connections += 1
        self.open.clear()
        self.transport = SimulatedTransport(self.started, self.handle)
        return self.transport

    def handle(self, request):
        self.sent.append(request)
        if isinstance(request, Read):
            self.open[request.id] = request

    def answer(self, id, bad=None):
        """The slot's number is the read's id. Its column "x" is large enough to be viewed."""
        read = self.open.pop(id)
        if bad in range(read.start, read.start + read.count):
            self.transport.replies.append((Failure("DataError", f"sample {bad}", id), None))
            return
        wide = 1 << 15 if self.bundle == 1 else 1
        columns = [
            Dense("y", 0, "<i8", (read.count,)),
            Dense("x", 1024, "|u1", (read.count, wide)),
        ]
        slot = SlotMapping(-1, 1024 + read.count * wide)
        slot.write(np.arange(read.start, read.start + read.count, dtype="<i8").tobytes())
        batch = Batch(id, id, pack_layout(columns), lent=True, bundle=self.bundle)
        self.transport.replies.append((batch, slot))

    def train(self, steps, seconds_each, bad=None):
        """Each step's first sample, or its error's text."""
        seen = []
        for _ in range(steps):
            while not self.trainer.poll():
                assert self.open, "the client waits for nothing"
                for id in list(self.open):
                    self.answer(id, bad)
            outcome = self.trainer.step()
            seen.append(str(outcome) if isinstance(outcome, DataError) else int(outcome["y"][0]))
            self.now += seconds_each
        return seen

    def reads(self):
        return [one for one in self.sent if isinstance(one, Read)]

    def freed(self):
        return [slot for one in self.sent if isinstance(one, Read | Release) for slot in one.free]


def test_poll_asks_ahead_and_is_true_only_once_the_next_batch_has_come():
    world = World(Started(prefetch=4))
    assert not world.trainer.poll()
    assert [read.start for read in world.open.values()] == [0, 2, 4, 6]
    world.answer(2)
    assert not world.trainer.poll()
    world.answer(1)
    assert world.trainer.poll() and world.trainer.poll()
    assert [world.trainer.step()["y"].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert not world.trainer.poll()


def test_a_slot_is_freed_only_when_its_batch_has_been_dropped():
    world = World(Started(prefetch=1))
    world.trainer.poll()
    world.answer(1)
    kept = world.trainer.step()["x"][1:]
    world.train(3, 0.1)
    assert not world.trainer.poll()
    assert world.freed() == [2, 3, 4]
    del kept
    assert not world.trainer.poll()
    assert world.freed() == [2, 3, 4, 1]


def test_what_was_not_taken_is_sent_again_on_a_new_connection():
    world = World(Started(prefetch=4))
    world.trainer.poll()
    world.answer(1)
    assert world.trainer.step()["y"].tolist() == [0, 1]
    world.answer(3)
    world.transport.replies.append(ConnectionLost("it has gone"))
    assert not world.trainer.poll()
    assert world.connections == 2
    assert {id: read.start for id, read in world.open.items()} == {1: 2, 2: 4, 3: 6}
    assert world.train(6, 0.1) == [2, 4, 6, 8, 10, 12]


def test_a_daemon_that_dies_of_every_read_is_given_up():
    def die(_):
        raise ConnectionLost("it has gone")

    trainer = SimulatedTrainer(lambda _: SimulatedTransport(Started(1), die), float, Plan(9), 2)
    with pytest.raises(ServerUnavailable, match=r"20 times in a row \(it has gone\)"):
        trainer.poll()


def test_a_moved_cursor_cancels_what_is_pending_and_frees_its_slots():
    world = World(Started(prefetch=3))
    world.trainer.poll()
    world.answer(3)
    assert not world.trainer.poll()
    world.trainer.cursor = Cursor(0, 500)
    del world.sent[:]
    assert world.train(4, 0.1) == [500, 502, 504, 506]  # Reads 1 and 2 are answered meanwhile.
    assert world.sent[0] == Cancel()
    assert {1, 2, 3} <= set(world.freed()) and len(set(world.freed())) == len(world.freed())


@pytest.mark.parametrize(("seconds_each", "bundles"), [(1e-4, {1, 4}), (0.1, {1})])
def test_the_injected_clock_decides_on_bundles(seconds_each, bundles):
    world = World(Started(prefetch=16, reads=2), samples=4000, bundle=4)
    assert world.train(1000, seconds_each) == list(range(0, 2000, 2))
    assert {read.batches for read in world.reads()} == bundles


def test_poll_asks_for_a_failed_bundle_again_batch_by_batch():
    world = World(Started(prefetch=16, reads=2), samples=4000, bundle=4)
    seen = world.train(1000, 1e-4, bad=1901)
    assert seen == [*range(0, 1900, 2), "sample 1901", *range(1902, 2000, 2)]
    failed = [read for read in world.reads() if read.start <= 1901 < read.start + read.count]
    assert (failed[0].batches, failed[-1].batches) == (4, 1)
