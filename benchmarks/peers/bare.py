"""The limit: two bare processes that only gather, or inflate, shuffled rows into reused buffers.

Nothing is scheduled, checked or handed to a trainer, and the order is drawn before the clock
starts. Each process alternates between two buffers, the fewest that a real loader could use.
"""

import itertools
import mmap
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import h5py
import imagecodecs
import numpy as np

from benchmarks.daemon import WORKERS
from benchmarks.processes import Start, together
from benchmarks.trainer import Stream, rate

STREAMING_COPIES = {"GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x10000"}
"""Has `memcpy` write past the processor's caches from 64 KiB on, as h5feed's kernels do."""

Gather = Callable[[np.ndarray, np.ndarray], object]


def _take(array: np.ndarray) -> Gather:
    # Under the default mode, `take` fills a temporary and then copies it to `out`.
    return lambda rows, out: array.take(rows, axis=0, out=out, mode="clip")


def _from_chunks(array: h5py.Dataset, mapped: memoryview) -> Gather:
    """For a chunk per row."""
    chunks = {}

    def note(chunk: h5py.h5d.StoreInfo) -> None:
        chunks[chunk.chunk_offset[0]] = mapped[chunk.byte_offset : chunk.byte_offset + chunk.size]

    array.id.chunk_iter(note)
    compressed = array.compression is not None

    def gather(rows: np.ndarray, out: np.ndarray) -> None:
        for row, place in zip(rows.tolist(), out.reshape(len(out), -1).view("u1"), strict=True):
            if compressed:
                imagecodecs.deflate_decode(chunks[row], out=place)
            else:
                place.data[:] = chunks[row]

    return gather


def _from_file(array: h5py.Dataset, mapped: memoryview) -> Gather:
    if array.chunks:
        return _from_chunks(array, mapped)
    return _take(np.ndarray(array.shape, array.dtype, mapped, array.id.get_offset()))


def _job(
    gathers: Mapping[str, Gather],
    arrays: Mapping[str, h5py.Dataset],
    batch_size: int,
    seconds: float,
    start: Start,
) -> float:
    order = np.random.default_rng().permutation(len(arrays["x"]))
    order = order[: len(order) // batch_size * batch_size].reshape(-1, batch_size)
    buffers = [
        {field: np.ones((batch_size, *a.shape[1:]), a.dtype) for field, a in arrays.items()}
        for _ in range(2)
    ]

    def batches() -> Stream:
        for rows, batch in zip(itertools.cycle(order), itertools.cycle(buffers)):
            for field, gather in gathers.items():
                gather(rows, batch[field])
            yield batch

    start()
    return rate(batches(), seconds)


def from_file(path: Path, batch_size: int, seconds: float) -> float:
    """Samples a second out of the mapped file."""
    command = [sys.executable, "-m", __name__, str(path), str(batch_size), str(seconds)]
    root = Path(__file__).parents[2]
    return float(subprocess.check_output(command, cwd=root, env=os.environ | STREAMING_COPIES))


def _measure(path: Path, batch_size: int, seconds: float) -> float:
    def job(start: Start) -> float:
        with path.open("rb") as stream, h5py.File(path) as file:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            mapped = memoryview(mmap.mmap(stream.fileno(), 0, flags, mmap.PROT_READ))
            gathers = {field: _from_file(array, mapped) for field, array in file.items()}
            return _job(gathers, dict(file), batch_size, seconds, start)

    return sum(together([job] * WORKERS))


if __name__ == "__main__":
    print(_measure(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
