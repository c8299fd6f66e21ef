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

from h5feed._writer.compression import GzipPool
from h5feed._writer.draft import Draft
from h5feed_protocol.text import quoted

Rows = NDArray[Any]

# Below this size a chunk's index entry and header, and the time to find it, outweigh gzip's gain.
_SMALLEST_COMPRESSED = 1 << 10
_LARGEST_COMPRESSED = 1 << 31
# Smaller rows are collected up to this size, since a call to HDF5 costs as much as copying it.
_SMALLEST_WRITE = 64 << 10
_GZIP_TASK = 512 << 10
_VARIABLE_LENGTH_RUN = 64
_MAX_ALLOCATED = 32 << 20
# Growing a dataset costs as much as writing a chunk, so it grows by many runs at a time.
_GROWTH = 256


class ArrayWriter(ABC):
    """Fills one array of the file, and is owned by the `Writer`.

    It buffers rows into runs of `run_rows`, and a subclass stores each run in its own layout.
    """

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], run_rows: int) -> None:
        self.dataset = dataset
        self.shape: tuple[int, ...] = dataset.shape[1:]
        self.dtype = dtype
        self._id = dataset.id
        self._origin = (0,) * len(self.shape)
        self._extent = len(dataset)
        self._run_rows = run_rows
        self._buffer = np.zeros((run_rows, *self.shape), dtype)
        self._buffered = 0
        self._stored = 0

    def append(self, row: Rows) -> None:
        """Add a C-contiguous row of the array's shape and type."""
        if self._run_rows == 1:
            self._flush(row[None])
            return
        self._buffer[self._buffered] = row
        self._buffered += 1
        if self._buffered == self._run_rows:
            self._flush(self._buffer)

    def extend(self, rows: Rows) -> None:
        while count := len(rows):
            if self._buffered == 0 and count >= self._run_rows:
                count -= count % self._run_rows
                self._flush(rows[:count])
            else:
                count = min(count, self._run_rows - self._buffered)
                self._buffer[self._buffered : self._buffered + count] = rows[:count]
                self._buffered += count
                if self._buffered == self._run_rows:
                    self._flush(self._buffer)
            rows = rows[count:]

    def finish(self) -> None:
        if self._buffered:
            self._flush(self._buffer[: self._buffered])
        if self._extent != self._stored:
            self._id.set_extent((self._stored, *self.shape))

    def _flush(self, rows: Rows) -> None:
        end = self._stored + len(rows)
        self._grow(end)
        self._store(self._stored, rows)
        self._stored, self._buffered = end, 0

    def _grow(self, rows: int) -> None:
        if rows > self._extent:
            self._extent = rows + _GROWTH * self._run_rows
            self._id.set_extent((self._extent, *self.shape))

    @abstractmethod
    def _store(self, start: int, rows: Rows) -> None:
        """Write whole runs, or else the last rows, which are then the head of `_buffer`."""


class _ContiguousWriter(ArrayWriter):
    """Writes an uncompressed array whose length is known."""

    def _store(self, start: int, rows: Rows) -> None:
        place = self._id.get_space()
        place.select_hyperslab((start, *self._origin), rows.shape)
        self._id.write(h5py.h5s.create_simple(rows.shape), place, rows, self._id.get_type())


class _ChunkedWriter(ArrayWriter):
    """Writes an uncompressed array of unknown length, with one chunk for each run of rows.

    HDF5 allocates several chunks at a time, and each is then written with one system call.
    """

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], run_rows: int, draft: Draft):
        super().__init__(dataset, dtype, run_rows)
        self._draft = draft
        self._size = self._buffer.nbytes
        self._offsets: deque[int] = deque()

    def _grow(self, rows: int) -> None:
        """Does nothing, since allocating chunks grows this array."""

    def _store(self, start: int, rows: Rows) -> None:
        run_rows = self._run_rows
        if len(rows) > run_rows:
            for first in range(0, len(rows), run_rows):
                self._store(start + first, rows[first : first + run_rows])
            return
        if not self._offsets:
            # Chunks that are allocated and never used leave a gap, so a short array takes few.
            count = 1 + min(start // run_rows // 4, _MAX_ALLOCATED // self._size)
            self._extent = start + count * run_rows
            firsts = range(start, self._extent, run_rows)
            self._offsets.extend(self._draft.allocate_chunks(self._id, firsts, self._size))
        chunk = rows if len(rows) == run_rows else self._buffer
        self._draft.write_at(self._offsets.popleft(), chunk, self._size)


class _CompressedWriter(ArrayWriter):
    """Writes an array with one gzip chunk for each row, which the `GzipPool` compresses."""

    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype[Any], run_rows: int, gzip: GzipPool):
        super().__init__(dataset, dtype, run_rows)
        self._gzip = gzip

    def finish(self) -> None:
        super().finish()
        self._gzip.drain()

    def _store(self, start: int, rows: Rows) -> None:
        for first in range(0, len(rows), self._run_rows):
            store = functools.partial(_store_chunks, self._id, start + first)
            self._gzip.submit(rows[first : first + self._run_rows].copy(), store)


def _store_chunks(dataset: h5py.h5d.DatasetID, start: int, chunks: list[bytearray]) -> None:
    origin = (0,) * (dataset.rank - 1)
    for row, chunk in enumerate(chunks, start):
        dataset.write_direct_chunk((row, *origin), chunk)


class _VariableLengthWriter(ArrayWriter):
    """Writes strings and blobs. They lie in HDF5's heap, where no filter reaches them."""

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
    gzip: GzipPool | None,
) -> ArrayWriter:
    """An array of rows of this shape, stored as `kind`. It grows as needed if `length` is None."""
    width = math.prod(shape) * dtype.itemsize

    def rows_in(size: int) -> int:
        return max(1, min(size // width, length or size))

    def dataset(run_rows: int, **layout: Any) -> h5py.Dataset:
        if length is None or layout:
            layout |= {"chunks": (run_rows, *shape), "maxshape": (length, *shape)}
        extent = (length or 0, *shape)
        made = draft.file.create_dataset(
            None, extent, h5py.Datatype(kind), track_order=True, **layout
        )
        _link(draft.file, name, made)
        return made

    run_rows = rows_in(_SMALLEST_WRITE)
    if dtype.hasobject:
        return _VariableLengthWriter(dataset(run_rows), dtype, _VARIABLE_LENGTH_RUN)
    if gzip and _SMALLEST_COMPRESSED <= width <= _LARGEST_COMPRESSED:
        compressed = dataset(1, shuffle=dtype.itemsize > 1, compression=gzip.level)
        return _CompressedWriter(compressed, dtype, rows_in(_GZIP_TASK), gzip)
    if length is None:
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        return _ChunkedWriter(
            dataset(run_rows, dcpl=creation, fill_time="never"), dtype, run_rows, draft
        )
    return _ContiguousWriter(dataset(run_rows), dtype, run_rows)
