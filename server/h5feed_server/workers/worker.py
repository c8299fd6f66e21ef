"""A worker's loop: it learns what is shared, and answers one task at a time."""

import contextlib
import itertools
import os
import time
import traceback
from typing import Any

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError, Error
from h5feed_protocol.messages import Start
from h5feed_server import memory
from h5feed_server.plan.recipe import Recipe
from h5feed_server.storage.dataset import DatasetReader
from h5feed_server.storage.files import OpenFiles
from h5feed_server.storage.library import Library
from h5feed_server.storage.reader import Handles, Resident
from h5feed_server.workers import importing, tasks
from h5feed_server.workers.batches import BatchMaker
from h5feed_server.workers.pipe import Pipe

_BRIEF = 0.0003


class Worker:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._known: dict[int, Any] = {}
        self._handles = Handles(OpenFiles(), Library(0))
        self._arena_descriptor = -1
        self._arena: Bytes = np.empty(0, np.uint8)

    def run(self) -> None:
        memory.keep_freed_arrays()
        self._pipe.send(tasks.Ready())
        with contextlib.suppress(EOFError):
            while True:
                messages: list[Any] = [*self._pipe.receive(with_descriptors=True), None]
                for message, following in itertools.pairwise(messages):
                    if isinstance(message, tasks.Learn):
                        self._known[message.number] = self._learn(message.share)
                    elif isinstance(message, tasks.Forget):
                        self._forget(message.number)
                    else:
                        self._pipe.put(done := self._answer(message))
                        if not _can_wait(message, done, following):
                            self._pipe.flush()

    def _learn(self, share: tasks.Share) -> Any:
        if isinstance(share, tasks.RecipeShare):
            reader = self._known[share.dataset]
            return BatchMaker(reader, Recipe(reader.planned, share.infos, share.start))
        descriptor = self._pipe.descriptors.popleft()
        os.set_inheritable(descriptor, False)
        if isinstance(share, tasks.ArenaShare):
            self._arena_descriptor = descriptor
            self._handles = Handles(self._handles.files, Library(share.chunk_caches))
            return None
        mapping = memory.view(descriptor, share.size, isinstance(share, tasks.SlotShare))
        os.close(descriptor)
        if isinstance(share, tasks.SlotShare):
            return mapping
        memory.trim_heap()
        return DatasetReader(share.load(mapping), self._handles)

    def _forget(self, number: int) -> None:
        if isinstance(self._known.pop(number), DatasetReader):
            # A deleted file keeps its disk space while it is open. The others are soon reopened.
            self._handles.files.close()
            self._handles.library.close()

    def _answer(self, task: tasks.Task) -> tasks.Done:
        began = time.perf_counter()
        result: object = None
        error, reader = None, None
        try:
            match task:
                case tasks.Gather():
                    reader = self._known[task.recipe].reader
                    result = self._gather(task)
                case tasks.Fill():
                    reader = self._known[task.dataset]
                    self._fill(reader, task)
                case tasks.Probe():
                    reader = self._known[task.dataset]
                    recipe = Recipe(reader.planned, [], Start(reader.planned.plan))
                    result = BatchMaker(reader, recipe).probe(), importing.imported_files()
                case tasks.Call():
                    # HDF5 knows an open file by its inode, and would describe it as it was.
                    self._handles.library.close()
                    result = task.function(*task.arguments)
        except Error as caught:
            error = caught
        except Exception:
            error = DataError(f"a worker failed unexpectedly:\n{traceback.format_exc()}")
        spent = reader.times.taken() if reader else ()
        return tasks.Done(result, error, time.perf_counter() - began, *spent)

    def _gather(self, task: tasks.Gather) -> tuple[bytes, int]:
        maker: BatchMaker = self._known[task.recipe]
        slot = self._known[task.slot]
        if task.new_slot:
            count, parts = task.read.count * task.shares, task.stop - task.start
            first = task.start * task.shares + task.share * parts
            memory.back_with_huge_pages(
                slot, len(slot) * first // count, len(slot) * (first + parts) // count
            )
        residents = {}
        for source, offset in task.tables.items():
            arena = self._arena_of(task.arena_size)
            addresses = np.ndarray(
                len(maker.reader.planned.blocks[source]), np.int64, arena, offset
            )
            residents[source] = Resident(arena, addresses, task.absent.get(source))
        report = (lambda sample: self._pipe.send(tasks.Progress(sample))) if task.suspect else None
        return maker.make(task, slot, residents, report)

    def _fill(self, reader: DatasetReader, task: tasks.Fill) -> None:
        arena = self._arena_of(task.arena_size)
        memory.back_with_huge_pages(arena, *task.untouched)
        reader.fill(task.source, task.blocks, task.addresses, task.share, task.shares, arena)

    def _arena_of(self, size: int) -> Bytes:
        if len(self._arena) < size:
            self._arena = memory.view(self._arena_descriptor, size)
        return self._arena


def _can_wait(task: tasks.Task, done: tasks.Done, following: object) -> bool:
    """Whether an answer should go out with the next, since waking the dispatcher costs as much.

    If the next task kills this worker, this one is blamed. That makes it a suspect, whose answer
    never waits, so it is blamed only once.
    """
    if not (isinstance(task, tasks.Gather) and isinstance(following, tasks.Gather)):
        return False
    if done.busy >= _BRIEF or done.transform:  # A transform's next sample may take any time.
        return False
    return task.recipe == following.recipe and not (task.suspect or following.suspect)
