"""A worker's loop: it learns what is shared, and answers one task at a time."""

import contextlib
import os
import select
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import DataError, Error
from h5feed_protocol.messages import Start
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable
from h5feed_server import memory
from h5feed_server.blocks.disk import BlockFiles, CacheLost, KeptPages, SourceFiles
from h5feed_server.blocks.producers import BlockProducer
from h5feed_server.blocks.reader import BlockReader, DiskBlocks, MemoryBlocks
from h5feed_server.blocks.record_files import RecordFiles
from h5feed_server.ints import pick
from h5feed_server.pipeline.batches import BatchMaker
from h5feed_server.pipeline.records import RecordMaker
from h5feed_server.pipeline.stages import SampleStages
from h5feed_server.pipeline.transform import Transformer
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.tiers import Tier
from h5feed_server.read.dataset import DatasetReader
from h5feed_server.read.source import Handles
from h5feed_server.store import hdf5, notes
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles
from h5feed_server.usage import meter
from h5feed_server.workers import tasks
from h5feed_server.workers.pipe import Pipe

_BRIEF = 0.0003


class Worker:
    """The state of one worker process."""

    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._inbox: deque[Any] = deque()
        self._known: dict[int, Any] = {}
        self._handles = Handles(OpenFiles(), Hdf5Handles(0))
        self._block_files: BlockFiles | None = None
        self._record_files: RecordFiles | None = None
        self._arena: Bytes = np.empty(0, np.uint8)
        self._addresses_descriptor = -1
        self._ledger_of: Callable[[str], str] = str
        self._progress: Indices = np.zeros(1, np.int64)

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
        if isinstance(shared, tasks.SharedSpec):
            return self._batch_maker(shared)
        if isinstance(shared, tasks.SharedCode):
            return self._stages(shared)
        descriptor = self._pipe.descriptors.popleft()
        os.set_inheritable(descriptor, False)
        if isinstance(shared, tasks.SharedNotes):
            return notes.adopt(descriptor)
        if isinstance(shared, tasks.SharedAddresses):
            self._addresses_descriptor = descriptor
            return None
        try:
            writable = not isinstance(shared, tasks.SharedDataset)
            mapping = memory.view(descriptor, os.fstat(descriptor).st_size, writable)
        finally:
            os.close(descriptor)
        if isinstance(shared, tasks.SharedProgress):
            self._progress = mapping.view(np.int64)
        elif isinstance(shared, tasks.SharedArena):
            self._set_up(shared, mapping)
        elif isinstance(shared, tasks.SharedDataset):
            memory.trim_heap()
            return DatasetReader(shared.load(mapping), self._handles)
        return mapping

    def _set_up(self, settings: tasks.SharedArena, arena: Bytes) -> None:
        self._arena = arena
        self._ledger_of = lambda _: settings.ledger
        if settings.cache_dir:
            folder = CacheFolder(settings.cache_dir, settings.cache_size)
            self._ledger_of = lambda key: str(folder.entry(key, "ledger"))
            self._block_files, self._record_files = BlockFiles(folder), RecordFiles(folder)
        files = self._block_files
        handles = Hdf5Handles(
            settings.chunk_caches, lambda url: KeptPages(files, url) if files else None
        )
        self._handles = Handles(self._handles.files, handles)

    def _stages(self, code: tasks.SharedCode) -> SampleStages:
        plan, records = self._get(code.dataset).plan, None
        if plan.records:
            records = RecordMaker(
                plan, code, self._progress, self._arena, self._record_files, self._ledger_of
            )
        return SampleStages(
            plan.catalog, records, Transformer(plan.catalog, code.transform, self._progress)
        )

    def _batch_maker(self, shared: tasks.SharedSpec) -> BatchMaker:
        reader: DatasetReader = self._get(shared.dataset)
        blocks: dict[int, BlockReader] = {}
        for number, ids in shared.block_ids.items():
            source, kept = reader.plan.catalog.sources[number], reader.plan.kept[number]
            if kept.tier is Tier.MEMORY:
                size = os.fstat(self._addresses_descriptor).st_size
                table = memory.view(self._addresses_descriptor, size, writable=False).view(np.int64)
                blocks[number] = MemoryBlocks(source, kept.blocks, ids, self._arena, table)
            else:
                assert self._block_files and kept.disk
                files = SourceFiles(self._block_files, kept.segments, kept.disk)
                blocks[number] = DiskBlocks(source, kept.blocks, files)
        stages = None if shared.code is None else self._get(shared.code)
        spec = BatchSpec(reader.plan, shared.infos, shared.start)
        return BatchMaker(reader, spec, blocks, stages)

    def _get(self, number: int) -> Any:
        known = self._known[number]
        if isinstance(known, Error):
            raise known.with_traceback(None)
        return known

    def _forget(self, number: int) -> None:
        if isinstance(self._known.pop(number), DatasetReader):
            # A deleted file keeps its disk space while it is open. The others are soon reopened.
            self._handles.close()
            if self._block_files:
                self._block_files.close()
            if self._record_files:
                self._record_files.close()

    def _answer(self, task: tasks.Task) -> tasks.Done:
        began = time.perf_counter()
        result: object = None
        error, lost_blocks = None, False
        try:
            result = self._carry_out(task)
        except CacheLost:
            lost_blocks = True
        except Error as caught:
            error = caught
        except MemoryError:
            error = DataError("a worker has run out of memory; raise `ulimit -v`, or lower memory")
        except Exception:
            error = DataError(f"a worker failed unexpectedly:\n{traceback.format_exc()}")
        meter.now.busy = time.perf_counter() - began
        maker = self._known[task.spec] if isinstance(task, tasks.GatherTask) else None
        records = maker.take_records_made() if isinstance(maker, BatchMaker) else None
        return tasks.Done(result, error, meter.take(), lost_blocks, records)

    def _carry_out(self, task: tasks.Task) -> object:
        match task:
            case tasks.GatherTask():
                return self._gather(task)
            case tasks.FillTask():
                return self._fill(task)
            case tasks.ProduceTask():
                return self._produce(task)
            case tasks.ProbeTask():
                return self._probe(task.dataset, task.code)
            case tasks.CatalogTask():
                # HDF5 knows an open file by its inode, and would describe it as it was.
                self._handles.hdf5.close()
                return task.function(*task.arguments)

    def _probe(self, dataset: int, known: tasks.SharedCode | None) -> tasks.Probed:
        reader: DatasetReader = self._get(dataset)
        catalog, code = reader.plan.catalog, tasks.SharedCode(dataset, None, None)
        if known and (catalog.transform or catalog.prepare):
            code = msgspec.structs.replace(known, dataset=dataset)
        stages = self._stages(code)
        maker = BatchMaker(reader, BatchSpec(reader.plan, [], Start(reader.plan.plan)), {}, stages)
        records, ledger = stages.records, None
        if records and catalog.prepare and not known:
            ledger = records.open_ledger(maker.probe_inputs)
        infos, sizes = maker.probe()
        if not known:
            prepare = records.take_snapshot() if records else None
            named = (ledger.key, ledger.edition) if ledger else ()
            code = tasks.SharedCode(dataset, stages.transformer.take_snapshot(), prepare, *named)
        made = records.take_made() if records else None
        return tasks.Probed(infos, sizes, code, made.largest if made else 0)

    def _gather(self, task: tasks.GatherTask) -> tuple[bytes, int]:
        maker: BatchMaker = self._get(task.spec)
        slot = self._get(task.slot)
        if task.new_slot:
            number, portions = task.portion
            count, own = task.read.count * portions, task.stop - task.start
            first = task.start * portions + number * own
            memory.back_with_huge_pages(
                slot, len(slot) * first // count, len(slot) * (first + own) // count
            )
        return maker.make(task, slot)

    def _produce(self, task: tasks.ProduceTask) -> bool:
        reader: DatasetReader = self._get(task.dataset)
        if reader.remote:
            self._announce_ahead(task)
        memory.back_with_huge_pages(self._arena, *task.unused)
        in_memory = reader.plan.kept[task.source].tier is Tier.MEMORY
        producer = BlockProducer(reader, task.source, self._block_files)
        return producer.produce(
            task.blocks, task.addresses, task.portion, self._arena if in_memory else None
        )

    def _fill(self, task: tasks.FillTask) -> bool:
        reader: DatasetReader = self._get(task.dataset)
        if reader.remote:
            self._announce_ahead(task)
        producer = BlockProducer(reader, task.source, self._block_files)
        try:
            return producer.produce(task.blocks, task.addresses, task.portion, None)
        except hdf5.FAULTS as error:
            catalog = reader.plan.catalog
            array = pick(reader.plan.blocks[task.source].array_of(task.blocks), 0)
            raise DataError(
                f"{catalog.name}: {catalog.items.place(catalog.sources[task.source], array)} or "
                f"an array after it cannot be read: {printable(error)}; restore the file"
            ) from None

    def _announce_ahead(self, task: tasks.ProduceTask) -> None:
        """Begins the reads of this task and of those behind it, so that the link stays busy."""
        while select.select([self._pipe.socket], [], [], 0)[0]:
            self._inbox += self._pipe.receive(with_descriptors=True)
        for one in (task, *self._inbox):
            if isinstance(one, tasks.ProduceTask) and one.dataset == task.dataset:
                with contextlib.suppress(Error, *hdf5.FAULTS):  # The task itself will meet it.
                    producer = BlockProducer(self._get(one.dataset), one.source, self._block_files)
                    producer.announce(one.blocks, one.portion)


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
    if not (isinstance(task, tasks.GatherTask) and isinstance(following, tasks.GatherTask)):
        return False
    # A transform, or a record that is missing, may take any time.
    if done.usage.busy >= _BRIEF or done.usage.transform or task.records:
        return False
    return task.spec == following.spec and not (task.suspect or following.suspect)
