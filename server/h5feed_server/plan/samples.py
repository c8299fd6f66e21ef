"""From a sample's number to its item, first row and crop origin."""

import msgspec
import numpy as np

from h5feed_protocol.permutation import Hashes, Indices, Purpose, hashed, mix
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.samples import tile_counts
from h5feed_server.columns import Column, equals, expand, pick, picks


class Samples(msgspec.Struct, frozen=True):
    """Where some samples lie in their items."""

    index: Indices
    item: Column
    row: Column
    """The first row. It is negative where a window begins in its padding."""
    origin: list[Column]
    keys: Hashes | None
    """What each sample's random choices follow from."""

    def __len__(self) -> int:
        return len(self.index)

    def cut(self, start: int, stop: int) -> "Samples":
        if stop - start == len(self.index):
            return self
        part = slice(start, stop)
        item, row, *origin = picks([self.item, self.row, *self.origin], part)
        keys = None if self.keys is None else self.keys[part]
        return Samples(self.index[part], item, row, origin, keys)


def is_random(catalog: Catalog) -> bool:
    return bool(catalog.transform or (catalog.config.crop and not catalog.config.crop_stride))


def locate(
    catalog: Catalog, index: Indices, draws: Indices | None, seed: int, epoch: int
) -> Samples:
    """Saved states rely on the keys and origins that this gives, so they never change."""
    config = catalog.config
    item, within = _item_of(catalog, index)
    keys = None
    if is_random(catalog):
        keys = hashed(index, mix(Purpose.SAMPLE, seed, epoch))
        keys = hashed(np.zeros_like(index) if draws is None else draws, keys)
    origin: list[Column] = []
    if config.crop:
        within, number = np.divmod(within, pick(catalog.crops, item))
        extents = picks(catalog.crop_extents, item)
        slack = [extent - crop for extent, crop in zip(extents, config.crop, strict=True)]
        if config.crop_stride:
            for axis, tiles in reversed(list(enumerate(tile_counts(config, extents)))):
                number, tile = np.divmod(number, tiles)
                origin.insert(0, np.minimum(tile * config.crop_stride[axis], slack[axis]))
        elif keys is not None:
            for axis, room in enumerate(slack):
                noise = hashed(keys, mix(Purpose.ORIGIN, axis)) >> np.uint64(1)
                origin.append(noise.astype(np.int64) % (room + 1))
    return Samples(index, item, _first_row(catalog, within), origin, keys)


class RowRuns(msgspec.Struct, frozen=True):
    """Ranges of samples as runs of rows. A range has one run in each item that it reaches."""

    range: Indices
    """For each run, the number of its range."""
    item: Indices
    start: Indices
    stop: Indices


def row_runs(catalog: Catalog, starts: Indices, stops: Indices) -> RowRuns:
    bounds = catalog.bounds
    first, last = (bounds.searchsorted(edge, "right") - 1 for edge in (starts, stops - 1))
    owner, number = expand(last - first + 1)
    item = first[owner] + number
    low = np.maximum(starts[owner], bounds[item]) - bounds[item]
    high = np.minimum(stops[owner], bounds[item + 1]) - bounds[item]
    owner, item, low, high = (values[high > low] for values in (owner, item, low, high))
    crops, last_row = pick(catalog.crops, item), pick(catalog.rows, item) - 1
    start = _first_row(catalog, low // crops)
    end = _first_row(catalog, (high - 1) // crops) + (catalog.config.window or 1) - 1
    start, end = (np.clip(np.broadcast_to(row, item.shape), 0, last_row) for row in (start, end))
    return RowRuns(owner, item, start, end + 1)


def _item_of(catalog: Catalog, index: Indices) -> tuple[Column, Indices]:
    if len(catalog.bounds) == 2:
        return 0, index
    item = catalog.bounds.searchsorted(index, "right") - 1
    return item, index - catalog.bounds[item]


def _first_row(catalog: Catalog, step: Indices) -> Column:
    config = catalog.config
    if equals(catalog.rows, 1) and not config.window:
        return 0
    if config.stride > 1:
        step = step * config.stride
    return step - config.window_pad[0] if config.window_pad[0] else step
