"""Reads the few values that settle a guess. What is large or damaged is passed over."""

import math
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_server.inspection.tree import ArrayNode
from h5feed_server.names import decode, encode
from h5feed_server.store import hdf5

_MOST_BYTES = 32 << 20
_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG"}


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

    def image_format(self, array: ArrayNode) -> str | None:
        """The format's name, if the array or its first row holds the bytes of an image file."""
        strings = array.dtype.kind in "SV" and not array.dtype.names
        if (strings or h5py.check_vlen_dtype(array.dtype) == "u1") and len(array.shape) <= 1:
            head = self._read(array, (0,) * len(array.shape))
        elif array.dtype == "u1" and len(array.shape) in (1, 2):
            head = self._read(array, (0, slice(16))[-len(array.shape) :])
        else:
            return None
        data = b"" if head is None else head.tobytes()
        if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
            return "WebP"
        return next((name for start, name in _SIGNATURES.items() if data.startswith(start)), None)

    def _read(self, array: ArrayNode, index: tuple[int | slice, ...]) -> NDArray[Any] | None:
        if array.stands_for or math.prod(array.chunks or ()) * array.dtype.itemsize > _MOST_BYTES:
            return None
        try:
            return np.asarray(self._file[encode(array.path)][index])
        except (*hdf5.FAULTS, IndexError):
            return None
