"""Lays out a staged batch, and writes it to a slot once its size is known to fit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import (
    ALIGNMENT,
    Bytes,
    Column,
    Dense,
    Ragged,
    Text,
    aligned,
    pack_layout,
)
from h5feed_protocol.messages import FieldInfo
from h5feed_server.catalog.model import Field
from h5feed_server.catalog.names import encode

_STACKED_UP_TO = 4096


class Packer:
    def __init__(self, fields: Sequence[Field]) -> None:
        self.size = 0
        self._padding = {f.name: f.pad_value for f in fields if f.pad_value is not None}
        self._columns: list[Column] = []
        self._pieces: list[tuple[int, NDArray[Any]]] = []

    def add(self, info: FieldInfo, values: Any) -> None:
        """A field's value for each sample, or None for the shapes that come with a padded field."""
        if values is None:
            return
        if info.dtype is None:
            self._text(info.name, values)
        elif info.name in self._padding:
            self._padded(info.name, values, self._padding[info.name])
        elif info.listed:
            self._ragged(info, values)
        elif isinstance(values, np.ndarray) or _is_better_stacked(values[0]):
            self.dense(info.name, np.asarray(values))
        else:
            dtype, shape = dtypes.describe(values[0].dtype), (len(values), *values[0].shape)
            self._columns.append(Dense(info.name, self.size, dtype, shape))
            self._put(values, 1)

    def dense(self, name: str, array: NDArray[Any]) -> None:
        self._columns.append(Dense(name, self.size, dtypes.describe(array.dtype), array.shape))
        self._put([array], 1)

    def layout(self) -> bytes:
        return pack_layout(self._columns)

    def write(self, slot: Bytes) -> None:
        for offset, array in self._pieces:
            if array.dtype.names is not None:  # With its gaps, or they would show an earlier batch.
                array = array.view(f"V{array.itemsize}")
            np.ndarray(array.shape, array.dtype, slot, offset)[...] = array

    def _text(self, name: str, values: Sequence[Any]) -> None:
        strings, nest = _flattened(values)
        encoded = list(map(encode, strings))
        self._columns.append(Text(name, self.size, list(map(len, encoded)), nest))
        self._put([np.frombuffer(b"".join(encoded), np.uint8)], 1)

    def _ragged(self, info: FieldInfo, values: Sequence[Any]) -> None:
        arrays, nest = _flattened(values)
        dtype = dtypes.rebuild(info.dtype)
        if dtype.kind == "S":
            dtype = np.result_type(dtype, *{array.dtype for array in arrays})
        self._columns.append(
            Ragged(info.name, self.size, dtypes.describe(dtype), [a.shape for a in arrays], nest)
        )
        self._put([array.astype(dtype, copy=False) for array in arrays], ALIGNMENT)

    def _padded(self, name: str, arrays: Sequence[NDArray[Any]], value: float) -> None:
        shapes = np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), -1)
        padded = np.full((len(arrays), *shapes.max(axis=0)), value, arrays[0].dtype)
        for sample, array in enumerate(arrays):
            padded[sample, ...][tuple(map(slice, array.shape))] = array
        self.dense(name, padded)
        self.dense(f"{name}_shape", shapes)

    def _put(self, arrays: Sequence[NDArray[Any]], grain: int) -> None:
        for array in arrays:
            self._pieces.append((self.size, array))
            self.size += math.ceil(array.nbytes / grain) * grain
        self.size = aligned(self.size)


def _is_better_stacked(first: NDArray[Any]) -> bool:
    """Stacking is quick for small arrays and evens out strings, but leaves gaps to chance."""
    return first.dtype.kind == "S" or (first.nbytes < _STACKED_UP_TO and not first.dtype.names)


def _flattened(values: Sequence[Any]) -> tuple[list[Any], list[tuple[int, ...]] | None]:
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
