"""A dataset read as a worker reads it, with no daemon.

The test, and not the scheduler, decides which blocks find room and how a batch is cut into tasks,
so it reaches every combination with small data.
"""

import itertools
import os
import pickle
import time
from pathlib import Path

import numpy as np

from h5feed_protocol.columns import unpack_batches
from h5feed_protocol.messages import Definition, Read, Start
from h5feed_server import memory as shared_memory
from h5feed_server.cache.extents import CachedDataset, Extents
from h5feed_server.cache.files import OpenEntryFiles
from h5feed_server.cache.ids import IdRegistry
from h5feed_server.cache.worker_cache import TaskState, WorkerCache
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import defined
from h5feed_server.pipeline.batches import BatchMaker, DatasetCode, DatasetPipeline
from h5feed_server.pipeline.stage import SlotPart
from h5feed_server.plan.dataset import plan_dataset
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.tiers import DiskTier
from h5feed_server.read.dataset import DatasetReader, Portion
from h5feed_server.read.source import Handles
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles

CHUNK_CACHES = 1 << 20
STALE = 0xA5
"""What slots hold before they are written."""
ANOTHER_DEVICE = DiskTier(size=1 << 30, device=-1)


def planned(files, memory=1 << 30, disk=None, **keys):
    files = [str(one) for one in (files if isinstance(files, list) else [files])]
    dataset = defined(Definition({"files": files, **keys}, str(Path.cwd())))
    return plan_dataset(build_catalog(dataset), memory, disk)


class InProcess:
    def __init__(self, files, memory=1 << 30, meta=False, cache_dir=None, **keys):
        plan = planned(files, memory, cache_dir and ANOTHER_DEVICE, **keys)
        self.planned = plan = pickle.loads(pickle.dumps(plan))
        self._handles = Handles(OpenFiles(), Hdf5Handles(CHUNK_CACHES))
        self._extents = Extents(1 << 28, 1, 1, time.monotonic)
        descriptor = self._extents.arena.descriptor
        arena = shared_memory.view(descriptor, os.fstat(descriptor).st_size)
        files = OpenEntryFiles(cache_dir and CacheFolder(cache_dir, 1 << 30))
        self._cache = WorkerCache(arena, 0, 1, self._ask, files)
        ids, held = IdRegistry().ids_of(plan, "")
        self._extents.datasets[0] = CachedDataset(held, readers=1, active_at=time.monotonic())
        self.spec = BatchSpec(plan, field_infos(plan.catalog), Start(plan.plan, meta=meta))
        pipeline = DatasetPipeline(DatasetReader(plan, self._handles), DatasetCode(), str)
        self._maker = BatchMaker(pipeline, self.spec, self._cache, ids, {})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._handles.close()
        os.close(self._extents.arena.descriptor)

    def __len__(self):
        return self.planned.catalog.samples

    def batch(self, indices, parts=1, portions=1, cached=slice(None)):
        """`cached` picks the samples whose blocks are made. Those of earlier batches stay."""
        spec, read = self.spec, Read(id=1, count=len(indices), indices=np.array(indices, np.int64))
        samples = spec.samples(read)
        if cached != slice(None) and len(chosen := np.arange(read.count)[cached]):
            self._maker.obtain(samples.take(chosen))
        parts = min(parts, read.count) if spec.sized else 1
        portions = portions if spec.sized and not spec.prefills else 1
        edges = [read.count * part // parts for part in range(parts + 1)]
        size = spec.typical_size(read.count)
        while True:
            slot = np.full(size, STALE, np.uint8)
            for (start, stop), at in itertools.product(itertools.pairwise(edges), range(portions)):
                self._cache.task = TaskState(may_make=cached == slice(None))
                part = SlotPart(samples, start, stop, slot, 1 << 30, 0, Portion(at, portions))
                layout, size = self._maker.make(part, again=False)
                self._cache.end_task()
            assert size == len(slot) or not spec.uniform
            if size <= len(slot):
                return unpack_batches(layout, slot, [read.count], view_from=0)[0]

    def _ask(self, wanted):
        if isinstance(wanted, int):
            return self._extents.grow_table(wanted)
        return self._extents.grant(0, 0, wanted, 1 << 20, 0)
