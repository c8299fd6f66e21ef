"""Reads the arrays of an HDF5 file in order, decoding each chunk once where memory allows."""

import contextlib
from collections.abc import Generator

import h5py
import numpy as np

import h5feed
from h5feed_server.config.limits import process_limits
from h5feed_server.index.encodings import is_exact
from h5feed_server.store import hdf5
from h5feed_server.tools.pack.objects import RowStorage
from h5feed_server.tools.pack.target import Rows, batch_rows

Batches = Generator[Rows, None, None]

# Smaller arrays are decoded in less time than it takes to start the workers.
_PARALLEL_FROM = 32 << 20
_SLOTS, _LEAST = 96 << 20, 1 << 20


def budget(block: int, batch: int, limit: int) -> int:
    """The `memory` for a private server: enough to decode one block while another is written.

    More would only cache blocks that are never read again.
    """
    batches = max(_SLOTS, 4 * batch)
    allowed = (max(ulimit.default_memory, _LEAST) for ulimit in process_limits())
    return min(int(2.5 * block) + batches, max(limit, batches), *allowed)


def _opaque(array: h5py.Dataset) -> np.dtype[np.void]:
    """An element as bytes, which HDF5 hands over unconverted whatever their type."""
    return np.dtype(f"V{array.id.get_type().get_size()}")


class PackRowReader(contextlib.ExitStack):
    """Reads a source file's arrays in batches of rows.

    Large compressed arrays go through a private server, which runs until this reader is closed.
    """

    def __init__(self, file: str, memory: int) -> None:
        super().__init__()
        self._file = file
        self._limit = memory
        self._memory = 0

    def batches(self, path: str, array: h5py.Dataset, layout: RowStorage) -> Batches:
        """Gives the rows as raw bytes. A batch is valid until the next is asked for."""
        if layout.filtered and layout.nbytes >= _PARALLEL_FROM and _is_native_to_numpy(array):
            return self._from_workers(path, array, layout)
        aligned = layout.block_rows * max(1, batch_rows(layout.row_bytes) // layout.block_rows)
        return _from_library(array, min(aligned, max(1, self._limit // layout.row_bytes)))

    def _from_workers(self, path: str, array: h5py.Dataset, layout: RowStorage) -> Batches:
        width, size = layout.row_bytes, batch_rows(layout.row_bytes)
        needed = budget(layout.block_rows * width, size * width, self._limit)
        if needed > self._memory:
            self.close()
        with contextlib.ExitStack() as stack:
            # Datasets with the same `memory` share a server. The first stays open, so that
            # later arrays find that server still running.
            holder = self if needed > self._memory else stack
            self._memory = max(needed, self._memory)
            dataset = h5feed.open(self._file, fields={"rows": path}, memory=self._memory)
            holder.enter_context(dataset)
            for batch in stack.enter_context(h5feed.Loader(dataset, size, rank=0, world_size=1)):
                yield batch["rows"].astype(array.dtype, copy=False).view(_opaque(array))


def _is_native_to_numpy(array: h5py.Dataset) -> bool:
    try:
        return is_exact(array.id) and not array.dtype.shape
    except hdf5.FAULTS:
        return False


def _from_library(array: h5py.Dataset, height: int) -> Batches:
    buffer = np.empty((min(height, len(array)), *array.shape[1:]), _opaque(array))
    place = array.id.get_space()
    for start in range(0, len(array), height):
        rows = buffer[: len(array) - start]
        rows.view(np.uint8).fill(0)  # HDF5 may leave the place of an unwritten chunk untouched.
        place.select_hyperslab((start, *(0 for _ in array.shape[1:])), rows.shape)
        array.id.read(h5py.h5s.create_simple(rows.shape), place, rows, array.id.get_type())
        yield rows
