"""The one way in which a batch is laid out in a buffer: column after column, each aligned."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import (
    Bytes,
    Column,
    Csr,
    Dense,
    Path,
    Ragged,
    Text,
    aligned,
    csr_arrays,
    pack_layout,
)
from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices

Shape = tuple[int, ...]


class BatchLayout:
    """The columns that have been placed so far. Placing one writes nothing."""

    def __init__(self) -> None:
        self.size = 0
        self.columns: dict[str, Column] = {}
        self._dtypes: dict[str, DType] = {}

    def copy(self) -> "BatchLayout":
        other = BatchLayout()
        other.size, other.columns, other._dtypes = self.size, dict(self.columns), dict(self._dtypes)
        return other

    def dense(self, name: str, dtype: DType, shape: Shape) -> int:
        """Places one array, and returns its offset."""
        column = Dense(name, self.size, dtypes.describe(dtype), shape)
        return self._place(column, dtype, math.prod(shape) * dtype.itemsize)

    def ragged(
        self, name: str, dtype: DType, shapes: list[Shape], nest: list[Shape] | None = None
    ) -> Indices:
        """Places arrays of differing shape, and returns their offsets."""
        sizes = aligned(np.array(list(map(math.prod, shapes)), np.int64) * dtype.itemsize)
        column = Ragged(name, self.size, dtypes.describe(dtype), shapes, nest)
        offsets: Indices = self._place(column, dtype, int(sizes.sum())) + np.cumsum(sizes) - sizes
        return offsets

    def csr(self, name: str, dtype: DType, index: DType, rows: int, values: int) -> int:
        """Places the three arrays of a sparse matrix, and returns the offset of the first."""
        column = Csr(
            name, self.size, dtypes.describe(dtype), 8 if index.itemsize > 4 else 4, rows, values
        )
        return self._place(column, dtype, column.size(dtype))

    def text(self, name: str, lengths: list[int], nest: list[Shape] | None = None) -> int:
        """Places strings of these lengths in bytes, and returns the offset of the first."""
        return self._place(Text(name, self.size, lengths, nest), np.dtype(np.uint8), sum(lengths))

    def packed(self, order: Iterable[str] | None = None, keys: Sequence[Path] = ()) -> bytes:
        """As it is sent. `order` is that of the batch's keys, where it is not that of the bytes."""
        return pack_layout([self.columns[name] for name in order or self.columns], keys)

    def array(self, name: str, buffer: Bytes) -> NDArray[Any]:
        """A view of a dense column."""
        column = self.columns[name]
        assert isinstance(column, Dense)
        return np.ndarray(column.shape, self._dtypes[name], buffer, column.offset)

    def samples(self, name: str, buffer: Bytes) -> NDArray[Any] | Sequence[NDArray[Any]]:
        """A view of each sample of a dense or a ragged column."""
        column = self.columns[name]
        if not isinstance(column, Ragged):
            return self.array(name, buffer)
        offset, arrays = column.offset, []
        for shape in column.shapes:
            arrays.append(np.ndarray(shape, self._dtypes[name], buffer, offset))
            offset += aligned(arrays[-1].nbytes)
        return arrays

    def parts(self, name: str, buffer: Bytes) -> list[NDArray[Any]]:
        """Views of the three arrays of a sparse matrix."""
        column, dtype = self.columns[name], self._dtypes[name]
        assert isinstance(column, Csr)
        index = np.dtype(f"i{column.index_size}")
        return csr_arrays(buffer, column.offset, dtype, index, column.rows, column.values)

    def _place(self, column: Column, dtype: DType, size: int) -> int:
        self.columns[column.name], self._dtypes[column.name] = column, dtype
        self.size += aligned(size)
        return column.offset
