"""Finds the entries that a task needs, and makes those that are nowhere. Blocks and records alike.

Nothing here can change a batch: an entry that finds no room, or that fails, is reported as absent,
and its task then reads from the files.
"""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from h5feed_protocol.columns import Bytes, aligned
from h5feed_protocol.permutation import Indices
from h5feed_server.cache.disk import DamagedEntry, DiskEntries
from h5feed_server.cache.ids import EntryIds
from h5feed_server.cache.worker_cache import Lack, WorkerCache
from h5feed_server.ints import distinct
from h5feed_server.kernels.library import SharedTable
from h5feed_server.usage import meter

Fill = Callable[[slice, Bytes, Indices], None]
"""Writes a slice of some entries to a buffer, at these offsets."""
Keep = Callable[[Indices, Indices, Fill], bool]
"""Takes the numbers and the sizes of entries. Returns whether all of them found room."""

_TRIES_AGAIN_AFTER = 30.0
"""Seconds for which entries that could not be made are left alone."""


class Unreadable(Exception):
    """A producer's word that some entries cannot be made, though a batch may not need the cause."""


class Producer(Protocol):
    """Makes entries of one kind."""

    @property
    def at_once(self) -> int:
        """How many to claim at a time."""

    def produce(self, numbers: Indices, keep: Keep) -> None: ...


class Places(NamedTuple):
    """Where some entries are."""

    addresses: Indices
    """Negative for those that are not in the arena."""
    on_disk: Indices | None = None
    """As `DiskEntries.locate` gives it. None where all are in the arena."""


class Entries:
    """The blocks of one source, or the records of one dataset, as one worker reaches them."""

    def __init__(
        self,
        cache: WorkerCache,
        ids: EntryIds,
        disk: DiskEntries | None,
        in_memory: bool = True,
        essential: bool = False,
    ) -> None:
        self.cache, self.disk = cache, disk
        self.failure = ""
        """Why an entry last could not be made."""
        self._ids, self._in_memory, self._essential = ids, in_memory, essential
        self._failed: set[int] = set()
        self._failed_at = 0.0

    def obtain(self, numbers: Indices, producer: Producer) -> Places:
        """If any are still absent, and are worth waiting for, it notes that in the task's state."""
        task = self.cache.task
        task.looked_for += len(numbers)
        task.needed_essential |= self._essential
        places, absent = self._look_up(numbers, on_disk=not self._takes_memory)
        missed = 0 if absent is None else int(np.count_nonzero(absent))
        task.hits, task.found = (
            task.hits + len(numbers) - missed,
            task.found + len(numbers) - missed,
        )
        if absent is None:
            return places
        finished = self._make(self._without_failed(distinct(numbers[absent])), producer)
        places, absent = self._look_up(numbers, on_disk=True)
        task.found += missed - (0 if absent is None else int(np.count_nonzero(absent)))
        if absent is None:
            return places
        if not finished:
            task.lacks(Lack.TIME)
        elif (
            busy := int(self.cache.find(self._ids.of(numbers[absent])).min())
        ) <= SharedTable.BUSY:
            task.lacks(Lack.CLAIM, busy)
        elif self._essential and self._in_memory and len(self._without_failed(numbers[absent])):
            task.lacks(Lack.ROOM)
        return places

    @property
    def _takes_memory(self) -> bool:
        return self._in_memory and self.cache.has_room(self._essential)

    @property
    def _takes_disk(self) -> bool:
        return self.disk is not None and self.disk.has_room

    def _look_up(self, numbers: Indices, on_disk: bool) -> tuple[Places, Indices | None]:
        """Also gives a mask of the absent entries, if there are any."""
        if not self._in_memory:
            assert self.disk
            addresses, saved = np.full(len(numbers), SharedTable.ABSENT), self.disk.locate(numbers)
            absent = saved[:, 0] == 0
        elif (addresses := self.cache.find(self._ids.of(numbers))).min(initial=0) >= 0:
            return Places(addresses), None
        else:
            absent, saved = addresses < 0, np.zeros((len(numbers), 3), np.int64)
            if self.disk and on_disk:
                saved[absent] = self.disk.locate(numbers[absent])
                absent &= saved[:, 0] == 0
        return Places(addresses, saved), absent if absent.any() else None

    def _make(self, numbers: Indices, producer: Producer) -> bool:
        """Makes those that no other worker is making. Returns False if the time ran out first."""
        cache = self.cache
        while len(numbers) and cache.task.may_make and (self._takes_memory or self._takes_disk):
            if cache.task.is_out_of_time:
                return False
            found = cache.find(self._ids.of(numbers), producer.at_once)
            claimed = numbers[found == SharedTable.CLAIMED]
            if not len(claimed):
                if SharedTable.CROWDED in found:
                    cache.refuse(self._essential)
                break
            self._produce(claimed, producer)
            cache.release(self._ids.of(claimed))
            cache.task.has_made, numbers = True, numbers[found == SharedTable.ABSENT]
        return True

    def _produce(self, numbers: Indices, producer: Producer) -> None:
        wanted = numbers
        try:
            if self.disk:
                wanted = self._without_saved(self.disk, numbers)
            if len(wanted) and (self._takes_memory or self._takes_disk):
                producer.produce(wanted, self._keep)
        except DamagedEntry:  # The disk has now forgotten it.
            self._produce(self._still_absent(numbers), producer)
        except Unreadable as error:
            self.failure = str(error)
            if len(wanted) == 1:
                self._failed.add(int(wanted[0]))
                self._failed_at = time.monotonic()
            for number in self._still_absent(wanted)[:, None] if len(wanted) > 1 else ():
                self._produce(number, producer)

    def _without_saved(self, disk: DiskEntries, numbers: Indices) -> Indices:
        """Those that are on disk are loaded into the arena, where that is their tier."""
        places = disk.locate(numbers)
        there = places[:, 0] > 0
        saved, places = numbers[there], places[there]

        def load(part: slice, buffer: Bytes, offsets: Indices) -> None:
            disk.load(saved[part], places[part], buffer, offsets)

        if len(saved) and self._takes_memory:
            self._keep(saved, disk.sizes(saved, places), load, new=False)
        meter.now.disk_hits += len(saved)
        meter.now.disk_misses += len(numbers) - len(saved)
        absent: Indices = numbers[~there]
        return absent

    def _keep(self, numbers: Indices, sizes: Indices, fill: Fill, new: bool = True) -> bool:
        done, disk = 0, self.disk if new else None
        while done < len(numbers):
            rest = sizes[done:]
            if self._takes_memory and (room := self.cache.room_for(self._essential, rest)):
                buffer, offsets = self.cache.arena, room.addresses
            elif disk and disk.has_room:
                stops = np.cumsum(steps := aligned(rest))
                room, buffer, offsets = None, self.cache.files.scratch(stops[-1]), stops - steps
            else:
                return False
            part = slice(done, done := done + len(offsets))
            fill(part, buffer, offsets)
            if room:
                self.cache.publish(self._ids.of(numbers[part]), room)
            if disk and disk.has_room:
                disk.save(numbers[part], buffer, offsets, sizes[part])
            if not (room or self._takes_disk):
                return False
        return True

    def _still_absent(self, numbers: Indices) -> Indices:
        absent: Indices = numbers[self.cache.find(self._ids.of(numbers)) < 0]
        return absent

    def _without_failed(self, numbers: Indices) -> Indices:
        if self._failed and time.monotonic() - self._failed_at > _TRIES_AGAIN_AFTER:
            self._failed.clear()  # The fault may have passed.
        return numbers[~np.isin(numbers, list(self._failed))] if self._failed else numbers
