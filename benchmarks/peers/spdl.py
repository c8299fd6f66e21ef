"""SPDL over h5py: a pipeline on threads, or two in subprocesses with its shared-memory pool.

h5py holds one lock for every call, so only the subprocesses read in parallel.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.daemon import WORKERS
from benchmarks.peers.readers import Reader
from benchmarks.trainer import Batch, SetUp, Stream

Read = Callable[[Sequence[int]], Batch]
QUEUE = 2


@dataclass
class _Order:
    """The indices of batch after batch, shuffled anew for each epoch."""

    samples: int
    batch_size: int
    seed: int

    def __iter__(self) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(self.seed)
        cuts = range(self.batch_size, self.samples, self.batch_size)
        while True:
            yield from np.split(rng.permutation(self.samples), cuts)


def _builder(read: Read, order: _Order, threads: int) -> Any:
    from spdl.pipeline import PipelineBuilder

    return PipelineBuilder().add_source(order).pipe(read, concurrency=threads).add_sink(QUEUE)


@contextlib.contextmanager
def _threads(read: Read, samples: int, batch_size: int) -> Iterator[Stream]:
    pipeline = _builder(read, _Order(samples, batch_size, 0), WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        yield iter(pipeline)


@contextlib.contextmanager
def _subprocesses(read: Read, samples: int, batch_size: int) -> Iterator[Stream]:
    from spdl.pipeline import SharedMemorySegmentPool, run_pipeline_in_subprocess

    segment = sum(array.nbytes for array in read(range(batch_size)).values()) + (1 << 16)

    def alternate() -> Stream:
        pipelines = [
            run_pipeline_in_subprocess(
                _builder(read, _Order(samples, batch_size, seed), 1).get_config(),
                num_threads=1,
                buffer_size=QUEUE,
                arena=SharedMemorySegmentPool(segment, count=QUEUE + 2),
            )
            for seed in range(WORKERS)
        ]
        yield from map(next, itertools.cycle(map(iter, pipelines)))

    # SPDL unregisters each segment twice, and Python's resource tracker answers the second
    # with a traceback. Keeping its attachments from the tracker changes nothing else.
    quiet = mock.patch("spdl.pipeline._arena._shm.resource_tracker")
    # Closing drops the last reference to the pipelines, which is what ends their processes.
    with quiet, contextlib.closing(alternate()) as stream:
        yield stream


def set_ups(reader: Reader, batch_size: int) -> dict[str, SetUp]:
    return {
        f"{WORKERS} {name}": functools.partial(stream, reader.batch, len(reader), batch_size)
        for name, stream in {"threads": _threads, "subprocesses": _subprocesses}.items()
    }
