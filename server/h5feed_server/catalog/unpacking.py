"""Unpacks values that the catalog has read, exactly as a batch would have them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_server import ints
from h5feed_server.catalog.values import Values
from h5feed_server.kernels import library
from h5feed_server.kernels.arithmetic import Unpacking
from h5feed_server.kernels.conversions import as_number, conversion
from h5feed_server.kernels.copies import Arithmetic, CopyPlan


def unpacked(values: Values, unpacking: Unpacking, index: Sequence[int | None]) -> NDArray[Any]:
    """`index` has the place along each axis of which only one was read."""
    stored, shape, axis = values.data, values.shape or (1,), unpacking.axis
    computed = unpacking.computed_in(stored.dtype)
    results = np.empty(len(stored), np.int64 if unpacking.times else computed)
    row = np.arange(len(values.first)) * unpacking.scale.shape[1]
    row += 0 if axis is None else index[axis] or 0
    along = [int(number == axis) for number in range(len(shape))]
    reads, writes = (ints.strides(shape, array.itemsize)[:-1] for array in (stored, results))
    plan = CopyPlan(
        values.first * stored.itemsize,
        values.first * results.itemsize,
        shape[-1] * stored.itemsize,
        shape[:-1],
        reads,
        writes,
        conversion(stored.dtype, computed) or as_number(computed),
        arithmetic=Arithmetic(results.dtype, unpacking, row=row, row_strides=along),
    )
    library.copy(plan, stored.view(np.uint8), results.view(np.uint8))
    return results
