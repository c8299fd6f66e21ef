"""The files in which entries lie on disk: one for each segment in `cache_dir`, or a temporary one.

A file has a header, an index with a row for each entry, and then the entries in the order in which
they were made. Each piece of an entry has a checksum, which is compared whenever the piece is read.
So nothing here needs a sync, and neither a power cut nor damage can do more than lose entries. A
lock is held only to take room, so any number of servers may add to a file at once.
"""

import contextlib
import errno
import math
import mmap
import os
import struct
import time
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server import memory
from h5feed_server.names import decode, encode
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.local import LocalFile, handle_allowance

_MARK = b"h5feed entries\n\0"
_HEADER = struct.Struct("<16s qq 1024s")
"""The mark, the end of the last entry and its complement, and the name of the data file."""
_INDEX, _ROW = 4096, 24
_STEPS, _LARGEST_STEP = 16, 64 << 20
_TRIES_AGAIN_AFTER = 5.0


class FileLabel(NamedTuple):
    """What a worker needs to find or make one file."""

    key: str
    rows: int
    """Those of its index."""
    name: str
    temporary: str = ""
    """Its path, where it is not in `cache_dir`."""


def initialise(descriptor: int, label: FileLabel, room: int = 0) -> None:
    """Makes an empty file one without entries, which has so many bytes of room for them."""
    end = _INDEX + label.rows * _ROW
    os.posix_fallocate(descriptor, 0, end + room)
    os.pwrite(descriptor, _HEADER.pack(_MARK, end, ~end, encode(label.name)[-1024:]), 0)


def name_in(path: Path) -> str:
    """The data file that a file of entries is of, or "" where that cannot be told."""
    with contextlib.suppress(OSError, struct.error), path.open("rb") as file:
        mark, *_, name = _HEADER.unpack(file.read(_HEADER.size))
        return decode(name.rstrip(b"\0")) if mark == _MARK else ""
    return ""


class EntryFile(LocalFile):
    """One file, open in one worker. Whatever fails here raises OSError."""

    def __init__(self, label: FileLabel, folder: CacheFolder | None) -> None:
        self._folder, self._start = folder, _INDEX + label.rows * _ROW
        self._path = folder.entry(label.key, "entries") if folder else Path(label.temporary)
        super().__init__(os.open(self._path, os.O_RDWR | (os.O_NOFOLLOW if folder else 0)), 0)
        self.salt = int(label.key[:15], 16)
        end = self._stated_end() or 0
        if not self.refresh() or self.size < max(self._start, end):
            self._remove()
        index = memory.view(self.descriptor, self._start, writable=False)[_INDEX:]
        self.index: Indices = index.view(np.int64).reshape(-1, 3)
        """Anything may be in it, until the checksums have agreed."""
        os.utime(self.descriptor)  # Eviction goes by this time.

    def refresh(self) -> bool:
        """Follows the file's growth. Returns False if it has been deleted or cut short."""
        status = os.fstat(self.descriptor)
        if status.st_size < self.size or (self._folder and not status.st_nlink):
            return False
        if status.st_size > self.size:
            self.size, self._mapping = status.st_size, None
        return True

    def holds(self, start: Any, size: Any) -> Any:
        """Whether a range, or each of some, lies where entries do."""
        return (start >= self._start) & (size > 0) & (size <= self.size - start)

    def write(self, offset: int, *parts: NDArray[Any]) -> None:
        size = sum(part.nbytes for part in parts)
        if os.pwritev(self.descriptor, [part.data for part in parts], offset) < size:
            raise OSError(errno.ENOSPC, "the cache's disk is full")

    def enter(self, first: int, rows: Indices) -> None:
        """Writes consecutive rows of the index."""
        self.write(_INDEX + first * _ROW, rows)

    def take_room(self, size: int, expected: int) -> int:
        """The file must be locked. `expected` is what the whole file may come to."""
        end = self._end()
        start = end + -end % (mmap.PAGESIZE if size >= 16 * mmap.PAGESIZE else 64)
        if (lacking := start + size - self.size) > 0:
            try:
                self._grow(max(lacking, min(expected // _STEPS, _LARGEST_STEP)))
            except OSError:
                self._grow(lacking)
        self.write(len(_MARK), np.array([start + size, ~(start + size)]))
        return start

    def _grow(self, size: int) -> None:
        size += -(self.size + size) % mmap.PAGESIZE
        with self._folder.reserving(size) if self._folder else contextlib.nullcontext():
            os.posix_fallocate(self.descriptor, self.size, size)
        self.refresh()

    def _end(self) -> int:
        end = self._stated_end()
        if not self.refresh():
            raise FileNotFoundError
        if end is None or not self._start <= end <= self.size:
            self._remove()
        return end

    def _stated_end(self) -> int | None:
        """None where the header is damaged or, without the lock, is just being written."""
        header = os.pread(self.descriptor, _HEADER.size, 0).ljust(_HEADER.size)
        mark, end, complement, _ = _HEADER.unpack(header)
        return end if mark == _MARK and end == ~complement else None

    def _remove(self) -> NoReturn:
        """For a file that is damaged beyond its entries. The next entry begins a new one."""
        if os.fstat(self.descriptor).st_nlink:  # Otherwise the path may be that new one's already.
            self._path.unlink(missing_ok=True)
        raise FileNotFoundError


class OpenEntryFiles:
    """A worker's open files of entries. Their number is capped."""

    def __init__(self, folder: CacheFolder | None) -> None:
        self.folder, self.allowance = folder, max(min(handle_allowance() // 2, 2048), 1)
        self._open: OrderedDict[tuple[str, str], EntryFile] = OrderedDict()
        self._failed_at: dict[str, float] = {}
        self._scratch = np.empty(0, np.uint8)

    def get(self, label: FileLabel, create: bool = False) -> EntryFile:
        file = self._open.pop((label.key, label.temporary), None)
        if not (file and file.refresh()):
            folder = None if label.temporary else self.folder
            if folder and create and not folder.entry(label.key, "entries").exists():
                with (
                    folder.reserving(2 * _INDEX + label.rows * _ROW),
                    folder.draft() as (path, draft),
                    contextlib.suppress(FileExistsError),
                ):
                    initialise(draft.fileno(), label)
                    os.link(path, folder.entry(label.key, "entries"))
            elif folder:
                folder.check()
            file = EntryFile(label, folder)
        if len(self._open) >= self.allowance:
            self._open.popitem(last=False)
        self._open[label.key, label.temporary] = file
        return file

    def has_room(self, temporary: str) -> bool:
        """False for a while after a write has failed: to that file, or else to `cache_dir`."""
        return time.monotonic() - self._failed_at.get(temporary, -math.inf) > _TRIES_AGAIN_AFTER

    def note_failure(self, temporary: str) -> None:
        self._failed_at[temporary] = time.monotonic()

    def scratch(self, size: int) -> Bytes:
        """For entries on their way to disk. It is reused, since fresh memory is slow."""
        if len(self._scratch) < size:
            self._scratch = np.zeros(size, np.uint8)
        return self._scratch

    def close(self) -> None:
        self._open.clear()
        self._scratch = np.empty(0, np.uint8)
