"""The slots' share of the budget.

A slot belongs to one client for life. A client is owed one slot that will come back to it, and
borrows more within an even share of what the shuffle windows leave. So a slow or frozen trainer
holds only its own.
"""

import mmap

from h5feed_protocol.limits import MAX_VIEWS
from h5feed_server.plan.blocks import FRAME_SLACK
from h5feed_server.schedule.actions import Action, CloseSlot
from h5feed_server.schedule.cache import Cache
from h5feed_server.schedule.streams import Slot, Stream, Use
from h5feed_server.workers import tasks

_VIEWED = 2
"""A trainer still has its last batch while it takes the next."""
_FEW, _LEAN_PART = 4, 8
"""Beyond a few slots a client, decoded data goes first, down to this part of the budget."""


def slot_size(size: int) -> int:
    return max(-(-size // mmap.PAGESIZE), 1) * mmap.PAGESIZE


class Slots:
    def __init__(self, budget: int, most: int, cache: Cache, actions: list[Action]) -> None:
        """`most` bounds the borrowed slots, since each takes a descriptor."""
        self.bytes = 0
        self.starved: dict[Stream, float] = {}
        """Who lacks even the slot that it is owed, and since when, in the order of their turns."""
        self._budget, self._most, self._cache, self._actions = budget, most, cache, actions
        self._count = 0
        self._streams: list[Stream] = []
        self._pool = self._share = self._lean_pool = self._lean_share = budget

    def divide(self, streams: list[Stream]) -> None:
        self._streams = streams
        self._pool = self._budget - max((stream.window_bytes for stream in streams), default=0)
        loaders = sum(bool(stream.recipe.start.batch_size or stream.slots) for stream in streams)
        self._share = self._pool // max(loaders, 1)
        images = {image for stream in streams for image in stream.images.values()}
        decoded = FRAME_SLACK * sum(image.blocks.cost.total for image in images)
        self._lean_pool = max(self._budget - int(decoded), self._budget // _LEAN_PART)
        self._lean_share = min(self._lean_pool // max(loaders, 1), self._share)

    def take(self, stream: Stream, size: int, owed: bool, now: float) -> Slot | None:
        """`owed` says that the client cannot go on without it, whatever other slots it has."""
        while stream.free:
            slot = stream.free.pop()  # The one most recently used is the likeliest to be in cache.
            if slot.size >= size:
                slot.use = Use.FILLING
                return slot
            self.close(stream, slot)
        if len(stream.slots) > stream.prefetch.batches + MAX_VIEWS + 1:
            return None
        size = slot_size(size)
        if owed or all(slot.use is Use.LENT for slot in stream.slots.values()):
            self.starved.setdefault(stream, now)
            if next(iter(self.starved)) is not stream or size > self._cache.room:
                return None
            del self.starved[stream]
        elif not self._can_borrow(stream, size):
            return None
        slot = Slot(next(tasks.numbers), size)
        stream.slots[slot.number] = slot
        self._account(1, size)
        return slot

    def deliver(self, stream: Stream, slot: Slot, now: float) -> bool:
        """Returns whether the client may keep views: only if it could still get another batch."""
        others = (one.use is not Use.LENT for one in stream.slots.values() if one is not slot)
        another = stream.under_way > 0 or any(others)
        lent = stream.lends and (another or self._can_borrow(stream, slot.size))
        slot.use, slot.since = Use.LENT if lent else Use.PASSING, now
        return lent

    def bundle_for(self, stream: Stream) -> int:
        """The batches that a bundle may have, so that its slots take only a lean part."""
        if stream.prefetch.bundle == 1:
            return 1
        room = self._lean_share // (_LEAN_PART * (stream.prefetch.reads + _VIEWED))
        return max(min(room // stream.batch_bytes, stream.prefetch.bundle), 1)

    def has_room_for(self, stream: Stream, bundle: int) -> bool:
        """It has, unless the bundle was meant for a much roomier daemon."""
        return _FEW * bundle * stream.batch_bytes <= self._lean_share

    def give_back(self, stream: Stream, slot: Slot, now: float) -> None:
        slot.use, slot.since = Use.FREE, now
        excess = len(stream.slots) > 1 and not self._within_share(len(stream.slots), slot.size)
        if stream.closed or self.starved or excess or self._is_oversized(stream, slot):
            self.close(stream, slot)
        else:
            stream.free.append(slot)

    def close(self, stream: Stream, slot: Slot) -> None:
        """A slot that was delivered becomes the trainer's own memory, and is never rewritten."""
        del stream.slots[slot.number]
        self._actions.append(CloseSlot(stream.number, slot.number, slot.use is Use.FREE))
        self._account(-1, -slot.size)

    def reclaim(self, room: int) -> None:
        """Closes slots that no worker has, free and old ones first, if that makes so much room."""
        spare = [
            (s, slot)
            for s in self._streams
            for slot in s.slots.values()
            if slot.use is not Use.FILLING
        ]
        if self._cache.room + sum(slot.size for _, slot in spare) < room:
            return
        for stream, slot in sorted(
            spare, key=lambda one: (one[1].use is not Use.FREE, one[1].since)
        ):
            if self._cache.room >= room:
                return
            if slot.use is Use.FREE:
                stream.free.remove(slot)
            self.close(stream, slot)

    def close_free(self, stream: Stream, before: float) -> None:
        for slot in [slot for slot in stream.free if slot.since <= before]:
            stream.free.remove(slot)
            self.close(stream, slot)

    def _can_borrow(self, stream: Stream, size: int) -> bool:
        return (
            not self.starved
            and self._count < self._most
            and self._within_share(len(stream.slots) + 1, size)
            and self.bytes + size <= self._pool
            and (len(stream.slots) < _FEW or self.bytes + size <= self._lean_pool)
            and size <= self._cache.room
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
        self._cache.resize(self._budget - self.bytes)
