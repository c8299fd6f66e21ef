"""A file's index, and its place in a cache folder.

A saved index is found by its file's version, so a stale one is never even opened. One that is
damaged or of another format counts as absent, and one that cannot be written is left unwritten.
"""

import hashlib
from pathlib import Path

import h5py
import msgspec

from h5feed_server.index.model import ArrayTable
from h5feed_server.names import decode
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.versions import FileVersion

FORMAT = 6
"""Raise it whenever a scan's results, or what they mean, change."""

_CHECKSUM = 4
"""The bytes that the folder puts first. Loading through it would count as a use of the index."""


class FileIndex(msgspec.Struct, array_like=True):
    """The answers that scans have given about one version of a file, by their questions."""

    key: str
    name: bytes
    """The file's, for `h5feed cache list`."""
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
        return _decode(folder.load(key, "index") or b"")
    except msgspec.DecodeError:
        return None


def name_in(path: Path) -> str:
    """The data file that a saved index is of, or "" where that cannot be told."""
    try:
        return decode(_decode(path.read_bytes()[_CHECKSUM:]).name)
    except (OSError, msgspec.DecodeError):
        return ""


def save(folder: CacheFolder, index: FileIndex) -> bool:
    """Keeps the answers that another server has saved meanwhile. Returns whether it could write."""
    if other := load(folder, index.key):
        arrays, facts = other.arrays | index.arrays, other.facts | index.facts
        index = FileIndex(index.key, index.name, arrays, facts)
    return folder.save(index.key, "index", msgspec.msgpack.encode(index))
