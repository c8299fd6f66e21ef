"""A dataset read as a worker reads it, with no daemon.

The test, and not the scheduler, decides which blocks are there and how a batch is cut into tasks,
so it reaches every combination with small data.
"""

import itertools
import pickle
from pathlib import Path

import numpy as np

from h5feed_protocol.columns import unpack_batch
from h5feed_protocol.messages import Definition, Read, Start
from h5feed_server.blocks.disk import BlockFiles, SourceFiles
from h5feed_server.blocks.producers import BlockProducer
from h5feed_server.blocks.reader import DiskBlocks, MemoryBlocks
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import defined
from h5feed_server.ints import pick
from h5feed_server.pipeline.batches import BatchMaker
from h5feed_server.plan.dataset import plan_dataset
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.segments import BlockIds
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.tiers import DiskTier, Tier
from h5feed_server.read.dataset import DatasetReader, Portion
from h5feed_server.read.source import Handles
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.hdf5_handles import Hdf5Handles
from h5feed_server.workers.tasks import GatherTask

CHUNK_CACHES = 1 << 20
STALE = 0xA5
"""What slots and the arena hold before they are written."""
ANOTHER_DEVICE = DiskTier(size=1 << 30, device=-1)


def planned(files, memory=1 << 30, disk=None, **keys):
    files = [str(one) for one in (files if isinstance(files, list) else [files])]
    dataset = defined(Definition({"files": files, **keys}, str(Path.cwd())))
    return plan_dataset(build_catalog(dataset), memory, disk)


class InProcess:
    def __init__(self, files, memory=1 << 30, meta=False, cache_dir=None, **keys):
        plan = planned(files, memory, cache_dir and ANOTHER_DEVICE, **keys)
        self.planned = pickle.loads(pickle.dumps(plan))
        self._handles = Handles(OpenFiles(), Hdf5Handles(CHUNK_CACHES))
        self._files = cache_dir and BlockFiles(CacheFolder(cache_dir, 1 << 30))
        self._reader = DatasetReader(self.planned, self._handles)
        start = Start(self.planned.plan, meta=meta)
        self.spec = BatchSpec(self.planned, field_infos(self.planned.catalog), start)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._handles.close()

    def __len__(self):
        return self.planned.catalog.samples

    def batch(self, indices, parts=1, portions=1, cached=slice(None)):
        """`cached` picks, from the blocks that the batch needs, those that are there."""
        spec, read = self.spec, Read(id=1, count=len(indices), indices=np.array(indices, np.int64))
        samples, blocks, absent = spec.samples(read), {}, {}
        for source in spec.kept:
            needed = spec.blocks_of(samples, source)
            blocks[source] = self._produce(source, needed[cached])
            if len(missing := np.setdiff1d(needed, needed[cached])):
                absent[source] = missing
        maker = BatchMaker(self._reader, spec, blocks)
        parts = min(parts, read.count) if spec.sized else 1
        portions = portions if spec.sized and not spec.prefills else 1
        edges = [read.count * part // parts for part in range(parts + 1)]
        size = spec.gather_layout(read.count, samples).layout.size
        while True:
            slot = np.full(size, STALE, np.uint8)
            for (start, stop), at in itertools.product(itertools.pairwise(edges), range(portions)):
                task = GatherTask(0, 0, read, start, stop, Portion(at, portions), absent)
                layout, size = maker.make(task, slot)
            if size <= len(slot):
                return unpack_batch(layout, slot, read.count, view_from=0)

    def _produce(self, number, blocks):
        source, kept = self.planned.catalog.sources[number], self.planned.kept[number]
        grid, producer = kept.blocks, BlockProducer(self._reader, number, self._files)
        sizes = grid.sizes(blocks) if len(blocks) else blocks
        arena = np.full(sizes.sum(), STALE, np.uint8) if kept.tier is Tier.MEMORY else None
        addresses = np.full(len(grid), -1)
        addresses[blocks] = np.cumsum(sizes) - sizes
        portions = np.broadcast_to(pick(grid.portions, grid.array_of(blocks)), len(blocks))
        for some in [blocks[portions == 1], *blocks[portions > 1, None]]:
            count = pick(grid.portions, pick(grid.array_of(some), 0)) if len(some) else 0
            for portion in range(count):
                assert producer.produce(some, addresses[some], Portion(portion, count), arena)
        if arena is None:
            return DiskBlocks(source, grid, SourceFiles(self._files, kept.segments, kept.disk))
        return MemoryBlocks(source, grid, BlockIds(kept.segments.first_block, 0), arena, addresses)
