"""What can happen to values on their way to a batch, as frozen values that the kernels carry out.

In order: `Unpacking`, the cast to the field's type, and then `Alignment` or `Normalization`.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5feed_protocol.dtypes import DType
from h5feed_server.ints import Ints, collapse

_SHORTEST_LOOP = 256
"""Means that change sooner than after so many values are written out, one for each value."""


class Unpacking(msgspec.Struct, frozen=True):
    """Gives `stored * scale + offset`, with netCDF4's roundings. Each table has a row an array.

    Scales and offsets of int64 give times: exact integers, with NaT for what is missing. The
    fraction of a stored float is rounded to the nearest, and an overflow is an error.
    """

    single: bool
    """Whether the values are computed in float32, where that holds all stored ones."""
    scale: NDArray[Any]
    offset: NDArray[Any]
    limits: NDArray[np.float64]
    """`wrap`, the ends of the valid range, and then the fill values."""
    axis: int | None = None
    """The stored axis along which the rows of `scale` and `offset` run."""

    @classmethod
    def of(
        cls,
        scale: Sequence[ArrayLike],
        offset: Sequence[ArrayLike],
        *,
        single: bool = False,
        times: bool = False,
        axis: int | None = None,
        length: int = 1,
        wrap: ArrayLike = 0,
        valid: ArrayLike = (-np.inf, np.inf),
        missing: Sequence[Sequence[float]] = (),
    ) -> Self:
        """Each argument has an entry for each array. Under `axis`, a scale or offset may be a list.

        `length` is then the largest extent of that axis. `wrap` is added to a negative number that
        stands for an unsigned one. Then the fill values in `missing`, and what lies outside the
        `valid` pair of ends, give NaN.
        """
        tables = np.zeros((2, len(scale), length), np.int64 if times else np.float64)
        for table, rows in zip(tables, (scale, offset), strict=True):
            for number, row in enumerate(rows):
                table[number, : np.size(row) if np.ndim(row) else None] = row
        limits = np.full((len(scale), 3 + max(map(len, missing), default=0)), np.nan)
        limits[:, 0], limits[:, 1:3] = wrap, valid
        for row, fills in zip(limits, missing, strict=False):
            row[3 : 3 + len(fills)] = fills
        return cls(single, tables[0], tables[1], limits, axis)

    @property
    def times(self) -> bool:
        return self.scale.dtype.kind == "i"

    def computed_in(self, stored: DType) -> DType:
        least = np.longdouble if self.times else np.float32 if self.single else np.float64
        return np.result_type(stored, least)

    def of_array(self, array: int) -> "Unpacking":
        """That of one array, for any array."""
        own = slice(array, array + 1) if len(self.scale) > 1 else slice(None)
        return Unpacking(
            self.single, self.scale[own], self.offset[own], self.limits[own], self.axis
        )


class Normalization(msgspec.Struct, frozen=True):
    """Gives `(value - mean) / std` for samples of one shape, as float32 or as float64 from that.

    It computes in float64 where float32 does not hold all values.
    """

    dtype: DType
    """That of the results."""
    mean: NDArray[Any]
    std: NDArray[Any]
    repeat: int
    """For so many values of a sample in turn, one entry serves."""
    period: int

    @classmethod
    def of(cls, mean: ArrayLike, std: ArrayLike, shape: Sequence[int], dtype: DType) -> Self:
        """For values of a real `dtype`. Raises ValueError unless both broadcast to the shape."""
        narrow = np.can_cast(dtype, np.float32)
        both = np.array(np.broadcast_arrays(mean, std), np.float32 if narrow else np.float64)
        np.broadcast_to(both[0], shape)
        both = both.reshape(2, *[1] * (len(shape) + 1 - both.ndim), *both.shape[1:])
        varying = [axis for axis, extent in enumerate(both.shape[1:]) if extent != 1]
        first, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
        if math.prod(shape[stop:]) < _SHORTEST_LOOP and varying:
            stop = len(shape)
        spanned = (2, *[1] * first, *shape[first:stop], *[1] * (len(shape) - stop))
        both = np.broadcast_to(both, spanned).reshape(2, -1)
        repeat, period = math.prod(shape[stop:]) if varying else 1 << 40, both.shape[1]
        if repeat == 1 and period:
            both = np.tile(both, -(-8 * _SHORTEST_LOOP // period))
        result = np.dtype(np.float64 if dtype.kind == "f" and not narrow else np.float32)
        return cls(result, both[0].copy(), both[1].copy(), max(repeat, 1), max(period, 1))


class Alignment(msgspec.Struct, frozen=True):
    """Which of each array's columns a sample has along one stored axis, and in which order."""

    axis: int
    columns: NDArray[np.int32]
    """For each table and each column of a sample, the stored column, or -1 for the default."""
    table: Ints
    """For each array, its table."""
    default: bool | int | float
    places: NDArray[np.int32] | None
    """The inverse of `columns`, for sparse rows."""

    @classmethod
    def of(
        cls, axis: int, columns: Sequence[ArrayLike], default: float = 0, sparse: bool = False
    ) -> Self:
        """`columns` has a table for each array, or one for all. Equal ones are kept once.

        A table for sparse rows may name each stored column only once.
        """
        numbers: dict[bytes, int] = {}
        keys = (np.asarray(table, np.int32).tobytes() for table in columns)
        table = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        tables, places = np.array([np.frombuffer(key, np.int32) for key in numbers]), None
        if sparse:  # The absent columns all land in a last entry, which is then dropped.
            places = np.full((len(tables), tables.max(initial=0) + 2), -1, np.int32)
            np.put_along_axis(places, tables, np.arange(tables.shape[1]), axis=1)
            places = places[:, :-1].copy()
        return cls(axis, tables, collapse(table), default, places)
