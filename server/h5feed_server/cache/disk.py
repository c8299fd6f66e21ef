"""Saves entries in their segments' files, and copies checked bytes out of those.

An entry is rows of one size, and most have a single row. But the tiles of a large block lie as a
*band*, row by row across all of them, so that a sample is one range of the file and not many.
A fault of the disk costs only the entries' keeping.
"""

import contextlib
import errno
import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes, aligned
from h5feed_protocol.permutation import Indices
from h5feed_server import memory
from h5feed_server.cache.files import EntryFile, FileLabel, OpenEntryFiles, initialise
from h5feed_server.catalog.identity import digest
from h5feed_server.ints import Ints, broadcast, equals, groups, pick
from h5feed_server.kernels import library
from h5feed_server.kernels.copies import CopyPlan
from h5feed_server.names import Names
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.segments import FORMAT, Segments
from h5feed_server.plan.tiers import KeptSource
from h5feed_server.store import remote
from h5feed_server.store.cache_folder import locked
from h5feed_server.store.mounts import is_in_memory
from h5feed_server.store.ranges import merged
from h5feed_server.store.versions import FileVersion
from h5feed_server.store.warmth import Warmth
from h5feed_server.usage import meter

_START, _ROW_SIZE, _CHECKSUMS = range(3)
"""A row of the index. One that begins with 0 stands for an entry that is absent."""


class DamagedEntry(Exception):
    """An entry has failed its checksums."""


class DiskEntries:
    """The files of some segments, as one worker reaches them."""

    def __init__(
        self,
        files: OpenEntryFiles,
        segments: Segments,
        grid: BlockGrid | None = None,
        temporary: str = "",
    ) -> None:
        """`grid` is that of blocks. With the path of a temporary file, all lie in that."""
        self._files, self._temporary, self._warmth = files, temporary, Warmth()
        self._segments = _as_one(segments) if temporary else segments
        self._grid = None if grid is None or equals(grid.pitch, 0) else grid

    @property
    def has_room(self) -> bool:
        return self._files.has_room(self._temporary)

    def locate(self, numbers: Indices) -> Indices:
        """Each entry's row of the index."""
        places = np.zeros((len(numbers), 3), np.int64)
        for label, which, within in self._by_file(numbers):
            with contextlib.suppress(OSError):
                file = self._files.get(label)
                rows = file.index.take(within, axis=0)
                rows[:, _START] *= file.holds(rows[:, _START], rows[:, _ROW_SIZE])
                places[which] = rows
        return places

    def pitches(self, numbers: Indices) -> Ints:
        """For each entry, the bytes from one row to the next in its band, or else 0."""
        return pick(self._grid.pitch, self._grid.array_of(numbers)) if self._grid else 0

    def sizes(self, numbers: Indices, places: Indices) -> Indices:
        sizes: Indices = places[:, _ROW_SIZE] * self._rows(numbers)
        return sizes

    def load(self, numbers: Indices, places: Indices, buffer: Bytes, offsets: Indices) -> None:
        """Copies whole entries."""
        size, pitch = places[:, _ROW_SIZE], broadcast(self.pitches(numbers), len(numbers))
        plan = CopyPlan(0 * numbers, offsets, size, [self._rows(numbers)], [pitch], [size])
        if self.copy(plan, numbers, places, buffer).any():
            raise DamagedEntry

    def read(self, numbers: Indices, places: Indices) -> dict[int, Bytes]:
        """By number, a copy of each of these entries of one row that is there and is intact."""
        numbers, places = numbers[places[:, _START] > 0], places[places[:, _START] > 0]
        sizes = places[:, _ROW_SIZE]
        starts = np.cumsum(aligned(sizes)) - aligned(sizes)
        data = np.empty(aligned(sizes).sum(), np.uint8)
        intact = ~self.copy(CopyPlan(0 * numbers, starts, sizes), numbers, places, data)
        found = np.stack([numbers, starts, starts + sizes], axis=1)[intact].tolist()
        return {number: data[start:stop] for number, start, stop in found}

    def copy(self, plan: CopyPlan, numbers: Indices, places: Indices, destination: Bytes) -> Any:
        """Each box's origin counts within its entry. Returns a mask of the boxes that were damaged.

        Their entries are forgotten, so that they are made again.
        """
        damaged, (start, size, checksums) = np.ones(len(plan), bool), places.T
        plan = msgspec.structs.replace(plan, origin=plan.origin + start)
        pitch = np.maximum(self.pitches(numbers), size)
        with self._warmth.watching():
            for label, which, within in self._by_file(numbers):
                with contextlib.suppress(OSError):
                    file = self._files.get(label)
                    columns = start[which], size[which], pitch[which], checksums[which]
                    entries = library.Checked(file.salt, within, *columns)
                    damaged[which] = self._copy(file, plan.take(which), entries, destination)
                    for number in set(within[damaged[which]].tolist()):
                        meter.now.disk_damaged += 1
                        file.enter(number, np.zeros(3, np.int64))
        return damaged

    def save(self, numbers: Indices, buffer: Bytes, offsets: Indices, sizes: Indices) -> None:
        """The numbers ascend, and the entries follow each other in the buffer."""
        banded = broadcast(self.pitches(numbers), len(numbers)) > 0
        apart = (
            np.diff(broadcast(self._segments.of(numbers), len(numbers))) | banded[1:] | banded[:-1]
        )
        try:
            for start, stop in itertools.pairwise([0, *np.flatnonzero(apart) + 1, len(numbers)]):
                [(label, _, within)] = self._by_file(numbers[start:stop])
                file, data = self._files.get(label, create=True), buffer[offsets[start] :]
                if banded[start]:
                    self._save_tile(file, int(numbers[start]), within, data[: sizes[start]])
                else:
                    _save_run(
                        file, within, data, offsets[start:stop] - offsets[start], sizes[start:stop]
                    )
        except FileNotFoundError:
            pass  # The file was damaged, and the next entry begins another.
        except OSError:
            self._files.note_failure(self._temporary)

    def _by_file(self, numbers: Indices) -> Iterator[tuple[FileLabel, Any, Indices]]:
        """For each file: which of the entries lie in it, and their numbers there."""
        segments = self._segments.of(numbers)
        alike = [slice(None)] if isinstance(segments, int) else groups([segments])
        for which in alike if len(numbers) else ():
            segment = pick(pick(segments, which), 0)
            label = _label(self._segments, segment, self._grid, self._temporary)
            yield label, which, numbers[which] - self._segments.first[segment]

    def _rows(self, numbers: Indices) -> Ints:
        if not self._grid:
            return 1
        rows = broadcast(self._grid.boxes(numbers).count[self._grid.lead], len(numbers))
        return np.where(self.pitches(numbers), rows, 1)

    def _copy(
        self, file: EntryFile, plan: CopyPlan, entries: library.Checked, destination: Bytes
    ) -> Any:
        if not self._warmth.warm:
            compact = plan.without_large_gaps()[0]
            starts, sizes = compact.origin, np.clip(compact.reach(), 0, file.size)
            if not self._grid:  # Those of bands are few, and are soon in the page cache.
                first = entries.checksums + (plan.origin - entries.start) // library.PIECE * 4
                starts = np.append(starts, np.clip(first, 0, file.size))
                sizes = np.append(
                    sizes, np.minimum(plan.reach(), file.size) // library.PIECE * 4 + 8
                )
            file.announce(*merged(starts, sizes))
        if (mapping := file.mapping(keep=self._warmth.warm)) is not None:
            return library.copy_checked(plan, mapping, destination, entries)
        damaged = np.ones(len(plan), bool)
        for which in groups([np.asarray(entries.entry)]):
            entry = library.Checked(
                entries.key, *(pick(column, int(which[0])) for column in entries[1:])
            )
            damaged[which] = _copy_mapped_alone(file, plan.take(which), entry, destination)
        return damaged

    def _save_tile(self, file: EntryFile, number: int, within: Indices, data: Bytes) -> None:
        assert self._grid
        band, numbers = self._grid.band_of(number), np.array([number])
        rows, pitch = pick(self._rows(numbers), 0), pick(self.pitches(numbers), 0)
        size = rows * pitch + 4 * rows * (pitch // library.PIECE + band.tiles)
        # The second half of the index has the places of the bands.
        slot = len(file.index) // 2 + int(within[0]) - number + band.first
        with locked(file.descriptor):
            start, complement, _ = file.index[slot].tolist()
            if not (file.refresh() and start == ~complement and file.holds(start, size)):
                start = file.take_room(size, 0)
                file.enter(slot, np.array([start, ~start, 0]))
        zero, row_size = np.zeros(1, np.int64), np.array([len(data) // rows])
        skipped = start % mmap.PAGESIZE
        mapping = memory.view(file.descriptor, skipped + rows * pitch, offset=start - skipped)
        plan = CopyPlan(zero, zero + skipped + band.offset, row_size, [rows], [row_size], [pitch])
        library.copy(plan, data, mapping)
        checksums = start + rows * pitch + 4 * rows * (band.offset // library.PIECE + band.number)
        file.write(checksums, library.checksums(data, file.salt, within, zero, rows, row_size))
        file.enter(int(within[0]), np.array([start + band.offset, row_size[0], checksums]))


class KeptPages:
    """Keeps the pages that h5py reads from one URL, as entries of that file's plain bytes."""

    def __init__(self, files: OpenEntryFiles, version: FileVersion) -> None:
        first = np.array([0, -(-version.size // remote.PAGE)])
        segment = Segments(Names.of([pages_key(version)]), first, Names.of([version.name]))
        self._entries = DiskEntries(files, segment)

    def load(self, pages: range) -> list[bytes | None]:
        numbers = np.array(pages)
        found = self._entries.read(numbers, self._entries.locate(numbers))
        return [found[page].tobytes() if page in found else None for page in pages]

    def save(self, pages: list[int], data: list[bytes | bytearray]) -> None:
        sizes, joined = np.array(list(map(len, data))), np.frombuffer(b"".join(data), np.uint8)
        if self._entries.has_room:
            self._entries.save(np.array(pages), joined, np.cumsum(sizes) - sizes, sizes)


class TemporaryEntries:
    """A nameless file for all blocks of one source. It goes with the server, however that ends.

    All its room is taken at once, so a job cannot run out of it later.
    """

    def __init__(self, kept: KeptSource, size: int) -> None:
        """Raises OSError where no temporary folder on a disk has the room."""
        for folder in tempfile.gettempdir(), "/var/tmp":
            with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
                status = os.fstatvfs(file.fileno())
                # A tmpfs would take the memory that the budget is there to bound.
                if size <= status.f_bavail * status.f_frsize * 4 // 5 and not is_in_memory(folder):
                    initialise(file.fileno(), _label(_as_one(kept.segments), 0, kept.blocks), size)
                    weakref.finalize(self, os.close, descriptor := os.dup(file.fileno()))
                    self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
                    return
        raise OSError(errno.ENOSPC, "no temporary folder has the room")


def pages_key(version: FileVersion) -> str:
    return digest([FORMAT, "pages", remote.PAGE, version.key])


def _copy_mapped_alone(
    file: EntryFile, plan: CopyPlan, entry: library.Checked, destination: Bytes
) -> Any:
    """Under `ulimit -v` a large file cannot be mapped, but one entry and its checksums can."""
    low = int(entry.start - entry.start % mmap.PAGESIZE)
    rows = (int((plan.origin + plan.reach()).max()) - entry.start) // entry.pitch + 1
    high = int(entry.checksums + 4 * rows * -(-entry.row_size // library.PIECE))
    mapping = memory.view(file.descriptor, max(min(high, file.size) - low, 1), False, low)
    plan.origin = plan.origin - low
    entry = entry._replace(start=entry.start - low, checksums=entry.checksums - low)
    return library.copy_checked(plan, mapping, destination, entry)


def _save_run(
    file: EntryFile, within: Indices, data: Bytes, offsets: Indices, sizes: Indices
) -> None:
    """Writes entries of one row together, and then all their checksums."""
    data = data[: offsets[-1] + sizes[-1]]
    checksums = library.checksums(data, file.salt, within, offsets, 1, sizes)
    with locked(file.descriptor):
        start = file.take_room(
            len(data) + checksums.nbytes, len(data) * len(file.index) // len(within)
        )
    file.write(start, data, checksums)
    counts = -(-sizes // library.PIECE) * 4
    rows = np.stack(
        [start + offsets, sizes, start + len(data) + np.cumsum(counts) - counts], axis=1
    )
    new = ~_are_saved(file, within)
    for number, row in zip(within[new].tolist(), rows[new], strict=True):
        file.enter(number, row)
    if not new.all():
        # Servers share no claims, so two that run in step make the same entries. One copy stays.
        changes = np.flatnonzero(np.diff(new, prepend=True, append=True))
        for low, high in np.append(offsets, len(data))[changes].reshape(-1, 2).tolist():
            memory.discard(file.descriptor, start + low, high - low)


def _are_saved(file: EntryFile, numbers: Indices) -> NDArray[np.bool_]:
    rows = file.index.take(numbers, axis=0)
    if rows[:, _START].any():
        file.refresh()
    saved: NDArray[np.bool_] = file.holds(rows[:, _START], rows[:, _ROW_SIZE])
    return saved


def _label(segments: Segments, segment: int, grid: BlockGrid | None, path: str = "") -> FileLabel:
    first, stop = segments.first[segment : segment + 2].tolist()
    rows = stop - first
    if grid and not equals(grid.pitch, 0):
        arrays = slice(*grid.first.searchsorted([first, stop]))
        rows *= 1 + bool(np.any(pick(grid.pitch, arrays)))
    return FileLabel(segments.key(segment), rows, segments.names[segment], path)


def _as_one(segments: Segments) -> Segments:
    key = Names.of([digest([segments.digests.data])])
    return Segments(key, segments.first[[0, -1]], segments.names)
