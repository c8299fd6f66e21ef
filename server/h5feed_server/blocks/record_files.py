"""The disk tier of records: one file in `cache_dir` for each segment.

A file holds the name of the data file, then a table with an entry for each record, and then the
records in the order in which they were made. An entry is written after its record, and has a
checksum that is verified at each read. So a record counts whole or not at all, even after a power
cut. A lock is held only to lengthen the file, so any number of servers may add to it at once.
"""

import contextlib
import fcntl
import os
import struct
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import deflate
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_server.names import decode, encode
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.local import LocalFile, handle_allowance

_MARK = b"h5feed records 1\n"
_NAME = 1024
_PAGE = 4096
_ENTRY = struct.Struct("<QQI4x")
"""A record's offset, size and checksum."""


class RecordSegment(NamedTuple):
    """What a worker needs to find or make one segment's file."""

    key: str
    records: int
    name: str


class _RecordFile(LocalFile):
    """One segment's file, open in one worker. Whatever fails here raises OSError."""

    def __init__(self, folder: CacheFolder, segment: RecordSegment) -> None:
        self._folder, self._key = folder, segment.key
        self._table_end = _PAGE + segment.records * _ENTRY.size
        folder.prepare()
        path = folder.entry(segment.key, "records")
        if not path.exists():
            folder.reserve(2 * _PAGE)
            with folder.draft() as (draft, file), contextlib.suppress(FileExistsError):
                file.write(_MARK + encode(segment.name)[-_NAME:].ljust(_NAME, b"\0"))
                os.link(draft, path)
        super().__init__(os.open(path, os.O_RDWR | os.O_NOFOLLOW), 0)
        os.utime(self.descriptor)  # Eviction goes by this time.

    def load(self, number: int) -> Bytes | None:
        offset, size, checksum = _ENTRY.unpack(self.read(self._entry(number), _ENTRY.size))
        if not size or offset + size > os.fstat(self.descriptor).st_size:
            return None
        data = np.empty(size, np.uint8)
        self.read_into(data.data, offset)
        return data if checksum == self._checksum(number, data) else None

    def save(self, number: int, data: Bytes) -> None:
        self._folder.reserve(len(data) + _ENTRY.size)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        try:
            offset = max(os.fstat(self.descriptor).st_size, self._table_end)
            os.ftruncate(self.descriptor, offset + len(data))
        finally:
            fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        if os.pwrite(self.descriptor, data.data, offset) != len(data):
            raise OSError("the cache's disk is full")
        entry = _ENTRY.pack(offset, len(data), self._checksum(number, data))
        os.pwrite(self.descriptor, entry, self._entry(number))

    def _entry(self, number: int) -> int:
        return _PAGE + number * _ENTRY.size

    def _checksum(self, number: int, data: Bytes) -> int:
        """It also covers which record this is, so that no other one passes for it."""
        checksum: int = deflate.crc32(data.data, deflate.crc32(f"{self._key}{number}".encode()))
        return checksum


class RecordFiles:
    """A worker's open files of records. A fault of the disk costs only the record's keeping."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder, self._allowance = folder, max(min(handle_allowance() // 4, 1024), 1)
        self._open: OrderedDict[str, _RecordFile] = OrderedDict()

    def load(self, segment: RecordSegment, number: int) -> Bytes | None:
        """`number` counts within the segment."""
        with contextlib.suppress(OSError):
            return self._file(segment).load(number)
        return None

    def save(self, segment: RecordSegment, number: int, data: Bytes) -> None:
        with contextlib.suppress(OSError):
            self._file(segment).save(number, data)

    def close(self) -> None:
        self._open.clear()

    def _file(self, segment: RecordSegment) -> _RecordFile:
        file = self._open.pop(segment.key, None)
        if not (file and os.fstat(file.descriptor).st_nlink):
            file = _RecordFile(self._folder, segment)
        if len(self._open) >= self._allowance:
            self._open.popitem(last=False)
        self._open[segment.key] = file
        return file


def name_in(path: Path) -> str:
    """The data file that a file of records is of, or "" where that cannot be told."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(_MARK)) == _MARK:
            return decode(file.read(_NAME).rstrip(b"\0"))
    return ""
