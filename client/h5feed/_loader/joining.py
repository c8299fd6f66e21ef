"""Makes one batch of the parts that a mix's datasets have given. The parts are left as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset.fields import dtype_of, matrices_of
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.permutation import Indices


class BatchPiece(NamedTuple):
    """One dataset's part of a batch, or of one of its columns."""

    values: Any
    places: Indices
    """Where in the batch its samples belong."""


class Joiner:
    """Knows how the fields of a mix are padded, and which are sparse. A router owns it."""

    def __init__(self, fields: Sequence[FieldInfo]) -> None:
        self._paddings: dict[str, Any] = {
            info.name: np.frombuffer(info.padding, dtype_of(info))[0]
            for info in fields
            if info.padding
        }
        self._matrices = matrices_of(fields)

    def join(self, pieces: Sequence[BatchPiece]) -> dict[str, Any]:
        if len(pieces) == 1:
            return dict(pieces[0].values)
        samples, matrices = sum(len(piece.places) for piece in pieces), dict[str, Any]()
        for names in self._matrices:
            if names[0] in pieces[0].values:
                matrices.update(zip(names, _matrix(pieces, names, samples), strict=True))
        batch = {}
        for name in {name: None for piece in pieces for name in piece.values}:
            held = [BatchPiece(values[name], places) for values, places in pieces if name in values]
            if name in matrices:
                batch[name] = matrices[name]
            elif isinstance(held[0].values, list):
                batch[name] = _list(held, samples)
            else:
                # Only datasets with crops give `_origin`. The others' samples begin at 0.
                padding = 0 if name == "_origin" else self._paddings.get(name)
                batch[name] = _array(held, samples, padding)
        return batch


def _list(pieces: Sequence[BatchPiece], samples: int) -> list[Any]:
    joined = [None] * samples
    for values, places in pieces:
        for place, value in zip(places.tolist(), values, strict=True):
            joined[place] = value
    return joined


def _array(pieces: Sequence[BatchPiece], samples: int, padding: Any) -> NDArray[Any]:
    first = pieces[0].values
    if padding is None:
        # NumPy copies a compound by its members, and would leave the bytes between to chance.
        allocate = np.zeros if first.dtype.names else np.empty
        joined: NDArray[Any] = allocate((samples, *first.shape[1:]), first.dtype)
        for values, places in pieces:
            joined[places] = values
        return joined
    largest = np.max([piece.values.shape for piece in pieces], axis=0)
    joined = np.full((samples, *largest[1:]), padding, first.dtype)
    for values, places in pieces:
        box: tuple[Any, ...] = places, *map(slice, values.shape[1:])
        joined[box] = values
    return joined


def _matrix(pieces: Sequence[BatchPiece], names: list[str], samples: int) -> list[NDArray[Any]]:
    """The data, indices and row pointers of a sparse field. All samples have as many rows."""
    data, indices, pointers = ([piece.values[name] for piece in pieces] for name in names)
    rows = (len(pointers[0]) - 1) // len(pieces[0].places)
    starts, lengths = np.empty((2, samples, rows), np.int64)
    offset = 0
    for piece, edges in zip(pieces, pointers, strict=True):
        edges = edges.astype(np.int64)
        starts[piece.places] = offset + edges[:-1].reshape(-1, rows)
        lengths[piece.places] = np.diff(edges).reshape(-1, rows)
        offset += int(edges[-1])
    joined = np.concatenate([[0], np.cumsum(lengths)])
    sources = np.repeat(starts.ravel() - joined[:-1], lengths.ravel()) + np.arange(joined[-1])
    return [
        np.concatenate(data)[sources],
        np.concatenate(indices)[sources],
        joined.astype(pointers[0].dtype),
    ]
