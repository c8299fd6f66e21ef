"""Reads the few values and image headers that settle a guess. It skips large or damaged ones."""

import io
import math
import posixpath
import warnings
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.text import quoted
from h5feed_server.names import decode, encode
from h5feed_server.pipeline.pixels import SIDEWAYS, orientation_of, pixel_type
from h5feed_server.store import hdf5
from h5feed_server.tools.inspection import words
from h5feed_server.tools.inspection.tree import ArrayNode, some_of

_MOST_BYTES = 32 << 20
_MOST_IMAGES = 16
_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG"}
_COMMON_SIZE = [224, 224]
# These are Pillow's names for the 8-bit images of one channel.
_FLAT_MODES = {"1", "L", "P"}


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

    def names(self, array: ArrayNode) -> Iterator[tuple[str, set[str]]]:
        """What a list may name, or each column of a table. Numbers count only if called ids."""
        types = {column: array.dtype[column] for column in array.dtype.names or ()}
        columns = [
            column
            for column, dtype in (types or {"": array.dtype}).items()
            if h5py.check_string_dtype(dtype)
            or (dtype.kind in "iu" and words.says(column or array.name, words.IDS))
        ]
        if columns and len(array.shape) == 1 and (values := self.whole(array)) is not None:
            for column in columns:
                entries = (values[column] if column else values).tolist()
                texts = (decode(entry) if type(entry) is bytes else str(entry) for entry in entries)
                yield column, set(map(posixpath.basename, texts))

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
        if (
            array.meaning.parts
            or math.prod(array.chunks or ()) * array.dtype.itemsize > _MOST_BYTES
        ):
            return None
        try:
            return np.asarray(self._file[encode(array.path)][index])
        except (*hdf5.FAULTS, IndexError):
            return None


class ImageHeader(NamedTuple):
    """What the start of an image file says."""

    size: tuple[int, int]
    """The width and the height as stored."""
    mode: str
    is_deep: bool
    is_sideways: bool


def image_format(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "WebP"
    return next((name for start, name in _SIGNATURES.items() if data.startswith(start)), None)


def look_like_masks(name: str, modes: Set[str]) -> bool:
    """Whether images of these modes, under this name, more likely hold classes than colours."""
    if modes == {"P"} and not words.says(name, words.PICTURES | {"images", "photos"}):
        return True
    return modes <= _FLAT_MODES and words.says(name, words.LABELS)


def propose_decoding(name: str, files: Sequence[bytes]) -> tuple[dict[str, Any], str]:
    """The keys for a field of which these image files are some values, and the note on them."""
    holds = f"{quoted(name)} holds {image_format(files[0])} files"
    try:
        headers = list(filter(None, map(_header, files)))
    except ImportError:
        remedy = 'For pixels, run pip install "h5feed[images]", and add decode = "image".'
        return {}, f"{holds}, which come as their bytes. {remedy}"
    if not headers:
        return {}, f"{holds}, which seem damaged, and come as their bytes."
    keys: dict[str, Any] = {"decode": "image"}
    sentences = [f"{holds}; for their bytes, remove decode."]
    modes = {header.mode for header in headers}
    if all(header.is_deep for header in headers) or look_like_masks(name, modes):
        keys["color"] = "raw"
        sentences.append('They are taken for masks or depth, whose values color = "raw" keeps.')
    elif modes == {"L"}:
        keys["color"] = "gray"
    upright = keys.get("color") != "raw"
    [(width, height), *others] = {
        header.size[::-1] if upright and header.is_sideways else header.size for header in headers
    }
    if others:
        keys["resize"] = _COMMON_SIZE
        sentences.append(
            "Their sizes differ, so resize stretches them to one. To keep their proportions, set "
            "resize = 256 and give the dataset crop = [224, 224]."
        )
    else:
        keys["resize"] = [height, width]
        sentences.append("Those that were looked at have the size in resize, which all then get.")
    return keys, " ".join(sentences)


def _header(data: bytes) -> ImageHeader | None:
    from PIL import Image

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(file := io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as image,
        ):
            is_deep = pixel_type(image, file).is_deep
            return ImageHeader(image.size, image.mode, is_deep, orientation_of(image) >= SIDEWAYS)
    except Exception:  # Pillow's parsers raise nearly every kind.
        return None
