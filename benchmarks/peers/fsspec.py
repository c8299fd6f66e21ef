"""Rows of a URL through h5py and fsspec, for the DataLoader.

The labels are in memory from the start, so that a sample costs one request at the most.
"""

import functools
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import timed
from benchmarks.peers.readers import Reader
from benchmarks.processes import Start, together
from benchmarks.trainer import Batch


def download_seconds(url: str, target: Path) -> float:
    """How long fsspec takes to copy the file, which is what its `simplecache` does first."""

    def job(_: Start) -> float:
        import fsspec  # Only a child imports it, since its event loop does not survive a fork.

        files = fsspec.filesystem("http")
        return timed(lambda: files.get_file(url, str(target)))

    return together([job])[0]


class RemoteRows(Reader):
    """Each process opens the URL itself, and fetches exactly the ranges that HDF5 asks for."""

    def __init__(self, url: str, rows: int) -> None:
        self._url, self._labels = url, np.arange(rows)

    @functools.cached_property
    def _array(self) -> h5py.Dataset:
        import fsspec

        stream = fsspec.filesystem("http").open(self._url, cache_type="none")
        # HDF5 would otherwise read 64 KiB for each small row of a contiguous array.
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
        access.set_sieve_buf_size(0)
        access.set_cache(0, 0, 0, 0)
        return h5py.File(h5py.h5f.open(b"remote", h5py.h5f.ACC_RDONLY, access))["x"]

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Batch:
        return {"x": self._array[index], "y": self._labels[index]}
