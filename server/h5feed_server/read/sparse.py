"""Reads the rows of a sparse matrix as two ragged fields, and makes dense rows or CSR of them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes, csr_arrays
from h5feed_server.catalog.model import Catalog, ResolvedField, SparseMatrix
from h5feed_server.ints import Ints, as_array, broadcast, pick, picks, smallest
from h5feed_server.kernels import library
from h5feed_server.plan.boxes import Boxes, CsrPlace, Place, boxes_of_runs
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
    to: Destination,
    read: SourcesReader,
) -> None:
    matrix = field.sparse
    assert matrix
    runs = stored_runs(catalog, matrix.data, samples)
    first, count = np.cumsum(runs.length) - runs.length, int(runs.length.sum())
    if isinstance(place, CsrPlace):
        data, indices = _in_batch(matrix, place, to.buffer, len(runs.length))
    else:
        data, indices = np.empty(count, field.dtype), np.empty(count, matrix.indices.dtype)
    for part, values in ((matrix.data, data), (matrix.indices, indices)):
        packed = Place(first * values.itemsize, [values.itemsize])
        boxes = boxes_of_runs(catalog, part, runs, samples, packed)
        read(part.source, boxes, Destination(bytes_of(values), values.dtype))
    rows = _rows(catalog, field, runs, data, indices)
    try:
        if isinstance(place, CsrPlace):
            unsigned = indices.view(f"u{indices.itemsize}")  # A negative index is then too large.
            if unsigned.max(initial=0) >= smallest(rows.columns):
                beyond = unsigned >= broadcast(rows.columns, len(first)).repeat(runs.length)
                if beyond.any():
                    raise library.BadIndex(beyond.argmax())
        else:
            library.scatter(_placed(rows, field, samples, runs, place), to.buffer, to.streamed)
    except library.BadIndex as error:
        run = int(first.searchsorted(at := error.args[0], "right")) - 1
        raise ValueError(
            f"entry {runs.start[run] + at - first[run]} of its indices is {indices[at]}, but the "
            f"matrix has {pick(rows.columns, run)} columns"
        ) from None


def aligned_columns(
    catalog: Catalog, field: ResolvedField, samples: Samples, arrays: list[NDArray[Any]]
) -> list[NDArray[Any]]:
    """What the field's alignment leaves of CSR arrays, with each row's indices in order."""
    assert field.sparse
    runs = stored_runs(catalog, field.sparse.data, samples)
    return library.aligned_csr(_rows(catalog, field, runs, *arrays[:2]))


def _rows(
    catalog: Catalog,
    field: ResolvedField,
    runs: StoredRuns,
    data: NDArray[Any],
    indices: NDArray[Any],
) -> library.SparseRows:
    table, columns = field.alignment.table if field.alignment else 0, field.extents[1]
    if not isinstance(table, int):
        table = pick(table, catalog.items.array_of(catalog.sources[field.source], runs.item))
    columns = pick(columns, runs.item)
    return library.SparseRows(data, indices, runs.length, columns, field.alignment, table)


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
    part = slice(place.first * place.rows, place.first * place.rows + rows + 1)
    indptr[part] = pointers[part]
    values = slice(pointers[part][0], pointers[part][-1])
    return data[values], indices[values]


def _placed(
    rows: library.SparseRows, field: ResolvedField, samples: Samples, runs: StoredRuns, place: Place
) -> library.SparseRows:
    strides = dict(zip(field.axes, picks(place.strides, runs.sample), strict=True))
    origin: Ints = 0
    if 1 in field.crop_axes:
        origin = pick(samples.origin[field.crop_axes.index(1)], runs.sample)
    return rows._replace(
        origin=origin,
        width=int(field.shape[field.axes.index(1)]) if 1 in field.axes else 1,
        target=as_array(place.targets)[runs.sample] + runs.number * strides.get(0, 0),
        step=strides.get(1, 0),
    )
