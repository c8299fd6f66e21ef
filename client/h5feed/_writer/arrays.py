"""One array of a draft, filled row by row in a layout where reading a row decodes no other.

Rows arrive in the file's own type, or as opaque elements of its size, so HDF5 converts nothing. No
array keeps a reference to its caller's memory.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed._writer.compression import Gzip
from h5feed._writer.draft import Draft
from h5feed_protocol.text import quoted

Rows = NDArray[Any]

# Below this a chunk's index entry and header, and the time to find it, cost more than gzip saves.
_SMALLEST_COMPRESSED = 1 << 10
_LARGEST_COMPRESSED = 1 << 31
# Smaller rows are collected up to this size, since a call to HDF5 costs as much as copying it.
_SMALLEST_WRITE = 64 << 10
_GZIP_TASK = 512 << 10
_VARIABLE_RUN = 64
_MOST_CLAIMED = 32 << 20
# Growing a dataset costs as much as writing a chunk, so it grows by many runs at a time.
_GROWTH = 256


class Array(ABC):
    """Collects rows into runs of `height`, which a subclass stores."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], height: int) -> None:
        self.dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape[1:]
        self.dtype = dtype
        self._id = dataset.id
        self._origin = (0,) * len(self.shape)
        self._extent = len(dataset)
        self._height = height
        self._run = np.zeros((height, *self.shape), dtype)
        self._collected = 0
        self._stored = 0

    def append(self, row: Rows) -> None:
        """Add a C-contiguous row of the array's shape and type."""
        if self._height == 1:
            self._flush(row[None])
            return
        self._run[self._collected] = row
        self._collected += 1
        if self._collected == self._height:
            self._flush(self._run)

    def extend(self, rows: Rows) -> None:
        while count := len(rows):
            if self._collected == 0 and count >= self._height:
                count -= count % self._height
                self._flush(rows[:count])
            else:
                count = min(count, self._height - self._collected)
                self._run[self._collected : self._collected + count] = rows[:count]
                self._collected += count
                if self._collected == self._height:
                    self._flush(self._run)
            rows = rows[count:]

    def finish(self) -> None:
        if self._collected:
            self._flush(self._run[: self._collected])
        if self._extent != self._stored:
            self._id.set_extent((self._stored, *self.shape))

    def _flush(self, rows: Rows) -> None:
        end = self._stored + len(rows)
        self._grow(end)
        self._store(self._stored, rows)
        self._stored, self._collected = end, 0

    def _grow(self, rows: int) -> None:
        if rows > self._extent:
            self._extent = rows + _GROWTH * self._height
            self._id.set_extent((self._extent, *self.shape))

    @abstractmethod
    def _store(self, start: int, rows: Rows) -> None:
        """Write whole runs, or else the last rows, which are then the head of `_run`."""


class _Contiguous(Array):
    def _store(self, start: int, rows: Rows) -> None:
        place = self._id.get_space()
        place.select_hyperslab((start, *self._origin), rows.shape)
        self._id.write(h5py.h5s.create_simple(rows.shape), place, rows, self._id.get_type())


class _Chunked(Array):
    """HDF5 says where the next chunks lie, and each then costs one system call."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], height: int, draft: Draft):
        super().__init__(dataset, dtype, height)
        self._draft = draft
        self._size = self._run.nbytes
        self._offsets: deque[int] = deque()

    def _grow(self, rows: int) -> None:
        """It grows as it claims chunks."""

    def _store(self, start: int, rows: Rows) -> None:
        height = self._height
        if len(rows) > height:
            for first in range(0, len(rows), height):
                self._store(start + first, rows[first : first + height])
            return
        if not self._offsets:
            # Chunks that are claimed and never used leave a gap, so a short array claims few.
            count = 1 + min(start // height // 4, _MOST_CLAIMED // self._size)
            self._extent = start + count * height
            firsts = range(start, self._extent, height)
            self._offsets.extend(self._draft.claim(self._id, firsts, self._size))
        chunk = rows if len(rows) == height else self._run
        self._draft.write_at(self._offsets.popleft(), chunk, self._size)


class _Compressed(Array):
    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], height: int, gzip: Gzip):
        super().__init__(dataset, dtype, height)
        self._gzip = gzip

    def finish(self) -> None:
        super().finish()
        self._gzip.drain()

    def _store(self, start: int, rows: Rows) -> None:
        for first in range(0, len(rows), self._height):
            store = functools.partial(_store_chunks, self._id, start + first)
            self._gzip.submit(rows[first : first + self._height].copy(), store)


def _store_chunks(dataset: h5py.h5d.DatasetID, start: int, chunks: list[bytearray]) -> None:
    origin = (0,) * (dataset.rank - 1)
    for row, chunk in enumerate(chunks, start):
        dataset.write_direct_chunk((row, *origin), chunk)


class _Variable(Array):
    """Strings and blobs. They lie in HDF5's heap, where no filter reaches them."""

    def _store(self, start: int, rows: Rows) -> None:
        self.dataset.write_direct(rows, dest_sel=np.s_[start : start + len(rows)])


def _link(file: h5py.File, name: str, dataset: h5py.Dataset) -> None:
    # h5py marks a str as UTF-8, and refuses one that was decoded from other bytes.
    try:
        file[name if name.isprintable() else name.encode(errors="surrogateescape")] = dataset
    except OSError as error:
        raise ValueError(f"cannot make {quoted(name)}: {error}; choose another name") from None


def create_array(
    draft: Draft,
    name: str,
    kind: h5py.h5t.TypeID,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    *,
    length: int | None,
    gzip: Gzip | None,
) -> Array:
    """An array of rows of this shape, stored as `kind`. It grows as needed if `length` is None."""
    width = math.prod(shape) * dtype.itemsize

    def rows_in(size: int) -> int:
        return max(1, min(size // width, length or size))

    def dataset(height: int, **layout: Any) -> h5py.Dataset:
        if length is None or layout:
            layout |= {"chunks": (height, *shape), "maxshape": (length, *shape)}
        extent = (length or 0, *shape)
        made = draft.file.create_dataset(
            None, extent, h5py.Datatype(kind), track_order=True, **layout
        )
        _link(draft.file, name, made)
        return made

    height = rows_in(_SMALLEST_WRITE)
    if dtype.hasobject:
        return _Variable(dataset(height), dtype, _VARIABLE_RUN)
    if gzip and _SMALLEST_COMPRESSED <= width <= _LARGEST_COMPRESSED:
        compressed = dataset(1, shuffle=dtype.itemsize > 1, compression=gzip.level)
        return _Compressed(compressed, dtype, rows_in(_GZIP_TASK), gzip)
    if length is None:
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        return _Chunked(dataset(height, dcpl=creation, fill_time="never"), dtype, height, draft)
    return _Contiguous(dataset(height), dtype, height)
