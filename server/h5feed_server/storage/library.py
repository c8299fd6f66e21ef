"""Reads through h5py whatever the direct routes cannot prove that they read exactly.

Handles stay open. Their number and their chunk caches together are capped, since a chunk cache
belongs to one array and there may be any number of those.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog import hdf5
from h5feed_server.catalog.files import Stamp
from h5feed_server.catalog.hdf5 import Handle
from h5feed_server.storage.files import handle_allowance

_MOST_FILES, _MOST_ARRAYS = 64, 512


class OpenArray(NamedTuple):
    handle: Handle
    space: Handle
    dtype: np.dtype[Any]
    memory_type: Handle
    chunk_cache: int

    def box(self, start: Sequence[int], count: Sequence[int], step: Sequence[int]) -> NDArray[Any]:
        if count:
            self.space.select_hyperslab(tuple(start), tuple(count), tuple(step))
        return self._selected(tuple(count))

    def points(self, coordinates: Indices) -> NDArray[Any]:
        """Unlike h5py's indexing, this takes them in any order and with repeats."""
        self.space.select_elements(coordinates.astype(np.uint64))
        return self._selected((len(coordinates),))

    def _selected(self, shape: tuple[int, ...]) -> NDArray[Any]:
        # With the fill time "never", HDF5 leaves unwritten parts as they are. h5py gives zeros.
        values = np.zeros(shape, self.dtype)
        self.handle.read(h5py.h5s.create_simple(shape), self.space, values, self.memory_type)
        return values


class Library:
    def __init__(self, chunk_caches: int) -> None:
        self._chunk_caches = chunk_caches
        self._most_files = min(_MOST_FILES, handle_allowance() // 2)
        self._files: OrderedDict[tuple[str, Stamp], h5py.File] = OrderedDict()
        self._arrays: OrderedDict[tuple[tuple[str, Stamp], str], OpenArray] = OrderedDict()
        self._cached = 0

    def array(
        self, path: str, stamp: Stamp, name: str, filters: Sequence[int], cache: int, chunk: int
    ) -> OpenArray:
        """`cache` is the chunk cache that it could use, and `chunk` the size of one chunk."""
        key = (path, stamp), name
        if key in self._arrays:
            self._arrays.move_to_end(key)
            return self._arrays[key]
        for number in filters:
            hdf5.has_filter(number)
        cache = (
            min(cache, max(self._chunk_caches // 4, chunk)) if chunk <= self._chunk_caches else 0
        )
        while len(self._arrays) >= _MOST_ARRAYS or self._cached + cache > self._chunk_caches:
            self._close_array(next(iter(self._arrays)))
        slots = 10 * min(math.ceil(cache / max(chunk, 1)), 1000) + 1
        handle = hdf5.open_array(self._file(key[0]), name, cache, slots)
        memory_type = h5py.h5t.py_create(handle.dtype)
        self._arrays[key] = opened = OpenArray(
            handle, handle.get_space(), handle.dtype, memory_type, cache
        )
        self._cached += cache
        return opened

    def close(self) -> None:
        while self._files:
            self._close_oldest_file()

    def _file(self, key: tuple[str, Stamp]) -> h5py.File:
        if key not in self._files:
            # HDF5 knows a file by its inode, and would answer from what it read before a change.
            if any(path == key[0] or stamp[0] == key[1][0] for path, stamp in self._files):
                self.close()
            if len(self._files) >= self._most_files:
                self._close_oldest_file()
            try:
                self._files[key] = hdf5.open_file(key[0], many_objects=True)
            except ConfigError as error:
                raise OSError(str(error)) from None
        self._files.move_to_end(key)
        return self._files[key]

    def _close_oldest_file(self) -> None:
        key, file = self._files.popitem(last=False)
        for array in [array for array in self._arrays if array[0] == key]:
            self._close_array(array)
        file.close()

    def _close_array(self, key: tuple[tuple[str, Stamp], str]) -> None:
        self._cached -= self._arrays.pop(key).chunk_cache
