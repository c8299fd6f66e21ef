"""The dispatcher's part of the cache: it grants extents of the arena to workers, and evicts them.

An *extent* is a range that one worker fills with entries. The dispatcher knows nothing of those, so
its work does not grow with their number. An evicted extent is freed once no task has it pinned.

Under a shuffle, evicting by recency would throw out just what comes next. So entries that are cheap
to do without evict only those of idle datasets, and a cache that is too small keeps what it has.
Essential ones, and slots, evict whatever is not leased.
"""

import enum
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from h5feed_server.cache.arena import Arena, in_pages
from h5feed_server.cache.ids import IdRange
from h5feed_server.kernels.library import SharedTable

IDLE_AFTER = 30.0
"""Seconds without a task, after which a dataset's entries make way for any others."""
_LARGEST, _EXTENTS_OF_A_WORKER = 32 << 20, 16
_ROOM_FOR_CHEAP = 7 / 8
"""A fraction of the budget. With the rest, slots come and go without evicting anything."""
_LEAST_EVICTION = 1 / 64
"""A fraction of the budget. Choosing victims takes a sort, so it is done in bulk."""
_IN_USE_FOR = 1.0
"""Of the extents that were used within so many seconds, those of the earliest window go first."""
_DRAINS_WITHIN = 1.0
"""Seconds after which an evicted extent that is still pinned is no longer waited for."""
_SLOT, _SLOTS_AT_A_TIME, _SHRINKS_AFTER = 16, 1 << 18, 10.0


class RoomWanted(NamedTuple):
    """A worker's request for an extent, in bytes."""

    essential: bool
    least: int
    """What its next entry takes."""
    wanted: int


class Grant(NamedTuple):
    """An extent for a worker to fill."""

    reference: int
    size: int
    fresh: bool
    """Whether it has no memory yet."""


class Urgency(enum.IntEnum):
    """What a request for memory may evict."""

    IDLE = 0
    UNLEASED = 1
    ANY = 2


@dataclass(eq=False, slots=True)
class CachedDataset:
    """What the cache knows of one version of a dataset."""

    ranges: set[IdRange]
    readers: int = 0
    active_at: float = 0.0
    owners: dict[int | None, "_Owner"] = field(default_factory=dict)
    """By a shuffle window's number, by 0 for other essential entries, and by None for cheap."""


@dataclass(eq=False, slots=True)
class _Owner:
    """The extents that were granted for one purpose."""

    size: int = 0
    extents: dict[int, int] = field(default_factory=dict)
    """Their sizes, by their numbers."""


_Candidate = tuple[Urgency, tuple[float, ...], int, _Owner]
"""What it takes to evict an extent, how recent that is, its number and its owner."""


class Extents:
    """All extents, and what they take of the budget."""

    def __init__(self, budget: int, workers: int, seats: int, clock: Callable[[], float]) -> None:
        self.arena = Arena(budget, seats)
        self.capacity = budget
        """What the slots leave of the budget."""
        self.reserved = 0
        """What the leased shuffle windows may take of that."""
        self.leased: set[int] = set()
        """The numbers of those windows."""
        self.datasets: dict[int, CachedDataset] = {}
        self.freed = 0
        """The number of extents that have been freed."""
        self._budget, self._workers, self._clock = budget, workers, clock
        self._table, self._shared = self.arena.table, self.arena.table.extents
        self._generations: list[int] = []
        self._free_numbers: list[int] = []
        self._draining: dict[int, float] = {}
        """The evicted extents that are still pinned, and since when."""
        self._tables = _Owner()
        """The table's extent, behind that of the previous table while its slots are moved."""
        self._moved = self._slots = 0
        self._resized_at = -_SHRINKS_AFTER
        for seat in range(seats):
            self._table.end_task(seat)

    @property
    def room(self) -> int:
        """The bytes that can still be given to slots or to leases."""
        return self.capacity - self.reserved - self._tables.size

    def remove_dataset(self, number: int) -> None:
        """No task may be left that reads it. Its entries go to a dataset that may need them."""
        gone, others = self.datasets.pop(number), reversed(self.datasets.values())
        heir = next((other for other in others if not gone.ranges.isdisjoint(other.ranges)), None)
        for key, owner in gone.owners.items():
            if heir:
                joined = heir.owners.setdefault(key and 0, _Owner())
                joined.size, joined.extents = (
                    joined.size + owner.size,
                    joined.extents | owner.extents,
                )
            else:
                self._evict((owner, extent) for extent in list(owner.extents))
        if not any(dataset.owners for dataset in self.datasets.values()) and self._slots:
            self._resize_table(0)
        self.arena.trim(0)

    def grant(
        self, number: int, window: int, request: RoomWanted, expected: int, windows: int
    ) -> Grant | None:
        """`expected` is what all such entries may come to. Cheap ones leave room for `windows`."""
        dataset, least = self.datasets[number], in_pages(request.least)
        owner = dataset.owners.setdefault(window if request.essential else None, _Owner())
        if window and request.essential:  # Each request is a round trip, which spare room can save.
            expected += min(max(self.room, 0), 3 * expected)
        share = max(min(expected, self._budget), owner.size) // _EXTENTS_OF_A_WORKER
        share = min(share // self._workers, _LARGEST)
        size = max(min(request.wanted, _LARGEST), least)
        if share >= 4 * least:  # Sizes that repeat leave no gaps that are of no use.
            share = 1 << share.bit_length() - 1
            size = -(-size // share) * share
        size = in_pages(size)
        urgency, most = Urgency(request.essential), self.capacity
        if not request.essential:
            allowed = int(_ROOM_FOR_CHEAP * self._budget) - max(windows, self.reserved)
            idle = self._candidates(urgency, dataset, only_cheap=True)
            self._evict_for(self._cheap_bytes() + size - allowed, idle, urgency)
            most = allowed - self._cheap_bytes()
        size = min(size, most)
        if size >= least:
            # What is evicted now may be pinned for a moment, so the next requests are provided for.
            reserve = min(size * self._workers, self._budget // 16) * request.essential
            self.make_room(size + reserve, urgency, dataset)
        size = min(size, self.capacity - self.arena.used)
        return (
            self._new_extent(owner, least, size - size % mmap.PAGESIZE) if size >= least else None
        )

    def make_room(self, size: int, urgency: Urgency, asking: CachedDataset | None = None) -> bool:
        """Evicts what is needed. Returns whether so many bytes are free already."""
        self.drain()
        recent = self._clock() - _DRAINS_WITHIN
        draining = [extent for extent, since in self._draining.items() if since > recent]
        coming = int(self._shared["size"][draining].sum()) if draining else 0
        shortfall = self.arena.used - coming + size - self.capacity
        self._evict_for(shortfall, self._candidates(urgency, asking), urgency)
        return self.arena.used + size <= self.capacity

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self.arena.trim(capacity)

    @property
    def is_draining(self) -> bool:
        return bool(self._draining)

    def drain(self) -> None:
        """Frees the evicted extents that tasks have let go of."""
        for extent in [extent for extent in self._draining if not self._table.retire(extent)]:
            self.freed += 1
            del self._draining[extent]
            self.arena.free(*self._shared[extent].item()[3:])
            if self._generations[extent] < SharedTable.LAST_GENERATION:
                self._free_numbers.append(extent)

    def grow_table(self, entries: int) -> bool:
        """For a worker that has found no slot for so many entries. Returns whether it now may."""
        if self._table.filled + entries < self._slots * 5 // 8:
            return True  # Another worker has asked first.
        # Ids stay behind their entries, so a table may be full of what has gone.
        hasty = self._clock() - self._resized_at < 1
        return self._resize_table(max(self._slots_for(entries), 2 * self._slots * hasty))

    def tick(self) -> None:
        self._move_slots(_SLOTS_AT_A_TIME)
        self.drain()
        settled = self._clock() - self._resized_at > _SHRINKS_AFTER
        if settled and self._slots > 4 * (enough := self._slots_for(0)):
            self._resize_table(enough)
        for dataset in self.datasets.values():
            dataset.owners = {key: owner for key, owner in dataset.owners.items() if owner.extents}

    def _slots_for(self, entries: int) -> int:
        shared = self._shared[: len(self._generations)]
        live = int(shared["entries"][shared["generation"] > 0].sum())
        return max(3 * (live + entries), min(self._budget >> 12, 1 << 14), 1)

    def _resize_table(self, slots: int) -> bool:
        self._move_slots(self._tables.size)
        size, grant = in_pages(slots * _SLOT), None
        self._resized_at = self._clock()
        if size and self.make_room(size, Urgency.UNLEASED):
            grant = self._new_extent(self._tables, size, size, zeros=True)
        if size and not grant:
            return False
        self._table.replace(grant.reference if grant else 0)
        self._moved, self._slots = 0, size // _SLOT
        self._move_slots(_SLOTS_AT_A_TIME)
        return True

    def _move_slots(self, count: int) -> None:
        """Goes on with moving the previous table, if there is one, and evicts it at the end."""
        if len(self._tables.extents) > bool(self._slots):
            extent, size = next(iter(self._tables.extents.items()))
            self._table.move_slots(self._moved, self._moved + count)
            self._moved += count
            if self._moved * _SLOT >= size:
                self._table.drop_previous()
                self._evict([(self._tables, extent)])

    def _new_extent(
        self, owner: _Owner, least: int, size: int, zeros: bool = False
    ) -> Grant | None:
        if not self._free_numbers:
            if len(self._generations) == SharedTable.EXTENTS:
                return None
            self._free_numbers.append(len(self._generations))
            self._generations.append(0)
        spare = None if zeros else self.arena.reuse(max(least, size // 8), size)
        if not (taken := spare or self.arena.take(size, self.capacity)):
            return None
        start, size = taken
        extent = self._free_numbers.pop()
        self._generations[extent] += 1
        self._shared[extent] = self._generations[extent], 0, self._clock() * 1e6, start, size
        owner.size, owner.extents[extent] = owner.size + size, size
        return Grant(SharedTable.reference(extent, self._generations[extent]), size, not spare)

    def _cheap_bytes(self) -> int:
        owners = (dataset.owners.get(None) for dataset in self.datasets.values())
        return sum(owner.size for owner in owners if owner)

    def _evict_for(self, size: int, candidates: Iterable[_Candidate], urgency: Urgency) -> None:
        """Evicts at least so many bytes if it can. The candidates are drawn only if need be."""
        victims, bulk = [], max(size, int(_LEAST_EVICTION * self._budget))
        for rank, _, extent, owner in sorted(candidates) if size > 0 else ():
            if rank > urgency or (size if rank is Urgency.ANY else bulk) <= 0:
                break
            victims.append((owner, extent))
            size, bulk = size - owner.extents[extent], bulk - owner.extents[extent]
        self._evict(victims)

    def _candidates(
        self, urgency: Urgency, asking: CachedDataset | None, only_cheap: bool = False
    ) -> Iterator[_Candidate]:
        now, used_at = self._clock(), self._shared["used"][: len(self._generations)] / 1e6
        for dataset in self.datasets.values():
            idle = not dataset.readers or now - dataset.active_at > IDLE_AFTER
            # Another dataset may be using an idle one's entries.
            idle_since = max(dataset.active_at, now - IDLE_AFTER) if idle else -math.inf
            for key, owner in dataset.owners.items():
                rank = Urgency.ANY if key in self.leased else Urgency.UNLEASED
                # Once records have been made of them, blocks only take the room of more records.
                if (
                    dataset is asking
                    and key is not None
                    and (rank, urgency) == (Urgency.UNLEASED, Urgency.IDLE)
                ):
                    rank = Urgency.IDLE
                if (idle or rank <= urgency) and (key is None or not only_cheap):
                    for extent in owner.extents:
                        unused = rank is Urgency.UNLEASED and used_at[extent] <= idle_since
                        # Later windows keep using an old one's extents, for a few shared blocks.
                        age = min(used_at[extent], now - _IN_USE_FOR), key or math.inf
                        yield (
                            Urgency.IDLE if unused else rank,
                            (*age, used_at[extent]),
                            extent,
                            owner,
                        )

    def _evict(self, victims: Iterable[tuple[_Owner, int]]) -> None:
        for owner, extent in victims:
            owner.size -= owner.extents.pop(extent)
            self._draining[extent] = self._clock()
        self.drain()
