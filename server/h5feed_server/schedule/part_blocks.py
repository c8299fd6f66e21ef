"""Pins the blocks that a part of a batch reads, from before its task is sent until it ends.

A block for which there is no room is named as absent, and the worker reads from the file instead.
"""

from dataclasses import dataclass, field

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.table import ABSENT, READY, BlockSet, BlockTable, Pin
from h5feed_server.plan.tiers import Tier
from h5feed_server.schedule.production import ProduceWork, Production
from h5feed_server.schedule.streams import BatchPart

_MOST_LOSSES = 2
"""A part that has so often found its blocks gone from the disk does without them."""


@dataclass(eq=False, slots=True)
class PartBlocks:
    """One part's blocks. Only `BlockPinner` changes it."""

    needed: dict[int, Indices] = field(default_factory=dict)
    """By source. A source whose pin it shares with others has no entry."""
    absent: dict[int, Indices] = field(default_factory=dict)
    leased: dict[int, Indices] = field(default_factory=dict)
    """By source, all blocks of the part's shuffle window, where the part uses that window's pin."""
    pins: list[Pin] = field(default_factory=list)


class BlockPinner:
    """Gives parts their blocks, and counts how often those were there already."""

    def __init__(self, table: BlockTable, production: Production) -> None:
        self.hits = self.misses = 0.0
        """In samples, each of which counts once for every source that is kept."""
        self._table, self._production = table, production

    def pin(
        self, part: BatchPart, own: PartBlocks, leased: dict[int, tuple[Indices, Pin]], now: float
    ) -> list[ProduceWork] | None:
        """Returns the work that the part has begun, or None if it should ask again later.

        `leased` has the blocks of the part's shuffle window, and their pins.
        """
        stream, own.leased = part.stream, {}
        for source, kept in stream.blocks.items():
            if source in own.needed or (kept.whole and not part.losses):
                continue
            if source in leased and _can_use_lease(part, kept, leased[source][0]):
                own.leased[source] = leased[source][0]
            else:
                own.needed[source] = stream.spec.blocks_of(part.samples, source)
        if own.needed and self._unpinned_essential_bytes(part, own) > max(self._table.room, 0):
            self._table.release_whole_pins()
            # Doing without an essential block is far worse than waiting for earlier parts to end.
            if stream.under_way:
                return None
            for source in stream.blocks.keys() - own.needed.keys() - own.leased.keys():
                own.needed[source] = stream.spec.blocks_of(part.samples, source)
        missing = {}
        for source, kept in stream.blocks.items():
            kept.used_at, missed = now, 0.0
            if source in own.leased:
                own.pins.append(leased[source][1].share())
            elif kept.whole and source not in own.needed:
                own.pins.append(kept.whole.share())
            elif kept.kept.tier is Tier.DISK and part.losses >= _MOST_LOSSES:
                own.absent[source], missed = own.needed.pop(source), 1.0
            else:
                blocks = own.needed[source]
                absent = kept.state(blocks) == ABSENT
                own.pins.append(kept.pin(blocks[~absent]))
                missing[source] = blocks[absent]
                missed = len(missing[source]) / max(len(blocks), 1)
            self.misses += missed * (part.stop - part.start)
            self.hits += (1 - missed) * (part.stop - part.start)
        # Only now that every block which is there is pinned may others be evicted for the rest.
        works = []
        for source, blocks in missing.items():
            kept = stream.blocks[source]
            if len(blocks):
                works += self._production.start(
                    stream, source, blocks[kept.state(blocks) == ABSENT]
                )
                admitted = kept.state(blocks) != ABSENT
                own.pins.append(kept.pin(blocks[admitted]))
                own.absent[source] = blocks[~admitted]
            self._production.wait_for(part, source, own.needed[source])
        return works

    def note_failures(self, part: BatchPart, own: PartBlocks) -> None:
        """Once the part waits for nothing: adds the blocks that failed to its absent ones."""
        for source, blocks in own.needed.items():
            failed = blocks[part.stream.blocks[source].state(blocks) != READY]
            absent = np.concatenate([own.absent.pop(source, failed), failed])
            if len(absent):
                own.absent[source] = absent

    def release(self, own: PartBlocks) -> None:
        while own.pins:
            own.pins.pop().release()

    def _unpinned_essential_bytes(self, part: BatchPart, own: PartBlocks) -> int:
        needed = ((part.stream.blocks[source], some) for source, some in own.needed.items())
        return sum(kept.unpinned_bytes(some) for kept, some in needed if kept.kept.essential)


def _can_use_lease(part: BatchPart, kept: BlockSet, blocks: Indices) -> bool:
    """Whether a part of many samples can be spared finding out which blocks it needs.

    That rests on the client's word that the samples lie in the shuffle window. So the worker checks
    it, in a pass over all of the source's blocks, which must be few beside the samples.
    """
    many = part.stop - part.start >= len(kept.kept.blocks) // 4 >= 1
    return many and not part.losses and bool((kept.state(blocks) == READY).all())
