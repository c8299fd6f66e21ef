"""The dispatcher's table of the records in the arena.

A record's size is known only once it is made. So a task that lacks some is granted a generous
*extent* of the arena, fills it from the start, and the rest is taken back. An extent is pinned and
evicted as a whole.

A record never evicts one of a dataset that is in use. Where they do not all fit, the table keeps
those that it has, and the others are made each time.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.arena import RangeAllocator
from h5feed_server.blocks.table import IDLE_AFTER, BlockSet, BlockTable
from h5feed_server.ints import collapse, distinct
from h5feed_server.plan.records import RecordKeys
from h5feed_server.plan.segments import BlockIds

_ROOM_FOR_RECORDS = 7 / 8
"""A fraction of the budget. With the rest, slots come and go without evicting any."""
_LEAST_EVICTION = 1 / 64
_RETRY_AFTER = 1.0
"""Seconds. Looking for room takes a pass over the table, so one that fails is seldom repeated."""
_UNKNOWN_SIZE = 1 << 20
_ROOMY = 4 << 20


class RecordPlaces(msgspec.Struct, frozen=True):
    """Tells a task where its samples' records lie, and where to put those that it makes."""

    addresses: Indices | None = None
    """For each sample, or each of its frames. It is negative where the record is absent."""
    start: int = 0
    size: int = 0


class RecordsMade(msgspec.Struct):
    """A task's answer to `RecordPlaces`."""

    numbers: list[int] = []
    """The records that lie in its extent."""
    addresses: list[int] = []
    used: int = 0
    """The bytes of the extent that they take."""
    count: int = 0
    """This and the next two also count those that found no room."""
    total: int = 0
    largest: int = 0


@dataclass(eq=False, slots=True)
class _RecordRange:
    """The ids of one segment's records, and the number of datasets that have them."""

    ids: slice
    users: int = 0


@dataclass(eq=False, slots=True)
class RecordSet:
    """One dataset's records in the table, and what is known of their sizes."""

    keys: Sequence[str]
    ids: BlockIds
    largest: int
    seen: int
    seen_bytes: int
    readers: int = 0
    used_at: float = -math.inf

    @property
    def mean(self) -> int:
        return self.seen_bytes // self.seen if self.seen else _UNKNOWN_SIZE

    @property
    def expected_bytes(self) -> int:
        return self.mean * int(self.ids.first_block[-1])


@dataclass(eq=False, slots=True)
class RecordClaim:
    """What one task holds: pins on the records that are there, and the right to make the rest."""

    records: RecordSet
    places: RecordPlaces
    pinned: Indices
    """The numbers of extents."""
    complete: bool
    making: Indices
    """The ids that no other task may make meanwhile."""
    extent: int = 0


class RecordTable:
    """Only the dispatcher changes it. It shares the arena and the budget with a `BlockTable`."""

    def __init__(self, budget: int, blocks: BlockTable, clock: Callable[[], float]) -> None:
        self.bytes = 0
        self._budget, self._blocks, self._arena, self._clock = budget, blocks, blocks.arena, clock
        blocks.evict_records = self._evict
        self._extent_of = np.zeros(0, np.int64)
        """By id: a record's extent, negated while the record is being made, or else 0."""
        self._addresses = np.zeros(0, np.int64)
        self._extents = np.zeros((3, 1), np.int64)
        """By number, from 1 on: each one's start, size and pins."""
        self._members: dict[int, Indices] = {}
        """For each extent that no task is filling, the ids that were put in it. Oldest first."""
        self._free_ids, self._free_extents = RangeAllocator(1 << 62), list[int]()
        self._ranges: dict[str, _RecordRange] = {}
        self._datasets: dict[int, RecordSet] = {}
        self._no_room_at = self._nothing_idle_at = -math.inf

    # Datasets.

    def add_dataset(self, number: int, records: RecordKeys, keys: Sequence[str], size: int) -> None:
        """Records that another dataset has already are shared. `size` is the first one's, or 0."""
        edges, firsts = records.first_of_segment, []
        self._free_ids.rewind()
        for key, count in zip(keys, np.diff(edges).tolist(), strict=True):
            if key not in self._ranges:
                first = self._free_ids.take(count) or 0
                self._ranges[key] = _RecordRange(slice(first, first + count))
            self._ranges[key].users += 1
            firsts.append(self._ranges[key].ids.start)
        length = max(self._ranges[key].ids.stop for key in keys)
        self._extent_of = _grown(self._extent_of, length)
        self._addresses = _grown(self._addresses, length)
        ids = BlockIds(edges, collapse(np.array(firsts) - edges[:-1]))
        self._datasets[number] = RecordSet(keys, ids, size, bool(size), size)

    def remove_dataset(self, number: int) -> None:
        """No client and no task may be left that reads it."""
        if not (records := self._datasets.pop(number, None)):
            return
        for key in records.keys:
            self._ranges[key].users -= 1
            if not self._ranges[key].users:
                own = self._ranges.pop(key).ids
                self._extent_of[own.start + np.flatnonzero(self._extent_of[own])] = 0
                self._free_ids.give_back(own.start, own.stop - own.start)
        for extent in self._unpinned_without(self._datasets.values()):
            self._free(extent)
        self._no_room_at = -math.inf

    def add_reader(self, dataset: int) -> RecordSet | None:
        """None for a dataset without records."""
        if records := self._datasets.get(dataset):
            records.readers, records.used_at = records.readers + 1, self._clock()
        return records

    def remove_reader(self, records: RecordSet | None) -> None:
        if records:
            records.readers -= 1
            self._no_room_at = self._nothing_idle_at = -math.inf

    # Tasks.

    def has_all(self, records: RecordSet, numbers: Indices) -> bool:
        return bool(self._extent_of[records.ids.of(numbers)].min() > 0)

    def awaited_extent(self, records: RecordSet, numbers: Indices) -> int:
        """An extent in which a task is making one of these records, or else 0."""
        return max(-int(self._extent_of[records.ids.of(numbers)].min()), 0)

    def claim(
        self, records: RecordSet, numbers: Indices, inputs: Iterable[BlockSet], reserved: int
    ) -> RecordClaim:
        """None of these may be awaited. `reserved` bytes are left to the blocks of the `inputs`."""
        ids, records.used_at = records.ids.of(numbers), self._clock()
        there = (extents := self._extent_of[ids]) > 0
        pinned, absent = distinct(extents[there]), distinct(ids[~there])
        self._pin(pinned, 1)
        addresses = np.where(there, self._addresses[ids], -1)
        granted = self._grant(records, len(absent), inputs, reserved) if len(absent) else None
        if not granted:
            return RecordClaim(records, RecordPlaces(addresses), pinned, not len(absent), ids[:0])
        extent = self._new_extent(*granted)
        self._extent_of[absent] = -extent
        return RecordClaim(
            records, RecordPlaces(addresses, *granted), pinned, False, absent, extent
        )

    def release(self, claim: RecordClaim, made: RecordsMade | None) -> None:
        """For when the task has ended, or its worker has been reaped."""
        records, made, extent = claim.records, made or RecordsMade(), claim.extent
        self._pin(claim.pinned, -1)
        records.largest = max(records.largest, made.largest)
        records.seen += made.count
        records.seen_bytes += made.total
        if not extent:
            return
        start, size, used = claim.places.start, claim.places.size, _in_pages(made.used)
        self._extent_of[claim.making] = 0
        self._pin(np.array([extent]), -1)
        self._arena.put_back(start + used, size - used)
        self.bytes -= size - used
        self._extents[1, extent] = used
        if made.numbers:
            self._members[extent] = ids = records.ids.of(np.array(made.numbers))
            self._extent_of[ids], self._addresses[ids] = extent, made.addresses
        else:
            self._free_extents.append(extent)

    def _pin(self, extents: Indices, change: int) -> None:
        _, sizes, pins = self._extents
        before = pins[extents]
        pins[extents] = after = before + change
        self._blocks.pinned_bytes += change * int(sizes[extents][before * after == 0].sum())

    def _new_extent(self, start: int, size: int) -> int:
        """It is pinned."""
        if not self._free_extents:
            known = self._extents.shape[1]
            self._extents = np.pad(self._extents, [(0, 0), (0, known)])
            self._free_extents += range(known, 2 * known)
        extent = self._free_extents.pop()
        self._extents[:, extent] = start, size, 0
        self.bytes += size
        self._pin(np.array([extent]), 1)
        return extent

    # Room.

    def _grant(
        self, records: RecordSet, count: int, inputs: Iterable[BlockSet], reserved: int
    ) -> tuple[int, int] | None:
        """The start and size of a range for so many records, or for as many as there is room."""
        blocks, now = self._blocks, self._clock()
        limit, expected = int(_ROOM_FOR_RECORDS * self._budget) - reserved, count * records.mean
        safe = _in_pages(2 * (expected + records.largest))

        def room() -> int:
            free = min(blocks.capacity - self._arena.used, blocks.room, limit - self.bytes)
            return free - free % mmap.PAGESIZE

        searches = now - self._no_room_at > _RETRY_AFTER
        if room() < safe and searches:
            self._evict(safe - room(), urgent=False)
            if limit - self.bytes >= records.mean:
                blocks.make_way(self._arena.used + safe - blocks.capacity, inputs)
            if room() < safe:
                self._no_room_at = now
        if (free := room()) < records.mean:
            return None
        # The other tasks that are under way need their extents too.
        likely = _in_pages(expected + records.largest)
        most = min(max(4 * safe, _ROOMY), max(_in_pages(free // 8), likely), free)
        for least in (safe, likely, _in_pages(max(records.largest, records.mean))):
            if granted := self._arena.take_between(min(least, most), most, blocks.capacity):
                return granted
        return None

    def _evict(self, shortfall: int, urgent: bool) -> None:
        """Frees at least so many bytes if it can: of idle datasets, and if urgent of any."""
        if shortfall <= 0 or not self._members:
            return
        now, victims = self._clock(), []
        if now - self._nothing_idle_at > _RETRY_AFTER:
            sets = self._datasets.values()
            in_use = [one for one in sets if one.readers and now - one.used_at <= IDLE_AFTER]
            victims = self._unpinned_without(in_use) if len(in_use) < len(sets) else []
            if not victims:
                self._nothing_idle_at = now
        if urgent:
            victims += self._unpinned_without([])
        goal = self.bytes - max(shortfall, int(_LEAST_EVICTION * self._budget))
        for extent in dict.fromkeys(victims):
            if self.bytes <= goal:
                return
            self._free(extent)

    def _unpinned_without(self, sets: Iterable[RecordSet]) -> list[int]:
        """The extents that no task holds, and that have no record of these datasets."""
        wanted = self._extents[2] > 0
        for key in {key for records in sets for key in records.keys}:
            wanted[np.abs(self._extent_of[self._ranges[key].ids])] = True
        spared = wanted.tolist()
        return [extent for extent in self._members if not spared[extent]]

    def _free(self, extent: int) -> None:
        ids, (start, size, _) = self._members.pop(extent), self._extents[:, extent].tolist()
        # The ids of a segment that is gone may belong to another by now.
        self._extent_of[ids[self._extent_of[ids] == extent]] = 0
        self._arena.put_back(start, size)
        self.bytes -= size
        self._free_extents.append(extent)


def _in_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _grown(values: Indices, length: int) -> Indices:
    if length <= len(values):
        return values
    grown = np.zeros(max(length, 2 * len(values)), np.int64)
    written = np.flatnonzero(values)  # Pages of zeros take no memory.
    grown[written] = values[written]
    return grown
