"""The dispatcher's table of all blocks: their states, their pins and their part of the budget.

A pinned block is never evicted, and counts against the budget even before it has been produced.
Shuffle windows, batches and the tasks that write blocks all pin in the same way.

Under a shuffle, evicting by recency would throw out just what comes next. So only an essential
block evicts blocks that are in use. For any other, the cache keeps what it has.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.arena import ArenaAllocator, RangeAllocator
from h5feed_server.ints import collapse
from h5feed_server.plan.segments import BlockIds
from h5feed_server.plan.tiers import KeptSource, Tier

ABSENT, PRODUCING, READY, FAILED = range(4)

IDLE_AFTER = 30.0
"""Seconds without a read, after which a source's blocks make way for any others."""

_FIRST_PENALTY, _LONGEST_PENALTY = 0.5, 30.0
_SIZED_AT_ONCE = 1 << 18
_LEAST_EVICTION = 1 / 64
"""A fraction of the budget. Choosing victims takes a pass over the table, so it is done in bulk."""
_WHOLE_PIN_RESTS = 2.0
"""Seconds. A pin on a whole source ends after so long unused, or waits so long after a shortage."""


class Pin:
    """Keeps some blocks from eviction until each of its users has released it."""

    __slots__ = ("_ids", "_table", "_users")

    def __init__(self, table: BlockTable, ids: Indices) -> None:
        self._table, self._ids, self._users = table, ids, 1
        table._pin(ids)

    def share(self) -> Pin:
        """Adds a user, at a cost that does not depend on the number of blocks."""
        self._users += 1
        return self

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._table._unpin(self._ids)


@dataclass(slots=True)
class _Segment:
    """The ids of one file's blocks, and the number of sources that have them."""

    first: int
    count: int
    users: int = 0


class BlockSet:
    """One source's blocks in the table, by the source's own numbers for them."""

    def __init__(
        self, table: BlockTable, kept: KeptSource, ids: BlockIds, keys: list[object]
    ) -> None:
        self.kept, self.ids, self.keys = kept, ids, keys
        self.whole: Pin | None = None
        """A pin on all blocks, while all are ready. A batch then need not say which it reads."""
        self.readers = 0
        self.used_at = -np.inf
        self.drained = True
        """Whether it is known to have no block that could be evicted."""
        self.unready = 0
        """A block that was not ready when the table last looked."""
        self._table, self._sized = table, kept.tier is Tier.DISK
        if not self._sized and len(kept.blocks) <= _SIZED_AT_ONCE:
            self._ids_with_sizes(np.arange(len(kept.blocks)))
            self._sized = True

    def state(self, blocks: Indices) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
        return self._table.state[self.ids.of(blocks)]

    def sizes(self, blocks: Indices) -> Indices:
        """The memory that each takes, which on disk is none."""
        return self._table.sizes[self._ids_with_sizes(blocks)]

    def unpinned_bytes(self, blocks: Indices) -> int:
        ids = self._ids_with_sizes(blocks)
        return int(self._table.sizes[ids][self._table.pins[ids] == 0].sum())

    def pin(self, blocks: Indices) -> Pin:
        """The blocks must be distinct."""
        return Pin(self._table, self._ids_with_sizes(blocks))

    def all_ids(self) -> Indices:
        return self.ids.of(np.arange(len(self.kept.blocks)))

    def _ids_with_sizes(self, blocks: Indices) -> Indices:
        """Of a huge source, only the blocks that are asked about take memory in the table."""
        ids = self.ids.of(blocks)
        if not (self._sized or self._table.sizes[ids].all()):
            self._table.sizes[ids] = self.kept.blocks.sizes(blocks)
        return ids


class BlockTable:
    """Only the dispatcher changes it, so no process holds a lock that it could die with."""

    def __init__(
        self, budget: int, clock: Callable[[], float], discard: Callable[[int, int], None]
    ) -> None:
        self.capacity = budget
        """What the slots leave of the budget."""
        self.arena = ArenaAllocator(budget, discard)
        self.pinned_bytes = 0
        self.evict_records: Callable[[int, bool], None] = lambda size, urgent: None
        """Asked for the bytes that evicting blocks has not freed. Unless urgent, of idle data."""
        self.state = np.zeros(0, np.uint8)
        self.pins = np.zeros(0, np.int32)
        self.sizes = np.zeros(0, np.int64)
        self.addresses = np.zeros(0, np.int64)
        self._used = np.zeros(0)
        self._clock, self._least_eviction = clock, int(budget * _LEAST_EVICTION)
        self._free_ids = RangeAllocator(1 << 62)
        self._segments: dict[object, _Segment] = {}
        self._datasets: dict[int, dict[int, BlockSet]] = {}
        self._failed: list[Indices] = []
        self._failed_at, self._penalty, self._short_at = -np.inf, 0.0, -np.inf

    # Datasets.

    def add_dataset(self, number: int, kept: Mapping[int, KeptSource]) -> dict[int, BlockSet]:
        """By source. Blocks that another dataset has already are shared with it."""
        if number not in self._datasets:
            self._free_ids.rewind()
            self._datasets[number] = {source: self._add_source(kept[source]) for source in kept}
        return self._datasets[number]

    def remove_dataset(self, number: int) -> None:
        """No client and no task may be left that reads it."""
        for blocks in self._datasets.pop(number, {}).values():
            self._release_whole(blocks)
            for key in blocks.keys:
                segment = self._segments[key]
                segment.users -= 1
                if not segment.users:
                    own = slice(segment.first, segment.first + segment.count)
                    self._vacate(segment.first + np.flatnonzero(self.state[own] == READY))
                    self.state[own] = self.sizes[own] = 0
                    self._free_ids.give_back(segment.first, segment.count)
                    del self._segments[key]
        self.arena.trim(0)

    def add_reader(self, blocks: BlockSet) -> None:
        blocks.readers, blocks.used_at = blocks.readers + 1, self._clock()
        self.pin_whole(blocks)

    def remove_reader(self, blocks: BlockSet) -> None:
        blocks.readers -= 1
        if not blocks.readers:
            self._release_whole(blocks)

    # The budget.

    @property
    def room(self) -> int:
        """The bytes that can still be pinned."""
        return self.capacity - self.pinned_bytes

    def resize(self, capacity: int) -> None:
        """The caller has made sure that there is `room`."""
        self.capacity = capacity
        self._evict(self.arena.used - capacity, self._unpinned)
        self.evict_records(self.arena.used - capacity, True)
        self.arena.trim(capacity)

    def make_way(self, size: int, inputs: Iterable[BlockSet]) -> None:
        """Frees bytes for records: of idle sources, and of those that the records are made from."""

        def candidates() -> Indices:
            own = [np.intersect1d(self._unpinned(), one.all_ids()) for one in inputs]
            return np.unique(np.concatenate([self._idle(), *own]))

        self._evict(size, candidates)

    def release_whole_pins(self) -> None:
        """For when memory is short. Batches then pin only the blocks that they need."""
        self._short_at = self._clock()
        for blocks in self._sets():
            self._release_whole(blocks)

    # Producing.

    def admit(self, blocks: BlockSet, wanted: Indices) -> tuple[Indices, Indices]:
        """Marks as many of these absent blocks as find room. Gives them and their addresses."""
        sizes, ids = blocks.sizes(wanted), blocks.ids.of(wanted)
        pinned = self.pins[ids] > 0
        fitting = pinned | (np.cumsum(sizes * ~pinned) <= max(self.room, 0))
        wanted, ids, sizes = wanted[fitting], ids[fitting], sizes[fitting]
        if blocks.kept.tier is Tier.MEMORY:
            shortfall = self.arena.used + int(sizes.sum()) - self.capacity
            self._evict(shortfall, self._unpinned if blocks.kept.essential else self._idle)
            shortfall = self.arena.used + int(sizes.sum()) - self.capacity
            self.evict_records(shortfall, blocks.kept.essential)
            count = 0
            for size in sizes[self.arena.used + np.cumsum(sizes) <= self.capacity].tolist():
                if (address := self.arena.take(size, self.capacity)) is None:
                    break
                self.addresses[ids[count]] = address
                count += 1
            wanted, ids = wanted[:count], ids[:count]
        self.state[ids], blocks.drained = PRODUCING, False
        return wanted, self.addresses[ids]

    def produced(self, blocks: BlockSet, numbers: Indices, intact: bool) -> None:
        ids, now = blocks.ids.of(numbers), self._clock()
        self.state[ids] = READY
        if intact:
            return
        self._vacate(ids)
        self.state[ids] = FAILED
        if not self._failed:
            again = now - self._failed_at < 2 * _LONGEST_PENALTY
            self._penalty = min(2 * self._penalty, _LONGEST_PENALTY) if again else _FIRST_PENALTY
            self._failed_at = now
        self._failed.append(ids)

    def forget_on_disk(self, blocks: BlockSet) -> None:
        """Has every block of a source looked for again, after some were lost from `cache_dir`."""
        for other in self._sets():
            if other.kept.tier is Tier.DISK:
                self._release_whole(other)
        ids = blocks.all_ids()
        self.state[ids[self.state[ids] == READY]] = ABSENT

    def tick(self) -> None:
        now = self._clock()
        if self._failed and now - self._failed_at >= self._penalty:
            # Failed blocks get another chance, ever more rarely, since the fault may have passed.
            ids, self._failed = np.concatenate(self._failed), []
            self.state[ids[self.state[ids] == FAILED]] = ABSENT
        for blocks in self._sets():
            if now - blocks.used_at > _WHOLE_PIN_RESTS:
                self._release_whole(blocks)
            else:
                self.pin_whole(blocks)

    def pin_whole(self, blocks: BlockSet) -> None:
        """Does nothing unless all of the blocks are ready, and memory has not been short."""
        if blocks.whole or not blocks.readers or self._clock() - self._short_at < _WHOLE_PIN_RESTS:
            return
        if not len(blocks.kept.blocks) or blocks.state(np.array([blocks.unready]))[0] != READY:
            return
        numbers = np.arange(len(blocks.kept.blocks))
        blocks.unready = int(np.argmin(ready := blocks.state(numbers) == READY))
        if ready.all() and blocks.unpinned_bytes(numbers) <= self.room:
            blocks.whole = blocks.pin(numbers)

    def _add_source(self, kept: KeptSource) -> BlockSet:
        edges = kept.segments.first_block.tolist()
        keys: list[object] = []
        firsts, repeats = [], Counter[str]()
        for number in range(len(kept.segments)):
            # A file that is listed twice gets its blocks twice, so that a source's ids differ.
            repeats[name := kept.segments.key(number)] += 1
            keys.append(key := (name, kept.tier, repeats[name]))
            if key not in self._segments:
                count = edges[number + 1] - edges[number]
                self._segments[key] = _Segment(self._free_ids.take(count) or 0, count)
                self._grow(self._segments[key].first + count)
            self._segments[key].users += 1
            firsts.append(self._segments[key].first)
        shift = collapse(np.array(firsts) - kept.segments.first_block[:-1])
        return BlockSet(self, kept, BlockIds(kept.segments.first_block, shift), keys)

    def _grow(self, length: int) -> None:
        if length > len(self.state):
            for name in ("state", "pins", "sizes", "addresses", "_used"):
                old = getattr(self, name)
                new = np.zeros(max(length, 2 * len(old)), old.dtype)
                written = np.flatnonzero(old)  # Pages of zeros take no memory.
                new[written] = old[written]
                setattr(self, name, new)

    def _sets(self) -> list[BlockSet]:
        return [blocks for sources in self._datasets.values() for blocks in sources.values()]

    def _release_whole(self, blocks: BlockSet) -> None:
        if blocks.whole:
            blocks.whole.release()
            blocks.whole, blocks.drained = None, False

    def _pin(self, ids: Indices) -> None:
        pins = self.pins[ids]
        self.pinned_bytes += int(self.sizes[ids][pins == 0].sum())
        self.pins[ids] = pins + 1

    def _unpin(self, ids: Indices) -> None:
        self.pins[ids] = pins = self.pins[ids] - 1
        self.pinned_bytes -= int(self.sizes[ids][pins == 0].sum())
        self._used[ids] = self._clock()

    # Evicting.

    def _unpinned(self) -> Indices:
        return np.flatnonzero((self.state == READY) & (self.pins == 0) & (self.sizes > 0))

    def _idle(self) -> Indices:
        """The unpinned blocks that no source in use has."""
        now, sets = self._clock(), self._sets()
        in_use = [one for one in sets if one.readers and now - one.used_at <= IDLE_AFTER]
        for blocks in in_use:
            blocks.drained = False
        idle = [one for one in sets if not one.drained and one not in in_use]
        if not idle:
            return np.empty(0, np.int64)
        ids = self._unpinned()
        for blocks in in_use:
            ids = np.setdiff1d(ids, blocks.all_ids(), assume_unique=True)
        for blocks in idle:
            blocks.drained = not len(ids)
        return ids

    def _evict(self, shortfall: int, candidates: Callable[[], Indices]) -> None:
        """Frees at least so many bytes if it can, from the blocks that were used longest ago."""
        if shortfall > 0:
            ids = candidates()
            ids = ids[self._used[ids].argsort(kind="stable")]
            enough = np.cumsum(self.sizes[ids]).searchsorted(max(shortfall, self._least_eviction))
            self._vacate(ids[: enough + 1])

    def _vacate(self, ids: Indices) -> None:
        for address, size in zip(
            self.addresses[ids].tolist(), self.sizes[ids].tolist(), strict=True
        ):
            if size:
                self.arena.free(address, size)
        self.state[ids] = ABSENT
