"""`h5feed` with workers that answer each task at once, and read and write nothing.

The dispatcher is the real one. It then has as much to do as the trainers can ask of it, which on
a small machine real workers never allow. The batches are empty, so nothing may look at them.

With `HOLLOW_SECONDS` set, each sample is a chunk that is not there yet. A worker asks the
dispatcher for room as a real one would, and sleeps so long in place of decoding. The dispatcher
then meets the pace of so many real workers on cores of their own.
"""

import os
import sys
import time

from h5feed_server.__main__ import main
from h5feed_server.cache.extents import RoomWanted
from h5feed_server.plan.samples import Samples
from h5feed_server.workers import process, tasks, worker

_learn, _room = worker.Worker._learn, 0


def _learn_but_slots(self: worker.Worker, shared: tasks.Description) -> object:
    if isinstance(shared, tasks.SharedSlot):
        return os.close(self._pipe.descriptors.popleft())
    return _learn(self, shared)


def _batch(self: worker.Worker, task: tasks.BatchTask) -> tuple[bytes, int] | None:
    global _room
    spec, chunks = self._known[task.spec][0].spec, task.stop - task.start
    if not (task.read and task.slot):
        return None
    if seconds := os.environ.get("HOLLOW_SECONDS"):
        _room -= chunks * spec.sample_weight
        while _room < 0 and (grant := self._ask(RoomWanted(False, spec.sample_weight, -_room))):
            _room += grant.size
        time.sleep(float(seconds) * chunks)
    gathered = spec.gather_layout(Samples(range(task.read.count), 0, 0, [], None))
    return gathered.packed, gathered.layout.size


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        process.__name__ = __spec__.name  # The module that a worker is started as.
        main()
    else:
        assert worker.Worker._batch
        worker.Worker._batch, worker.Worker._learn = _batch, _learn_but_slots
        process._main(*map(int, sys.argv[1:]))
