"""Runs the scheduler: sends its tasks to the workers, and carries out its actions.

It owns everything that is shared with the workers: the arena, the slots, catalogs and recipes.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Iterable

import numpy as np

from h5feed_protocol.errors import Error
from h5feed_protocol.messages import Batch, Failure, Start
from h5feed_server import memory
from h5feed_server.daemon.complaints import Complaints
from h5feed_server.daemon.session import Session
from h5feed_server.plan.recipe import Recipe
from h5feed_server.schedule.actions import CloseSlot, Publish, Send
from h5feed_server.schedule.fills import FillWork
from h5feed_server.schedule.scheduler import Scheduler
from h5feed_server.schedule.streams import Part, Stream
from h5feed_server.schedule.work import Work
from h5feed_server.workers import tasks
from h5feed_server.workers.pool import Assignment, Pool, Shared

_HDF5_SHARE, _HDF5_PER_WORKER = 32, 64 << 20


class Engine:
    def __init__(self, pool: Pool, total: int, most_slots: int, complaints: Complaints) -> None:
        self.pool = pool
        self.reserved = min(total // _HDF5_SHARE, _HDF5_PER_WORKER * len(pool))
        """For HDF5's own chunk caches."""
        self.budget = total - self.reserved
        self.scheduler = Scheduler(
            self.budget, self.reserved, len(pool), most_slots, time.monotonic
        )
        self.seconds = [0.0] * 4
        """What the workers have spent: in all, on the disk, on decoding and in transforms."""
        self.served: Counter[tuple[str, str]] = Counter()
        """By dataset: its "batches", "samples", "bytes" and "errors"."""
        self.last_failure = -math.inf, ""
        self._complaints = complaints
        self._sessions: dict[int, Session] = {}
        self._shared: dict[int, Shared] = {}
        self._arena_size = self.scheduler.cache.frames.arena_size
        self._arena_descriptor = memory.create("h5feed-cache", self._arena_size)
        self._arena_view = memory.view(self._arena_descriptor, self._arena_size)
        share = tasks.ArenaShare(self.reserved // len(pool))
        self._arena = Shared(next(tasks.numbers), share, self._arena_descriptor)

    def share(self, shared: Shared) -> None:
        self._shared[shared.number] = shared

    def unshare(self, number: int) -> None:
        shared = self._shared.pop(number)
        self.pool.forget(shared)
        if shared.descriptor is not None:
            os.close(shared.descriptor)

    def start(self, session: Session, start: Start) -> Stream:
        assert session.edition
        edition = session.edition
        number, infos = edition.shared.number, edition.opened.fields
        recipe = Recipe(edition.planned, infos, start)
        stream = self.scheduler.open(number, recipe, session.maps_slots)
        self._sessions[stream.number] = session
        self.share(Shared(stream.number, tasks.RecipeShare(number, infos, start)))
        return stream

    def stop(self, stream: Stream) -> None:
        del self._sessions[stream.number]
        self.scheduler.close(stream)

    def dispatch(self) -> None:
        scheduler, pool = self.scheduler, self.pool
        while (worker := pool.available()) and (work := scheduler.next_work()):
            if scheduler.actions:
                self._act()
            task, seconds = scheduler.task_for(work)
            assignment = Assignment(work, seconds, self._done, scheduler.lost)
            try:
                pool.send(worker, task, self._needs(work), assignment)
            except OSError as error:
                reason = f"the daemon cannot share memory: {error.strerror}; raise its limits"
                scheduler.done(work, tasks.Done(error=Error(reason)))
        if scheduler.actions:
            self._act()
        pool.flush()

    def tick(self, seconds: float) -> None:
        self.pool.tick(seconds)
        for stream in self.scheduler.tick():
            self.unshare(stream.number)

    def _done(self, work: Work, done: tasks.Done) -> None:
        total = self.seconds
        total[0] += done.busy
        total[1] += done.disk
        total[2] += done.decoding
        total[3] += done.transform
        self.scheduler.done(work, done)

    def _needs(self, work: Work) -> Iterable[Shared]:
        shared = self._shared
        if isinstance(work, Part):
            slot, stream = work.job.slot, work.stream
            assert slot
            if slot.number not in shared:
                descriptor = memory.create("h5feed-slot", slot.size, sealed=True)
                self.share(Shared(slot.number, tasks.SlotShare(slot.size), descriptor))
            return self._arena, shared[stream.dataset], shared[stream.number], shared[slot.number]
        if isinstance(work, FillWork) or isinstance(work.task, tasks.Probe):
            return self._arena, shared[work.task.dataset]  # type: ignore[union-attr]
        return ()

    def _act(self) -> None:
        actions = self.scheduler.actions
        for action in actions:
            if type(action) is Send:
                self._send(action)
            elif type(action) is CloseSlot:
                self._close_slot(action)
            elif isinstance(action, Publish):
                self._grow_arena()
                table = np.ndarray(action.length, np.int64, self._arena_view, action.table)
                table[action.blocks] = action.addresses
            else:
                memory.discard(self._arena_descriptor, *action)
        actions.clear()

    def _send(self, action: Send) -> None:
        session, message = self._sessions.get(action.stream), action.message
        if not (session and session.edition):
            return
        name = session.edition.opened.name
        if not isinstance(message, Batch):
            session.send(message)
            if action.batches > 1:  # Its batches are asked for again, and those at fault count.
                return
            if isinstance(message, Failure):
                self.served[name, "errors"] += 1
                self.last_failure = time.monotonic(), message.message
            self._complaints.log(
                message.message if isinstance(message, Failure) else message.warning
            )
            return
        _, slot, descriptor = self._shared[message.slot]
        assert isinstance(slot, tasks.SlotShare) and descriptor is not None
        session.deliver(message, action.size, descriptor, slot.size)
        session.samples += action.samples
        self.served[name, "batches"] += action.batches
        self.served[name, "samples"] += action.samples
        self.served[name, "bytes"] += action.size

    def _close_slot(self, action: CloseSlot) -> None:
        if action.slot not in self._shared:
            return
        _, slot, descriptor = self._shared[action.slot]
        assert isinstance(slot, tasks.SlotShare) and descriptor is not None
        if action.unused:  # An idle client's mapping would otherwise keep the memory.
            memory.discard(descriptor, 0, slot.size)
        self.unshare(action.slot)
        if session := self._sessions.get(action.stream):
            session.drop(action.slot)

    def _grow_arena(self) -> None:
        if (size := self.scheduler.cache.frames.arena_size) > self._arena_size:
            os.ftruncate(self._arena_descriptor, size)
            self._arena_size, self._arena_view = size, memory.view(self._arena_descriptor, size)
