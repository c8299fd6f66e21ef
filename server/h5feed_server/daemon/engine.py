"""Runs the scheduler: sends its tasks to the workers, and carries out its actions."""

import contextlib
import logging
import math
import os
import threading
import time
import weakref
from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

from h5feed_protocol.errors import Error
from h5feed_protocol.messages import Batch, Failure, Start
from h5feed_server import memory
from h5feed_server.cache.disk import TemporaryEntries
from h5feed_server.cache.extents import CachedDataset
from h5feed_server.cache.ids import IdRegistry
from h5feed_server.config.model import Server
from h5feed_server.daemon.limited_log import LimitedLog
from h5feed_server.daemon.session import Session
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule import admission
from h5feed_server.schedule.actions import CloseSlot, EndWaits, ForgetWindow, Send
from h5feed_server.schedule.admission import Budget, MemoryNeeds
from h5feed_server.schedule.scheduler import Scheduler, queue_of
from h5feed_server.schedule.streams import BatchPart, CatalogWork, ReadAhead, Stream, Work
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.usage import Usage
from h5feed_server.workers import tasks
from h5feed_server.workers.pool import LONG_TASK, Assignment, Pool
from h5feed_server.workers.tasks import SharedObject

if TYPE_CHECKING:
    from h5feed_server.daemon.versions import DatasetVersion

log = logging.getLogger("h5feed")


class Admitted(NamedTuple):
    """What has been worked out for a client that starts to read."""

    spec: BatchSpec
    needs: MemoryNeeds
    on_disk: dict[int, str]


class Engine:
    """Owns all that is shared with the workers: the arena, the slots, the plans and the specs."""

    def __init__(self, pool: Pool, server: Server, most_slots: int, client_log: LimitedLog) -> None:
        self.pool, pool.supervisor = pool, self
        self.budget = Budget.of(server.memory, len(pool))
        self.scheduler = Scheduler(self.budget, len(pool), pool.seats, most_slots, time.monotonic)
        self.lost, self.vacated = self.scheduler.lost, self.scheduler.vacated
        self.grant = self.scheduler.grant
        self.ids = IdRegistry()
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
        self._temporary = weakref.WeakValueDictionary[str, TemporaryEntries]()
        """By the identities of their sources. The versions that use them hold them."""
        self._temporary_lock = threading.Lock()
        settings = tasks.SharedArena(
            pool.seats,
            self.budget.shared,
            self.budget.reserved // len(pool),
            server.cache_dir if self.cache else None,
            self.cache.size if self.cache else None,
            f"/proc/{os.getpid()}/fd/{memory.create('h5feed-ledger', 0)}",
        )
        descriptor = self.scheduler.extents.arena.descriptor
        self.arena = SharedObject(next(tasks.numbers), settings, descriptor)

    def share(self, shared: SharedObject) -> None:
        self._shared[shared.number] = shared

    def unshare(self, number: int) -> None:
        shared = self._shared.pop(number)
        self.pool.forget(number)
        if shared.descriptor is not None:
            os.close(shared.descriptor)

    def add_version(self, version: "DatasetVersion") -> None:
        self.share(version.shared)
        self.share(version.loaded)
        self.scheduler.extents.datasets[version.shared.number] = CachedDataset(version.ids)

    def remove_version(self, version: "DatasetVersion") -> None:
        self.unshare(version.loaded.number)
        self.unshare(version.shared.number)
        self.scheduler.extents.remove_dataset(version.shared.number)
        version.temporary.clear()
        if version.protection:
            version.protection.close()

    def admit(self, version: "DatasetVersion", start: Start) -> Admitted:
        """Runs in a thread of its own, since it takes time that grows with the dataset.

        Raises ConfigError where the client's batches or shuffle windows can never fit.
        """
        spec = BatchSpec(version.plan, version.probed.infos, start, version.probed.sizes)
        windows, on_disk = admission.windows_in_memory(spec), {}
        with self._temporary_lock, contextlib.suppress(OSError):
            files = {}
            for source in admission.beyond_memory(spec, windows, self.budget):
                kept = version.plan.kept[source]
                file = self._temporary.get(kept.identity) or TemporaryEntries(kept, windows[source])
                self._temporary[kept.identity] = files[source] = file
            version.temporary.update(files.values())
            on_disk = {source: file.path for source, file in files.items()}
        windows = {source: size for source, size in windows.items() if source not in on_disk}
        if count := start.batch_size:
            window = sum(windows.values()) * start.shuffle
            admission.check_fit(spec, count, spec.typical_size(count), window, self.budget)
        return Admitted(spec, MemoryNeeds.of(spec, windows, version.probed.record_size), on_disk)

    def start(self, session: Session, version: "DatasetVersion", admitted: Admitted) -> Stream:
        spec, needs, on_disk = admitted
        stream = self.scheduler.open(version.shared.number, spec, needs, session.maps_slots)
        self._needs[stream.number] = self.share_spec(stream.number, version, spec.start, on_disk)
        self._sessions[stream.number] = session
        return stream

    def share_spec(
        self, number: int, version: "DatasetVersion", start: Start, on_disk: dict[int, str]
    ) -> tuple[SharedObject, ...]:
        """Returns all that a worker must have learned for a task with this spec."""
        described = tasks.SharedSpec(version.loaded.number, version.probed.infos, start, on_disk)
        self.share(spec := SharedObject(number, described))
        return self.arena, version.shared, version.loaded, spec

    def stop(self, stream: Stream) -> None:
        del self._sessions[stream.number]
        self.scheduler.close(stream)

    def dispatch(self) -> None:
        scheduler, pool = self.scheduler, self.pool
        while (
            scheduler.has_work and (worker := pool.available()) and (work := scheduler.next_work())
        ):
            if scheduler.actions:
                self._act()
            queue = queue_of(work)
            # Nothing is queued behind a task that is likely to wait for a server.
            waits = queue.server and (queue.fetches or queue.server in scheduler.stalls)
            brief = type(work) is BatchPart and not waits
            assignment = Assignment(work, queue.seconds if brief else LONG_TASK, queue.server)
            try:
                pool.send(worker, scheduler.task_for(work), self._needs_of(work), assignment)
            except OSError as error:
                reason = f"the daemon cannot share memory: {error.strerror}; raise its limits"
                scheduler.done(work, tasks.Done(error=Error(reason)), worker.seat)
        if scheduler.actions:
            self._act()
        pool.flush()

    def done(self, work: Work, done: tasks.Done, seat: int) -> None:
        self.usage += done.usage
        self.scheduler.done(work, done, seat)

    def tick(self, seconds: float) -> None:
        for server in self.pool.stalled_servers():
            self.scheduler.stalls.note(server, time.monotonic())
        self.pool.tick(seconds)
        for stream in self.scheduler.tick():
            del self._needs[stream.number]
            self.unshare(stream.number)

    def _usable_cache(self, server: Server) -> CacheFolder | None:
        if not server.cache_dir:
            return None
        try:
            return CacheFolder.usable(server.cache_dir, server.cache_size)
        except Error as error:
            self.warnings.append(str(error))
            log.warning("%s", error)
            return None

    def _needs_of(self, work: Work) -> tuple[SharedObject, ...]:
        if isinstance(work, CatalogWork):
            return work.needs
        if isinstance(work, ReadAhead):
            return *self._needs[work.stream.number], *filter(None, [work.window])
        slot = work.pending.slot
        assert slot
        if slot.number not in self._shared:
            descriptor = memory.create("h5feed-slot", slot.size, sealed=True)
            self.share(SharedObject(slot.number, tasks.SharedSlot(slot.size), descriptor))
        return *self._needs[work.source.number], self._shared[slot.number]

    def _act(self) -> None:
        actions = self.scheduler.actions
        for action in actions:
            if type(action) is Send:
                self._send(action)
            elif isinstance(action, CloseSlot):
                self._close_slot(action)
            elif isinstance(action, ForgetWindow):
                self.pool.forget(action.number)
            elif isinstance(action, EndWaits):
                self.pool.end_waits(action.server)
        actions.clear()

    def _send(self, action: Send) -> None:
        session, message = self._sessions.get(action.stream), action.message
        if not (session and session.version):
            return
        name = session.version.opened.name
        if not isinstance(message, Batch):
            session.send(message)
            if (
                action.read and action.read.batches > 1
            ):  # A bundle's batches are asked for again, and counted then.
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
        read = action.read
        assert read and session.stream
        session.samples += read.count
        cuts = read.cuts if session.stream.guests else [(0, None, read.count)]
        for dataset, _, count in cuts:
            name = session.stream.source(dataset).spec.catalog.name
            self.served[name, "batches"] += read.batches
            self.served[name, "samples"] += count
            self.served[name, "bytes"] += action.size * count // read.count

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
