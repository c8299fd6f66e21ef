"""Reads the fields whose values are computed from whole elements: `unpack`, and lists of columns.

The elements are read as they are stored, into a scratch buffer, and converted all at once.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_server.casts import cast_into
from h5feed_server.catalog.model import ResolvedField, Source
from h5feed_server.catalog.unpacking import unpacked
from h5feed_server.index.model import Encoding
from h5feed_server.ints import Ints, pick
from h5feed_server.plan.boxes import Boxes, as_array
from h5feed_server.read.targets import Destination, bytes_of, copies_for

BoxReader = Callable[[Boxes, Destination], None]

_CACHED = 256 << 10
"""Columns are stacked so many bytes at a time, so that each pass finds them in the CPU's cache."""


def read_converted(
    field: ResolvedField, source: Source, boxes: Boxes, to: Destination, read: BoxReader
) -> None:
    rank = len(source.shape)
    for number, alike in boxes.by(pick(source.encoding, boxes.array)) if len(boxes) else ():
        encoding = source.encodings[number]
        geometry = alike.start[:rank], alike.count[:rank], alike.step[:rank]
        elements = Boxes(alike.array, *geometry, alike.target, alike.strides[:rank])
        packed, sizes = elements.packed(encoding.dtype.itemsize)
        stored = np.empty(int(sizes.sum()) // encoding.dtype.itemsize, encoding.dtype)
        read(packed, Destination(bytes_of(stored)))
        values = np.empty((len(stored), *field.extents[rank:]), field.dtype)
        convert(field, stored, values, alike.array, sizes)
        served = Encoding(encoding.route, np.dtype((field.dtype, values.shape[1:])))
        packed, _ = elements.packed(served.dtype.itemsize)
        alike = msgspec.structs.replace(alike, step=[1] * rank + alike.step[rank:])
        into = Destination(to.buffer, field.dtype)
        plan = copies_for(alike, as_array(packed.target), [0] * rank, packed.strides, served, into)
        plan.copy(bytes_of(values), to.buffer)


def convert(
    field: ResolvedField, stored: NDArray[Any], values: NDArray[Any], array: Ints, sizes: Indices
) -> None:
    """Fills `values`. `stored` consists of runs of so many bytes, each from its `array`."""
    if field.unpacking:
        found = unpacked(stored.reshape(-1), field.unpacking, array, sizes // stored.itemsize)
        cast_into(values, found.reshape(values.shape))
        return
    step = max(_CACHED // stored.itemsize, 1)
    pairs = [
        (stored.getfield(old, offset), values[..., column : column + count].view(new)[..., 0])
        for column, count, offset, old, new in _copies(stored.dtype, field.members, field.dtype)
    ]
    for start, (member, column) in itertools.product(range(0, len(stored), step), pairs):
        cast_into(column[start : start + step], member[start : start + step])


class _MemberCopy(NamedTuple):
    """Members of a compound that go to neighbouring columns in one pass."""

    column: int
    columns: int
    offset: int
    old: DType
    new: DType


@functools.lru_cache(maxsize=256)
def _copies(compound: DType, members: tuple[str, ...], dtype: DType) -> list[_MemberCopy]:
    """Members that need no cast and lie side by side are copied as one element."""
    assert compound.fields
    copies: list[_MemberCopy] = []
    for column, name in enumerate(members):
        own, offset = compound.fields[name][:2]
        last = copies[-1] if copies else None
        uncast = last and own == dtype and last.old == last.new
        if last and uncast and offset == last.offset + last.old.itemsize:
            joined = np.dtype((np.void, last.old.itemsize + dtype.itemsize))
            copies[-1] = _MemberCopy(last.column, last.columns + 1, last.offset, joined, joined)
        else:
            copies.append(_MemberCopy(column, 1, offset, own, dtype))
    return copies
