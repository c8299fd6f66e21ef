"""One process's rows of a `Results`, in a file that only grows, and how such files are merged.

A journal is a series of runs. A run is a prefix, a header, and then each array's values for its
rows, which ascend. The prefix gets its checksum only once the values are on the disk, and a journal
ends at the first run that lacks it. So a killed process or host leaves whole rows or none.
"""

import contextlib
import errno
import itertools
import os
import struct
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import imagecodecs
import msgspec
import numpy as np

from h5feed._writer.arrays import Rows
from h5feed._writer.disk import allocate, write_whole
from h5feed._writer.values import BLOB, TEXT, describe
from h5feed_protocol.errors import DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted

_PREFIX = struct.Struct("<QI")
"""The header's size, and its checksum."""
_INDEX = np.dtype("<i8")
_RUN_SIZE = _BLOCK_SIZE = 16 << 20
_SAVES_EVERY = 1.0
_RESERVES_AHEAD = 4 << 20
_OVERHEAD = 64
"""A bound on what a prefix and a header take, and on what each array adds, apart from its rows."""
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class ResultArray(msgspec.Struct, frozen=True):
    """What each row of one array holds."""

    name: str
    type: str
    """NumPy's text for it, or "str" or "bytes"."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, rows: Rows) -> "ResultArray":
        dtype = rows.dtype
        return cls(name, describe(dtype) if dtype.hasobject else dtype.str, rows.shape[1:])

    @property
    def dtype(self) -> np.dtype[Any]:
        listed: dict[str, np.dtype[Any]] = {"str": TEXT, "bytes": BLOB}
        return listed[self.type] if self.type in listed else np.dtype(self.type)


class RunSection(msgspec.Struct, frozen=True, array_like=True):
    """One array's part of a run."""

    size: int
    checksum: int
    ends: bytes
    """Where each row ends, for text and bytes. Such a row is a list in msgpack."""


class RunHeader(msgspec.Struct, frozen=True, array_like=True):
    """A run's rows, and its arrays in the order of `arrays.json`."""

    rows: bytes
    arrays: list[RunSection]


class SavedRun(NamedTuple):
    """A run that is whole on the disk."""

    journal: Path
    rows: Indices
    arrays: list[RunSection]
    offsets: list[int]


class Journal:
    """The journal that this process writes. A thread of its own writes, and saves every second."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._changed, self._closing = threading.Condition(), False
        self._batches: list[tuple[Indices, list[Rows]]] = []
        """Those that the thread has yet to take. They need at most `_waiting` bytes."""
        self._end = self._waiting = self._reserved = 0
        self._needed = 0
        """A bound on the file's size once all batches are in it."""
        self._prefixes: list[tuple[int, bytes]] = []
        """Those that the file's last runs lack, with their offsets."""
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="h5feed-journal", daemon=True)
        self._thread.start()

    def add(self, rows: Indices, arrays: list[Rows]) -> None:
        """Takes the arrays over. A disk that can tell that it is full refuses them here."""
        arrays = [_packed(values) if values.dtype.hasobject else values for values in arrays]
        size = _OVERHEAD + rows.nbytes
        for values in arrays:
            size += _OVERHEAD + values.nbytes
            size += sum(map(len, values)) if values.dtype.hasobject else 0
        with self._changed:
            self._changed.wait_for(lambda: self._waiting < _RUN_SIZE or self._failure)
            if self._failure:
                raise self._failure
            self._reserve(self._needed + size)
            self._needed, self._waiting = self._needed + size, self._waiting + size
            self._batches.append((rows, arrays))
            if self._waiting >= _RUN_SIZE:
                self._changed.notify()

    def close(self) -> None:
        """Saves the rest."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:  # The garbage collector runs in any.
            self._thread.join()
        if self._failure:
            raise self._failure

    def _reserve(self, end: int) -> None:
        if end <= self._reserved:
            return
        for wanted in (end + _RESERVES_AHEAD, end):
            error = allocate(self._descriptor, self._reserved, wanted - self._reserved)
            if error not in NO_ROOM:
                self._reserved = wanted
                return
        raise OSError(error, os.strerror(error))

    def _work(self) -> None:
        try:
            try:
                self._write_until_closed()
            finally:
                self._save()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify()
        with contextlib.suppress(OSError):
            os.ftruncate(self._descriptor, self._end)
        with contextlib.suppress(OSError):  # An NFS client repeats here what has failed above.
            os.close(self._descriptor)

    def _write_until_closed(self) -> None:
        due, closing = time.monotonic() + _SAVES_EVERY, False
        while not closing:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._waiting >= _RUN_SIZE or self._closing, due - time.monotonic()
                )
                batches, bound, closing = self._batches, self._waiting, self._closing
                self._batches, self._waiting = [], 0
                self._changed.notify()
            if batches:
                size = self._write_run(batches)
                with self._changed:
                    self._needed -= bound - size
            if time.monotonic() >= due:
                self._save()
                due = time.monotonic() + _SAVES_EVERY

    def _write_run(self, batches: list[tuple[Indices, list[Rows]]]) -> int:
        """Gives its size."""
        numbers, arrays = zip(*batches, strict=True)
        rows, places = np.unique(np.concatenate(numbers), return_inverse=True)
        each = np.split(places, np.cumsum(list(map(len, numbers)))[:-1])
        sections = [_section(pieces, each, len(rows)) for pieces in zip(*arrays, strict=True)]
        parts = [RunSection(len(data), _checksum(data), ends) for data, ends in sections]
        header = msgspec.msgpack.encode(RunHeader(rows.astype(_INDEX).tobytes(), parts))
        end = self._write_at(start := self._end, _PREFIX.pack(len(header), 0) + header)
        for data, _ in sections:
            end = self._write_at(end, data)
        self._prefixes.append((start, _PREFIX.pack(len(header), _checksum(header) | 1)))
        self._end = end
        _release(self._descriptor, start, end - start)  # This leaves less for fsync to wait for.
        return end - start

    def _save(self) -> None:
        # After a failed fsync the kernel may have dropped the values, so no run gets a second try.
        prefixes, self._prefixes = self._prefixes, []
        if prefixes:
            os.fsync(self._descriptor)
            for offset, prefix in prefixes:
                self._write_at(offset, prefix)
            os.fsync(self._descriptor)

    def _write_at(self, offset: int, data: Any) -> int:
        write_whole(self._descriptor, offset, data, len(data))
        return offset + len(data)


def _checksum(data: Any, start: int = 0) -> int:
    """CRC-32, as zlib's but several times as fast."""
    return int(imagecodecs.deflate_crc32(data, start))


def _release(descriptor: int, offset: int, size: int) -> None:
    """Has the kernel drop a stretch's clean pages, and begin to write its dirty ones."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)


def _packed(values: Rows) -> Rows:
    rows = values.reshape(len(values), -1)
    return np.array([msgspec.msgpack.encode(list(map(bytes, row))) for row in rows], object)


def _section(pieces: Sequence[Rows], places: Sequence[Indices], count: int) -> tuple[Any, bytes]:
    """The bytes of one array's rows in their places, and their `ends`."""
    values = np.empty((count, *pieces[0].shape[1:]), pieces[0].dtype)
    for piece, at in zip(pieces, places, strict=True):
        values[at] = piece
    if values.dtype.hasobject:
        return b"".join(values), np.cumsum(list(map(len, values))).astype(_INDEX).tobytes()
    return values.reshape(-1).view(np.uint8), b""


def saved_runs(path: Path) -> Iterator[SavedRun]:
    """A journal's runs. It reads none of their values."""
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
            size, checksum = _PREFIX.unpack(prefix)
            if not checksum or size > length or _checksum(data := file.read(size)) | 1 != checksum:
                return
            header = msgspec.msgpack.decode(data, type=RunHeader)
            sizes = (part.size for part in header.arrays)
            *offsets, end = itertools.accumulate(sizes, initial=file.tell())
            if file.seek(end) > length:
                return
            yield SavedRun(path, np.frombuffer(header.rows, _INDEX), header.arrays, offsets)


def merged_rows(
    runs: Sequence[SavedRun], place: int, array: ResultArray, length: int
) -> Iterator[Rows]:
    """One array's rows in order, block by block. Of a row that comes twice, the first counts.

    A thread makes the next block while the caller writes this one.
    """
    readers = [_SectionReader(run, place, array) for run in reversed(runs)]
    next_rows = np.array([reader.next_row for reader in readers])
    width = sum(run.arrays[place].size for run in runs) // sum(len(run.rows) for run in runs)
    step = max(_BLOCK_SIZE // width, 1)

    def block_from(start: int) -> Rows:
        stop = min(start + step, length)
        block = np.empty((stop - start, *array.shape), array.dtype)
        wanted = np.flatnonzero(next_rows < stop).tolist()
        for journal, numbers in itertools.groupby(wanted, lambda number: readers[number].journal):
            with journal.open("rb", buffering=0) as file:
                for number in numbers:
                    rows, values = readers[number].read(file.fileno(), stop)
                    block[rows - start], next_rows[number] = values, readers[number].next_row
        return block

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(block_from, 0)
        for start in range(step, length, step):
            block, coming = coming.result(), thread.submit(block_from, start)
            yield block
        yield coming.result()


class _SectionReader:
    """Reads one array of a run from its start to its end, a stretch at a time, and checks it."""

    def __init__(self, run: SavedRun, place: int, array: ResultArray) -> None:
        self.journal, self._rows = run.journal, run.rows
        self._array, self._dtype = array, array.dtype
        self._section, self._offset = run.arrays[place], run.offsets[place]
        self._taken = self._done = self._checksum = 0

    @property
    def next_row(self) -> int:
        return int(self._rows[self._taken]) if self._taken < len(self._rows) else sys.maxsize

    def read(self, descriptor: int, stop: int) -> tuple[Indices, Rows]:
        """The next rows below `stop`, and their values."""
        section, first, taken = self._section, self._taken, int(self._rows.searchsorted(stop))
        ends = np.frombuffer(section.ends, _INDEX)[first:taken] - self._done
        size = int(ends[-1]) if len(ends) else section.size // len(self._rows) * (taken - first)
        data = _read_at(descriptor, self._offset + self._done, size)
        self._taken, self._done = taken, self._done + size
        self._checksum = _checksum(data, self._checksum)
        _release(descriptor, self._offset, self._done)  # The new file can have these pages.
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            if self._done < section.size or self._checksum == section.checksum:
                values = (
                    self._unpacked(data, ends) if len(ends) else np.frombuffer(data, self._dtype)
                )
                return self._rows[first:taken], values.reshape(taken - first, *self._array.shape)
        raise DataError(
            f"{quoted(self.journal)} is damaged; delete it, and run again to compute its rows anew"
        )

    def _unpacked(self, data: bytes, ends: Indices) -> Rows:
        rows = (data[start:end] for start, end in itertools.pairwise([0, *ends.tolist()]))
        values = [value for row in rows for value in msgspec.msgpack.decode(row, type=list[bytes])]
        if self._array.type == "str":
            return np.array([value.decode(errors="surrogateescape") for value in values], object)
        return np.array(values, object)


def _read_at(descriptor: int, offset: int, size: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    if 0 < len(data) < size:
        data += _read_at(descriptor, offset + len(data), size - len(data))
    return data
