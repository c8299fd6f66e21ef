"""Turns netCDF's packed numbers into their values, with the netCDF4 package's arithmetic.

Only `_FillValue` and `missing_value` mark what is missing. That package also masks what lies
outside `valid_range`, and a type's default fill value; here those stay numbers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Unpacking
from h5feed_server.ints import Ints


def unpacked(
    stored: NDArray[Any], unpacking: Unpacking, array: Ints, sizes: Indices
) -> NDArray[Any]:
    """`stored` is flat, and consists of runs of these sizes, each from its `array`."""

    def each(column: NDArray[np.float64]) -> Any:
        by_run = np.ravel(column[array])
        return by_run[0] if (by_run == by_run[0]).all() else np.repeat(by_run, sizes)

    least = np.float32 if unpacking.single else np.float64
    values = stored.astype(np.result_type(stored.dtype, least))
    if np.any(wrap := each(unpacking.wrap)):
        np.add(values, wrap, out=values, where=stored < 0)
    # The fill value of an unsigned variable may be written with either sign.
    missing = [(stored == fill) | (values == fill) for fill in map(each, unpacking.missing.T)]
    values *= each(unpacking.scale).astype(values.dtype)
    values += each(unpacking.offset).astype(values.dtype)
    for mask in missing:
        values[mask] = np.nan
    return values
