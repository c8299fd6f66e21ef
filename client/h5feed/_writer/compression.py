"""HDF5's shuffle and gzip filters, run on all cores instead of inside the library's lock.

Chunks are handed back in the order they came, on the caller's thread, and only a bounded number of
bytes is ever waiting.
"""

import os
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

Store = Callable[[list[bytearray]], None]

_DEFAULT_LEVEL = 4
_MOST_WAITING = 1 << 30


class Gzip:
    def __init__(self, level: int | None = None) -> None:
        self.level = _DEFAULT_LEVEL if level is None else level
        if self.level not in range(1, 10):
            raise ValueError(f"level is {level!r}; gzip's levels run from 1 to 9")
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._depth = 4 * cores
        self._pool = ThreadPoolExecutor(cores, "h5feed-gzip")
        self._waiting: deque[tuple[Future[list[bytearray]], Store]] = deque()

    def submit(self, rows: NDArray[Any], store: Store) -> None:
        """Make a chunk of each row, and later call `store` with them. `rows` must not change."""
        self._waiting.append((self._pool.submit(self._encode, rows), store))
        self.drain(keep=min(self._depth, _MOST_WAITING // rows.nbytes))

    def drain(self, keep: int = 0) -> None:
        while len(self._waiting) > keep:
            chunks, store = self._waiting.popleft()
            store(chunks.result())

    def close(self) -> None:
        self._waiting.clear()
        self._pool.shutdown(cancel_futures=True)

    def _encode(self, rows: NDArray[Any]) -> list[bytearray]:
        elements = np.frombuffer(rows, np.uint8).reshape(len(rows), -1, rows.itemsize)
        return [deflate.zlib_compress(np.ascontiguousarray(row.T), self.level) for row in elements]
