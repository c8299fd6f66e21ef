"""A file's index, and its place in a cache folder.

A saved index is found by its file's version, so a stale one is never even opened. One that is
damaged or of another format counts as absent, and one that cannot be written is left unwritten.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import h5py
import imagecodecs
import msgspec

from h5feed_server.index.model import ArrayTable
from h5feed_server.names import decode
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.versions import FileVersion

FORMAT = 3
"""Raise it whenever a scan's results, or what they mean, change."""

_CHECKSUM = 4


class FileIndex(msgspec.Struct, array_like=True):
    """The answers that scans have given about one version of a file, by their questions."""

    key: str
    name: bytes
    """The file's, for `h5feed cache list`."""
    items: dict[str, tuple[bytes, bytes, bytes]] = {}
    """The paths that patterns match: their bytes, then their edges and stored order as int64."""
    members: dict[str, list[tuple[bytes, tuple[int, ...] | None]]] = {}
    """The arrays directly in an item, with their shapes."""
    arrays: dict[str, list[ArrayTable]] = {}
    facts: dict[str, list[bytes]] = {}
    """The packed answers to queries, each for a run of items."""


_decode = msgspec.msgpack.Decoder(FileIndex).decode


def index_key(file: FileVersion) -> str:
    """HDF5's version counts, since it decides which arrays can be read directly."""
    parts = f"{FORMAT} {h5py.version.hdf5_version} {file.key}"
    return hashlib.sha256(parts.encode()).hexdigest()[:32]


def load(folder: CacheFolder, key: str) -> FileIndex | None:
    try:
        with open(f"{folder.path}/{key}.index", "rb", buffering=0) as file:
            index = _parsed(file.readall())
            os.utime(file.fileno())  # Eviction goes by this time.
    except OSError:
        return None
    return index if index and index.key == key else None


def name_in(path: Path) -> str:
    """The data file that a saved index is of, or "" where that cannot be told."""
    try:
        index = _parsed(path.read_bytes())
    except OSError:
        return ""
    return decode(index.name) if index else ""


def save(folder: CacheFolder, index: FileIndex) -> bool:
    """Keeps the answers that another server has saved meanwhile. Returns whether it could write."""
    if other := load(folder, index.key):
        index = FileIndex(
            index.key,
            index.name,
            other.items | index.items,
            other.members | index.members,
            other.arrays | index.arrays,
            other.facts | index.facts,
        )
    data = msgspec.msgpack.encode(index)
    try:
        with folder.reserving(len(data) + -len(data) % 4096), folder.draft() as (path, file):
            file.write(_checksum(data) + data)
            path.rename(folder.entry(index.key, "index"))
    except OSError:
        return False
    return True


def _parsed(content: bytes) -> FileIndex | None:
    data = memoryview(content)[_CHECKSUM:]
    with contextlib.suppress(msgspec.DecodeError):
        if content[:_CHECKSUM] == _checksum(data):
            return _decode(data)
    return None


def _checksum(data: bytes | memoryview) -> bytes:
    checksum: int = imagecodecs.deflate_crc32(data)
    return checksum.to_bytes(_CHECKSUM)
