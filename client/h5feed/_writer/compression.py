"""HDF5's shuffle and gzip filters, applied on all cores instead of inside the library's lock.

Chunks are handed back in the order they came, on the caller's thread, and only a bounded number of
bytes is ever waiting.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from h5feed._net.cores import process_cores, running_on

Store = Callable[[list[bytearray]], None]
_Result = SimpleQueue[list[bytearray] | Exception]

_DEFAULT_LEVEL = 4
_MOST_WAITING = 1 << 30


class GzipPool:
    """The threads that compress chunks. A `Writer` owns one pool for all its arrays."""

    def __init__(self, level: int | None = None) -> None:
        self.level = _DEFAULT_LEVEL if level is None else level
        if self.level not in range(1, 10):
            raise ValueError(f"level is {level!r}; gzip's levels go from 1 to 9")
        self._cores = process_cores()
        # A ThreadPoolExecutor never shuts down if Ctrl-C strikes while it holds one of its locks.
        self._jobs: SimpleQueue[tuple[NDArray[Any], _Result] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._waiting: deque[tuple[_Result, Store]] = deque()

    def submit(self, rows: NDArray[Any], store: Store) -> None:
        """Make a chunk of each row, and later call `store` with them. `rows` must not change."""
        if len(self._threads) < len(self._cores):
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            with running_on(self._cores):
                self._threads[-1].start()
        self._jobs.put((rows, result := _Result()))
        self._waiting.append((result, store))
        self.drain(keep=min(4 * len(self._cores), _MOST_WAITING // rows.nbytes))

    def drain(self, keep: int = 0) -> None:
        """Wait for the oldest jobs and store their chunks, until only `keep` jobs are left."""
        while len(self._waiting) > keep:
            result, store = self._waiting.popleft()
            if isinstance(chunks := result.get(), Exception):
                raise chunks
            store(chunks)

    def close(self) -> None:
        self._waiting.clear()
        for _ in self._threads:
            self._jobs.put(None)

    def _work(self) -> None:
        for rows, result in iter(self._jobs.get, None):
            try:
                result.put(self._encode(rows))
            except Exception as error:
                result.put(error)

    def _encode(self, rows: NDArray[Any]) -> list[bytearray]:
        elements = np.frombuffer(rows, np.uint8).reshape(len(rows), -1, rows.itemsize)
        return [
            imagecodecs.deflate_encode(np.ascontiguousarray(row.T), self.level) for row in elements
        ]
