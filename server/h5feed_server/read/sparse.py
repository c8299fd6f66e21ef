"""Reads the rows of a sparse matrix as two ragged fields, and makes dense rows or CSR of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes, csr_arrays
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField, SparseMatrix
from h5feed_server.ints import broadcast, equals, pick
from h5feed_server.plan.boxes import Boxes, CsrPlace, Place, as_array, boxes_of_runs
from h5feed_server.plan.runs import StoredRuns, stored_runs
from h5feed_server.plan.samples import Samples
from h5feed_server.read.targets import Destination, bytes_of

SourcesReader = Callable[[int, Boxes, Destination], None]
"""Reads boxes of the source with this number."""


def read_sparse(
    catalog: Catalog,
    field: ResolvedField,
    samples: Samples,
    place: Place,
    buffer: Bytes,
    read: SourcesReader,
) -> None:
    """Dense rows are added to zeros, which the buffer must hold unless the field is padded."""
    matrix = field.sparse
    assert matrix
    runs = stored_runs(catalog, matrix.data, samples)
    first, count = np.cumsum(runs.length) - runs.length, int(runs.length.sum())
    if isinstance(place, CsrPlace):
        data, indices = _in_batch(matrix, place, buffer, len(runs.length))
    else:
        data, indices = np.empty(count, field.dtype), np.empty(count, matrix.indices.dtype)
    for part, values in ((matrix.data, data), (matrix.indices, indices)):
        packed = Place(first * values.itemsize, [values.itemsize])
        boxes = boxes_of_runs(catalog, part, runs, samples, packed)
        read(part.source, boxes, Destination(bytes_of(values), values.dtype))
    _check_range(matrix, indices, runs, first)
    if not isinstance(place, CsrPlace):
        _scatter(field, samples, runs, place, buffer, data, indices)


def _in_batch(
    matrix: SparseMatrix, place: CsrPlace, buffer: Bytes, rows: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The samples' share of the batch's values and indices. Their row pointers get written."""
    pointers, index = place.pointers, matrix.indices.dtype
    data, indices, indptr = csr_arrays(
        buffer,
        int(place.targets[0]),
        matrix.data.dtype,
        index,
        len(pointers) - 1,
        int(pointers[-1]),
    )
    own = slice(place.first * place.rows, place.first * place.rows + rows + 1)
    indptr[own] = pointers[own]
    values = slice(pointers[own][0], pointers[own][-1])
    return data[values], indices[values]


def _check_range(
    matrix: SparseMatrix, indices: NDArray[Any], runs: StoredRuns, first: Indices
) -> None:
    unsigned = indices.view(f"u{indices.itemsize}")  # A negative index then counts as too large.
    if len(indices) and unsigned.max() >= matrix.width:
        at = int(np.argmax(unsigned >= matrix.width))
        run = int(first.searchsorted(at, "right")) - 1
        raise ValueError(
            f"entry {runs.start[run] + at - first[run]} of its indices is {indices[at]}, but the "
            f"matrix has {matrix.width} columns"
        )


def _scatter(
    field: ResolvedField,
    samples: Samples,
    runs: StoredRuns,
    place: Place,
    buffer: Bytes,
    data: NDArray[Any],
    indices: NDArray[Any],
) -> None:
    assert field.sparse
    size = field.dtype.itemsize
    strides = {
        axis: pick(stride, runs.sample) // size
        for axis, stride in zip(field.axes, place.strides, strict=True)
    }
    rows = as_array(place.targets)[runs.sample] // size + runs.number * strides.get(0, 0)
    step, width = strides.get(1, 0), field.shape[field.axes.index(1)] if 1 in field.axes else 1
    into = buffer[: len(buffer) // size * size].view(field.dtype)
    if field.ragged and field.pad_value:
        into[rows[:, None] + broadcast(step, len(rows))[:, None] * np.arange(width)] = 0
    column = indices
    if field.sparse.positions is not None:
        column = field.sparse.positions[column]
    if 1 in field.crop_axes:
        origin = samples.origin[field.crop_axes.index(1)][runs.sample]
        column = column - np.repeat(origin, runs.length)
    wanted = None if column is indices else (column >= 0) & (column < width)
    if not equals(step, 1):
        column = column * np.repeat(broadcast(step, len(rows)), runs.length)
    places = np.repeat(rows, runs.length)
    places += column
    if wanted is not None:
        places, data = places[wanted], data[wanted]
    np.add.at(into, places, data)  # An index may repeat in a row, and SciPy then sums too.
