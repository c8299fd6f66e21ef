"""A catalog together with every decision about how to read it."""

import math
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from h5feed_protocol.order import Plan
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog
from h5feed_server.index.model import Route
from h5feed_server.plan.blocks import BlockGrid, blocks_of, large_blocks_of
from h5feed_server.plan.cost import Cost, cost_of
from h5feed_server.plan.records import RecordKeys, record_keys_of
from h5feed_server.plan.segments import segments_of
from h5feed_server.plan.shuffle import (
    fine_plan,
    group_bytes,
    group_sizes,
    plan_by_blocks,
    plan_by_cost,
    plan_full,
    shuffle_plan_of,
)
from h5feed_server.plan.tiers import (
    ROOM_FOR_BLOCKS,
    SIZE_SLACK,
    DiskTier,
    KeptSource,
    Tier,
    choose_tiers,
    is_decoded_nearby,
    is_far,
)
from h5feed_server.store.retries import host_of

_UNSHUFFLED_LEASE = 32 << 20
_MUCH_KEPT = 1 << 30
_REDUCED = 0.4
"""Blocks that do not fit the budget are cut to this fraction of it, so that two of them do."""


class DatasetPlan(msgspec.Struct, frozen=True):
    """All that the dispatcher and the workers know of one version of a dataset."""

    catalog: Catalog
    costs: tuple[Cost, ...]
    """By source, what reading the files as they are costs."""
    kept: dict[int, KeptSource]
    """By source, for those that are kept as blocks."""
    plan: Plan
    mixing: str
    """A warning for loaders that shuffle, where the plan mixes poorly."""
    lease_length: int
    """The samples that an unshuffled loader leases at a time, or 0 where it needs no lease."""
    lease_bytes: dict[int, int]
    """By essential source, the most that the blocks of those samples take."""
    shuffle_bytes: dict[int, int]
    """The same for a shuffle window of `plan`."""
    records: RecordKeys | None = None
    """Under `decode` or `prepare`."""
    fine_plan: Plan | None = None
    """Where `plan` is one group, the one that partitions use in its place."""

    @property
    def blocks(self) -> dict[int, BlockGrid]:
        return {number: kept.blocks for number, kept in self.kept.items()}

    @property
    def server(self) -> str:
        """The one that its first URL lies on, or else ""."""
        return next((host_of(file.name) for file in self.catalog.items.versions if file.url), "")

    @property
    def costly(self) -> bool:
        """Whether a host saves much work by reading only a part of the data."""
        windows = len(self.plan.sizes()) > self.plan.window
        kept = sum(blocks.cost.total for blocks in self.blocks.values())
        return bool(windows or self.server or self.records or kept > _MUCH_KEPT)

    def window_bytes(self, plan: Plan, partitions: int = 1) -> dict[int, int]:
        """By essential source, the most that its blocks take in one shuffle window of any plan."""
        if partitions > 1:  # A partition may begin and end within a group.
            groups = -(-len(plan.sizes()) // partitions) + 1
            plan = msgspec.structs.replace(plan, window=min(plan.window, groups))
        if plan == self.plan:
            return self.shuffle_bytes
        essential = {number: self.kept[number].blocks for number in self.shuffle_bytes}
        return _window_bytes(self.catalog, plan, essential)


def plan_dataset(catalog: Catalog, memory: int, disk: DiskTier | None = None) -> DatasetPlan:
    """`memory` and `disk` decide what is kept where, and never the order."""
    sources, mode = catalog.sources, shuffle_plan_of(catalog)
    fields = list(map(catalog.readers_of, range(len(sources))))
    costs = tuple(cost_of(catalog, *pair) for pair in zip(sources, fields, strict=True))

    def grids(large: Iterable[int], parts: Mapping[int, int]) -> dict[int, BlockGrid]:
        found = {
            number: large_blocks_of(catalog, source, fields[number], parts.get(number, 1))
            if number in large
            else blocks_of(catalog, source, fields[number], costs[number], parts.get(number, 1))
            for number, source in enumerate(sources)
        }
        return {number: blocks for number, blocks in found.items() if blocks}

    stored = [
        n for n, source in enumerate(sources) if source.encodings[0].route is not Route.ATTRIBUTE
    ]
    large = stored if mode == "blocks" else []
    blocks = grids(large, {})
    essential = [number for number in blocks if number in large or costs[number].costly]
    if mode == "blocks":
        plan, mixing = plan_by_blocks(catalog, costs, blocks)
    elif mode == "full":
        plan, mixing = plan_full(catalog, costs), ""
    else:
        plan, mixing = plan_by_cost(catalog, costs, {n: blocks[n] for n in essential})
    fine = None
    if plan.groups and len(plan.sizes()) == 1:
        fine = fine_plan(catalog, costs, {number: blocks[number] for number in essential})

    far = [n for n in stored if n not in blocks and is_far(catalog, sources[n], disk)]
    # The last run of each group reaches into the next block, which would double the decoding.
    narrow = [n for n in large if fields[n][0].runs and is_decoded_nearby(catalog, costs[n])]
    if far or narrow:
        large = [number for number in (*large, *far) if number not in narrow]
        blocks = grids(large, {})
    windows = _window_bytes(catalog, plan, {number: blocks[number] for number in essential})
    tiers = choose_tiers(blocks, windows, memory, disk)
    records = record_keys_of(catalog) if catalog.config.has_records else None
    if records:  # Cheap blocks would be read once, and would then only take the records' room.
        once = [n for n in tiers if not records.frames or all(field.image for field in fields[n])]
        tiers = {n: tiers[n] for n in tiers if n in essential or n in large or n not in once}
    in_memory = [number for number in essential if tiers[number] is Tier.MEMORY]
    together = sum(blocks[number].largest for number in in_memory)
    if together > ROOM_FOR_BLOCKS * memory:
        blocks = grids(large, dict.fromkeys(in_memory, math.ceil(together / (_REDUCED * memory))))
    lease_length, lease_bytes = 0, dict.fromkeys(essential, 0)
    if plan.groups and essential:
        leader = max(essential, key=lambda number: blocks[number].cost.alone)
        sizes = group_sizes(catalog, leader, blocks[leader])
        group = int(group_bytes(catalog, leader, blocks[leader], sizes).max())
        groups = max(min(_UNSHUFFLED_LEASE, memory // 8) // max(group, 1), 1)
        lease_length, leased = int(sizes.max()) * groups, {n: blocks[n] for n in essential}
        lease_bytes = _window_bytes(catalog, Plan.of_groups(sizes, groups), leased)
    # Tiles come last, so that they change no group and no order.
    kept = {}
    for number in sorted(tiers):
        grid = blocks[number].tiled()
        segments = segments_of(catalog, sources[number], grid)
        identity = digest([segments.digests.data])
        kept[number] = KeptSource(grid, segments, tiers[number], number in essential, identity)
    return DatasetPlan(
        catalog, costs, kept, plan, mixing, lease_length, lease_bytes, windows, records, fine
    )


def _window_bytes(catalog: Catalog, plan: Plan, blocks: Mapping[int, BlockGrid]) -> dict[int, int]:
    """By source, the most bytes that its blocks take in one shuffle window."""
    if not plan.groups:
        return dict.fromkeys(blocks, 0)
    sizes, needs = plan.sizes(), {}
    for number, grid in blocks.items():
        largest_groups = np.sort(group_bytes(catalog, number, grid, sizes))[-plan.window :]
        needs[number] = math.ceil(min(largest_groups.sum(), grid.cost.total) * SIZE_SLACK)
    return needs
