"""What a user whose data fits in memory would write: load it all, and index it for each batch."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.cells import first_values
from benchmarks.daemon import WORKERS
from benchmarks.trainer import Batch, SetUp, Stream

AHEAD = 2 * WORKERS


def _shuffled(count: int, batch_size: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(count)
        yield from (order[start : start + batch_size] for start in range(0, count, batch_size))


@contextlib.contextmanager
def in_threads(
    read: Callable[[np.ndarray], Batch], count: int, batch_size: int
) -> Iterator[Stream]:
    """Each thread makes whole shuffled batches, two ahead."""

    def batches(threads: ThreadPoolExecutor) -> Stream:
        ahead: collections.deque = collections.deque()
        for rows in _shuffled(count, batch_size):
            ahead.append(threads.submit(read, rows))
            if len(ahead) > AHEAD:
                yield ahead.popleft().result()

    with ThreadPoolExecutor(WORKERS) as threads:
        yield batches(threads)


def _set_ups(read: Callable[[np.ndarray], Batch], count: int, batch_size: int) -> dict[str, SetUp]:
    return {
        "one thread": lambda: contextlib.nullcontext(map(read, _shuffled(count, batch_size))),
        f"{WORKERS} threads": functools.partial(in_threads, read, count, batch_size),
    }


def arrays(path: Path, batch_size: int) -> dict[str, SetUp]:
    """Loads `x` and `y`. Batches go into buffers that are used again, which spares fresh pages."""
    with h5py.File(path, rdcc_nbytes=0) as file:
        x, y = file["x"][()], file["y"][()]
    buffers = itertools.cycle(np.empty((AHEAD + 2, batch_size, *x.shape[1:]), x.dtype))

    def read(rows: np.ndarray) -> Batch:
        # Under its default mode, `take` goes through a buffer of its own.
        return {"x": x.take(rows, 0, next(buffers)[: len(rows)], mode="clip"), "y": y[rows]}

    return _set_ups(read, len(x), batch_size)


def csr(path: Path, batch_size: int) -> dict[str, SetUp]:
    """Loads an h5ad file's `X` as SciPy's CSR matrix."""
    import anndata

    with h5py.File(path) as file:
        matrix = anndata.io.read_elem(file["X"])

    def read(rows: np.ndarray) -> Batch:
        batch = matrix[rows]
        return first_values(batch.data, batch.indptr)

    return _set_ups(read, matrix.shape[0], batch_size)
