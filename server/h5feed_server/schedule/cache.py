"""The index of the block cache, and its share of the budget.

A block is *held* by leases, by batches that will read it and by the fill that writes it. A held
block is never evicted, and it counts against the budget even before it has been decoded.
Under a shuffle, evicting by recency throws out just what comes next. So a block that is cheap to
do without evicts nothing that is still in use: the cache keeps what it has.
"""

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.plan.blocks import Blocks, frame_sizes
from h5feed_server.schedule.actions import Action, Publish
from h5feed_server.schedule.frames import Frames

ABSENT, FILLING, READY, FAILED = range(4)

IDLE_AFTER = 30.0
_PENALTY, _LONGEST_PENALTY = 0.5, 30.0
_SIZED_AT_ONCE = 1 << 18
_LEAST_EVICTION = 1 / 64
"""Of the budget. Choosing victims takes a pass over the index, so it is done in bulk."""


class Image:
    """The state of one source's blocks. The arrays take memory only where they are written."""

    def __init__(self, blocks: Blocks, table: int) -> None:
        self.blocks, self.table = blocks, table
        self.state = np.zeros(len(blocks), np.uint8)
        self.holds = np.zeros(len(blocks), np.int32)
        self.used = np.zeros(len(blocks))
        self.addresses = np.zeros(len(blocks), np.int64)
        self._sizes = np.zeros(len(blocks), np.int64)
        self._all_sized = len(blocks) <= _SIZED_AT_ONCE
        if self._all_sized:
            self._sizes = blocks.sizes(np.arange(len(blocks)))
        self.ready = self.failed = 0
        self.failed_at, self.penalty = -np.inf, 0.0
        self.resident = self.held = 0
        self.pins = 0
        """Batches that hold all blocks at once, which spares finding out which they need."""
        self.pinned_at = self.used_at = 0.0
        self.streams = 0

    @property
    def whole(self) -> bool:
        return self.ready == len(self.state)

    def sizes(self, blocks: Indices) -> Indices:
        sizes = self._sizes[blocks]
        if not (self._all_sized or sizes.all()):
            self._sizes[blocks] = sizes = self.blocks.sizes(blocks)
        return sizes

    def unheld_bytes(self, blocks: Indices) -> int:
        return 0 if self.pins else int(self.sizes(blocks)[self.holds[blocks] == 0].sum())

    def hold(self, blocks: Indices) -> None:
        holds = self.holds[blocks]
        self.held += int(self.sizes(blocks)[holds == 0].sum())
        self.holds[blocks] = holds + 1

    def release(self, blocks: Indices, now: float) -> None:
        self.holds[blocks] = holds = self.holds[blocks] - 1
        self.held -= int(self._sizes[blocks][holds == 0].sum())
        self.used[blocks] = self.used_at = now

    def evictable(self) -> Indices:
        if self.pins or not self.ready:
            return np.empty(0, np.int64)
        return np.flatnonzero((self.state == READY) & (self.holds == 0))


class Cache:
    def __init__(self, budget: int, actions: list[Action]) -> None:
        self.capacity = budget
        """What the slots leave of the budget."""
        self.frames = Frames(budget, actions)
        self.hits = self.misses = 0.0
        self._least_eviction = int(budget * _LEAST_EVICTION)
        self._actions = actions
        self._images: dict[str, Image] = {}

    def image(self, blocks: Blocks) -> Image:
        if blocks.key not in self._images:
            self._images[blocks.key] = Image(blocks, self.frames.reserve(_table_size(blocks)))
        return self._images[blocks.key]

    def forgive(self, now: float) -> None:
        """Gives failed blocks another chance, ever more rarely. The fault may have passed."""
        for image in self._images.values():
            if image.failed and now - image.failed_at >= image.penalty:
                image.state[image.state == FAILED], image.failed = ABSENT, 0

    def keep_only(self, keys: set[str]) -> None:
        for key, image in list(self._images.items()):
            if key not in keys and not (image.held or image.pins or image.streams):
                self._vacate(image, image.evictable())
                self.frames.discard(image.table, _table_size(image.blocks))
                self.frames.trim(0)
                del self._images[key]

    @property
    def room(self) -> int:
        """The bytes that can still be held."""
        images = self._images.values()
        return self.capacity - sum(image.resident if image.pins else image.held for image in images)

    @property
    def unheld(self) -> bool:
        return self.room == self.capacity

    def resize(self, capacity: int) -> None:
        """The caller has made sure that there is `room`."""
        self.capacity = capacity
        self._evict(self.frames.used - capacity, list(self._images.values()))
        self.frames.trim(capacity)

    def admit(self, image: Image, blocks: Indices, evict: bool, now: float) -> Indices:
        """Gives frames to as many of these absent blocks as it can, and holds those for a fill."""
        sizes = image.sizes(blocks)
        unpaid = np.cumsum(sizes * (image.holds[blocks] == 0))
        fitting = (unpaid <= self.room) | (image.holds[blocks] > 0)
        blocks, sizes = blocks[fitting], sizes[fitting]
        shortfall = self.frames.used + int(sizes.sum()) - self.capacity
        if shortfall > 0:
            images = self._images.values()
            idle = [one for one in images if not one.streams or now - one.used_at > IDLE_AFTER]
            self._evict(
                shortfall, list(images) if evict else [one for one in idle if one is not image]
            )
            fitting = self.frames.used + np.cumsum(sizes) <= self.capacity
            blocks, sizes = blocks[fitting], sizes[fitting]
        if len(blocks):
            addresses = np.array([self.frames.take(size, self.capacity) for size in sizes.tolist()])
            image.addresses[blocks], image.state[blocks] = addresses, FILLING
            image.resident += int(sizes.sum())
            image.hold(blocks)
            self._actions.append(Publish(image.table, len(image.state), blocks, addresses))
        return blocks

    def filled(self, image: Image, blocks: Indices, intact: bool, now: float) -> None:
        image.release(blocks, now)
        image.state[blocks] = READY
        image.ready += len(blocks)
        if not intact:
            self._vacate(image, blocks)
            image.state[blocks] = FAILED
            if not image.failed:
                again = now - image.failed_at < 2 * _LONGEST_PENALTY
                image.penalty = min(2 * image.penalty, _LONGEST_PENALTY) if again else _PENALTY
                image.failed_at = now
            image.failed += len(blocks)

    def _evict(self, shortfall: int, images: list[Image]) -> None:
        """Frees at least so many bytes if it can, from the blocks that were used longest ago."""
        if shortfall <= 0:
            return
        candidates = [(image, blocks) for image in images if len(blocks := image.evictable())]
        if not candidates:
            return
        used = np.concatenate(
            [np.maximum(one.used[blocks], one.pinned_at) for one, blocks in candidates]
        )
        sizes = np.concatenate([image.sizes(blocks) for image, blocks in candidates])
        order = used.argsort(kind="stable")
        enough = np.cumsum(sizes[order]).searchsorted(max(shortfall, self._least_eviction)) + 1
        chosen = np.zeros(len(order), bool)
        chosen[order[:enough]] = True
        for image, blocks in candidates:
            self._vacate(image, blocks[chosen[: len(blocks)]])
            chosen = chosen[len(blocks) :]

    def _vacate(self, image: Image, blocks: Indices) -> None:
        sizes = image.sizes(blocks)
        for address, size in zip(image.addresses[blocks].tolist(), sizes.tolist(), strict=True):
            self.frames.free(address, size)
        image.state[blocks] = ABSENT
        image.ready -= len(blocks)
        image.resident -= int(sizes.sum())


def _table_size(blocks: Blocks) -> int:
    return int(frame_sizes(np.array([8 * len(blocks) + 8]))[0])
