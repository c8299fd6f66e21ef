"""Adds to a batch the columns whose size is known only once their values are there."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import ALIGNMENT, Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.messages import FieldInfo
from h5feed_server.names import encode
from h5feed_server.plan.layout import BatchLayout, Shape

_STACKED_UP_TO = 4096


class ColumnWriter:
    """Places each column in a layout and writes it at once. What does not fit is only counted."""

    def __init__(self, layout: BatchLayout, slot: Bytes, samples: int, limit: int) -> None:
        self.layout, self._slot, self._samples, self._limit = layout, slot, samples, limit
        self._held = layout.size
        self.estimate = 0
        """The batch's size as its first samples suggest it, once they alone exceed the limit."""

    def held(self, values: Any, size: int) -> Any:
        """Counts values of so many bytes that wait for their column, and gives what to hold.

        Once the batch has outgrown its slot, that is arrays of their shapes which take no memory.
        """
        self._held += size
        return values if self._held <= len(self._slot) else _hollow(values)

    def has_given_up(self, samples: int) -> bool:
        """Whether the batch is beyond the limit after so many samples."""
        if self._held > self._limit:
            self.estimate = self._held * self._samples // samples
        return bool(self.estimate)

    def result(self, info: FieldInfo, values: Sequence[Any], pad_value: float | None) -> None:
        """Writes what a transform has returned under one key, for each sample."""
        if info.dtype is None:
            self.strings(info.name, *flattened(values))
        elif pad_value is not None:
            self.padded(info.name, values, values[0].dtype, pad_value, info.shape)
        elif info.listed:
            arrays, nest = flattened(values)
            dtype = dtypes.rebuild(info.dtype)
            if dtype.kind == "S":
                dtype = np.result_type(dtype, *{array.dtype for array in arrays})
            self.ragged(info.name, arrays, dtype, nest)
        elif _is_better_stacked(values[0]):
            self.dense(info.name, np.asarray(values))
        else:
            offset = self.layout.dense(info.name, values[0].dtype, (len(values), *values[0].shape))
            for number, array in enumerate(values):
                self._write(offset + number * array.nbytes, array)

    def dense(self, name: str, array: NDArray[Any]) -> None:
        self._write(self.layout.dense(name, array.dtype, array.shape), array)

    def csr(self, name: str, arrays: Sequence[NDArray[Any]]) -> None:
        data, indices, pointers = arrays
        self.layout.csr(name, data.dtype, indices.dtype, len(pointers) - 1, len(data))
        if self.layout.size <= len(self._slot):
            for part, array in zip(self.layout.parts(name, self._slot), arrays, strict=True):
                part[...] = array

    def strings(self, name: str, values: Iterable[str], nest: list[Shape] | None) -> None:
        self.text(name, [list(map(encode, values))], nest)

    def text(self, name: str, runs: Iterable[list[bytes]], nest: list[Shape] | None) -> None:
        """Each run of strings is written before the next is drawn."""
        offset, lengths = self.layout.size, list[int]()
        for strings in runs:
            lengths += map(len, strings)
            self._write(offset, joined := np.frombuffer(b"".join(strings), np.uint8))
            offset += len(joined)
            del strings, joined
        self.layout.text(name, lengths, nest)

    def ragged(
        self, name: str, arrays: Iterable[NDArray[Any]], dtype: DType, nest: list[Shape] | None
    ) -> None:
        """Each array is let go before the next is drawn."""
        offset, shapes, slot = self.layout.size, [], self._slot.data
        for array in arrays:
            shapes.append(array.shape)
            plain = array.dtype == dtype and dtype.names is None
            end = offset + array.size * dtype.itemsize
            if plain and end - offset < _STACKED_UP_TO and end <= len(slot):
                slot[offset:end] = array.tobytes()  # This takes a third of the time of `_write`.
            elif end > offset:
                self._write(offset, array.astype(dtype, copy=False))
            offset = end + -end % ALIGNMENT
        self.layout.ragged(name, dtype, shapes, nest)

    def padded(
        self,
        name: str,
        arrays: Sequence[NDArray[Any]],
        dtype: DType,
        value: float,
        least: Sequence[int | None] = (),
    ) -> None:
        """`least` has the extents that are known ahead, such as a crop's."""
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), -1)
        extents = itertools.zip_longest(shapes.max(axis=0).tolist(), least)
        self.layout.dense(name, dtype, (len(arrays), *(max(n, known or 0) for n, known in extents)))
        if self.layout.size <= len(self._slot):
            padded = self.layout.array(name, self._slot)
            padded[...] = value
            for sample, array in enumerate(arrays):
                padded[sample, ...][tuple(map(slice, array.shape))] = array
        self.dense(f"{name}_shape", shapes)

    def _write(self, offset: int, array: NDArray[Any]) -> None:
        if offset + array.nbytes <= len(self._slot):
            if array.dtype.names is not None:  # A compound's gaps would show an earlier batch.
                array = array.view(f"V{array.itemsize}")
            np.ndarray(array.shape, array.dtype, self._slot, offset)[...] = array


def _hollow(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_hollow, value))
    if isinstance(value, np.ndarray):
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return value


def _is_better_stacked(first: NDArray[Any]) -> bool:
    """Stacking is quick for small arrays and evens out strings, but leaves gaps to chance."""
    return first.dtype.kind == "S" or (first.nbytes < _STACKED_UP_TO and not first.dtype.names)


def flattened(values: Sequence[Any]) -> tuple[list[Any], list[Shape] | None]:
    """The values in the samples' nested lists, and the shape of each sample's lists."""
    if not any(isinstance(value, list) for value in values):
        return list(values), None
    flat, nest = [], []
    for value in values:
        level, shape = [value], []
        while level and isinstance(level[0], list):
            shape.append(len(level[0]))
            level = [entry for inner in level for entry in inner]
        flat += level
        nest.append(tuple(shape))
    return flat, nest
