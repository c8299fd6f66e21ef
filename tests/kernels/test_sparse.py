"""Dense rows from the values and the indices of sparse ones."""

import numpy as np
import pytest

from h5feed_server.kernels import library
from h5feed_server.kernels.arithmetic import Alignment
from h5feed_server.kernels.conversions import NUMBER_TYPES
from tests.kernels.boxes import EXTREMES, misaligned, noise

pytestmark = pytest.mark.usefixtures("each_build")
ROWS = library.SparseRows(
    values=np.ones(4, "f4"),
    indices=np.array([0, 4, 1, 1]),
    lengths=np.array([2, 2]),
    columns=5,
    origin=0,
    width=5,
    target=range(0, 40, 20),
    step=4,
)


def random_alignment(rng, columns, rows, default=0):
    """Also gives a table for each row."""
    tables = [rng.permutation(50)[:40] for _ in range(3)]
    tables = [np.where(table < columns, table, -1) for table in tables]
    alignment = Alignment.of(1, tables, default, sparse=True)
    return alignment, rng.integers(len(alignment.columns), size=rows)


@pytest.mark.parametrize("dtype", [*NUMBER_TYPES, np.dtype("c8"), np.dtype("c16")], ids=str)
def test_rows_are_dense_and_repeated_indices_add_up(rng, dtype):
    for _ in range(15):
        count, columns, width = map(int, rng.integers([0, 1, 0], [6, 30, 30]))
        lengths, origin = rng.integers(0, 40, count), rng.integers(0, 9, count)
        indices = rng.integers(0, columns, lengths.sum(), rng.choice(["i4", "i8"]))
        values = rng.uniform(0, 120, (len(indices), 2)).view("c16")[:, 0]
        values = (values if dtype.kind == "c" else values.real).astype(dtype)
        dense, alignment, table = np.zeros((count, 50), dtype), None, 0
        np.add.at(dense, (np.repeat(np.arange(count), lengths), indices), values)
        if rng.integers(2):
            alignment, table = random_alignment(rng, columns, count, int(rng.integers(2)))
            dense[:, -1] = alignment.default
            dense = np.take_along_axis(dense, alignment.columns[table], 1)

        step = int(rng.choice([1, 2, -1]))
        destination = noise(rng, count * 60 * dtype.itemsize)
        got = destination.view(dtype).reshape(count, 60)
        got[...] = 1
        wanted, first = got.copy(), 59 * (step < 0)
        for row, start in enumerate(origin):
            wanted[row, first::step][:width] = dense[row, start : start + width]
        target = (np.arange(count) * 60 + first) * dtype.itemsize
        geometry = alignment, table, origin, width, target, step * dtype.itemsize
        rows = library.SparseRows(misaligned(values), indices, lengths, columns, *geometry)
        library.scatter(rows, destination)
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
@pytest.mark.parametrize("width", [0, 1031, 20_000])
def test_streamed_rows_are_the_same_and_leave_their_neighbours(rng, dtype, width):
    lengths, size = np.array([900, 0, 3, 900]), np.dtype(dtype).itemsize
    indices = rng.integers(0, 21_000, lengths.sum())
    values = rng.integers(1, 9, len(indices)).astype(dtype)
    dense = np.zeros((4, 21_000), dtype)
    np.add.at(dense, (np.repeat(np.arange(4), lengths), indices), values)
    got = np.full((4, width + 3), 7, dtype)
    wanted, target = got.copy(), (np.arange(4) * (width + 3) + 1) * size
    wanted[:, 1 : 1 + width] = dense[:, 5 : 5 + width]
    rows = library.SparseRows(values, indices, lengths, 21_000, None, 0, 5, width, target, size)
    library.scatter(rows, got.reshape(-1).view(np.uint8), streamed=True)
    assert np.array_equal(got, wanted)


def test_aligned_csr_rows_have_their_indices_in_order(rng):
    for _ in range(60):
        count, columns = map(int, rng.integers([0, 1], [6, 30]))
        lengths, (alignment, table) = (
            rng.integers(0, 40, count),
            random_alignment(rng, columns, count),
        )
        indices = rng.integers(0, columns, lengths.sum(), rng.choice(["i4", "i8"]))
        row = np.repeat(np.arange(count), lengths)
        entry, place = np.nonzero(alignment.columns[table[row]] == indices[:, None])
        order = np.lexsort((place, row[entry]))
        rows = library.SparseRows(np.arange(len(row)), indices, lengths, columns, alignment, table)
        data, found, pointers = library.aligned_csr(rows)
        assert data.tolist() == entry[order].tolist() and found.tolist() == place[order].tolist()
        assert pointers.tolist() == row[entry].searchsorted(np.arange(count + 1)).tolist()
        assert found.dtype == pointers.dtype == indices.dtype


@pytest.mark.parametrize("chosen", [None, [0, 1, 2, -1, -1]], ids=["all", "selected"])
def test_an_index_outside_the_columns_is_named(chosen):
    alignment = chosen and Alignment.of(1, [chosen], sparse=True)
    for dtype, index in [("i4", 5), ("i4", -1), ("i8", 2**32), ("i8", -(2**63))]:
        rows = ROWS._replace(indices=np.array([0, 4, index, 1], dtype), alignment=alignment)
        with pytest.raises(library.BadIndex, match=r"^2$"):
            library.scatter(rows, np.zeros(40, np.uint8))


def test_rows_that_leave_a_buffer_are_refused():
    changes = [{"width": 6}, {"step": 5}, {"lengths": np.array([2, 3])}, {"target": range(20, 22)}]
    for number in filter(None, EXTREMES):
        column = np.array([0, number])
        changes += {"width": number}, {"step": number}, {"lengths": column}, {"target": column}
        changes.append({"table": column})
    library.scatter(ROWS, np.zeros(40, np.uint8))
    for change in changes:
        with pytest.raises(OSError, match="outside"):
            library.scatter(ROWS._replace(**change), np.zeros(40, np.uint8))
