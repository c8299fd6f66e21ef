"""Drives the scheduler with simulated trainers and workers, and checks its promises at each step.

There are no sockets or processes here, so one seed gives one interleaving.
"""

import functools
import random
from collections import Counter, deque
from types import SimpleNamespace

import msgspec
import numpy as np

from h5feed._epochs import Epoch, choice_of
from h5feed._ranks import Ranks
from h5feed._steps import Cursor, Planned, Split
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.limits import MAX_VIEWS
from h5feed_protocol.messages import Batch, Notice, Read, Start
from h5feed_server.plan.recipe import Recipe, field_infos
from h5feed_server.schedule.actions import CloseSlot, Discard, Publish
from h5feed_server.schedule.scheduler import Scheduler
from h5feed_server.workers import tasks


class Trainer:
    def __init__(self, world, planned, size, seed=0, shuffle=True, keeps=1, epochs=1, **options):
        self.world, self.keeps = world, keeps
        self.partners = []
        """Those that it never gets ahead of, as in an all-reduce or a zip."""
        start = Start(planned.plan, size, shuffle, seed, trainer=options.get("process", ""))
        recipe = Recipe(planned, field_infos(planned.catalog), start)
        self.stream = world.scheduler.open(id(planned), recipe, options.get("lends", True))
        ranks, choice = (
            Ranks(*options.get("ranks", (0, 1))),
            choice_of(None, None, planned.plan.samples),
        )
        opened = SimpleNamespace(random=False, run=planned.run)
        epoch = functools.partial(Epoch, opened, planned.plan, choice, shuffle, seed)
        split = Split(choice.length, size, False)
        self.bundles, self.allowed = options.get("bundles", False), options.get("allowed", 1)
        self.largest, self.refused = 1, 0
        self.stretches = Planned(split, ranks, False, epoch).stretches(Cursor(0), self)
        self.left = epochs * split.steps(ranks.world_size)
        self.asked, self.arrived, self.views = deque(), {}, deque()
        self.ids, self.announced, self.notices, self.frozen = 0, -1, [], False
        world.trainers[self.stream.number] = self
        self.ask()

    def next_bundle(self):
        return self.allowed if self.bundles else 1

    def ask(self):
        while len(self.asked) < self.stream.prefetch.batches:
            read, leases = next(self.stretches).order
            self.largest = max(self.largest, read.batches)
            for lease in leases:
                if lease.number > self.announced:
                    self.announced = lease.number
                    self.world.scheduler.announce(self.stream, lease)
            try:
                self.send(read)
            except ConfigError:
                self.refused += 1
                size = read.count // read.batches
                for start in range(read.start, read.start + read.count, size):
                    cuts = tuple((lease, size) for lease, _ in read.leases)
                    self.send(Read(0, size, read.epoch, start, leases=cuts))

    def send(self, read):
        self.ids += 1
        self.world.scheduler.read(self.stream, msgspec.structs.replace(read, id=self.ids))
        self.asked.append((self.ids, read.batches))

    @property
    def can_step(self):
        ahead = any(self.left < partner.left for partner in self.partners)
        return not (self.frozen or ahead) and self.asked[0][0] in self.arrived

    def step(self):
        number, steps = self.asked.popleft()
        batch = self.arrived.pop(number)
        self.allowed = batch.bundle
        viewed = batch.lent and len(self.views) < MAX_VIEWS
        self.views.extend([batch.slot] * viewed)
        free = [] if viewed else [batch.slot]
        while len(self.views) > self.keeps:
            free.append(self.views.popleft())
        self.world.scheduler.release(self.stream, tuple(free))
        self.left = max(self.left - steps, 0)
        self.ask() if self.left else self.leave()

    def leave(self):
        del self.world.trainers[self.stream.number]
        self.world.scheduler.close(self.stream)

    def uses(self, slot):
        return slot in self.views or any(batch.slot == slot for batch in self.arrived.values())


class World:
    def __init__(self, budget, seed=0, workers=2, deaths=0.0):
        self.now, self.budget, self.deaths = 0.0, budget, deaths
        self.scheduler = Scheduler(budget, 0, workers, 1000, lambda: self.now)
        self.random, self.workers = random.Random(seed), workers
        self.trainers, self.running = {}, []
        self.tables, self.frames = {}, {}
        """What the arena holds: each block's address, and by address the block written there."""
        self.decoded, self.uncached = Counter(), 0
        self.planned, self.unreadable = {}, False

    def add(self, planned, *arguments, **options):
        self.planned[id(planned)] = planned
        return Trainer(self, planned, *arguments, **options)

    def run(self, until=lambda: False):
        """Until every trainer that is not frozen has finished."""
        stalled = 0
        while any(not one.frozen for one in self.trainers.values()) and not until():
            self._dispatch()
            events = [one.step for one in self.trainers.values() if one.can_step]
            events += [functools.partial(self._finish, job) for job in self.running]
            stalled = 0 if events else stalled + 1
            assert stalled < 100, "the scheduler is stuck"
            self.now += 0.001 if events else 0.25
            if events:
                self.random.choice(events)()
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
        frames = scheduler.cache.frames
        assert frames.used + frames.spare + scheduler.slots.bytes <= self.budget

    def _act(self):
        for action in self.scheduler.actions:
            if isinstance(action, Publish):
                for block, address in zip(action.blocks, action.addresses, strict=True):
                    self.tables[action.table, block] = address
            elif isinstance(action, Discard):
                self.frames.pop(action.start, None)
            elif trainer := self.trainers.get(action.stream):
                if isinstance(action, CloseSlot):
                    assert not (action.unused and trainer.uses(action.slot))
                elif isinstance(action.message, Notice):
                    trainer.notices.append(action.message.warning)
                else:
                    assert isinstance(action.message, Batch), action.message
                    trainer.arrived[action.message.id] = action.message
        self.scheduler.actions.clear()

    def _begin(self, work, task):
        if isinstance(task, tasks.Fill):
            for address in task.addresses:
                self.frames.pop(address, None)
        else:
            trainer = self.trainers.get(task.recipe)
            assert not (trainer and trainer.uses(task.slot)), "a slot in use is rewritten"
            self._read(work, task)

    def _read(self, work, task):
        recipe, absent = work.stream.recipe, 0
        samples = recipe.samples(task.read).cut(task.start, task.stop)
        for source, table in task.tables.items():
            wanted = recipe.blocks_of(samples, source)
            cached = np.setdiff1d(wanted, task.absent.get(source, ()))
            absent += len(wanted) - len(cached)
            for block in cached:
                held = self.frames.get(self.tables[table, block])
                assert held == (recipe.planned.blocks[source].key, block), "a wrong block is read"
        return absent

    def _finish(self, job):
        self.running.remove(job)
        work, task = job
        if not work.kills and self.random.random() < self.deaths:
            self.scheduler.lost(work, tasks.Death("died", None))
        elif isinstance(task, tasks.Fill) and self.unreadable:
            self.scheduler.done(work, tasks.Done(error=OSError()))
        elif isinstance(task, tasks.Fill):
            key = self.planned[task.dataset].blocks[task.source].key
            for block, address in zip(task.blocks, task.addresses, strict=True):
                self.frames[address] = key, block
                self.decoded[key, block] += not task.share
            self.scheduler.done(work, tasks.Done())
        else:
            self.uncached += self._read(work, task)
            self.scheduler.done(work, tasks.Done((b"", work.job.size)))
