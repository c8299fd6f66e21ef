"""Turns netCDF's packed numbers into their values, as the netCDF4 package does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Unpacking
from h5feed_server.columns import Column, collapse, equals, pick


def unpacked(
    stored: NDArray[Any], unpacking: Unpacking, array: Column, sizes: Indices
) -> NDArray[Any]:
    """`stored` is flat, and consists of runs of these sizes, each from its `array`."""

    def each(column: Column) -> Any:
        own = pick(column, array) if type(column) is int else column[array]
        if not np.ndim(own) or (own == own[0]).all():
            return np.ravel(own)[0]
        return np.repeat(own, sizes)

    single = equals(collapse(pick(unpacking.single, array)), 1)
    values = stored.astype(np.result_type(stored.dtype, np.float32 if single else np.float64))
    if stored.dtype.kind == "i" and not equals(unpacking.unsigned, 0):
        wrapped = (stored < 0) & (each(unpacking.unsigned) > 0)
        np.add(values, 2.0 ** (8 * stored.itemsize), out=values, where=wrapped)
    missing = [(stored == fill) | (values == fill) for fill in map(each, unpacking.missing.T)]
    values *= each(unpacking.scale).astype(values.dtype)
    values += each(unpacking.offset).astype(values.dtype)
    for mask in missing:
        values[mask] = np.nan
    return values
