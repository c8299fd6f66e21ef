"""Grain over h5py: in the trainer's process or in two workers, a sorted batch at a time.

Reader threads are off. h5py holds one lock for every call, so they only add switching.
Leaving Grain to stack single samples was slower on every shape.
"""

import contextlib
import functools
from collections.abc import Iterator

from benchmarks.daemon import WORKERS
from benchmarks.peers.readers import Reader
from benchmarks.trainer import SetUp, Stream


@contextlib.contextmanager
def _stream(reader: Reader, batch_size: int, workers: int) -> Iterator[Stream]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # Grain's workers read flags, and expect `absl.app.run`.
    order = grain.MapDataset.range(len(reader)).shuffle(seed=0)
    batches = order.batch(batch_size).map(reader.batch)
    dataset = batches.repeat().to_iter_dataset(grain.ReadOptions(0, prefetch_buffer_size=0))
    if workers:
        dataset = dataset.mp_prefetch(grain.MultiprocessingOptions(workers, 2))
    with contextlib.closing(iter(dataset)) as stream:
        yield stream


def set_ups(reader: Reader, batch_size: int) -> dict[str, SetUp]:
    return {
        f"{workers} workers": functools.partial(_stream, reader, batch_size, workers)
        for workers in (0, WORKERS)
    }
