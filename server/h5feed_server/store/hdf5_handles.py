"""A worker's open h5py handles, for whatever the direct routes cannot prove that they read exactly.

Their number and their chunk caches together are capped, since a chunk cache belongs to one array
and there may be any number of arrays.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.local import handle_allowance
from h5feed_server.store.remote import PAGE
from h5feed_server.store.remote_stream import PageStore
from h5feed_server.store.versions import FileVersion

_MOST_FILES, _MOST_ARRAYS = 64, 512
_FEW_OBJECTS_METADATA = 4 << 20
"""HDF5 counts variable-length values as metadata, and would keep 32 MiB of them for each file."""

_memory_space = functools.lru_cache(maxsize=256)(h5py.h5s.create_simple)


class OpenArray:
    """One HDF5 dataset, read by h5py's low-level calls. `Hdf5Handles` owns and closes it."""

    def __init__(self, handle: Handle, chunk_cache: int) -> None:
        self.handle, self.chunk_cache = handle, chunk_cache
        self._space, self._dtype, self._rank = handle.get_space(), handle.dtype, handle.rank
        as_stored = hdf5.has_byte_flags(handle)
        self._memory_type = handle.get_type() if as_stored else h5py.h5t.py_create(self._dtype)
        creation = handle.get_create_plist()
        # HDF5 refuses a selection of points where a virtual array has no source.
        self.takes_points: bool = self._rank > 0 and creation.get_layout() != h5py.h5d.VIRTUAL
        # HDF5 may leave unwritten parts and a compound's gaps as they are. h5py gives zeros there.
        self._needs_zeros = (
            creation.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
            or creation.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED
            or self._dtype.base.names is not None
        )

    def box(self, start: Sequence[int], count: Sequence[int], step: Sequence[int]) -> NDArray[Any]:
        values = np.zeros(tuple(count), self._dtype)
        # An array that is one row of a virtual array has one axis fewer than its boxes.
        skipped = len(count) - self._rank
        shape = tuple(count[skipped:])
        if shape:
            self._space.select_hyperslab(tuple(start[skipped:]), shape, tuple(step[skipped:]))
        self.handle.read(_memory_space(shape), self._space, values, self._memory_type)
        return values

    def boxes_into(self, boxes: Indices, step: Sequence[int], targets: Iterable[Bytes]) -> None:
        """Each row of `boxes` is a start and a count. Each target has the size of its box."""
        axes, rank = len(step), self._rank
        space, memory_type, read = self._space, self._memory_type, self.handle.read
        starts, counts = boxes[:, axes - rank : axes].tolist(), boxes[:, 2 * axes - rank :].tolist()
        strides = tuple(step[axes - rank :]) if any(stride != 1 for stride in step) else None
        for start, shape, target in zip(
            map(tuple, starts), map(tuple, counts), targets, strict=True
        ):
            if self._needs_zeros:
                target[:] = 0
            if rank:
                space.select_hyperslab(start, shape, strides)
            read(_memory_space(shape), space, target, memory_type)

    def points(self, coordinates: Indices) -> NDArray[Any]:
        """Unlike h5py's indexing, this takes them in any order and with repeats."""
        self._space.select_elements(coordinates[:, -self._rank :].astype(np.uint64))
        values = np.zeros(len(coordinates), self._dtype)
        self.handle.read(_memory_space((len(values),)), self._space, values, self._memory_type)
        return values


_ArrayKey = tuple[tuple[FileVersion, ...], str]


class Hdf5Handles:
    """Keeps the most recently used files and arrays open."""

    def __init__(
        self,
        chunk_caches: int,
        pages_of: Callable[[FileVersion], PageStore | None] = lambda _: None,
    ) -> None:
        """`pages_of` says where to keep what HDF5 reads from a URL."""
        self._chunk_caches, self._pages_of = chunk_caches, pages_of
        self._most_linked = handle_allowance()
        self._most_files = min(_MOST_FILES, handle_allowance() // 2)
        self._files: OrderedDict[FileVersion, h5py.File] = OrderedDict()
        self._arrays: OrderedDict[_ArrayKey, OpenArray] = OrderedDict()
        self._versions: dict[str | tuple[int, int], FileVersion] = {}
        """By name and by inode, the files that HDF5 may have open."""
        self._cached = self._linked = 0

    def kept_bytes(self, version: FileVersion, offset: int, size: int) -> bytes | None:
        """A range of a URL, if HDF5 would find it without a fetch."""
        if not (version.url and (store := self._pages_of(version))):
            return None
        pages = store.load(range(offset // PAGE, -(-(offset + size) // PAGE)))
        data = b"".join(filter(None, pages))[offset % PAGE :][:size]
        return data if all(pages) and len(data) == size else None

    def array(
        self,
        files: tuple[FileVersion, ...],
        path: str,
        filters: Sequence[int] = (),
        chunk_cache: int = 0,
        chunk_size: int = 0,
        many_objects: bool = True,
    ) -> OpenArray:
        """The array in the first of `files`. HDF5 opens the others through its links or sources.

        `chunk_cache` is the most that the array could use.
        """
        key = files, path
        if key in self._arrays:
            self._arrays.move_to_end(key)
            return self._arrays[key]
        for number in filters:
            hdf5.has_filter(number)
        self._close_if_stale(files)
        cache = min(chunk_cache, max(self._chunk_caches // 4, chunk_size))
        cache = cache if chunk_size <= self._chunk_caches else 0
        while self._arrays and (
            len(self._arrays) >= _MOST_ARRAYS
            or self._cached + cache > self._chunk_caches
            or self._linked + len(files) > self._most_linked
        ):
            self._close_array(next(iter(self._arrays)))
        slots = 10 * min(math.ceil(cache / max(chunk_size, 1)), 1000) + 1
        handle = hdf5.open_array(self._file(files[0], many_objects), path, cache, slots)
        self._arrays[key] = opened = OpenArray(handle, cache)
        self._cached += cache
        self._linked += len(files) - 1
        return opened

    def close(self) -> None:
        while self._files:
            self._close_oldest_file()
        self._versions.clear()

    def _close_if_stale(self, files: tuple[FileVersion, ...]) -> None:
        """While HDF5 has a file open, it answers from what it read before the file changed."""
        versions: dict[str | tuple[int, int], FileVersion] = {
            key: file
            for file in files
            if not file.url
            for key in (file.name, (file.device, file.inode))
        }
        if any(self._versions.get(key, file).key != file.key for key, file in versions.items()):
            self.close()
        self._versions |= versions

    def _file(self, version: FileVersion, many_objects: bool) -> h5py.File:
        if version not in self._files:
            if len(self._files) >= self._most_files:
                self._close_oldest_file()
            try:
                pages = self._pages_of(version) if version.url else None
                self._files[version] = file = hdf5.open_file(version, pages=pages)
            except ConfigError as error:
                raise OSError(str(error)) from None
            hdf5.limit_metadata_cache(file, _FEW_OBJECTS_METADATA)
        if many_objects:
            hdf5.limit_metadata_cache(self._files[version], hdf5.MANY_OBJECTS_METADATA)
        self._files.move_to_end(version)
        return self._files[version]

    def _close_oldest_file(self) -> None:
        version, file = self._files.popitem(last=False)
        for key in [key for key in self._arrays if key[0][0] == version]:
            self._close_array(key)
        file.close()

    def _close_array(self, key: _ArrayKey) -> None:
        opened = self._arrays.pop(key)
        # A traceback may still refer to the handle, and would keep its files open.
        opened.handle.close()
        self._cached -= opened.chunk_cache
        self._linked -= len(key[0]) - 1
