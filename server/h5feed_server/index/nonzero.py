"""Picks some of the non-zero elements of an array, from each of its rows, for `crop_focus`."""

import math
from collections.abc import Iterator
from typing import Any

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.permutation import Indices, hashed
from h5feed_server.config.selection import Term
from h5feed_server.index.queries import QueriedFile
from h5feed_server.ints import expand
from h5feed_server.names import Names

# Saved states rely on the elements that these numbers pick, so they never change.
_FEWEST, _MOST, _ONE_IN = 64, 4096, 1024
_SLAB = 1 << 24
"""The elements that are read at a time."""


class NonzeroTable(msgspec.Struct, array_like=True):
    """The picked elements of consecutive arrays. All columns are packed int64."""

    counts: bytes
    """For each array."""
    rows: bytes
    """For each element, its row, counted in C order over the query's `row_axes`."""
    places: bytes
    """For each element, its place in its row, counted in C order over the selected elements."""


class NonzeroQuery(msgspec.Struct, frozen=True):
    """Asks for non-zero elements. Without `row_axes`, an array is one row."""

    path: str
    row_axes: tuple[int, ...]
    terms: tuple[Term, ...]
    """What is selected of each of the other axes. Each term acts by itself, and keeps its axis."""

    answer_type = NonzeroTable

    def answer(self, file: QueriedFile, items: Names) -> NonzeroTable:
        counts, rows, places = [], [], []
        for path in file.paths(items, self.path):
            counts.append(0)
            for first, mask in self._slabs(file.array(path)):
                row, place = _picked(mask, first)
                rows.append(row.tobytes())
                places.append(place.tobytes())
                counts[-1] += len(row)
        return NonzeroTable(np.array(counts, np.int64).tobytes(), b"".join(rows), b"".join(places))

    def _slabs(self, array: h5py.Dataset) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """The number of a row, and from there on a mask with one line for each row."""
        axes = self.row_axes
        *outer, rows = [array.shape[axis] for axis in axes] or [1]
        step = max(_SLAB * math.prod(outer) * rows // max(array.size, 1), 1)
        for number, index in enumerate(np.ndindex(*outer)):
            for start in range(0, rows, step):
                row_cuts = [*(slice(at, at + 1) for at in index), slice(start, start + step)]
                cuts = dict(zip(axes, row_cuts, strict=False))
                mask = array[tuple(cuts.get(axis, slice(None)) for axis in range(array.ndim))] != 0
                mask = np.moveaxis(mask, axes, range(len(axes)))
                for axis, term in enumerate(self.terms, len(axes)):
                    chosen: Any = term if isinstance(term, slice) else np.ravel(term)  # type: ignore[arg-type]
                    mask = mask[(*[slice(None)] * axis, chosen)]
                lines = min(step, rows - start)
                yield number * rows + start, mask.reshape(lines, mask.size // lines)


def _picked(mask: NDArray[np.bool_], first: int) -> tuple[Indices, Indices]:
    """Of each line, one element from each of some equal shares of those that are set."""
    found, counts = np.flatnonzero(mask), np.count_nonzero(mask, axis=1)
    wanted = np.minimum(counts, min(max(mask.shape[1] // _ONE_IN, _FEWEST), _MOST))
    line, share = expand(wanted)
    low, high = (edge * counts[line] // wanted[line] for edge in (share, share + 1))
    noise = (hashed(share, hashed(line + first, 0)) >> np.uint64(1)).astype(np.int64)
    chosen = found[(np.cumsum(counts) - counts)[line] + low + noise % (high - low)]
    return line + first, chosen - line * mask.shape[1]
