"""Decides which sources are kept as blocks, and in which tier.

This is where the host's memory and disk count. Nothing that is decided here can change a batch or
the order of the samples.
"""

import enum
import os
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_server.catalog.model import Catalog, Source
from h5feed_server.ints import distinct, equals
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.cost import Cost
from h5feed_server.plan.segments import Segments

ROOM_FOR_BLOCKS = 0.75
"""The fraction of the budget that blocks can count on beside the batches."""
SIZE_SLACK = 17 / 16
"""What entries take of the arena over their own bytes, since each worker has room in reserve."""
_WORTHWHILE = 3
"""Cheap blocks of more than so many budgets are evicted before most are wanted again."""


class Tier(enum.Enum):
    """Where batches read a source's blocks from."""

    MEMORY = enum.auto()
    """The arena. With a `cache_dir` the blocks are also saved there, and loaded from there."""
    DISK = enum.auto()
    """`cache_dir`, or a temporary file."""


class DiskTier(NamedTuple):
    """What planning needs to know of `cache_dir`."""

    size: int
    device: int


class KeptSource(msgspec.Struct, frozen=True):
    """How the blocks of one source are kept."""

    blocks: BlockGrid
    segments: Segments
    tier: Tier
    essential: bool
    """Whether doing without a block is costly. Such blocks are leased, and may evict others."""
    identity: str
    """A digest of all its keys. Sources of other datasets that have the same are the same."""


def is_far(catalog: Catalog, source: Source, disk: DiskTier | None) -> bool:
    """Whether even a plain copy is worth keeping: of a URL, or of another device than the cache."""
    files = (catalog.items.versions[file] for file in distinct(np.ravel(source.holder)).tolist())
    return any(file.url or (disk and file.device != disk.device) for file in files)


def is_decoded_nearby(catalog: Catalog, cost: Cost) -> bool:
    """Whether a source is compressed and lies on a disk, where the size of reads matters little."""
    return equals(cost.cached, 1) and all(os.major(file.device) for file in catalog.items.versions)


def choose_tiers(
    blocks: Mapping[int, BlockGrid], windows: Mapping[int, int], memory: int, disk: DiskTier | None
) -> dict[int, Tier]:
    """`windows` has, for each essential source, the bytes that a shuffle window takes of it.

    A source that gets no tier is produced straight into the slot each time.
    """
    tiers, room = {}, ROOM_FOR_BLOCKS * memory
    # Without shuffle windows, a source is of use only as a whole.
    sizes = {number: windows.get(number) or blocks[number].cost.total for number in blocks}
    windows_fit_disk = disk is not None and sum(windows.values()) <= disk.size
    # The smallest come first, so that labels stay in memory beside images that do not.
    for number in sorted(blocks, key=lambda number: (number not in windows, sizes[number])):
        if sizes[number] <= room:
            tiers[number], room = Tier.MEMORY, room - sizes[number]
        elif windows_fit_disk if number in windows else disk:
            tiers[number] = Tier.DISK
        elif number in windows or sizes[number] <= _WORTHWHILE * memory:
            tiers[number] = Tier.MEMORY
    return tiers
