"""The disk tier: one sparse file in `cache_dir` for each segment of blocks.

A file holds the blocks row by row, then a checksum for each portion of each block, then the
name of the data file, which only `h5feed cache list` reads, then a mark.

A checksum is written after its bytes, and is verified before this server first relies on them. So
an entry counts whole or not at all, even after a power cut, without any lock or sync. Servers that
write the same entry at once write the same bytes. No write reaches the mark, so a file that was cut
short never passes for whole again.
"""

import contextlib
import os
from collections import OrderedDict
from pathlib import Path
from typing import Self

import deflate
import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices
from h5feed_server import memory
from h5feed_server.catalog.identity import digest
from h5feed_server.ints import Ints, broadcast, pick
from h5feed_server.names import decode, encode
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.segments import Segments
from h5feed_server.read.copies import CopyPlan
from h5feed_server.store import remote
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.local import LocalFile, handle_allowance
from h5feed_server.store.versions import FileVersion

_ENTRY = 8
_PRESENT = 1 << 32
_MARK = b"h5feed blocks 1\n"
_NAME = 1024
_PAGE = 4096


class CacheLost(Exception):
    """Blocks that a task was promised are not there, so the dispatcher must look again."""


class DiskLayout(msgspec.Struct, frozen=True):
    """Where the blocks of one source lie in their segments' files."""

    offset: Indices
    """For each array, where its first block lies."""
    entry: Indices
    """For each array, the number of its first checksum."""
    sizes: Indices
    """For each segment, the bytes of all its blocks."""
    entries: Indices
    """For each segment, the number of its checksums."""

    @classmethod
    def of(cls, blocks: BlockGrid, segments: Segments) -> Self:
        counts, edges = np.diff(blocks.first), segments.first_array

        def within_segments(each: Indices) -> tuple[Indices, Indices]:
            before = np.concatenate([[0], np.cumsum(each)])
            return before[:-1] - np.repeat(before[edges[:-1]], np.diff(edges)), np.diff(
                before[edges]
            )

        offset, sizes = within_segments(counts * blocks.full_size)
        entry, entries = within_segments(counts * blocks.portions)
        return cls(offset, entry, sizes, entries)

    def locate(self, blocks: BlockGrid, numbers: Indices) -> tuple[Indices, Indices]:
        """Each block's offset in its file, and the number of its first checksum there."""
        array = blocks.array_of(numbers)
        within = numbers - pick(blocks.first, array)
        offsets = pick(self.offset, array) + within * pick(blocks.full_size, array)
        return offsets, pick(self.entry, array) + within * pick(blocks.portions, array)


class BlockFile(LocalFile):
    """One segment's file, open in one worker. Whatever fails here raises OSError."""

    def __init__(self, folder: CacheFolder, key: str, size: int, entries: int, name: str) -> None:
        self._folder, self._table = folder, size + -size % _PAGE
        self._mark = self._table + entries * _ENTRY + _NAME
        path = folder.entry(key, "blocks")
        folder.prepare()
        if not path.exists():
            folder.reserve(_PAGE)
            with folder.draft() as (draft, file), contextlib.suppress(FileExistsError):
                label = encode(name)[-_NAME:].ljust(_NAME, b"\0")
                os.pwrite(file.fileno(), label + _MARK, self._mark - _NAME)
                os.link(draft, path)
        super().__init__(os.open(path, os.O_RDWR | os.O_NOFOLLOW), self._mark + len(_MARK))
        if not self.intact:
            path.unlink(missing_ok=True)
            raise OSError("a cache file is damaged")
        os.utime(self.descriptor)  # Eviction goes by this time.

    @property
    def intact(self) -> bool:
        mark = os.pread(self.descriptor, len(_MARK) + 1, self._mark)
        return mark == _MARK and os.fstat(self.descriptor).st_nlink > 0

    def has(self, entries: Indices) -> bool:
        """Whether these entries have all been written. Their checksums are not compared."""
        low, high = int(entries.min()), int(entries.max())
        if high - low > 512 * len(entries):
            return all(map(self._entry, entries.tolist()))
        table = self.read(self._table + low * _ENTRY, (high + 1 - low) * _ENTRY)
        return bool(np.frombuffer(table, "<u8")[entries - low].all())

    def load(self, entry: int, plan: CopyPlan, into: Bytes) -> bool:
        """Fills a buffer by a plan from the file. Returns whether the entry is there and whole."""
        if not (saved := self._entry(entry)):
            return False
        if not plan.count:
            self.read_into(into.data, int(plan.origins[0]))
        elif (mapping := self.mapping(keep=False)) is not None:
            plan.copy(mapping, into)
        return saved == _checksum(entry, into)

    def reserve(self, entry: int, size: int) -> None:
        if not self._entry(entry):  # A damaged entry has been counted already.
            self._folder.reserve(size)

    def save(self, entry: int, plan: CopyPlan, data: Bytes) -> None:
        """The reverse of `load`, once room has been reserved."""
        start = int(plan.origins[0])
        if plan.count:
            # A write through a mapping would kill this process if it found the disk full.
            os.posix_fallocate(self.descriptor, start, int(plan.reach()[0]))
            plan.reversed().copy(data, memory.view(self.descriptor, self._table))
        elif os.pwrite(self.descriptor, data.data, start) != len(data):
            raise OSError("the cache's disk is full")
        checksum = _checksum(entry, data).to_bytes(_ENTRY, "little")
        os.pwrite(self.descriptor, checksum, self._table + entry * _ENTRY)

    def _entry(self, entry: int) -> int:
        return int.from_bytes(self.read(self._table + entry * _ENTRY, _ENTRY), "little")


class BlockFiles:
    """A worker's open files of blocks. Their number is capped."""

    def __init__(self, folder: CacheFolder) -> None:
        self.allowance = min(handle_allowance() // 2, 2048)
        self._folder = folder
        self._open: OrderedDict[str, BlockFile] = OrderedDict()

    def get(self, key: str, size: int, entries: int, name: str) -> BlockFile:
        """Makes the file where it is missing, and makes it anew where it is damaged."""
        file = self._open.pop(key, None)
        if not (file and file.intact):
            try:
                file = BlockFile(self._folder, key, size, entries, name)
            except OSError:  # A damaged file has now been removed.
                file = BlockFile(self._folder, key, size, entries, name)
        if len(self._open) >= self.allowance:
            self._open.popitem(last=False)
        self._open[key] = file
        return file

    def close(self) -> None:
        self._open.clear()


class SourceFiles:
    """The files of one source's segments, by the segments' numbers."""

    def __init__(self, files: BlockFiles, segments: Segments, layout: DiskLayout) -> None:
        self.files, self.segments, self.layout = files, segments, layout

    def __getitem__(self, segment: int) -> BlockFile:
        size, entries = int(self.layout.sizes[segment]), int(self.layout.entries[segment])
        return self.files.get(
            self.segments.key(segment), size, entries, self.segments.names[segment]
        )

    def locate(self, blocks: BlockGrid, numbers: Indices) -> tuple[Ints, Indices, Indices]:
        """Each block's segment, its offset in that segment's file, and its first entry."""
        offsets, entries = self.layout.locate(blocks, numbers)
        return self.segments.of_blocks(numbers), broadcast(offsets, len(numbers)), entries


class KeptPages:
    """Keeps the pages that h5py reads from one URL, as blocks of that file's plain bytes."""

    def __init__(self, files: BlockFiles, version: FileVersion) -> None:
        self._files, self._size, self._key = files, version.size, pages_key(version)
        self._name = version.name

    def load(self, page: int) -> bytes | None:
        data = np.empty(min(remote.PAGE, self._size - page * remote.PAGE), np.uint8)
        with contextlib.suppress(OSError):
            if self._file().load(page, _whole(page, len(data)), data):
                return data.tobytes()
        return None

    def save(self, page: int, data: bytes | bytearray) -> None:
        with contextlib.suppress(OSError):
            file = self._file()
            file.reserve(page, len(data))
            file.save(page, _whole(page, len(data)), np.frombuffer(data, np.uint8))

    def _file(self) -> BlockFile:
        return self._files.get(self._key, self._size, -(-self._size // remote.PAGE), self._name)


def name_in(path: Path) -> str:
    """The data file that a file of blocks is of, or "" where that cannot be told."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(-_NAME - len(_MARK), os.SEEK_END)
        if (end := file.read()).endswith(_MARK):
            return decode(end[:_NAME].rstrip(b"\0"))
    return ""


def pages_key(version: FileVersion) -> str:
    return digest(["pages", remote.PAGE, version.key])


def _whole(page: int, size: int) -> CopyPlan:
    return CopyPlan(0, 1, np.array([page * remote.PAGE]), range(1), [], [], [], size, None)


def _checksum(entry: int, data: Bytes) -> int:
    checksum: int = deflate.crc32(data.data, entry & 0xFFFFFFFF)
    return checksum | _PRESENT
