"""Runs the scheduler: sends its tasks to the workers, and carries out its actions."""

import logging
import math
import os
import time
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from h5feed_protocol.errors import Error
from h5feed_protocol.messages import Batch, Failure, Start
from h5feed_protocol.text import printable
from h5feed_server import memory
from h5feed_server.config.model import Server
from h5feed_server.daemon.limited_log import LimitedLog
from h5feed_server.daemon.session import Session
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule.actions import CloseSlot, Publish, Send
from h5feed_server.schedule.admission import Budget
from h5feed_server.schedule.scheduler import Scheduler
from h5feed_server.schedule.streams import BatchPart, Stream
from h5feed_server.schedule.work import CatalogWork, Work
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.usage import Usage
from h5feed_server.workers import tasks
from h5feed_server.workers.pool import LONG_TASK, Assignment, Pool, SharedObject

if TYPE_CHECKING:
    from h5feed_server.daemon.versions import DatasetVersion

log = logging.getLogger("h5feed")


class Engine:
    """Owns all that is shared with the workers: the arena, the slots, the plans and the specs."""

    def __init__(self, pool: Pool, server: Server, most_slots: int, client_log: LimitedLog) -> None:
        self.pool = pool
        self.budget = Budget.of(server.memory, len(pool))
        self.scheduler = Scheduler(self.budget, len(pool), most_slots, time.monotonic)
        self.warnings: list[str] = []
        self.cache = self._usable_cache(server)
        self.usage = Usage()
        """What the workers have spent and moved since the start."""
        self.served: Counter[tuple[str, str]] = Counter()
        """By dataset: its "batches", "samples", "bytes" and "errors"."""
        self.last_failure = -math.inf, ""
        self._client_log = client_log
        self._sessions: dict[int, Session] = {}
        self._shared: dict[int, SharedObject] = {}
        self._needs: dict[int, tuple[SharedObject, ...]] = {}
        """By stream, what a worker must have learned for its batches."""
        self._remote: set[int] = set()
        """The datasets that are read from URLs."""
        size, cache_size = self.scheduler.table.arena.size, self.cache.size if self.cache else None
        self._arena_descriptor = memory.create("h5feed-cache", size)
        settings = tasks.SharedArena(
            size,
            self.budget.reserved // len(pool),
            server.cache_dir if self.cache else None,
            cache_size,
            f"/proc/{os.getpid()}/fd/{memory.create('h5feed-ledger', 0)}",
        )
        self._arena = SharedObject(next(tasks.numbers), settings, self._arena_descriptor)
        self._addresses_descriptor = memory.create("h5feed-addresses", 0)
        self._addresses = SharedObject(
            next(tasks.numbers), tasks.SharedAddresses(), self._addresses_descriptor
        )
        self._address_table = np.empty(0, np.int64)

    def share(self, shared: SharedObject) -> None:
        self._shared[shared.number] = shared

    def unshare(self, number: int) -> None:
        shared = self._shared.pop(number)
        self.pool.forget(shared)
        if shared.descriptor is not None:
            os.close(shared.descriptor)

    def add_version(self, version: "DatasetVersion") -> None:
        number, table = version.shared.number, self.scheduler.table
        for shared in filter(None, (version.shared, version.code)):
            self.share(shared)
        if any(file.url for file in version.plan.catalog.items.versions):
            self._remote.add(number)
        table.add_dataset(number, version.plan.kept)
        if (records := version.plan.records) and (probed := version.probed):
            self.scheduler.records.add_dataset(
                number, records, version.record_keys, probed.record_size
            )
        if len(table.addresses) > len(self._address_table):
            os.ftruncate(self._addresses_descriptor, table.addresses.nbytes)
            self._address_table = memory.view(
                self._addresses_descriptor, table.addresses.nbytes
            ).view(np.int64)

    def remove_version(self, version: "DatasetVersion") -> None:
        for shared in filter(None, (version.code, version.shared)):
            self.unshare(shared.number)
        self._remote.discard(version.shared.number)
        self.scheduler.records.remove_dataset(version.shared.number)
        self.scheduler.table.remove_dataset(version.shared.number)
        if version.protection:
            version.protection.close()

    def start(self, session: Session, start: Start) -> Stream:
        version = session.version
        assert version
        number, infos = version.shared.number, version.opened.fields
        sizes = version.probed.sizes if version.probed else None
        stream = self.scheduler.open(
            number, BatchSpec(version.plan, infos, start, sizes), session.maps_slots
        )
        ids = {source: blocks.ids for source, blocks in stream.blocks.items()}
        code = version.code.number if version.code else None
        spec = SharedObject(stream.number, tasks.SharedSpec(number, code, infos, start, ids))
        self.share(spec)
        self._sessions[stream.number] = session
        self._needs[stream.number] = tuple(
            filter(None, (self._arena, self._addresses, version.shared, version.code, spec))
        )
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
            seconds = LONG_TASK if type(work) is CatalogWork else seconds
            overlaps = isinstance(task, tasks.ProduceTask) and task.dataset in self._remote
            assignment = Assignment(work, seconds, self._done, scheduler.lost, overlaps)
            try:
                pool.send(worker, task, self._needs_of(work), assignment)
            except OSError as error:
                reason = f"the daemon cannot share memory: {error.strerror}; raise its limits"
                scheduler.done(work, tasks.Done(error=Error(reason)))
        if scheduler.actions:
            self._act()
        pool.flush()

    def tick(self, seconds: float) -> None:
        self.pool.tick(seconds)
        for stream in self.scheduler.tick():
            del self._needs[stream.number]
            self.unshare(stream.number)

    def _usable_cache(self, server: Server) -> CacheFolder | None:
        if not server.cache_dir:
            return None
        cache = CacheFolder(server.cache_dir, server.cache_size)
        try:
            cache.prepare()
        except OSError as error:
            self.warnings.append(
                f"the cache_dir {printable(server.cache_dir)} cannot be used: {error.strerror}; "
                "choose a local folder that you may write to"
            )
            log.warning("%s", self.warnings[-1])
            return None
        return cache

    def _done(self, work: Work, done: tasks.Done) -> None:
        self.usage.add(done.usage)
        self.scheduler.done(work, done)

    def _needs_of(self, work: Work) -> tuple[SharedObject, ...]:
        if isinstance(work, BatchPart):
            slot = work.pending.slot
            assert slot
            if slot.number not in self._shared:
                descriptor = memory.create("h5feed-slot", slot.size, sealed=True)
                self.share(SharedObject(slot.number, tasks.SharedSlot(slot.size), descriptor))
            return *self._needs[work.stream.number], self._shared[slot.number]
        if isinstance(work.task, tasks.CatalogTask):
            return ()
        return self._arena, self._shared[work.task.dataset]

    def _act(self) -> None:
        actions = self.scheduler.actions
        for action in actions:
            if type(action) is Send:
                self._send(action)
            elif type(action) is CloseSlot:
                self._close_slot(action)
            elif isinstance(action, Publish):
                self._address_table[action.ids] = action.addresses
            else:
                memory.discard(self._arena_descriptor, *action)
        actions.clear()

    def _send(self, action: Send) -> None:
        session, message = self._sessions.get(action.stream), action.message
        if not (session and session.version):
            return
        name = session.version.opened.name
        if not isinstance(message, Batch):
            session.send(message)
            if action.batches > 1:  # A bundle's batches are asked for again, and counted then.
                return
            if isinstance(message, Failure):
                self.served[name, "errors"] += 1
                self.last_failure = time.monotonic(), message.message
            self._client_log.log(
                message.message if isinstance(message, Failure) else message.warning
            )
            return
        _, slot, descriptor = self._shared[message.slot]
        assert isinstance(slot, tasks.SharedSlot) and descriptor is not None
        session.deliver(message, action.size, descriptor, slot.size)
        session.samples += action.samples
        self.served[name, "batches"] += action.batches
        self.served[name, "samples"] += action.samples
        self.served[name, "bytes"] += action.size

    def _close_slot(self, action: CloseSlot) -> None:
        if action.slot not in self._shared:
            return
        _, slot, descriptor = self._shared[action.slot]
        assert isinstance(slot, tasks.SharedSlot) and descriptor is not None
        if action.unused:  # An idle client's mapping would otherwise keep the memory.
            memory.discard(descriptor, 0, slot.size)
        self.unshare(action.slot)
        if session := self._sessions.get(action.stream):
            session.drop(action.slot)
