"""A worker's loop: it learns what is shared, and answers one task at a time."""

import contextlib
import os
import time
import traceback
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol.errors import DataError, Error
from h5feed_protocol.permutation import Indices
from h5feed_server import memory
from h5feed_server.cache.disk import KeptPages
from h5feed_server.cache.extents import RoomWanted
from h5feed_server.cache.files import OpenEntryFiles
from h5feed_server.cache.worker_cache import TaskPaused, TaskState, WorkerCache
from h5feed_server.pipeline.batches import BatchMaker, DatasetPipeline, Probed
from h5feed_server.pipeline.stage import SlotPart
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.read.dataset import DatasetReader, Portion
from h5feed_server.read.source import Handles
from h5feed_server.store import notes
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles
from h5feed_server.usage import meter
from h5feed_server.workers import tasks
from h5feed_server.workers.pipe import Pipe

_BRIEF = 0.0003
_TIME_SLICE = 0.05
"""Seconds for which a task makes entries before it lets other clients' tasks have the worker."""
_DEATHS_IN_MAKING = 2
"""After so many, a batch reads only its own chunks. Another in the same block may be the cause."""


class _LearnedWindow(NamedTuple):
    """A shuffle window, and by spec the blocks that this worker has yet to look at."""

    ranges: tasks.SharedWindow
    remaining: dict[int, list[tuple[int, Indices]]]


class Worker:
    """The state of one worker process."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._inbox: deque[Any] = deque()
        self._known: dict[int, Any] = {}
        self._handles = Handles(OpenFiles(), Hdf5Handles(0))
        self._seat = 0
        self._settings: tasks.SharedArena
        self._cache: WorkerCache

    def run(self) -> None:
        memory.keep_freed_arrays()
        self._pipe.send(tasks.Ready())
        with contextlib.suppress(EOFError):
            while True:
                while not self._inbox:
                    self._inbox += self._pipe.receive(with_descriptors=True)
                message = self._inbox.popleft()
                if isinstance(message, tasks.Learn):
                    self._known[message.number] = _attempted(self._learn, message.description)
                elif isinstance(message, tasks.Forget):
                    self._forget(message.number)
                else:
                    self._pipe.put(done := self._answer(message))
                    if not (self._inbox and _can_wait(message, done, self._inbox[0])):
                        self._pipe.flush()

    def _learn(self, shared: tasks.Description) -> Any:
        match shared:
            case tasks.SharedVersion():
                return DatasetPipeline(self._get(shared.dataset), shared.code, self._ledger), shared
            case tasks.SharedSpec():
                pipeline, version = self._get(shared.version)
                spec = BatchSpec(pipeline.reader.plan, shared.infos, shared.start)
                maker = BatchMaker(pipeline, spec, self._cache, version.ids, shared.on_disk)
                return maker, version.dataset
            case tasks.SharedWindow():
                return _LearnedWindow(shared, {})
        descriptor = self._pipe.descriptors.popleft()
        os.set_inheritable(descriptor, False)
        if isinstance(shared, tasks.SharedNotes):
            return notes.adopt(descriptor)
        try:
            writable = not isinstance(shared, tasks.SharedDataset)
            mapping = memory.view(descriptor, os.fstat(descriptor).st_size, writable)
        finally:
            os.close(descriptor)
        if isinstance(shared, tasks.SharedProgress):
            meter.progress, self._seat = mapping.view(np.int64), shared.seat
        elif isinstance(shared, tasks.SharedArena):
            folder = CacheFolder(shared.cache_dir, shared.cache_size) if shared.cache_dir else None
            files, self._settings = OpenEntryFiles(folder), shared
            self._cache = WorkerCache(mapping, self._seat, shared.seats, self._ask, files)
            hdf5 = Hdf5Handles(
                shared.chunk_caches, lambda url: KeptPages(files, url) if folder else None
            )
            self._handles = Handles(self._handles.files, hdf5)
        elif isinstance(shared, tasks.SharedDataset):
            memory.trim_heap()
            return DatasetReader(shared.load(mapping), self._handles)
        return mapping

    def _ledger(self, key: str) -> str:
        folder = self._cache.files.folder
        return str(folder.entry(key, "ledger")) if folder else self._settings.ledger

    def _get(self, number: int) -> Any:
        known = self._known[number]
        if isinstance(known, Error):
            raise known.with_traceback(None)
        return known

    def _forget(self, number: int) -> None:
        if isinstance(self._known.pop(number), DatasetReader):
            # A deleted file keeps its disk space while it is open. The others are soon reopened.
            self._handles.close()
            self._cache.files.close()

    def _ask(self, wanted: RoomWanted | int) -> Any:
        self._pipe.send(tasks.MemoryRequest(wanted))
        reply = None
        while not reply:
            for message in self._pipe.receive(with_descriptors=True):
                if isinstance(message, tasks.MemoryReply):
                    reply = message
                else:
                    self._inbox.append(message)
        return reply.granted

    def _answer(self, task: tasks.Task) -> tasks.Done:
        began = time.perf_counter()
        result = error = pause = None
        try:
            result = self._carry_out(task)
        except TaskPaused as paused:
            pause = paused.args[0]
        except Error as caught:
            error = caught
        except MemoryError:
            error = DataError("a worker has run out of memory; raise `ulimit -v`, or lower memory")
        except Exception:
            error = DataError(f"a worker failed unexpectedly:\n{traceback.format_exc()}")
        uses_cache = isinstance(task, tasks.BatchTask | tasks.FillTask)
        needed_essential = uses_cache and self._cache.end_task().needed_essential
        meter.now.busy = time.perf_counter() - began
        return tasks.Done(result, error, meter.take(), pause, needed_essential)

    def _carry_out(self, task: tasks.Task) -> Any:
        match task:
            case tasks.BatchTask():
                return self._batch(task)
            case tasks.FillTask():
                return self._fill(task)
            case tasks.ProbeTask():
                return self._probe(task)
            case tasks.CatalogTask():
                # HDF5 knows an open file by its inode, and would describe it as it was.
                self._handles.hdf5.close()
                return task.function(*task.arguments)

    def _batch(self, task: tasks.BatchTask) -> tuple[bytes, int] | None:
        maker, dataset = self._get(task.spec)
        deadline = time.monotonic() + _TIME_SLICE * bool(task.slot) if task.may_pause else None
        self._cache.task = TaskState(
            dataset, task.window, deadline, task.deaths < _DEATHS_IN_MAKING
        )
        if not task.read:
            ranges, remaining = self._get(task.window)
            if task.spec not in remaining:
                remaining[task.spec] = maker.blocks_within(ranges.starts, ranges.stops, all=False)
            maker.read_ahead(remaining[task.spec])
            return None
        samples, start, stop = maker.spec.samples(task.read), task.start, task.stop
        if not task.slot:
            maker.obtain(samples.cut(start, stop))
            return None
        slot, portion = self._get(task.slot), Portion(*task.portion)
        if task.new_slot:
            count, first = (
                len(samples) * portion.of,
                start * portion.of + portion.number * (stop - start),
            )
            edges = (len(slot) * edge // count for edge in (first, first + stop - start))
            memory.back_with_huge_pages(slot, *edges)
        part = SlotPart(
            samples,
            start,
            stop,
            slot,
            self._settings.budget,
            task.read.repeats,
            portion,
            task.read.rows,
        )
        layout, size = maker.make(part, task.has_paused)
        return layout, size

    def _fill(self, task: tasks.FillTask) -> bool:
        maker, dataset = self._get(task.spec)
        self._cache.task = TaskState(dataset, deadline=time.monotonic() + 20 * _TIME_SLICE)
        maker.read_ahead(
            maker.blocks_within(np.array([task.start]), np.array([task.stop]), all=True)
        )
        maker.check_readable()
        return self._cache.files.has_room("")

    def _probe(self, task: tasks.ProbeTask) -> Probed:
        return DatasetPipeline(self._get(task.dataset), task.code, self._ledger).probe()


def _attempted(learn: Any, description: tasks.Description) -> Any:
    """What a limit keeps a worker from mapping fails the tasks that need it, and not the worker."""
    try:
        return learn(description)
    except Error as error:
        return error
    except OSError as error:
        if isinstance(description, tasks.SharedArena | tasks.SharedProgress):
            raise
        return Error(f"a worker cannot map shared memory: {error.strerror}; raise `ulimit -v`")


def _can_wait(task: tasks.Task, done: tasks.Done, following: object) -> bool:
    """Whether an answer should go out with the next, since waking the dispatcher costs as much.

    If the next task kills this worker, this task is blamed. That makes it a suspect, whose answer
    never waits, so it is blamed only once.
    """
    if not (isinstance(task, tasks.BatchTask) and isinstance(following, tasks.BatchTask)):
        return False
    # A transform, or an entry that is missing, may take any time.
    usage = done.usage
    if usage.busy >= _BRIEF or usage.transform or usage.misses or done.pause or not following.slot:
        return False
    return task.spec == following.spec and not (task.deaths or following.deaths)
