"""PyTorch's DataLoader in four set-ups: 0 or 2 persistent workers, by sample or by sorted batch."""

import contextlib
import functools
import itertools
import multiprocessing
import signal
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.daemon import WORKERS
from benchmarks.peers.readers import Reader
from benchmarks.processes import Start, together
from benchmarks.trainer import Batch, SetUp, Stream, early_rate, endless

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


@dataclass
class _Batches:
    """A dataset whose index is a whole batch of indices."""

    reader: Reader

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        return self.reader.batch(indices)


def build(
    reader: Reader, batch_size: int, workers: int, by_batch: bool, pin_memory: bool = False
) -> "DataLoader[Batch]":
    # Imported late, so that cases without this peer neither need torch nor wait for it.
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": pin_memory}
    if by_batch:
        sampler = BatchSampler(RandomSampler(reader), batch_size, drop_last=False)
        return DataLoader(_Batches(reader), batch_size=None, sampler=sampler, **options)
    return DataLoader(reader, batch_size, shuffle=True, **options)


@contextlib.contextmanager
def _stream(reader: Reader, batch_size: int, workers: int, by_batch: bool) -> Iterator[Stream]:
    # Closing drops the last reference to the loader, which is what ends its workers.
    with contextlib.closing(endless(build(reader, batch_size, workers, by_batch))) as stream:
        yield stream


def early(
    reader: Reader,
    batch_size: int,
    workers: int,
    by_batch: bool,
    seconds: float,
    steady: bool = False,
) -> float:
    """Samples a second at the start of an epoch on slow storage, with any number of workers.

    With `steady`, the clock starts once every worker has given a batch.
    """
    import torch.utils.data  # Every job would otherwise import it anew.

    def job(_: Start) -> float:
        warnings.simplefilter("ignore")  # There are more workers than cores on purpose.
        torch.set_num_threads(1)  # OpenMP does not survive a fork, and would hang.
        batches = iter(build(reader, batch_size, workers, by_batch))
        list(itertools.islice(batches, min(workers, len(batches) // 2) if steady else 0))
        rate = early_rate(batches, seconds, workers)
        # An orderly end would wait for each worker's slow batch.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for worker in multiprocessing.active_children():
            worker.kill()
        return rate

    return together([job])[0]


def set_ups(reader: Reader, batch_size: int) -> dict[str, SetUp]:
    return {
        f"{workers} workers, by {'batch' if by_batch else 'sample'}": functools.partial(
            _stream, reader, batch_size, workers, by_batch
        )
        for workers in (0, WORKERS)
        for by_batch in (False, True)
    }
