"""`h5feed` with workers that answer each task at once, and read and write nothing.

The dispatcher is the real one. It then has as much to do as the trainers can ask of it, which on
a small machine real workers never allow. The batches are empty, so nothing may look at them.

With `HOLLOW_SECONDS` set, a worker sleeps so long for each block in place of decoding it. The
dispatcher then meets the pace of so many real workers on cores of their own.
"""

import os
import sys
import time

from h5feed_server.__main__ import main
from h5feed_server.workers import process, tasks, worker


def _gather(self: worker.Worker, task: tasks.GatherTask) -> tuple[bytes, int]:
    gathered = self._known[task.spec].spec.gather_layout(task.read.count, None)
    return gathered.packed, gathered.layout.size


def _produce(self: worker.Worker, task: tasks.ProduceTask) -> bool:
    if seconds := float(os.environ.get("HOLLOW_SECONDS", 0)):
        time.sleep(seconds * len(task.blocks))
    return True


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        process.__name__ = __spec__.name  # The module that a worker is started as.
        main()
    else:
        for name, hollow in {"_gather": _gather, "_produce": _produce}.items():
            assert hasattr(worker.Worker, name)
            setattr(worker.Worker, name, hollow)
        process._main(*map(int, sys.argv[1:]))
