"""A catalog together with every decision about how to read it."""

import math
from collections.abc import Iterable

import msgspec
import numpy as np

from h5feed_protocol.order import Plan
from h5feed_server.catalog.model import Catalog
from h5feed_server.plan.blocks import FRAME_SLACK, Blocks, blocks_of
from h5feed_server.plan.cost import Cost, cost_of
from h5feed_server.plan.grid import Grid
from h5feed_server.plan.runs import Runs, runs_of
from h5feed_server.plan.shuffle import group_bytes, group_sizes, plan_shuffle

_UNSHUFFLED_LEASE = 32 << 20
_TOO_LARGE, _REDUCED = 0.75, 0.4
"""Blocks above the first share of the budget are cut to the second, so that two of them fit."""


class Planned(msgspec.Struct, frozen=True):
    catalog: Catalog
    chunks: tuple[Grid, ...]
    costs: tuple[Cost, ...]
    blocks: dict[int, Blocks]
    """By source, for those that are cached."""
    runs: dict[str, Runs]
    """By field, for those that need no boxes."""
    plan: Plan
    mixing: str
    run: int
    """Samples that an unshuffled loader leases at a time, or 0 where it needs no lease."""

    def window_bytes(self, plan: Plan, sources: Iterable[int]) -> int:
        """The most memory that a shuffle window of these sources can take."""
        need = 0.0
        if plan.groups:
            sizes = plan.sizes()
            for number in sources:
                if number in self.blocks and self.costs[number].costly:
                    groups = group_bytes(self.catalog, number, self.blocks[number], sizes)
                    need += min(np.sort(groups)[-plan.window :].sum(), self.costs[number].total)
        return math.ceil(need * FRAME_SLACK)


def plan_dataset(catalog: Catalog, memory: int) -> Planned:
    """`memory` may change the blocks, and never the plan."""
    readers = [
        [field for field in catalog.fields if field.source == number]
        for number in range(len(catalog.sources))
    ]
    costs = tuple(cost_of(catalog, *pair) for pair in zip(catalog.sources, readers, strict=True))

    def blocks_in(parts: int) -> dict[int, Blocks]:
        found = (
            blocks_of(catalog, source, fields, cost, parts if cost.costly else 1)
            for source, fields, cost in zip(catalog.sources, readers, costs, strict=True)
        )
        return {number: blocks for number, blocks in enumerate(found) if blocks}

    blocks = blocks_in(1)
    costly = [number for number in blocks if costs[number].costly]
    plan, mixing = plan_shuffle(catalog, costs, {number: blocks[number] for number in costly})
    together = sum(blocks[number].largest for number in costly)
    if together > _TOO_LARGE * memory:
        blocks = blocks_in(math.ceil(together / (_REDUCED * memory)))
    run = 0
    if plan.groups:
        leader = max(costly, key=lambda number: costs[number].alone)
        sizes = group_sizes(catalog, leader, blocks[leader])
        group = int(group_bytes(catalog, leader, blocks[leader], sizes).max())
        run = int(sizes.max()) * max(min(_UNSHUFFLED_LEASE, memory // 8) // group, 1)
    chunks = tuple(Grid.over(source.shape, source.chunk) for source in catalog.sources)
    runs = {
        field.name: found
        for field in catalog.fields
        if (found := runs_of(catalog, field, chunks[field.source], blocks.get(field.source)))
    }
    return Planned(catalog, chunks, costs, blocks, runs, plan, mixing, run)
