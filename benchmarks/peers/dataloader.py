"""PyTorch's DataLoader in four set-ups: 0 or 2 persistent workers, by sample or by sorted batch."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from benchmarks.daemon import WORKERS
from benchmarks.peers.readers import Reader
from benchmarks.trainer import Batch, SetUp, Stream, endless

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


@dataclass
class _Batches:
    reader: Reader

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        return self.reader.batch(indices)


def build(reader: Reader, batch_size: int, workers: int, by_batch: bool) -> "DataLoader[Batch]":
    # Imported late, so that cases without this peer neither need torch nor wait for it.
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    if by_batch:
        sampler = BatchSampler(RandomSampler(reader), batch_size, drop_last=False)
        return DataLoader(_Batches(reader), batch_size=None, sampler=sampler, **options)
    return DataLoader(reader, batch_size, shuffle=True, **options)


@contextlib.contextmanager
def _stream(reader: Reader, batch_size: int, workers: int, by_batch: bool) -> Iterator[Stream]:
    # Closing drops the last reference to the loader, which is what ends its workers.
    with contextlib.closing(endless(build(reader, batch_size, workers, by_batch))) as stream:
        yield stream


def set_ups(reader: Reader, batch_size: int) -> dict[str, SetUp]:
    return {
        f"{workers} workers, by {'batch' if by_batch else 'sample'}": functools.partial(
            _stream, reader, batch_size, workers, by_batch
        )
        for workers in (0, WORKERS)
        for by_batch in (False, True)
    }
