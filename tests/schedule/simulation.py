"""Drives the scheduler with simulated workers, and checks its promises at each step.

The trainers run the client's real prefetcher. There are no sockets or processes here, so one seed
gives one interleaving.
"""

import functools
import random
from collections import Counter, deque

import numpy as np

from h5feed._slots import SlotMapping
from h5feed_protocol import messages
from h5feed_protocol.columns import Dense, pack_layout
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Batch, Failure, Notice, Start, Started
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule.actions import CloseSlot, Discard, Publish
from h5feed_server.schedule.admission import Budget
from h5feed_server.schedule.scheduler import Scheduler
from h5feed_server.workers import tasks
from tests.client.simulated import SimulatedTrainer, SimulatedTransport

VIEWED = 64 << 10
"""Each simulated batch has a column of this size, which the client views and does not copy."""


class Trainer:
    def __init__(self, world, planned, size, seed=0, shuffle=True, keeps=1, epochs=1, **options):
        self.world, self.maps_slots = world, options.get("lends", True)
        self.partners = []
        """Those that it never gets ahead of, as in an all-reduce or a zip."""
        start = Start(planned.plan, size, shuffle, seed, trainer=options.get("process", ""))
        spec = BatchSpec(planned, field_infos(planned.catalog), start)
        self.stream = world.scheduler.open(id(planned), spec, self.maps_slots)
        self.notices, self.frozen = [], False
        self.allowed, self.largest, self.refused = 1, 1, 0
        self.claimed_bundle = options.get("allowed")
        """What the client is told that it may bundle, in place of the scheduler's word."""
        self.holds = set()
        """The slots that the client has been sent, and has not given back."""
        self.kept = deque(maxlen=keeps)
        prefetch = self.stream.prefetch
        self.transport = SimulatedTransport(Started(prefetch.batches, prefetch.reads), self.handle)
        ranks = options.get("ranks", (0, 1))
        self.client = SimulatedTrainer(
            lambda _: self.transport,
            lambda: world.now,
            planned.plan,
            size,
            shuffle=shuffle,
            seed=seed,
            ranks=ranks,
            run=planned.lease_length,
        )
        self.left = epochs * -(-planned.plan.samples // (size * ranks[1]))
        world.trainers[self.stream.number] = self
        self.client.poll()

    def handle(self, request):
        scheduler = self.world.scheduler
        free, retired = getattr(request, "free", ()), getattr(request, "retired", ())
        self.holds -= {*free, *retired}
        if free or retired:
            scheduler.release(self.stream, free, retired)
        if isinstance(request, messages.Lease):
            scheduler.announce(self.stream, request)
        elif isinstance(request, messages.Cancel):
            scheduler.cancel(self.stream)
        elif isinstance(request, messages.Read):
            self.largest = max(self.largest, request.batches)
            try:
                scheduler.read(self.stream, request)
            except ConfigError as error:
                self.refused += 1
                self.transport.replies.append((Failure.of(error, request.id), None))

    def deliver(self, action):
        batch = action.message
        each = -(-VIEWED * action.batches // action.samples) if self.maps_slots else 1
        layout = pack_layout([Dense("x", 0, "|u1", (action.samples, each))])
        size, self.allowed = action.samples * each, batch.bundle
        bundle = self.claimed_bundle or batch.bundle
        self.holds.add(batch.slot)
        reply = Batch(batch.id, batch.slot, layout, batch.lent, batch.slotted, bundle)
        self.transport.replies.append(
            (reply, SlotMapping(-1, size) if self.maps_slots else bytes(size))
        )

    @property
    def can_step(self):
        ahead = any(self.left < partner.left for partner in self.partners)
        return not (self.frozen or ahead) and self.client.poll()

    def step(self):
        batch = self.client.step()
        assert not isinstance(batch, Exception), batch
        self.kept.append(batch)
        self.left -= 1
        if not self.left:
            self.leave()

    def leave(self):
        del self.world.trainers[self.stream.number]
        self.kept.clear()
        self.client.prefetcher.close()
        self.world.scheduler.close(self.stream)


class World:
    def __init__(self, budget, seed=0, workers=2, deaths=0.0, step=0.001):
        self.now, self.budget, self.deaths, self.step = 0.0, budget, deaths, step
        self.scheduler = Scheduler(Budget(budget, 0), workers, 1000, lambda: self.now)
        self.random, self.workers = random.Random(seed), workers
        self.trainers, self.running = {}, []
        self.addresses, self.arena = {}, {}
        """Each block's address by its id, and by address the block that was written there."""
        self.decoded, self.uncached = Counter(), 0
        self.unreadable = False

    def add(self, planned, *arguments, **options):
        return Trainer(self, planned, *arguments, **options)

    def run(self, until=lambda: False):
        """Until every trainer that is not frozen has finished."""
        stalled = 0
        while any(not one.frozen for one in self.trainers.values()) and not until():
            self._dispatch()
            events = [one.step for one in self.trainers.values() if one.can_step]
            self._dispatch()  # Polling has sent requests.
            events += [functools.partial(self._finish, job) for job in self.running]
            stalled = 0 if events else stalled + 1
            assert stalled < 100, "the scheduler is stuck"
            if events:
                self.random.choice(events)()
            self.now += self.step if events or stalled < 3 else 0.25
            if not events or self.random.random() < 0.004:
                self.scheduler.tick()

    def drain(self):
        while self._dispatch() or self.running:
            self._finish(self.running[0])
        self.scheduler.tick()

    def _dispatch(self):
        scheduler = self.scheduler
        while len(self.running) < self.workers and (work := scheduler.next_work()):
            self._act()
            self.running.append((work, task := scheduler.task_for(work)[0]))
            self._begin(work, task)
        self._act()
        arena = scheduler.table.arena
        assert arena.used + arena.spare + scheduler.slots.bytes <= self.budget

    def _act(self):
        for action in self.scheduler.actions:
            if isinstance(action, Publish):
                self.addresses |= zip(action.ids.tolist(), action.addresses.tolist(), strict=True)
            elif isinstance(action, Discard):
                self.arena.pop(action.start, None)
            elif trainer := self.trainers.get(action.stream):
                if isinstance(action, CloseSlot):
                    assert not (action.unused and action.slot in trainer.holds)
                elif isinstance(action.message, Notice):
                    trainer.notices.append(action.message.warning)
                else:
                    assert isinstance(action.message, Batch), action.message
                    trainer.deliver(action)
        self.scheduler.actions.clear()

    def _begin(self, work, task):
        if isinstance(task, tasks.ProduceTask):
            for address in task.addresses.tolist():
                self.arena.pop(address, None)
        else:
            trainer = self.trainers.get(task.spec)
            assert not (trainer and task.slot in trainer.holds), "a slot in use is rewritten"
            self._read(work, task)

    def _read(self, work, task):
        spec, absent = work.stream.spec, 0
        samples = spec.samples(task.read).cut(task.start, task.stop)
        for source, blocks in work.stream.blocks.items():
            wanted = spec.blocks_of(samples, source)
            present = np.setdiff1d(wanted, task.absent.get(source, ()))
            assert np.isin(wanted, task.leased.get(source, wanted)).all()
            absent += len(wanted) - len(present)
            for block, id in zip(present.tolist(), blocks.ids.of(present).tolist(), strict=True):
                held = self.arena.get(self.addresses[id])
                assert held == _name(blocks, block), "a wrong block is read"
        return absent

    def _finish(self, job):
        self.running.remove(job)
        work, task = job
        if not work.deaths and self.random.random() < self.deaths:
            self.scheduler.lost(work, tasks.Death("died"))
        elif isinstance(task, tasks.ProduceTask) and self.unreadable:
            self.scheduler.done(work, tasks.Done(error=OSError()))
        elif isinstance(task, tasks.ProduceTask):
            for block, address in zip(task.blocks.tolist(), task.addresses.tolist(), strict=True):
                self.arena[address] = name = _name(work.stream.blocks[task.source], block)
                self.decoded[name] += not task.portion.number
            self.scheduler.done(work, tasks.Done(True))
        else:
            self.uncached += self._read(work, task)
            self.scheduler.done(work, tasks.Done((b"", work.pending.size)))


def _name(blocks, block):
    """A block as any dataset knows it: its segment's key, and its number in that."""
    segments = blocks.kept.segments
    segment = int(segments.first_block.searchsorted(block, "right")) - 1
    return segments.key(segment), block - int(segments.first_block[segment])
