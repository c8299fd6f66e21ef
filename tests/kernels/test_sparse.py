"""Dense rows from the values and the indices of sparse ones."""

import numpy as np
import pytest

from h5feed_server.kernels import library
from h5feed_server.kernels.conversions import NUMBER_TYPES
from tests.kernels.boxes import EXTREMES, misaligned, noise

pytestmark = pytest.mark.usefixtures("each_build")
ROWS = library.SparseRows(
    values=np.ones(4, "f4"),
    indices=np.array([0, 4, 1, 1]),
    lengths=np.array([2, 2]),
    columns=5,
    places=None,
    origin=0,
    width=5,
    target=range(0, 40, 20),
    step=4,
)


@pytest.mark.parametrize("dtype", [*NUMBER_TYPES, np.dtype("c8"), np.dtype("c16")], ids=str)
def test_rows_are_dense_and_repeated_indices_add_up(rng, dtype):
    for _ in range(15):
        count, columns, width = map(int, rng.integers([0, 1, 0], [6, 30, 30]))
        lengths, origin = rng.integers(0, 40, count), rng.integers(0, 9, count)
        indices = rng.integers(0, columns, lengths.sum(), rng.choice(["i4", "i8"]))
        values = rng.uniform(0, 120, (len(indices), 2)).view("c16")[:, 0]
        values = (values if dtype.kind == "c" else values.real).astype(dtype)
        places = rng.integers(-1, columns, columns) if rng.integers(2) else None
        dense = np.zeros((count, 50), dtype)  # The last column takes what is not selected.
        where = indices if places is None else places[indices]
        np.add.at(dense, (np.repeat(np.arange(count), lengths), where), values)

        step = int(rng.choice([1, 2, -1]))
        destination = noise(rng, count * 60 * dtype.itemsize)
        got = destination.view(dtype).reshape(count, 60)
        got[...] = 1
        wanted, first = got.copy(), 59 * (step < 0)
        for row, start in enumerate(origin):
            wanted[row, first::step][:width] = dense[row, start : start + width]
        target = (np.arange(count) * 60 + first) * dtype.itemsize
        geometry = origin, width, target, step * dtype.itemsize
        rows = library.SparseRows(misaligned(values), indices, lengths, columns, places, *geometry)
        library.scatter(rows, destination)
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize("places", [None, np.arange(5)], ids=["all", "selected"])
def test_an_index_outside_the_columns_is_named(places):
    for dtype, index in [("i4", 5), ("i4", -1), ("i8", 2**32), ("i8", -(2**63))]:
        rows = ROWS._replace(indices=np.array([0, 4, index, 1], dtype), places=places)
        with pytest.raises(library.BadIndex, match=r"^2$"):
            library.scatter(rows, np.zeros(40, np.uint8))


def test_rows_that_leave_a_buffer_are_refused():
    changes = [{"width": 6}, {"step": 5}, {"lengths": np.array([2, 3])}, {"target": range(20, 22)}]
    for number in filter(None, EXTREMES):
        column = np.array([0, number])
        changes += {"width": number}, {"step": number}, {"lengths": column}, {"target": column}
    library.scatter(ROWS, np.zeros(40, np.uint8))
    for change in changes:
        with pytest.raises(OSError, match="outside"):
            library.scatter(ROWS._replace(**change), np.zeros(40, np.uint8))
