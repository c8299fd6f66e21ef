"""Turns absent blocks into fill tasks, and knows who waits for which.

A large block is filled by several tasks, and becomes readable only when all have answered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.columns import largest
from h5feed_server.schedule.cache import ABSENT, FILLING, Cache, Image
from h5feed_server.schedule.streams import Part, Stream, Window
from h5feed_server.workers import tasks

_TASK_BYTES = 8 << 20
_MOST_SHARES = 256


@dataclass(eq=False, slots=True)
class Filling:
    """Blocks that become readable together."""

    stream: Stream
    image: Image
    blocks: Indices
    unfinished: int
    intact: bool = True
    waiters: list[Part] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class FillWork:
    filling: Filling
    task: tasks.Fill
    kills: int = 0

    @property
    def stream(self) -> Stream:
        return self.filling.stream


class Fills:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._under_way: dict[tuple[Image, int], Filling] = {}

    def start(self, stream: Stream, source: int, blocks: Indices, now: float) -> list[FillWork]:
        """Begins to fill as many of these absent blocks as find room."""
        image, frames, planned = stream.images[source], self._cache.frames, stream.recipe.planned
        top = frames.top
        blocks = self._cache.admit(image, blocks, planned.costs[source].costly, now)
        if not len(blocks):
            return []
        units = zip(image.blocks.grid.unit, planned.chunks[source].unit, strict=True)
        divisible = min(max(largest(-(-unit // chunk)) for unit, chunk in units), _MOST_SHARES)
        sizes, works = image.sizes(blocks), []
        edges = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // _TASK_BYTES)) + 1
        for start, stop in zip([0, *edges.tolist()], [*edges.tolist(), len(blocks)], strict=True):
            some, addresses = blocks[start:stop], image.addresses[blocks[start:stop]]
            shares = min(math.ceil(int(sizes[start:stop].max()) / _TASK_BYTES), divisible)
            filling = Filling(stream, image, some, shares)
            self._under_way |= {(image, block): filling for block in some.tolist()}
            # Frames above the old top were never used, and lie one after another.
            new = addresses >= top
            low, span = int(addresses[new.argmax()]), int(sizes[start:stop][new].sum())
            for share in range(shares):
                untouched = low + span * share // shares, low + span * (share + 1) // shares
                task = tasks.Fill(
                    stream.dataset,
                    source,
                    some,
                    addresses,
                    frames.arena_size,
                    untouched,
                    share,
                    shares,
                )
                works.append(FillWork(filling, task))
        stream.tasks += len(works)
        return works

    def ahead(self, stream: Stream, window: Window, now: float) -> list[FillWork]:
        """The next few blocks of a leased window that nobody has asked for yet."""
        while window.unfilled:
            image, blocks = window.unfilled.pop(0)
            count = max(_TASK_BYTES // int(image.sizes(blocks[:1]).sum() or 1), 1)
            blocks = blocks[image.state[blocks] == ABSENT]
            if len(blocks) > count:
                window.unfilled.append((image, blocks[count:]))
            source = next(number for number, one in stream.images.items() if one is image)
            if len(blocks) and (works := self.start(stream, source, blocks[:count], now)):
                return works
        return []

    def wait_for(self, part: Part, image: Image, blocks: Indices) -> None:
        filling = blocks[image.state[blocks] == FILLING].tolist()
        for one in {self._under_way[image, block] for block in filling}:
            one.waiters.append(part)
            part.awaited += 1

    def finish(self, work: FillWork, intact: bool, now: float) -> list[Part]:
        """Returns the parts that have now no more to wait for."""
        filling = work.filling
        filling.stream.tasks -= 1
        filling.intact &= intact
        filling.unfinished -= 1
        if filling.unfinished:
            return []
        for block in filling.blocks.tolist():
            del self._under_way[filling.image, block]
        self._cache.filled(filling.image, filling.blocks, filling.intact, now)
        for part in filling.waiters:
            part.awaited -= 1
        return [part for part in filling.waiters if not part.awaited]
