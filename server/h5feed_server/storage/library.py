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
from h5feed_server.catalog.files import Stamp, handle_allowance
from h5feed_server.catalog.hdf5 import Handle

_MOST_FILES, _MOST_ARRAYS = 64, 512


File = tuple[str, Stamp]


class OpenArray(NamedTuple):
    handle: Handle
    space: Handle
    dtype: np.dtype[Any]
    memory_type: Handle
    chunk_cache: int
    virtual: bool

    def box(self, start: Sequence[int], count: Sequence[int], step: Sequence[int]) -> NDArray[Any]:
        if count:
            self.space.select_hyperslab(tuple(start), tuple(count), tuple(step))
        return self._selected(tuple(count))

    def points(self, coordinates: Indices) -> NDArray[Any]:
        """Unlike h5py's indexing, this takes them in any order and with repeats.

        HDF5 refuses it where a virtual array has no source.
        """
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
        self._most_linked = handle_allowance()
        self._most_files = min(_MOST_FILES, handle_allowance() // 2)
        self._files: OrderedDict[File, h5py.File] = OrderedDict()
        self._arrays: OrderedDict[tuple[tuple[File, ...], str], OpenArray] = OrderedDict()
        self._stamps: dict[str | int, Stamp] = {}
        """By path and by inode, the files that HDF5 may have open."""
        self._cached = self._linked = 0

    def array(
        self, files: tuple[File, ...], name: str, filters: Sequence[int], cache: int, chunk: int
    ) -> OpenArray:
        """The array in the first of `files`. HDF5 opens the others through its links or sources.

        `cache` is the chunk cache that it could use, and `chunk` the size of one chunk.
        """
        key = files, name
        if key in self._arrays:
            self._arrays.move_to_end(key)
            return self._arrays[key]
        for number in filters:
            hdf5.has_filter(number)
        self._drop_stale(files)
        cache = (
            min(cache, max(self._chunk_caches // 4, chunk)) if chunk <= self._chunk_caches else 0
        )
        while self._arrays and (
            len(self._arrays) >= _MOST_ARRAYS
            or self._cached + cache > self._chunk_caches
            or self._linked + len(files) > self._most_linked
        ):
            self._close_array(next(iter(self._arrays)))
        slots = 10 * min(math.ceil(cache / max(chunk, 1)), 1000) + 1
        handle = hdf5.open_array(self._file(files[0]), name, cache, slots)
        virtual = handle.get_create_plist().get_layout() == h5py.h5d.VIRTUAL
        self._arrays[key] = opened = OpenArray(
            handle,
            handle.get_space(),
            handle.dtype,
            h5py.h5t.py_create(handle.dtype),
            cache,
            virtual,
        )
        self._cached += cache
        self._linked += len(files) - 1
        return opened

    def close(self) -> None:
        while self._files:
            self._close_oldest_file()
        self._stamps.clear()

    def _drop_stale(self, files: tuple[File, ...]) -> None:
        """HDF5 would answer from what it read before a change, while it has the file open."""
        stamps: dict[str | int, Stamp] = {
            key: stamp for path, stamp in files for key in (path, stamp[0])
        }
        if any(self._stamps.get(key, stamp) != stamp for key, stamp in stamps.items()):
            self.close()
        self._stamps |= stamps

    def _file(self, key: File) -> h5py.File:
        if key not in self._files:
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
        for array in [array for array in self._arrays if array[0][0] == key]:
            self._close_array(array)
        file.close()

    def _close_array(self, key: tuple[tuple[File, ...], str]) -> None:
        opened = self._arrays.pop(key)
        # A traceback may still refer to it, and would keep its files open.
        opened.handle.close()
        self._cached -= opened.chunk_cache
        self._linked -= len(key[0]) - 1
