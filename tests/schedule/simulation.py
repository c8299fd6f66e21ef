"""Drives the scheduler with simulated workers, and checks its promises at each step.

The trainers run the client's real prefetcher, and the workers use the real cache. But they run one
at a time, and there are no sockets or processes here, so one seed gives one interleaving.
"""

import functools
import math
import os
import random
import threading
import weakref
from collections import Counter, deque

import numpy as np

from h5feed._net.slots import SlotMapping
from h5feed_protocol import messages
from h5feed_protocol.columns import Dense, pack_layout
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Batch, Failure, Notice, Start, Started
from h5feed_server import memory
from h5feed_server.cache.entries import Entries, Unreadable
from h5feed_server.cache.extents import CachedDataset
from h5feed_server.cache.files import OpenEntryFiles
from h5feed_server.cache.ids import IdRegistry
from h5feed_server.cache.worker_cache import TaskPaused, TaskState, WorkerCache
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule import admission
from h5feed_server.schedule.actions import CloseSlot, EndWaits, ForgetWindow
from h5feed_server.schedule.admission import Budget, MemoryNeeds
from h5feed_server.schedule.scheduler import Scheduler
from h5feed_server.usage import Usage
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
        self.stream = world.open(spec, self.maps_slots)
        self.stream.queue.server = options.get("server", "")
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
        each = -(-VIEWED * action.read.batches // action.read.count) if self.maps_slots else 1
        layout = pack_layout([Dense("x", 0, "|u1", (action.read.count, each))])
        size, self.allowed = action.read.count * each, batch.bundle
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


class Died(BaseException):
    """Ends a task's thread without letting go of anything."""


class Task:
    """A worker's task. It runs in a thread of its own, but only while the world waits for it."""

    at_once = 4

    def __init__(self, world, seat, work):
        self.world, self.seat, self.work = world, seat, work
        self.task, self.cache = world.scheduler.task_for(work), world.caches[seat]
        self.outcome, self.dies = None, False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, daemon=True).start()

    def step(self):
        self._go.release()
        self._stopped.acquire()

    def _suspend(self):
        self._stopped.release()
        self._go.acquire()
        if self.dies:
            raise Died

    def _run(self):
        self._go.acquire()
        task, stream, pause = self.task, self.work.stream, None
        # Time is up after any one group of blocks, in about half of the tasks.
        deadline = 0 if self.world.random.random() < 0.5 or not task.slot else math.inf
        self.cache.task = TaskState(
            stream.dataset, task.window, deadline if task.may_pause else None
        )
        try:
            try:
                self._read(task, stream.spec)
            except TaskPaused as paused:
                pause = paused.args[0]
            size = task.slot and stream.spec.typical_size(task.read.count)
            self.cache.end_task()
            self.outcome = tasks.Done((b"", size), usage=Usage(busy=0.001), pause=pause)
        except BaseException as error:
            self.outcome = error
        self._stopped.release()

    def _read(self, task, spec):
        for source in spec.kept if task.read else spec.essential:
            if task.read:
                blocks = spec.blocks_of(spec.samples(task.read).cut(task.start, task.stop), source)
            else:
                ranges = self.work.window.description
                blocks = spec.blocks_within(ranges.starts, ranges.stops, source)
            self.kept, entries = spec.plan.kept[source], self.world.entries(self.seat, spec, source)
            addresses = entries.obtain(blocks, self).addresses
            self.cache.task.pause_if_lacking()
            self._suspend()
            for block, address in zip(blocks, addresses, strict=True):
                held = self.cache.arena[address : address + 8].view(np.int64)
                assert address < 0 or held == self._name(block), "a wrong block is read"
            self.world.uncached += int((addresses < 0).sum()) * bool(task.slot)

    def produce(self, numbers, keep):
        def fill(some, buffer, offsets):
            self._suspend()
            if self.world.unreadable:
                raise Unreadable
            for block, offset in zip(numbers[some], offsets, strict=True):
                buffer[offset : offset + 8].view(np.int64)[0] = self._name(block)
                self.world.decoded[self._name(block)] += 1

        keep(numbers, self.kept.blocks.boxes(numbers).target, fill)

    def _name(self, block):
        return int(self.kept.identity[:12], 16) + int(block)


class World:
    def __init__(self, budget, seed=0, workers=2, deaths=0.0, step=0.001):
        self.now, self.budget, self.deaths, self.step = 0.0, budget, deaths, step
        self.scheduler = Scheduler(Budget(budget, 0), workers, workers, 1000, lambda: self.now)
        self.random, self.trainers, self.running = random.Random(seed), {}, {}
        self.decoded, self.uncached = Counter(), 0
        self.unreadable = False
        self.silent = set()
        """The servers whose tasks get no further."""
        self._registry, self._ids, self._entries = IdRegistry(), {}, {}
        descriptor = self.scheduler.extents.arena.descriptor
        weakref.finalize(self, os.close, descriptor)
        self._arena = memory.view(descriptor, os.fstat(descriptor).st_size)
        self.caches = [self._new_cache(seat, workers) for seat in range(workers)]

    def add(self, planned, *arguments, **options):
        return Trainer(self, planned, *arguments, **options)

    def open(self, spec, maps_slots):
        dataset, budget, count = id(spec.plan), Budget(self.budget, 0), spec.start.batch_size
        if dataset not in self._ids:
            self._ids[dataset], held = self._registry.ids_of(spec.plan, "")
            self.scheduler.extents.datasets[dataset] = CachedDataset(held)
        windows = admission.windows_in_memory(spec)
        window = sum(windows.values()) * spec.start.shuffle
        admission.check_fit(spec, count, spec.typical_size(count), window, budget)
        return self.scheduler.open(dataset, spec, MemoryNeeds.of(spec, windows, 0), maps_slots)

    def entries(self, seat, spec, source):
        ids, essential = self._ids[id(spec.plan)].blocks[source], spec.plan.kept[source].essential
        new = Entries(self.caches[seat], ids, None, essential=essential)
        return self._entries.setdefault((self.caches[seat], spec, source), new)

    def fall_silent(self, server):
        """The tasks that it has beyond its share end, since no worker here can stand in."""
        self.silent.add(server)
        self.scheduler.stalls.note(server, self.now)
        for task in self._stuck()[len(self.caches) // 2 :]:
            self._kill(task)

    def run(self, until=lambda: False):
        """Until every trainer that is not frozen has finished."""
        stalled = 0
        while any(not trainer.frozen for trainer in self.trainers.values()) and not until():
            self._dispatch()
            events = [trainer.step for trainer in self.trainers.values() if trainer.can_step]
            self._dispatch()  # Polling has sent requests.
            going = [task for task in self.running.values() if task not in self._stuck()]
            events += [functools.partial(self._advance, task) for task in going]
            stalled = 0 if events else stalled + 1
            assert stalled < 100, "the scheduler is stuck"
            if events:
                self.random.choice(events)()
            self.now += self.step if events or stalled < 3 else 0.25
            if not events or self.random.random() < 0.004:
                for server in self.silent:
                    self.scheduler.stalls.note(server, self.now)
                self.scheduler.tick()

    def drain(self):
        while self._dispatch() or self.running:
            self._advance(next(iter(self.running.values())))
        self.scheduler.tick()

    def _stuck(self):
        tasks = self.running.values()
        return [task for task in tasks if task.work.stream.queue.server in self.silent]

    def _kill(self, task):
        if not task.outcome:
            task.dies = True
            task.step()
        del self.running[task.seat]
        self._replace(task, None)

    def _replace(self, task, death):
        self.caches[task.seat] = self._new_cache(task.seat, len(self.caches))
        self.scheduler.vacated(task.seat)
        self.scheduler.lost(task.work, death)

    def _new_cache(self, seat, seats):
        def ask(wanted):
            return self.scheduler.grant(self.running[seat].work, wanted)

        return WorkerCache(self._arena, seat, seats, ask, OpenEntryFiles(None), lambda: self.now)

    def _dispatch(self):
        scheduler = self.scheduler
        for seat in range(len(self.caches)):
            if seat not in self.running and (work := scheduler.next_work()):
                self._act()
                self.running[seat] = task = Task(self, seat, work)
                trainer = self.trainers.get(task.task.spec)
                assert not (trainer and task.task.slot in trainer.holds), (
                    "a slot in use is rewritten"
                )
                task.step()
        self._act()
        arena = scheduler.extents.arena
        assert arena.backed + scheduler.slots.bytes <= self.budget

    def _act(self):
        for action in self.scheduler.actions:
            if isinstance(action, EndWaits):
                for task in self._stuck():
                    self._kill(task)
            elif not isinstance(action, ForgetWindow) and (
                trainer := self.trainers.get(action.stream)
            ):
                if isinstance(action, CloseSlot):
                    assert not (action.unused and action.slot in trainer.holds)
                elif isinstance(action.message, Notice):
                    trainer.notices.append(action.message.warning)
                else:
                    assert isinstance(action.message, Batch), action.message
                    trainer.deliver(action)
        self.scheduler.actions.clear()

    def _advance(self, task):
        if not task.outcome:
            task.dies = not task.task.deaths and self.random.random() < self.deaths
            task.step()
        if task.outcome:
            del self.running[task.seat]
        if isinstance(task.outcome, Died):
            self._replace(task, tasks.Death("died"))
        elif isinstance(task.outcome, BaseException):
            raise task.outcome
        elif task.outcome:
            self.scheduler.done(task.work, task.outcome, task.seat)
