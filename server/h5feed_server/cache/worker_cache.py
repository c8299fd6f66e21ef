"""A worker's way to the arena: it finds, claims and publishes entries there without the dispatcher.

What a task has found or made stays pinned until that task ends. No task ever waits for another.
One that lacks something pauses instead: it ends, and is run again later.
"""

import enum
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol.columns import Bytes, aligned
from h5feed_protocol.permutation import Indices
from h5feed_server import memory
from h5feed_server.cache.extents import Grant, RoomWanted
from h5feed_server.cache.files import OpenEntryFiles
from h5feed_server.kernels.library import SharedTable

_ASKS_AGAIN_AFTER = 1.0
_MOST_OPEN_EXTENTS = 256
_SCRATCH_FRACTION, _LEAST_SCRATCH, _MOST_SCRATCH = 1 / 8, 1 << 20, 32 << 20


class Lack(enum.IntEnum):
    """Why a task pauses. Of several reasons, the last here counts."""

    ROOM = enum.auto()
    CLAIM = enum.auto()
    """Another worker is making an entry."""
    TIME = enum.auto()
    """The task has had its share for now."""


class Pause(NamedTuple):
    """The answer of a task that must be run again."""

    lack: Lack
    found: int
    looked_for: int
    busy: int = 0
    """For a claim, what the table said of that entry."""


class TaskPaused(Exception):
    """Ends a task that has paused."""


class Room(NamedTuple):
    """Places in the arena for the first so many of some entries."""

    extent: "_OpenExtent"
    addresses: Indices
    stop: int


@dataclass(slots=True)
class _OpenExtent:
    """An extent that this worker is filling."""

    grant: Grant
    start: int
    used: int = 0


@dataclass(slots=True)
class TaskState:
    """What the present task may do in the cache, and what it has met there."""

    dataset: int = 0
    window: int = 0
    """The leased shuffle window that its essential entries count against."""
    deadline: float | None = None
    """When it stops making entries. Without one it never pauses, and does without what it lacks."""
    may_make: bool = True
    has_made: bool = False
    needed_essential: bool = False
    looked_for: int = 0
    found: int = 0
    """Of those entries, the ones that were there or have been made."""
    hits: int = 0
    """Of those, the ones that were there."""
    lack: tuple[Lack, int] | None = None
    refused: set[bool] = field(default_factory=set)
    """Whether the entries were essential, for those that have found no room."""

    @property
    def is_out_of_time(self) -> bool:
        return self.has_made and self.deadline is not None and time.monotonic() >= self.deadline

    def lacks(self, lack: Lack, busy: int = 0) -> None:
        if self.deadline is not None:
            self.lack = max(self.lack or (lack, busy), (lack, busy))

    def pause_if_lacking(self) -> None:
        if self.lack:
            raise TaskPaused(Pause(self.lack[0], self.found, self.looked_for, self.lack[1]))


class WorkerCache:
    """Belongs to one worker, for all its datasets."""

    def __init__(
        self,
        arena: Bytes,
        seat: int,
        seats: int,
        ask: Callable[[RoomWanted | int], Any],
        files: OpenEntryFiles,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`ask` has the dispatcher grant an extent, or make the table hold so many more entries."""
        self.arena, self.files, self.task = arena, files, TaskState()
        share = int(_SCRATCH_FRACTION * len(arena) / seats)
        self.scratch_size = min(max(share, _LEAST_SCRATCH), _MOST_SCRATCH)
        """The bytes of samples that this worker may hold outside the budget at a time."""
        self._table = SharedTable(arena, seats)
        self._seat, self._ask, self._clock = seat, ask, clock
        self._open: dict[tuple[int, int | None], _OpenExtent] = {}
        self._refused_at: dict[int, float] = {}
        """By dataset, when its cheap entries last found no room."""

    def end_task(self) -> TaskState:
        """Lets go of all pins and claims."""
        self._table.end_task(self._seat)
        ended, self.task = self.task, TaskState()
        return ended

    def find(self, ids: Indices, claims: int = 0) -> Indices:
        """Each entry's address, or one of `SharedTable`'s negative answers."""
        found = self._table.find(self._seat, int(self._clock() * 1e6), ids, claims)
        if claims and (crowded := found == SharedTable.CROWDED).any():
            claims -= int(np.count_nonzero(found == SharedTable.CLAIMED))
            if self._ask(min(claims, len(ids))):
                now = int(self._clock() * 1e6)
                found[crowded] = self._table.find(self._seat, now, ids[crowded], claims)
        return found

    def has_room(self, essential: bool) -> bool:
        """False for a while after entries have been refused."""
        refused_at = None if essential else self._refused_at.get(self.task.dataset)
        waits = refused_at is not None and self._clock() - refused_at < _ASKS_AGAIN_AFTER
        return not (waits or essential in self.task.refused)

    def refuse(self, essential: bool) -> None:
        self.task.refused.add(essential)
        if not essential:
            self._refused_at[self.task.dataset] = self._clock()

    def room_for(self, essential: bool, sizes: Indices) -> Room | None:
        """The places are taken only when they are published."""
        stops = np.cumsum(steps := aligned(sizes))
        extent = self._extent_for(RoomWanted(essential, int(steps[0]), int(stops[-1])))
        if not extent:
            self.refuse(essential)
            return None
        count = int(stops.searchsorted(extent.grant.size - extent.used, "right"))
        start = extent.start + extent.used
        room = Room(extent, start + (stops - steps)[:count], start + int(stops[count - 1]))
        if extent.grant.fresh:
            up_to_its_end = self.arena[: extent.start + extent.grant.size]
            memory.back_with_huge_pages(up_to_its_end, start, room.stop)
        return room

    def publish(self, ids: Indices, room: Room) -> None:
        extent = room.extent
        self._table.publish(self._seat, ids, extent.grant.reference, room.addresses - extent.start)
        extent.used = room.stop - extent.start

    def release(self, ids: Indices) -> None:
        """Gives up claims."""
        self._table.publish(self._seat, ids, 0, ids)

    def _extent_for(self, request: RoomWanted) -> _OpenExtent | None:
        """It is pinned."""
        key = self.task.dataset, self.task.window if request.essential else None
        extent = self._open.pop(key, None)
        fits = extent and extent.grant.size - extent.used >= request.least
        if not (extent and fits and self._pin(extent.grant) >= 0):
            grant = self._ask(request)
            if not grant or (start := self._pin(grant)) < 0:
                return None
            extent = _OpenExtent(grant, start)
        if len(self._open) >= _MOST_OPEN_EXTENTS:
            del self._open[next(iter(self._open))]
        self._open[key] = extent
        return extent

    def _pin(self, grant: Grant) -> int:
        return self._table.pin(self._seat, int(self._clock() * 1e6), grant.reference)
