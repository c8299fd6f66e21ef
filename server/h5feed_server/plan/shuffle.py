"""Chooses how a dataset is shuffled, from its files and its config alone.

Nothing about the host may enter here, or ranks on unequal hosts would disagree on the order.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from h5feed_protocol.limits import MAX_GROUPS
from h5feed_protocol.order import Plan
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import size
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.sizes import parse_size, setting
from h5feed_server.ints import Ints, expand, pick
from h5feed_server.plan.blocks import LARGE_READ, BlockGrid
from h5feed_server.plan.cost import CHEAP, Cost, bytes_touched
from h5feed_server.plan.groups import group_starts
from h5feed_server.plan.samples import row_runs

GOOD_MIX = 16
"""With fewer groups in a window, sorted data trains visibly worse."""
WIDE_MIX = 64
"""With fewer, a dataset is shuffled fully, unless its config says how to shuffle."""

_SMALL_FRACTION, _ALWAYS_SMALL = 1 / 20, 64 << 20
_SAMPLES_IN_FLIGHT, _MOST_IN_FLIGHT = 256, 4 << 30
_OVERHEAD = 1.2
"""Allows for the rounding of blocks' sizes, and for HDF5's own caches."""
_DISK_OVERHEAD = 1.4
"""Allows for that rounding, for indexes, and for the fifth of a disk that the cache leaves free."""


def shuffle_plan_of(catalog: Catalog) -> str:
    """The dataset's `shuffle_plan`, which for URLs is "blocks" unless it says otherwise."""
    remote = catalog.items.is_remote
    chosen = catalog.config.shuffle_plan or "auto"
    return "blocks" if remote and chosen == "auto" else chosen


def is_too_narrow(catalog: Catalog, window: int, groups: int, samples: int) -> bool:
    """Whether windows of so many groups give way to a full shuffle."""
    unset = not (catalog.config.shuffle_plan or catalog.config.shuffle_buffer)
    # Where each sample is a group, permuting the groups is a full shuffle already.
    return unset and window < min(WIDE_MIX, groups) and groups < samples


def plan_full(catalog: Catalog, costs: Sequence[Cost]) -> Plan:
    """A full permutation. Where samples are costly it is one shuffle window, which is leased."""
    return Plan(catalog.samples) if _is_cheap(costs) else _one_window(catalog)


def plan_by_cost(
    catalog: Catalog, costs: Sequence[Cost], costly: Mapping[int, BlockGrid]
) -> tuple[Plan, str]:
    """A full permutation where that is cheap. Gives the plan, and a warning if it is a poor one."""
    if _is_cheap(costs):
        return Plan(catalog.samples), ""
    return _plan_windows(catalog, costs, costly)


def plan_by_blocks(
    catalog: Catalog, costs: Sequence[Cost], blocks: Mapping[int, BlockGrid]
) -> tuple[Plan, str]:
    """Shuffle windows of large blocks, however cheap a sample is by itself."""
    if not blocks:
        return Plan(catalog.samples), ""
    as_blocks = [blocks[n].cost if n in blocks else cost for n, cost in enumerate(costs)]
    return _plan_windows(catalog, as_blocks, blocks)


def fine_plan(catalog: Catalog, costs: Sequence[Cost], costly: Mapping[int, BlockGrid]) -> Plan:
    """A full permutation in one shuffle window, whose groups a loader can deal to partitions."""
    if not (deciding := _deciding(catalog, costs, costly)):
        return Plan(catalog.samples)
    sizes = leading_group_sizes(catalog, deciding)
    return Plan.of_groups(sizes, len(sizes))


def _is_cheap(costs: Sequence[Cost]) -> bool:
    alone, least = sum(cost.alone for cost in costs), sum(cost.least for cost in costs)
    return not any(cost.costly for cost in costs) or alone <= CHEAP * least


def _one_window(catalog: Catalog) -> Plan:
    return Plan.of_groups(np.array([catalog.samples]), 1)


def _deciding(
    catalog: Catalog, costs: Sequence[Cost], costly: Mapping[int, BlockGrid]
) -> dict[int, BlockGrid]:
    """Leaves out the sources that are small enough to be kept whole, as labels are."""
    least = sum(cost.least for cost in costs)
    small = min(least * _SMALL_FRACTION, max(catalog.config.buffer_size, _ALWAYS_SMALL))
    return {number: blocks for number, blocks in costly.items() if blocks.cost.total > small}


def _plan_windows(
    catalog: Catalog, costs: Sequence[Cost], costly: Mapping[int, BlockGrid]
) -> tuple[Plan, str]:
    buffer, deciding = catalog.config.buffer_size, _deciding(catalog, costs, costly)
    decoded = sum(blocks.cost.total for blocks in deciding.values())
    if decoded <= buffer:
        return _one_window(catalog), ""
    sizes = leading_group_sizes(catalog, deciding)
    group = int(np.max(sum(group_bytes(catalog, *source, sizes) for source in deciding.items())))
    sample = int(sum(cost.wanted for cost in costs) / catalog.samples)
    if group > buffer and catalog.config.crop:
        # A crop's cost is bounded by its own size, so a huge volume can still be read.
        waste = sum(cost.alone for cost in costs) / sum(cost.wanted for cost in costs)
        return Plan(catalog.samples), (
            f"{catalog.name}: one item decodes to {size(group)}, more than shuffle_buffer, so "
            f"crops that miss the cache decode {waste:.0f} times their bytes; "
            + remedy(group * min(GOOD_MIX, len(sizes)), sample, decoded)
        )
    window = max(buffer // group, 1)
    if is_too_narrow(catalog, window, len(sizes), catalog.samples):
        return _one_window(catalog), ""
    if window >= min(GOOD_MIX, len(sizes)):
        return Plan.of_groups(sizes, min(window, len(sizes))), ""
    return Plan.of_groups(sizes, window), (
        f"{catalog.name}: the chunks allow only a poor shuffle: a batch draws on {window} of "
        f"{len(sizes)} blocks of {size(group)}, each up to {sizes.max()} consecutive samples, "
        "which harms training if the file is sorted; "
        + remedy(min(group * GOOD_MIX, int(decoded)), sample, decoded)
    )


def remedy(buffer: int, sample: int, decoded: float) -> str:
    """How to mix well: by keeping all `decoded` bytes on disk, or with a `buffer` in memory."""
    rounded = parse_size(setting(buffer).strip('"'))
    return (
        f'set shuffle_plan = "full" and a cache_dir with {disk_for(decoded)} free, or '
        f"set shuffle_buffer = {setting(buffer)} and memory = {memory_for(rounded, sample)} or "
        "more, or rewrite the data with `h5feed pack`"
    )


def disk_for(decoded: float) -> str:
    """The free space in which a `cache_dir` of the default size holds so many bytes of blocks."""
    return size(decoded * _DISK_OVERHEAD)


def memory_for(decoded: int, sample: int) -> str:
    """A `memory` setting that holds so many decoded bytes beside a loader's batches."""
    batches = min(_SAMPLES_IN_FLIGHT * sample, max(4 * sample, _MOST_IN_FLIGHT))
    return setting(int((decoded + batches) * _OVERHEAD))


def leading_group_sizes(catalog: Catalog, blocks: Mapping[int, BlockGrid]) -> Indices:
    """The groups of the source among these that a shuffle must follow."""
    if shuffle_plan_of(catalog) == "blocks":
        # Every source costs a block for a sample, so the one with the most bytes must lead.
        leader = max(blocks, key=lambda number: blocks[number].cost.total)
        return _joined_group_sizes(catalog, leader, blocks[leader])
    leader = max(blocks, key=lambda number: blocks[number].cost.alone)
    return group_sizes(catalog, leader, blocks[leader])


def group_sizes(catalog: Catalog, number: int, blocks: BlockGrid) -> Indices:
    """The samples whose first row lies in each run of blocks, in the order of the samples."""
    bounds, config = catalog.bounds, catalog.config
    starts = bounds[:-1]
    if catalog.is_rearranged(number):
        starts = group_starts(catalog, number, blocks)
    elif blocks.by_rows:
        rows: Ints = catalog.items.per_item(catalog.sources[number], blocks.grid.unit[blocks.lead])
        runs = np.broadcast_to(-(-catalog.rows // rows), len(starts))
        joined = -(-int(runs.sum()) // MAX_GROUPS)
        item, run = expand(-(-runs // joined))
        step = -(-(run * pick(rows, item) * joined + config.window_pad[0]) // config.stride)
        starts = np.minimum(
            starts[item] + (run > 0) * step * pick(catalog.crops, item), bounds[item + 1]
        )
    starts = np.unique(starts[starts < catalog.samples])
    return np.diff(starts[:: -(-len(starts) // MAX_GROUPS)], append=catalog.samples)


def _joined_group_sizes(catalog: Catalog, number: int, blocks: BlockGrid) -> Indices:
    """As `group_sizes`, with neighbouring small items as one group of about one large read."""
    sizes = group_sizes(catalog, number, blocks)
    each = group_bytes(catalog, number, blocks, sizes)
    bins = (np.cumsum(each) - each) // LARGE_READ
    return np.add.reduceat(
        sizes, np.flatnonzero((np.diff(bins, prepend=-1) > 0) | (2 * each > LARGE_READ))
    )


def group_bytes(catalog: Catalog, number: int, blocks: BlockGrid, sizes: Indices) -> Indices:
    """The size of one source's blocks that each group touches."""
    stops = np.cumsum(sizes)
    runs = row_runs(catalog, stops - sizes, stops)
    source = catalog.sources[number]
    if catalog.is_rearranged(number):
        fields = catalog.readers_of(number)
        return bytes_touched(catalog, source, fields, blocks.grid, blocks.cost.cached, runs)
    touched = blocks.bytes_under(catalog, source, runs)
    return np.bincount(runs.range, touched, len(sizes)).astype(np.int64)
