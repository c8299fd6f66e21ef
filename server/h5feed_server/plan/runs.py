"""For ragged and sparse fields: from samples to their rows, and from those to stored rows."""

from typing import NamedTuple

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import Ints, broadcast, equals, expand, pick
from h5feed_server.plan.samples import Samples, cropped, within_items


class StoredRuns(NamedTuple):
    """The rows of some samples, in order, each as a run of its array's stored rows."""

    sample: Indices
    number: Ints
    """Each row's number within its sample."""
    item: Ints
    start: Indices
    length: Indices


def stored_runs(catalog: Catalog, field: ResolvedField, samples: Samples) -> StoredRuns:
    assert field.runs
    config, axis = catalog.config, field.runs.axis
    cut, item, row = field.cuts[axis], samples.item, samples.row
    start, count = pick(cut.start, item), pick(cut.count, item)
    if axis in field.crop_axes:
        origin, count = cropped(catalog, field, item, samples.origin)[axis]
        start = start + origin * cut.step
    sample: Indices = np.arange(len(samples))
    number: Ints = 0
    if not equals(count, 1):
        sample, number = expand(broadcast(count, len(samples)))
        item, row, start = (pick(column, sample) for column in (item, row, start))
    taken = broadcast(start + number * cut.step, len(sample))
    if cut.entries is not None:
        length = pick(field.extents[axis], item) if field.row_axis is None else config.window
        taken = np.array(cut.entries)[taken] % length
    if field.row_axis is not None:
        taken = taken + row
        if any(config.window_pad) or config.window_across:
            item, taken = within_items(catalog, item, taken)
    first = np.asarray(stored_row(field, item, taken))
    return StoredRuns(sample, number, item, first, stored_row(field, item, taken + 1) - first)


def stored_row(field: ResolvedField, item: Ints, row: Ints) -> Ints:
    """Where the runs of these rows of these items begin in their arrays."""
    assert field.runs
    bounds, first = field.runs.bounds, pick(field.runs.first, item)
    return bounds[first + pick(field.corner.get(field.runs.axis, 0), item) + row] - bounds[first]
