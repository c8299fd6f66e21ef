"""How a batch lies in one buffer, whether that is a slot or a frame.

A layout lists the columns. It is checked against the buffer before any array is built on it.
"""

import functools
import io
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import codec, dtypes
from h5feed_protocol.errors import ProtocolError

Bytes = NDArray[np.uint8]
Extent = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Shape = Annotated[tuple[Extent, ...], msgspec.Meta(max_length=64)]
Path = Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=64)]

ALIGNMENT = 64
CSR_PARTS = ("data", "indices", "indptr")
_MAX_EMPTY_LISTS = 1 << 24
_CACHED_UP_TO = 1 << 16
"""The longest layout, in bytes, whose parsed form is cached."""
_BYTE = np.dtype(np.uint8)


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


class Csr(msgspec.Struct, frozen=True, tag="csr"):
    """A sparse matrix as its `CSR_PARTS`, each aligned. All samples have equally many rows."""

    name: str
    offset: Extent
    dtype: Any
    index_size: Literal[4, 8]
    rows: Extent
    values: Extent

    def size(self, dtype: dtypes.DType) -> int:
        indices = aligned(self.values * self.index_size) + (self.rows + 1) * self.index_size
        return int(aligned(self.values * dtype.itemsize) + indices)


def csr_arrays(
    buffer: Bytes, offset: int, dtype: dtypes.DType, index: dtypes.DType, rows: int, values: int
) -> list[NDArray[Any]]:
    """Views of the `CSR_PARTS` of a matrix."""
    arrays: list[NDArray[Any]] = []
    for length, own in ((values, dtype), (values, index), (rows + 1, index)):
        arrays.append(np.ndarray(length, own, buffer, offset))
        offset += aligned(arrays[-1].nbytes)
    return arrays


def csr_rows(arrays: Sequence[NDArray[Any]], start: int, stop: int, of: int) -> list[NDArray[Any]]:
    """The matrix of some samples, from that of so many."""
    data, indices, pointers = arrays
    rows = (len(pointers) - 1) // of
    own = pointers[start * rows : stop * rows + 1]
    return [data[own[0] : own[-1]], indices[own[0] : own[-1]], own - own[0]]


Column = Dense | Ragged | Text | Csr
_SizedColumn = tuple[Column, dtypes.DType, int]
"""A column, the type of its values, and its size in bytes."""


class _Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """The columns of one batch, as they are sent in `Batch.layout`."""

    columns: list[Column]
    keys: list[Path] = []
    """After a `batch_transform`, each column's place in the batch. No axis counts samples then."""


def pack_layout(columns: list[Column], keys: Sequence[Path] = ()) -> bytes:
    return codec.pack(_Layout(columns, list(keys)))


def nested(batch: dict[str, Any], paths: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """Moves values into nested dicts, by the keys that lead to each."""
    if not paths:
        return batch
    result: dict[str, Any] = {}
    for name, value in batch.items():
        *outer, last = paths.get(name, (name,))
        level = result
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = value
    return result


def unpack_batches(
    layout: bytes, buffer: Bytes, sizes: Sequence[int], view_from: float
) -> list[dict[str, Any]]:
    """The samples in a buffer, cut into batches of these sizes. No two share a copy.

    A column gives views where its mean size in one batch is `view_from` bytes or more.
    """
    batches: list[tuple[dict[str, Any], int, int]] = []
    samples = 0
    for count in sizes:
        batches.append(({}, samples, samples := samples + count))
    try:
        columns, paths = _checked_columns(layout, buffer, samples)
        if paths:
            if sizes[1:]:
                raise ProtocolError("the result of a batch_transform came for several batches")
            whole = {one[0].name: _whole(*one, buffer, one[2] >= view_from) for one in columns}
            return [nested(whole, paths)]
        for column, dtype, size in columns:
            name, view = column.name, size // len(sizes) >= view_from
            if isinstance(column, Dense):
                array = np.ndarray(column.shape, dtype, buffer, column.offset)
                plain_copies = not view and dtype.names is None
                for batch, start, stop in batches:
                    own = array[start:stop]
                    batch[name] = own.copy() if plain_copies else _view_or_copy(own, view)
            elif isinstance(column, Csr):
                index = np.dtype(f"<i{column.index_size}")
                arrays = csr_arrays(buffer, column.offset, dtype, index, column.rows, column.values)
                for batch, start, stop in batches:
                    rows = csr_rows(arrays, start, stop, samples)
                    for part, array in zip(CSR_PARTS, rows, strict=True):
                        batch[f"{name}_{part}"] = _view_or_copy(array, view)
            else:
                values = _list_column(column, dtype, size, buffer, view)
                for batch, start, stop in batches:
                    batch[name] = values[start:stop]
    except (ValueError, TypeError, OverflowError) as error:
        raise ProtocolError(f"a batch's layout is impossible: {error}") from None
    return [batch for batch, _, _ in batches]


def _whole(column: Column, dtype: dtypes.DType, size: int, buffer: Bytes, view: bool) -> Any:
    if isinstance(column, Dense):
        return _view_or_copy(np.ndarray(column.shape, dtype, buffer, column.offset), view)
    if isinstance(column, Csr):
        raise ProtocolError("the result of a batch_transform has no sparse column")
    return _list_column(column, dtype, size, buffer, view)


def _checked_columns(
    layout: bytes, buffer: Bytes, samples: int
) -> tuple[list[_SizedColumn], dict[str, Path]]:
    parse = _parse_cached if len(layout) <= _CACHED_UP_TO else _parse
    columns, paths, end = parse(layout, samples)
    if end > len(buffer):
        raise ProtocolError(f"a batch of {end} bytes came in a buffer of {len(buffer)}")
    return columns, paths


def _view_or_copy(array: NDArray[Any], view: bool) -> NDArray[Any]:
    if view and array.flags.aligned:
        return array
    if array.dtype.names is None:
        return array.copy()
    # NumPy copies a compound by its members, and would leave its padding to chance.
    return array.view(f"V{array.itemsize}").copy().view(array.dtype)


def _list_column(
    column: Ragged | Text, dtype: dtypes.DType, size: int, buffer: Bytes, view: bool
) -> list[Any]:
    """A list with each sample's string or array, or with its nested lists of those."""
    values: list[Any]
    if isinstance(column, Text):
        values = _strings(buffer[column.offset : column.offset + size].tobytes(), column.lengths)
    else:
        # This runs for every sample, so the usual case makes no call of its own.
        values, offset, plain_copies = [], column.offset, not view and dtype.names is None
        for shape in column.shapes:
            array = np.ndarray(shape, dtype, buffer, offset)
            offset += (array.nbytes + ALIGNMENT - 1) & -ALIGNMENT
            values.append(array.copy() if plain_copies else _view_or_copy(array, view))
    if not column.nest:
        return values
    remaining = iter(values)
    return [_nested(remaining, shape) for shape in column.nest]


def _strings(data: bytes, lengths: list[int]) -> list[str]:
    """Cuts and decodes the strings. Reading them from a stream keeps the loop out of Python."""
    if data.isascii():
        # A length in bytes is then a length in characters, so the column is decoded only once.
        return list(map(io.StringIO(data.decode("ascii"), newline="\n").read, lengths))
    encoded = map(io.BytesIO(data).read, lengths)
    encoding, errors = itertools.repeat("utf-8"), itertools.repeat("surrogateescape")
    return list(map(bytes.decode, encoded, encoding, errors))


def _nested(values: Iterator[Any], shape: Sequence[int]) -> Any:
    """Nested lists of this shape, filled with the next values."""
    if len(shape) == 1:
        return list(itertools.islice(values, shape[0]))
    return [_nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)


def _parse(layout: bytes, samples: int) -> tuple[list[_SizedColumn], dict[str, Path], int]:
    """The checked columns, their `keys` by name, and the size of the buffer that they need."""
    columns, end, total = [], 0, 0
    parsed = codec.convert(codec.unpack(layout), _Layout)
    counted = None if parsed.keys else samples
    for column in parsed.columns:
        dtype = _BYTE if isinstance(column, Text) else dtypes.rebuild(column.dtype)
        if not dtype.itemsize:  # Any shape would fit the buffer, and copying it could take years.
            raise ProtocolError("a column's type has no size")
        if isinstance(column, Dense):
            size = math.prod(column.shape) * dtype.itemsize
            complete = counted is None or column.shape[:1] == (samples,)
        elif isinstance(column, Csr):
            size, complete = column.size(dtype), samples > 0 and not column.rows % samples
        elif isinstance(column, Ragged):
            itemsize, counts = dtype.itemsize, map(math.prod, column.shapes)
            size = sum([(count * itemsize + ALIGNMENT - 1) & -ALIGNMENT for count in counts])
            complete = _fills_samples(len(column.shapes), column.nest, counted)
        else:
            size = sum(column.lengths)
            complete = _fills_samples(len(column.lengths), column.nest, counted)
        if not complete:
            raise ProtocolError(f"a column does not hold the {samples} samples that were asked for")
        columns.append((column, dtype, size))
        end, total = max(end, column.offset + size), total + size
    # Columns that overlapped could make copies of any size from a small buffer.
    names = (column.name for column in parsed.columns)
    return columns, dict(zip(names, parsed.keys, strict=bool(parsed.keys))), max(end, total)


def _fills_samples(values: int, nest: list[Shape] | None, samples: int | None) -> bool:
    """Whether this many values, nested in this way, are those of so many samples, or of any."""
    if not nest:
        return samples in (None, values)
    counts = list(map(math.prod, nest))
    # Lists without values take no room in the buffer, so nothing else bounds their number.
    empty = (shape for shape, count in zip(nest, counts, strict=True) if not count)
    lists = sum(sum(itertools.accumulate(shape, operator.mul)) for shape in empty)
    return samples in (None, len(nest)) and sum(counts) == values and lists <= _MAX_EMPTY_LISTS


# Most loaders see the same layout in every batch.
_parse_cached = functools.lru_cache(maxsize=64)(_parse)
