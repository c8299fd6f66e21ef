"""Groups the samples that share blocks, where items are only parts of their arrays."""

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import Ints, broadcast, expand, pick, picks
from h5feed_server.plan.blocks import BlockGrid
from h5feed_server.plan.runs import stored_row
from h5feed_server.plan.samples import first_row, within_items

_MOST_JOINED, _JOINED_BYTES, _JOINED_SHARE = 8, 4 << 20, 64
"""A run that crosses the edge of a group has a block decoded twice. So groups of runs span several
blocks, up to so many bytes and to one part in so many of `shuffle_buffer`."""


def group_starts(catalog: Catalog, number: int, blocks: BlockGrid) -> Indices:
    """The samples whose first row lies in another block than that of the sample before them."""
    field, source = catalog.readers_of(number)[0], catalog.sources[number]
    bounds, lead, units = catalog.bounds, blocks.lead, list(blocks.grid.unit)
    if field.runs:
        most = min(_JOINED_BYTES, catalog.config.buffer_size // _JOINED_SHARE)
        joined = np.clip(most // np.maximum(blocks.full_size, 1), 1, _MOST_JOINED)
        units[lead] = units[lead] * (joined if np.ndim(joined) else int(joined))
    units = [catalog.items.per_item(source, unit) for unit in units]
    # Where a block holds the rows of several items side by side, those items stay together.
    beside = [axis for axis in field.corner if axis != lead and axis < len(units)]
    by_rows = blocks.by_rows and all(np.all(units[axis] == 1) for axis in beside)
    starts = bounds[:-1]
    if by_rows:
        starts = np.append(starts, _at_edges(catalog, field, lead, units[lead]))
    starts = np.unique(starts[starts < catalog.samples])
    item = bounds.searchsorted(starts, "right") - 1
    row = first_row(catalog, item, (starts - bounds[item]) // pick(catalog.crops, item))
    row = within_items(catalog, item, broadcast(row, len(item)))[1] if by_rows else 0
    cells = [catalog.items.array_of(source, item)]
    cells += [pick(field.corner[axis] // units[axis], item) for axis in beside]
    if by_rows or not beside:
        cells.append(_position(field, lead, item, row) // pick(units[lead], item))
    changes = [np.diff(broadcast(cell, len(item)), prepend=-1) != 0 for cell in cells]
    result: Indices = starts[np.logical_or.reduce(changes)]
    return result


def _position(field: ResolvedField, axis: int, item: Indices, row: Ints) -> Ints:
    """Where rows of items begin in their arrays."""
    if field.runs:
        return stored_row(field, item, broadcast(row, len(item)))
    return pick(field.corner.get(axis, 0), item) + row


def _at_edges(catalog: Catalog, field: ResolvedField, axis: int, unit: Ints) -> Indices:
    """For each edge between blocks within an item, the first sample that begins after it."""
    count, bounds = len(catalog.items), catalog.bounds
    every, rows = np.arange(count), broadcast(catalog.rows, count)
    low, high = (broadcast(_position(field, axis, every, row), count) for row in (0, rows))
    item, number = expand(np.maximum((high - 1) // unit - low // unit, 0))
    edge = ((low // unit)[item] + number + 1) * pick(unit, item)
    row = edge - low[item]
    if field.runs:
        table, first = field.runs.bounds, pick(field.runs.first, item)
        row = (
            table.searchsorted(table[first] + edge) - first - pick(field.corner.get(axis, 0), item)
        )
    crops, first_rows = picks([catalog.crops, catalog.first_row], item)
    if catalog.kept:
        owner = expand(np.diff(bounds) // np.asarray(catalog.crops))[0]
        base = np.cumsum(rows) - rows
        kept = base[owner] + np.clip(catalog.kept.rows, 0, rows[owner] - 1)
        step = kept.searchsorted(base[item] + row) - catalog.kept.first[item]
    else:
        step = np.maximum(-((first_rows - row) // catalog.config.stride), 0)
    result: Indices = np.minimum(bounds[item] + step * crops, bounds[item + 1])
    return result
