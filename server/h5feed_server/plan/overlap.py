"""Which samples share stored values, so that a split can keep them in one part.

Each sample gets a *span*: a range of rows, counted through the whole dataset. Samples whose spans
do not meet have no row in common. What a whole item has, such as an attribute, does not count.
"""

import itertools

import numpy as np

from h5feed_server.catalog.model import Catalog
from h5feed_server.ints import Ints, equals, largest, pick, picks
from h5feed_server.plan.samples import Samples


def samples_overlap(catalog: Catalog) -> bool:
    return rows_repeat(catalog) or not (equals(catalog.crops, 1) or _tiles_are_apart(catalog))


def rows_repeat(catalog: Catalog) -> bool:
    config, window = catalog.config, catalog.config.window or 1
    in_windows = window + _shift(catalog) > config.stride or max(config.window_pad) >= window
    return in_windows or bool(catalog.items.spans)


def spans(catalog: Catalog, samples: Samples) -> list[Ints]:
    """Each sample's first row, and the row after its last."""
    shift, first = _shift(catalog), samples.row
    rows = pick(catalog.rows, samples.item)
    if catalog.items.spans:
        base, stop = picks(catalog.items.spans, samples.item)
        # Which rows of its segment a sample has is then not all told by its own.
        if catalog.config.sample == "item" or any(
            t.rows for t in (catalog.config.fields or {}).values()
        ):
            return [base, stop]
    elif catalog.row_bounds is None:
        base = samples.item * (largest(catalog.rows) + shift)
    else:
        base, rows, first = 0, catalog.row_bounds[-1], first + catalog.row_bounds[samples.item]
    last = first + (catalog.config.window or 1) - 1
    return [base + np.clip(first, 0, rows - 1), base + np.clip(last, 0, rows - 1) + 1 + shift]


def _shift(catalog: Catalog) -> int:
    """How far fields lie apart in one array, as under `rows = ":-1"` beside `rows = "1:"`."""
    shift = 0
    for source in {field.source for field in catalog.fields}:
        corners = [
            field.corner.get(field.row_axis, 0)
            for field in catalog.fields
            if field.source == source and field.row_axis is not None
        ]
        if not all(equals(corner, 0) for corner in corners):
            for corner, other in itertools.combinations(corners, 2):
                gap = np.abs(corner - other)
                shift = max(shift, int(np.max(gap * (gap < catalog.rows))))
    return shift


def _tiles_are_apart(catalog: Catalog) -> bool:
    """Whether the crops are tiles that only touch, with no field that all of them share."""
    config = catalog.config
    if not config.crop or config.crop_stride != config.crop:
        return False
    whole = any(not (field.crop_axes or field.image) for field in catalog.fields)
    axes = zip(catalog.crop_extents, config.crop, strict=True)
    return not whole and not any(np.any(extent % crop) for extent, crop in axes)
