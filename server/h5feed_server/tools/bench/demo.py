"""The demo: a full shuffle of a badly chunked file, through h5feed and through h5py.

Every reader has two processes, starts with nothing decoded, and is timed once it is ready to read.
"""

import functools
import tempfile
from collections.abc import Generator, Iterator
from pathlib import Path

import h5py
import numpy as np

import h5feed
from h5feed_protocol.errors import DataError
from h5feed_protocol.text import size
from h5feed_server.tools.bench.timing import EpochRates, Rate, loader_batches, time_readers

_SAMPLES, _SHAPE, _BATCH = 4096, (2, 64, 64), 64
_CHUNKS = (256, 1, 8, 8)
"""What h5py chooses for this array when it is asked for gzip alone."""
_PROCESSES = 2
_LIMIT = 4
"""The most seconds for which a reader's first epoch, or its later ones, are timed."""
_WHOLE_CACHE, _CHUNK_SLOTS = 160 << 20, 100_003
"""A chunk cache that holds all of the array."""

_NOTES = """
With its defaults, h5py decodes the same chunks for batch after batch. A large chunk cache cures
that, but each process then decodes and keeps all of the data. h5feed decodes a chunk once, for
all workers and trainers. Data that exceeds memory is shuffled in windows, or from a disk cache.

Each reader had two processes, whose start is not timed. Only h5feed also sent its batches on.
A further epoch of h5feed's held every sample once, with h5py's values. The file is removed.

For your own data, run `h5feed inspect FILE.h5` and `h5feed bench FILE.h5`."""


def run() -> Generator[str, None, None]:
    with tempfile.TemporaryDirectory(prefix="h5feed-demo-") as folder:
        path = Path(folder, "demo.h5")
        yield f"Writing {_SAMPLES:,} samples of {_SHAPE} float32, with gzip."
        decoded = _write(path)
        yield (
            f"They take {size(decoded)}, in h5py's automatic chunks of {_CHUNKS}.\n"
            f"To read one sample, h5py must therefore decode {_CHUNKS[0]} samples."
        )
        yield f"\nThe time for a fully shuffled epoch, in batches of {_BATCH}:\n"
        yield _columns("", "first epoch", "later epochs")
        yield _row("h5py, default settings", _time_h5py(path, None))
        yield _row("h5py, all chunks cached", _time_h5py(path, _WHOLE_CACHE))
        with h5feed.open(path, workers=_PROCESSES) as dataset:
            reader = functools.partial(loader_batches, dataset, _BATCH, 0)
            yield _row("h5feed", time_readers([reader], _SAMPLES, _LIMIT))
            _check(dataset, path)
    yield _NOTES


def _write(path: Path) -> int:
    """Returns the bytes of the array, decoded."""
    values = np.random.default_rng(0).integers(16, size=(_SAMPLES, *_SHAPE), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        array = file.create_dataset("x", values.shape, "f4", chunks=_CHUNKS, compression=1)
        for start in range(0, _SAMPLES, _CHUNKS[0]):
            rows = slice(start, start + _CHUNKS[0])
            array[rows] = values[rows].astype(np.float32)
        return int(array.nbytes)


def _time_h5py(path: Path, chunk_cache: int | None) -> EpochRates:
    readers = [
        functools.partial(_h5py_batches, path, chunk_cache, number) for number in range(_PROCESSES)
    ]
    return time_readers(readers, _SAMPLES // _PROCESSES, _LIMIT)


def _h5py_batches(path: Path, chunk_cache: int | None, number: int) -> Iterator[int]:
    """One process's share of each shuffled epoch, read in the way that is quickest for its cache.

    One sorted read decodes a chunk once for all of a batch's samples in it. Where the chunks are
    cached, a read for each sample is several times quicker than that.
    """
    array = h5py.File(path, locking=False, rdcc_nbytes=chunk_cache, rdcc_nslots=_CHUNK_SLOTS)["x"]
    rng = np.random.default_rng(0)

    def sizes() -> Iterator[int]:
        while True:
            for rows in rng.permutation(_SAMPLES).reshape(-1, _BATCH)[number::_PROCESSES]:
                rows.sort()
                yield len(np.stack([array[row] for row in rows]) if chunk_cache else array[rows])

    return sizes()


def _row(reader: str, result: EpochRates) -> str:
    if result.later is None and result.first.samples:
        share = result.first.samples / _SAMPLES
        return _columns(reader, _seconds(result.first), f"(estimated from {share:.0%} of it)")
    return _columns(reader, *map(_seconds, result))


def _seconds(rate: Rate | None) -> str:
    """The time that an epoch takes at this rate."""
    if rate is None or not rate.samples:
        return "not reached"
    seconds = _SAMPLES / rate.per_second
    return f"{seconds:.{0 if seconds >= 10 else 2 if seconds >= 0.1 else 3}f} s"


def _columns(reader: str, first: str, later: str) -> str:
    return f"  {reader:<24}{first:>12}   {later:>12}"


def _check(dataset: h5feed.Dataset, path: Path) -> None:
    with h5py.File(path, locking=False) as file:
        expected = file["x"][...]
    seen = []
    for batch in h5feed.Loader(dataset, _BATCH, shuffle=True, meta=True, rank=0, world_size=1):
        seen += batch["_index"].tolist()
        if not np.array_equal(batch["x"], expected[batch["_index"]]):
            raise DataError("a batch differs from h5py's; please report this")
    if sorted(seen) != list(range(len(expected))):
        raise DataError("an epoch did not hold every sample once; please report this")
