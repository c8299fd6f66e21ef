"""The slots' part of the budget.

A slot belongs to one client for life. A client is owed one slot that will come back to it, and
borrows more within an even share of what the shuffle windows leave. So a slow or frozen trainer
holds only its own.
"""

import enum
import mmap
from dataclasses import dataclass, field

from h5feed_protocol.limits import MAX_VIEWS
from h5feed_server.cache.extents import Extents, Urgency
from h5feed_server.schedule.actions import Action, CloseSlot
from h5feed_server.schedule.streams import Stream
from h5feed_server.workers import tasks

_VIEWED = 2
"""A trainer still has its last batch while it takes the next."""
_FEW, _LEAN_PART = 4, 8
"""Beyond a few slots for each client, blocks go first, and leave slots an eighth of the budget."""


class SlotState(enum.Enum):
    """Who has a slot."""

    FREE = enum.auto()
    FILLING = enum.auto()
    LENT = enum.auto()
    """The client may keep views of it."""
    PASSING = enum.auto()
    """The client gives it back as soon as it takes the batch."""


@dataclass(eq=False, slots=True)
class Slot:
    """The shared memory for one batch or bundle. Only `SlotPool` changes it."""

    number: int
    size: int
    state: SlotState = SlotState.FILLING
    since: float = 0.0
    new: bool = True
    """Whether it has never held a batch, and so has no pages yet."""


@dataclass(eq=False, slots=True)
class _ClientSlots:
    """One client's slots."""

    by_number: dict[int, Slot] = field(default_factory=dict)
    free: list[Slot] = field(default_factory=list)


def slot_size(size: int) -> int:
    return max(-(-size // mmap.PAGESIZE), 1) * mmap.PAGESIZE


class SlotPool:
    """The slots of all clients. What they take of the budget, the cache goes without."""

    def __init__(self, budget: int, most: int, extents: Extents, actions: list[Action]) -> None:
        """`most` bounds the borrowed slots, since each takes a descriptor."""
        self.bytes = 0
        self.starved: dict[Stream, float] = {}
        """The streams that lack even the slot that they are owed, in order, and since when."""
        self._budget, self._most, self._extents, self._actions = budget, most, extents, actions
        self._count = 0
        self._clients: dict[Stream, _ClientSlots] = {}
        self._pool = self._share = self._lean_pool = self._lean_share = budget

    def add(self, stream: Stream) -> None:
        self._clients[stream] = _ClientSlots()
        self._divide()

    def close_client(self, stream: Stream) -> None:
        """Closes all its slots but those that workers are filling, which follow as they return."""
        for slot in self.slots_of(stream):
            if slot.state is not SlotState.FILLING:
                self._close(stream, slot)
        self._divide()

    def remove(self, stream: Stream) -> None:
        del self._clients[stream]

    def slots_of(self, stream: Stream) -> list[Slot]:
        return list(self._clients[stream].by_number.values())

    def take(self, stream: Stream, size: int, owed: bool, now: float) -> Slot | None:
        """`owed` says that the client cannot go on without it, whatever other slots it has."""
        client = self._clients[stream]
        while client.free:
            # The slot that was used last is the likeliest to be in the processor's cache.
            if client.free[-1].size >= size:
                slot = client.free.pop()
                slot.state = SlotState.FILLING
                return slot
            self._close(stream, client.free[-1])
        if len(client.by_number) > stream.prefetch.batches + MAX_VIEWS + 1:
            return None
        size = slot_size(size)
        if owed or all(slot.state is SlotState.LENT for slot in client.by_number.values()):
            self.starved.setdefault(stream, now)
            if next(iter(self.starved)) is not stream or size > self._extents.room:
                return None
            if not self._extents.make_room(size, Urgency.ANY):
                return None
            del self.starved[stream]
        elif not (
            self._can_borrow(client, size) and self._extents.make_room(size, Urgency.UNLEASED)
        ):
            return None
        slot = Slot(next(tasks.numbers), size)
        client.by_number[slot.number] = slot
        self._account(1, size)
        return slot

    def stop_waiting(self, stream: Stream) -> None:
        self.starved.pop(stream, None)

    def deliver(self, stream: Stream, slot: Slot, now: float) -> bool:
        """Returns whether the client may keep views: only if it could still get another batch."""
        client = self._clients[stream]
        others = (
            other.state is not SlotState.LENT
            for other in client.by_number.values()
            if other is not slot
        )
        another = stream.under_way > 0 or any(others)
        lent = stream.maps_slots and (another or self._can_borrow(client, slot.size))
        slot.state, slot.since = SlotState.LENT if lent else SlotState.PASSING, now
        slot.new = False
        return lent

    def release(
        self, stream: Stream, free: tuple[int, ...], retired: tuple[int, ...], now: float
    ) -> None:
        """Takes back delivered slots. The client has said which of them may be rewritten."""
        for number in (*retired, *free):
            slot = self._clients[stream].by_number.get(number)
            if slot and slot.state in (SlotState.LENT, SlotState.PASSING):
                if number in retired:
                    self._close(stream, slot)
                else:
                    self.give_back(stream, slot, now)

    def give_back(self, stream: Stream, slot: Slot, now: float) -> None:
        client = self._clients[stream]
        slot.state, slot.since = SlotState.FREE, now
        client.free.append(slot)
        count = len(client.by_number)
        excess = count > 1 and not self._within_share(count, slot.size)
        if stream.closed or self.starved or excess or self._is_oversized(stream, slot):
            self._close(stream, slot)

    def bundle_for(self, stream: Stream) -> int:
        """The batches that a bundle may have, so that its slots take only a lean part."""
        prefetch = stream.prefetch
        if prefetch.bundle == 1:
            return 1
        # Where compressed data is not kept, the memory has no better use than bundles.
        part = 2 if stream.spec.decodes_every_batch else _LEAN_PART
        room = min(self._lean_share // (part * (prefetch.reads + _VIEWED)), prefetch.bundle_bytes)
        return max(min(room // stream.batch_bytes, prefetch.bundle), 1)

    def has_room_for(self, stream: Stream, bundle: int) -> bool:
        """It has, unless the bundle was meant for a much roomier daemon or for smaller samples."""
        return _FEW * bundle * stream.batch_bytes <= self._lean_share

    def reclaim(self, room: int) -> None:
        """Closes slots that no worker has, free and old ones first, if that makes so much room."""
        spare = [
            (stream, slot)
            for stream, client in self._clients.items()
            for slot in client.by_number.values()
            if slot.state is not SlotState.FILLING
        ]
        if self._extents.room + sum(slot.size for _, slot in spare) < room:
            return
        spare.sort(key=lambda pair: (pair[1].state is not SlotState.FREE, pair[1].since))
        for stream, slot in spare:
            if self._extents.room < room:
                self._close(stream, slot)

    def reclaim_delivered(self, room: int, before: float) -> None:
        """Closes slots that trainers have had since before that time, until there is room."""
        for stream in self._clients:
            for slot in self.slots_of(stream):
                delivered = slot.state in (SlotState.LENT, SlotState.PASSING)
                if delivered and slot.since < before and self._extents.room < room:
                    self._close(stream, slot)

    def close_free(self, before: float) -> None:
        for stream, client in self._clients.items():
            for slot in [slot for slot in client.free if slot.since <= before]:
                self._close(stream, slot)

    def _close(self, stream: Stream, slot: Slot) -> None:
        """A slot that was delivered becomes the trainer's own memory, and is never rewritten."""
        client, unused = self._clients[stream], slot.state is SlotState.FREE
        del client.by_number[slot.number]
        if unused:
            client.free.remove(slot)
        self._actions.append(CloseSlot(stream.number, slot.number, unused))
        self._account(-1, -slot.size)

    def _divide(self) -> None:
        streams = [stream for stream in self._clients if not stream.closed]
        self._pool = self._budget - max(
            (stream.needs.window_bytes for stream in streams), default=0
        )
        loaders = sum(
            bool(stream.spec.start.batch_size or self._clients[stream].by_number)
            for stream in streams
        )
        self._share = self._pool // max(loaders, 1)
        kept = {source: size for stream in streams for source, size in stream.needs.total.items()}
        self._lean_pool = max(self._budget - sum(kept.values()), self._budget // _LEAN_PART)
        self._lean_share = min(self._lean_pool // max(loaders, 1), self._share)

    def _can_borrow(self, client: _ClientSlots, size: int) -> bool:
        return (
            not self.starved
            and self._count < self._most
            and self._within_share(len(client.by_number) + 1, size)
            and self.bytes + size <= self._pool
            and (len(client.by_number) < _FEW or self.bytes + size <= self._lean_pool)
            and size <= self._extents.room
        )

    def _is_oversized(self, stream: Stream, slot: Slot) -> bool:
        """Whether it was made for far larger bundles than the client's share now allows."""
        if stream.prefetch.bundle == 1:
            return False
        return slot.size > 2 * slot_size(self.bundle_for(stream) * stream.batch_bytes)

    def _within_share(self, count: int, size: int) -> bool:
        return count * size <= (self._share if count <= _FEW else self._lean_share)

    def _account(self, count: int, size: int) -> None:
        self._count += count
        self.bytes += size
        self._extents.resize(self._budget - self.bytes)
