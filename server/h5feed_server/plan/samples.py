"""From a sample's number to its item, first row and crop origin."""

from collections.abc import Sequence

import msgspec
import numpy as np

from h5feed_protocol.permutation import Hashes, Indices, Purpose, hashed, key_of
from h5feed_server.catalog.crops import origin_of
from h5feed_server.catalog.model import Catalog, Foreground, ResolvedField
from h5feed_server.catalog.samples import tile_counts
from h5feed_server.ints import Ints, broadcast, collapse, equals, expand, pick, picks


class Samples(msgspec.Struct, frozen=True):
    """Where some samples lie in their items."""

    index: Indices
    item: Ints
    row: Ints
    """The first row. It is negative where a window begins in its padding."""
    origin: list[Ints]
    """For a random crop from a record, a large number that is yet to be reduced to its room."""
    keys: Hashes | None
    """What each sample's random choices follow from."""
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.index)

    def take(self, which: Indices | slice) -> "Samples":
        item, row, *origin = picks([self.item, self.row, *self.origin], which)
        keys = None if self.keys is None else self.keys[which]
        return Samples(self.index[which], item, row, origin, keys, self.epoch)

    def cut(self, start: int, stop: int) -> "Samples":
        return self if stop - start == len(self.index) else self.take(slice(start, stop))


def is_random(catalog: Catalog) -> bool:
    has_rng = catalog.transform or catalog.batch_transform
    return bool(has_rng or (catalog.config.crop and not catalog.config.crop_stride))


def locate(
    catalog: Catalog, index: Indices, draws: Indices | None, seed: int, epoch: int
) -> Samples:
    """Saved states rely on the keys and origins that this gives, so they never change."""
    config = catalog.config
    item, within = _item_of(catalog, index)
    keys = None
    if is_random(catalog):
        keys = hashed(index, key_of(Purpose.SAMPLE, seed, epoch))
        keys = hashed(np.zeros_like(index) if draws is None else draws, keys)
    origin: list[Ints] = []
    if config.crop:
        within, number = np.divmod(within, pick(catalog.crops, item))
        extents = picks(catalog.crop_extents, item)
        slack = [extent - crop for extent, crop in zip(extents, config.crop, strict=False)]
        if config.crop_stride:
            for axis, tiles in reversed(list(enumerate(tile_counts(config, extents)))):
                number, tile = np.divmod(number, tiles)
                origin.insert(0, np.minimum(tile * config.crop_stride[axis], slack[axis]))
        elif keys is not None:
            for axis in range(len(config.crop)):
                noise = (hashed(keys, key_of(Purpose.ORIGIN, axis)) >> np.uint64(1)).astype(
                    np.int64
                )
                origin.append(origin_of(noise, slack[axis]) if slack else noise)
    elif not equals(catalog.crops, 1):  # A view of a field before `prepare` repeats it uncropped.
        within = within // pick(catalog.crops, item)
    samples = Samples(index, item, first_row(catalog, item, within), origin, keys, epoch)
    return _focused(catalog, catalog.foreground, samples) if catalog.foreground else samples


def _focused(catalog: Catalog, foreground: Foreground, samples: Samples) -> Samples:
    """Centres some crops on a non-zero element. A sample without any keeps its random crop."""
    config, item, count = catalog.config, samples.item, len(samples)
    assert config.crop_focus and config.crop and samples.keys is not None
    focused = config.crop_focus.field
    first, row = pick(foreground.first, item), samples.row if foreground.by_row else 0
    edges = [row, row + pick(foreground.rows, item) - 1]
    if foreground.by_row:
        edges = [np.clip(edge, 0, pick(catalog.rows, item) - 1) for edge in edges]
    low = foreground.keys.searchsorted(broadcast(first + edges[0], count))
    high = foreground.keys.searchsorted(broadcast(first + edges[1], count), "right")
    chance, choice = (
        (hashed(samples.keys, key_of(Purpose.FOCUS, use)) >> np.uint64(11)).astype(np.int64)
        for use in range(2)
    )
    moved = np.flatnonzero((chance < config.crop_focus.share * 2**53) & (high > low))
    element = low[moved] + choice[moved] % (high - low)[moved]
    origin = [np.array(axis) for axis in samples.origin]
    for axis, (places, crop) in enumerate(zip(foreground.centres, config.crop, strict=True)):
        if places is None:
            centre = foreground.keys[element] - pick(first + row, moved)
            centre //= next(f for f in catalog.fields if f.name == focused).crop_scales[axis]
        else:
            centre = places[element].astype(np.int64)
        room = pick(catalog.crop_extents[axis], pick(item, moved)) - crop
        origin[axis][moved] = np.clip(centre - crop // 2, 0, room)
    return msgspec.structs.replace(samples, origin=[*origin])


def within_items(catalog: Catalog, item: Ints, row: Indices) -> tuple[Ints, Indices]:
    """The items and rows that stand for rows beyond these items' ends.

    They are the rows of the next items under `window_across`, and else the edge rows.
    """
    if (bounds := catalog.row_bounds) is None:
        return item, np.clip(row, 0, pick(catalog.rows, item) - 1)
    row = np.clip(bounds[item] + row, 0, bounds[-1] - 1)
    item = bounds.searchsorted(row, "right") - 1
    return item, row - bounds[item]


class RowRuns(msgspec.Struct, frozen=True):
    """Ranges of samples as runs of rows. A range has one for each item and each gap in it."""

    range: Indices
    """For each run, the number of its range."""
    item: Indices
    start: Indices
    stop: Indices


def row_runs(catalog: Catalog, starts: Indices, stops: Indices) -> RowRuns:
    bounds = catalog.bounds
    breaks = catalog.kept.breaks if catalog.kept else bounds
    owner, item, low, high = _divided(breaks, starts, stops)
    if catalog.kept:
        item = bounds.searchsorted(low, "right") - 1
    crops = pick(catalog.crops, item)
    start, end = (
        broadcast(first_row(catalog, item, (sample - bounds[item]) // crops), len(item))
        for sample in (low, high - 1)
    )
    end = end + (catalog.config.window or 1) - 1
    if (rows := catalog.row_bounds) is None:
        start, end = (within_items(catalog, item, row)[1] for row in (start, end))
        return RowRuns(owner, item, start, end + 1)
    start, end = (np.clip(rows[item] + row, 0, rows[-1] - 1) for row in (start, end))
    run, item, start, stop = _divided(rows, start, end + 1)
    return RowRuns(owner[run], item, start - rows[item], stop - rows[item])


def all_runs(catalog: Catalog) -> RowRuns:
    return row_runs(catalog, np.array([0]), np.array([catalog.samples]))


def _divided(
    edges: Indices, starts: Indices, stops: Indices
) -> tuple[Indices, Indices, Indices, Indices]:
    """Ranges cut at the edges. For each piece: its range, its interval, its start and its stop."""
    first, last = (edges.searchsorted(edge, "right") - 1 for edge in (starts, stops - 1))
    owner, number = expand(last - first + 1)
    interval = first[owner] + number
    low = np.maximum(starts[owner], edges[interval])
    high = np.minimum(stops[owner], edges[interval + 1])
    filled = high > low
    return owner[filled], interval[filled], low[filled], high[filled]


def _item_of(catalog: Catalog, index: Indices) -> tuple[Ints, Indices]:
    if len(catalog.bounds) == 2:
        return 0, index
    item = catalog.bounds.searchsorted(index, "right") - 1
    return item, index - catalog.bounds[item]


def cropped(
    catalog: Catalog, field: ResolvedField, item: Ints, origin: Sequence[Ints]
) -> dict[int, tuple[Ints, Ints]]:
    """By axis, where the crops at these origins begin in a field, and how many values they take."""
    box: dict[int, tuple[Ints, Ints]] = {}
    axes = zip(field.crop_axes, field.crop_scales, origin, catalog.config.crop or (), strict=False)
    for axis, scale, start, extent in axes:
        count: Ints = extent * scale
        if field.padded_crop:
            count = collapse(np.minimum(count, pick(field.cuts[axis].count, item)))
        box[axis] = start if scale == 1 else start * scale, count
    return box


def first_row(catalog: Catalog, item: Ints, step: Indices) -> Ints:
    """Where an item's row or window of this number begins."""
    config = catalog.config
    if equals(catalog.rows, 1) and not config.window:
        return 0
    if catalog.kept:
        return pick(catalog.kept.rows, catalog.kept.first[item] + step)
    if config.stride > 1:
        step = step * config.stride
    return step if equals(catalog.first_row, 0) else step + pick(catalog.first_row, item)
