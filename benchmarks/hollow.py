"""`h5feed` with workers that answer each task at once, and read and write nothing.

The dispatcher is the real one. It then has as much to do as the trainers can ask of it, which on
a small machine real workers never allow. The batches are empty, so nothing may look at them.

With `HOLLOW_SECONDS` set, each sample is a chunk that is not there yet. A worker claims it, gets
room for it from the dispatcher and publishes it, but sleeps so long in place of decoding it. The
dispatcher then meets the pace of so many real workers on cores of their own.
"""

import os
import sys
import time

import numpy as np

from h5feed_server import memory
from h5feed_server.__main__ import main
from h5feed_server.cache.worker_cache import TaskState
from h5feed_server.plan.samples import Samples
from h5feed_server.workers import process, tasks, worker


def _batch(self: worker.Worker, task: tasks.BatchTask) -> tuple[bytes, int] | None:
    maker, dataset = self._known[task.spec]
    if not (task.read and task.slot):
        return None
    if seconds := os.environ.get("HOLLOW_SECONDS"):
        self._cache.task = TaskState(dataset)
        ids = maker.spec.samples(task.read).index[task.start : task.stop] + 1
        self._cache.find(ids, claims=len(ids))
        time.sleep(float(seconds) * len(ids))
        sizes = np.full(len(ids), maker.spec.sample_weight)
        while len(ids) and (room := self._cache.room_for(False, sizes[: len(ids)])):
            self._cache.publish(ids[: len(room.addresses)], room)
            ids = ids[len(room.addresses) :]
    gathered = maker.spec.gather_layout(Samples(np.empty(task.read.count), 0, 0, [], None))
    return gathered.packed, gathered.layout.size


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        process.__name__ = __spec__.name  # The module that a worker is started as.
        main()
    else:
        assert worker.Worker._batch and memory.back_with_huge_pages
        worker.Worker._batch, memory.back_with_huge_pages = _batch, lambda *_: None
        process._main(*map(int, sys.argv[1:]))
