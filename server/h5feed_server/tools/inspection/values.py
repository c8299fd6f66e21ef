"""Reads the few values that settle a guess. What is large or damaged is passed over."""

import math
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_server.names import decode, encode
from h5feed_server.store import hdf5
from h5feed_server.tools.inspection.images import image_format
from h5feed_server.tools.inspection.tree import ArrayNode, some_of

_MOST_BYTES = 32 << 20
_MOST_IMAGES = 16


def file_axes(array: ArrayNode) -> int | None:
    """If the array could hold files: 0 for a single one, or 1 for one in each row."""
    strings = array.dtype.kind in "SV" and not array.dtype.names
    if strings or h5py.check_vlen_dtype(array.dtype) == "u1":
        rank = len(array.shape)
    else:
        rank = len(array.shape) - 1 if array.dtype == "u1" else -1
    return rank if rank in (0, 1) else None


class ValueReader:
    """Reads from one file, which its caller keeps open."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def whole(self, array: ArrayNode) -> NDArray[Any] | None:
        return self._read(array, ()) if array.size <= _MOST_BYTES else None

    def texts(self, array: ArrayNode) -> list[str]:
        """The entries of a list of texts, or none where the array is something else."""
        listed = len(array.shape) == 1 and h5py.check_string_dtype(array.dtype)
        values = self.whole(array) if listed else None
        return [] if values is None else list(map(decode, values.tolist()))

    def image_files(self, arrays: Sequence[ArrayNode]) -> list[bytes]:
        """A few of the image files that these arrays hold, or none where they hold other values."""
        rank = file_axes(arrays[0])
        if rank is None:
            return []
        places = [
            (array, (row,) * rank)
            for array in some_of(arrays, _MOST_IMAGES)
            for row in some_of(range(array.shape[0] if rank else 1), _MOST_IMAGES)
        ]
        files: list[bytes] = []
        for array, index in some_of(places, _MOST_IMAGES):
            small = math.prod(array.shape[rank:]) * array.dtype.itemsize <= _MOST_BYTES
            value = self._read(array, index) if small else None
            files.append(b"" if value is None else value.tobytes())
            if not image_format(files[0]):
                return []
        return files

    def _read(self, array: ArrayNode, index: tuple[int | slice, ...]) -> NDArray[Any] | None:
        if array.storage == "external":  # Only the scan checks which file that leads to.
            return None
        if array.stands_for or math.prod(array.chunks or ()) * array.dtype.itemsize > _MOST_BYTES:
            return None
        try:
            return np.asarray(self._file[encode(array.path)][index])
        except (*hdf5.FAULTS, IndexError):
            return None
