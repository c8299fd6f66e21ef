"""How a batch lies in one buffer, whether that is a slot or a frame.

A layout lists the columns. It is checked against the buffer before any array is built on it.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import codec, dtypes
from h5feed_protocol.errors import ProtocolError

Bytes = NDArray[np.uint8]
Extent = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Shape = Annotated[tuple[Extent, ...], msgspec.Meta(max_length=64)]

ALIGNMENT = 64
_MAX_EMPTY_LISTS = 1 << 24
_REMEMBERED_UP_TO = 1 << 16


def aligned(size: Any) -> Any:
    """The size, or an array of them, rounded up to where the next array may begin."""
    return (size + (ALIGNMENT - 1)) & -ALIGNMENT


class Dense(msgspec.Struct, frozen=True, tag="dense"):
    """One C-ordered array, whose first axis counts the samples."""

    name: str
    offset: Extent
    dtype: Any
    shape: Shape


class Ragged(msgspec.Struct, frozen=True, tag="ragged"):
    """Arrays of differing shape, one after another, each aligned."""

    name: str
    offset: Extent
    dtype: Any
    shapes: list[Shape]
    nest: list[Shape] | None = None
    """Where a sample holds several values: for each sample, the shape of its nested lists."""


class Text(msgspec.Struct, frozen=True, tag="text"):
    """Strings in UTF-8, one after another, without gaps."""

    name: str
    offset: Extent
    lengths: list[Extent]
    nest: list[Shape] | None = None


Column = Dense | Ragged | Text


class _Layout(msgspec.Struct, frozen=True):
    columns: list[Column]


def pack_layout(columns: list[Column]) -> bytes:
    return codec.pack(_Layout(columns))


def unpack_batch(layout: bytes, buffer: Bytes, samples: int, view_from: float) -> dict[str, Any]:
    """The batch in a buffer. Columns of `view_from` bytes or more are views, the rest copies."""
    parse = _parse_again if len(layout) <= _REMEMBERED_UP_TO else _parse
    columns, end = parse(layout, samples)
    if end > len(buffer):
        raise ProtocolError(f"a batch of {end} bytes came in a buffer of {len(buffer)}")
    batch: dict[str, Any] = {}
    try:
        for column, dtype, size in columns:
            if isinstance(column, Dense):
                array = np.ndarray(column.shape, dtype, buffer, column.offset)
                batch[column.name] = _kept(array, size >= view_from)
                continue
            values = _values(column, dtype, buffer, size >= view_from)
            nests = column.nest
            batch[column.name] = [_nested(values, n) for n in nests] if nests else list(values)
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"a batch's layout is impossible: {error}") from None
    return batch


def unpack_bundle(
    layout: bytes, buffer: Bytes, samples: int, batches: int, view_from: float
) -> list[dict[str, Any]]:
    """As `unpack_batch`, cut into equal batches. No copy is shared between two of them."""
    if batches == 1:
        return [unpack_batch(layout, buffer, samples, view_from)]
    size = samples // batches
    bundle: list[dict[str, Any]] = [{} for _ in range(batches)]
    for name, column in unpack_batch(layout, buffer, samples, view_from=0).items():
        if not isinstance(column, np.ndarray):
            raise ProtocolError("a bundle has a column that is not dense")
        view = column.nbytes // batches >= view_from
        for batch, start in zip(bundle, range(0, samples, size), strict=True):
            batch[name] = _kept(column[start : start + size], view)
    return bundle


def _kept(array: NDArray[Any], view: bool) -> NDArray[Any]:
    if view and array.flags.aligned:
        return array
    if array.dtype.names is None:
        return array.copy()
    # NumPy copies a compound by its members, and would leave its padding to chance.
    return array.view(f"V{array.itemsize}").copy().view(array.dtype)


def _values(column: Ragged | Text, dtype: dtypes.DType, buffer: Bytes, view: bool) -> Iterator[Any]:
    offset = column.offset
    if isinstance(column, Text):
        data = buffer[offset : offset + sum(column.lengths)].tobytes()
        for start, stop in itertools.pairwise(itertools.accumulate(column.lengths, initial=0)):
            yield data[start:stop].decode("utf-8", "surrogateescape")
        return
    for shape in column.shapes:
        array = np.ndarray(shape, dtype, buffer, offset)
        offset += aligned(array.nbytes)
        yield _kept(array, view)


def _nested(values: Iterator[Any], shape: Sequence[int]) -> Any:
    return [_nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)


def _parse(layout: bytes, samples: int) -> tuple[list[tuple[Column, dtypes.DType, int]], int]:
    """Each column with its type and size, and the bytes that they need."""
    columns, end, total = [], 0, 0
    for column in codec.convert(codec.unpack(layout), _Layout).columns:
        dtype = dtypes.rebuild("|u1" if isinstance(column, Text) else column.dtype)
        if not dtype.itemsize:  # Any shape would fit the buffer, and copying it could take years.
            raise ProtocolError("a column's type has no size")
        if isinstance(column, Dense):
            size = math.prod(column.shape) * dtype.itemsize
            whole = column.shape[:1] == (samples,)
        elif isinstance(column, Ragged):
            size = sum(aligned(math.prod(shape) * dtype.itemsize) for shape in column.shapes)
            whole = _is_whole(len(column.shapes), column.nest, samples)
        else:
            size = sum(column.lengths)
            whole = _is_whole(len(column.lengths), column.nest, samples)
        if not whole:
            raise ProtocolError(f"a column does not hold the {samples} samples that were asked for")
        columns.append((column, dtype, size))
        end, total = max(end, column.offset + size), total + size
    # Columns that overlapped could make copies of any size from a small buffer.
    return columns, max(end, total)


def _is_whole(values: int, nest: list[Shape] | None, samples: int) -> bool:
    if not nest:
        return values == samples
    counts = list(map(math.prod, nest))
    # Lists without values take no room in the buffer, so nothing else bounds their number.
    hollow = (shape for shape, count in zip(nest, counts, strict=True) if not count)
    lists = sum(sum(itertools.accumulate(shape, operator.mul)) for shape in hollow)
    return len(nest) == samples and sum(counts) == values and lists <= _MAX_EMPTY_LISTS


# Most loaders see the same layout in every batch.
_parse_again = functools.lru_cache(maxsize=64)(_parse)
