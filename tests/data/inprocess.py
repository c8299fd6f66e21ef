"""A dataset read as a worker reads it, with no daemon.

The test, and not the scheduler, decides what is cached and how a batch is cut into tasks, so it
reaches every combination with small data.
"""

import itertools
import pickle
from pathlib import Path

import numpy as np

from h5feed_protocol.columns import unpack_batch
from h5feed_protocol.messages import Definition, Read, Start
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import defined
from h5feed_server.plan.dataset import plan_dataset
from h5feed_server.plan.recipe import Recipe, field_infos
from h5feed_server.storage.dataset import DatasetReader
from h5feed_server.storage.files import OpenFiles
from h5feed_server.storage.library import Library
from h5feed_server.storage.reader import Handles, Resident
from h5feed_server.workers.batches import BatchMaker
from h5feed_server.workers.tasks import Gather

CHUNK_CACHES = 1 << 20
STALE = 0xA5
"""What slots and the cache hold before they are written."""


def planned(files, memory=1 << 30, **keys):
    files = [str(one) for one in (files if isinstance(files, list) else [files])]
    dataset = defined(Definition({"files": files, **keys}, str(Path.cwd())))
    return plan_dataset(build_catalog(dataset), memory)


class InProcess:
    def __init__(self, files, memory=1 << 30, meta=False, **keys):
        self.planned = pickle.loads(pickle.dumps(planned(files, memory, **keys)))
        self._handles = Handles(OpenFiles(), Library(CHUNK_CACHES))
        self._reader = DatasetReader(self.planned, self._handles)
        start = Start(self.planned.plan, meta=meta)
        self.recipe = Recipe(self.planned, field_infos(self.planned.catalog), start)
        self._maker = BatchMaker(self._reader, self.recipe)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._handles.files.close()
        self._handles.library.close()

    def __len__(self):
        return self.planned.catalog.samples

    def batch(self, indices, parts=1, shares=1, cached=slice(None)):
        """`cached` picks, from the blocks that the batch needs, those that the cache holds."""
        read = Read(id=1, count=len(indices), indices=np.array(indices, np.int64))
        samples = self.recipe.samples(read)
        residents = {
            source: self._resident(source, self.recipe.blocks_of(samples, source), cached, shares)
            for source in self.recipe.cached
        }
        parts = 1 if self.recipe.staged else min(parts, read.count)
        shares = 1 if self.recipe.staged or self.recipe.padded else shares
        edges = [read.count * part // parts for part in range(parts + 1)]
        size = 0 if self.recipe.staged else self.recipe.layout(read.count, samples).size
        while True:
            slot = np.full(size, STALE, np.uint8)
            for (start, stop), share in itertools.product(itertools.pairwise(edges), range(shares)):
                task = Gather(0, 0, read, start, stop, share, shares, {}, {}, 0, False, False)
                layout, size = self._maker.make(task, slot, residents, None)
            if size <= len(slot):
                return unpack_batch(layout, slot, read.count, view_from=0)

    def _resident(self, source, needed, cached, shares):
        blocks, held = self.planned.blocks[source], needed[cached]
        sizes = blocks.sizes(held) if len(held) else held
        arena = np.full(sizes.sum(), STALE, np.uint8)
        addresses = np.full(len(blocks), -1)
        addresses[held] = np.cumsum(sizes) - sizes
        for share in range(shares if len(held) else 0):
            self._reader.fill(source, held, addresses[held], share, shares, arena)
        absent = np.setdiff1d(needed, held)
        return Resident(arena, addresses, absent if len(absent) else None)
