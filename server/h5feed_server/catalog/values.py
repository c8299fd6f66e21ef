"""Values that the catalog holds itself, and the sources that serve them without a file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_server.casts import as_compared
from h5feed_server.catalog.model import Source
from h5feed_server.index.model import HANDLE, Encoding, Route
from h5feed_server.index.values import ValueTable, renumbered
from h5feed_server.ints import Ints, broadcast, collapse, product
from h5feed_server.names import Names, decode


class Values(NamedTuple):
    """The values of all arrays of a source."""

    data: NDArray[Any]
    shape: tuple[Ints, ...]
    first: Indices
    """For each array, where it begins in `data`."""
    labels: Sequence[Any] | None = None
    """What the numbers in `data` stand for, where they are not the values. -1 is for none."""
    absent: Ints = 0
    """For each array, whether there is none. It is then empty, or a single value means nothing."""

    @classmethod
    def of(
        cls,
        data: NDArray[Any],
        shape: Sequence[Ints],
        given: NDArray[np.bool_],
        labels: Sequence[Any] | None,
    ) -> "Values":
        """`data` has the values of the arrays that are `given`, one array after another."""
        shape = tuple(collapse(extent * given) for extent in shape)
        sizes = broadcast(product(shape), len(given))
        data = data if shape else data[np.maximum(given.cumsum() - 1, 0)]
        return cls(data, shape, sizes.cumsum() - sizes, labels, collapse(1 - given))

    @property
    def sizes(self) -> Indices:
        return broadcast(product(self.shape), len(self.first))

    def array_at(self, position: int) -> tuple[int, int]:
        """The array that an entry of `data` belongs to, and its number there."""
        array = int(self.first.searchsorted(position, "right")) - 1
        return array, position - int(self.first[array])


def join_values(tables: Sequence[ValueTable], where: str) -> Values:
    given = np.frombuffer(b"".join(table.given for table in tables), bool)
    tables = [table for table in tables if any(table.given)]
    if not tables:
        raise ConfigError(f"{where} has no values, nor has any other item; leave the field out")
    ranks = {len(table.shapes) // 8 // sum(table.given) for table in tables}
    if len(ranks) > 1:
        raise ConfigError(
            f"{where} differs among the files in its number of axes; store them alike"
        )
    if len({table.labels is None for table in tables}) > 1:
        raise ConfigError(f"{where} is text in some files and numbers in others; store them alike")
    shapes = np.zeros((len(given), ranks.pop()), np.int64)
    extents = np.frombuffer(b"".join(table.shapes for table in tables), np.int64)
    shapes[given] = extents.reshape(given.sum(), shapes.shape[1])
    parts = [np.frombuffer(table.data, table.dtype) for table in tables]
    if tables[0].labels is None:
        return Values.of(np.concatenate(parts), [*shapes.T], given, None)
    labels, codes = renumbered([table.labels or () for table in tables], parts)
    return Values.of(codes, [*shapes.T], given, list(map(decode, labels)))


def attribute_values(source: Source, dtype: np.dtype[Any]) -> Values | None:
    """An attribute's values as a field of this type serves them, where all are stored alike."""
    encoding = source.encodings[0]
    if len(source.encodings) > 1 or encoding.dtype.kind not in "biufS":
        return None
    data, labels = source.values.view(encoding.dtype), None
    if encoding.text:
        labels = list(source.texts)
    elif data.dtype.kind == "S":
        texts, data = np.unique(data, return_inverse=True)
        labels = list(map(decode, texts.tolist()))
    first = broadcast(source.address // encoding.dtype.itemsize, source.size)
    return Values(as_compared(data, dtype) if labels is None else data, source.shape, first, labels)


def held_source(values: Values, path: str, attr: str | None, opened: Ints, text: bool) -> Source:
    """`path`, `attr` and `opened` say how its arrays are numbered, and name them in messages."""
    data = values.data.astype(HANDLE) if text else np.ascontiguousarray(values.data)
    return Source(
        path=path,
        attr=attr,
        size=len(values.first),
        opened=opened,
        holder=opened,
        others={},
        stacks={},
        shape=values.shape,
        chunk=tuple(collapse(np.maximum(extent, 1)) for extent in values.shape),
        encoding=0,
        encodings=(Encoding(Route.ATTRIBUTE, data.dtype, text=text),),
        address=collapse(values.first * data.itemsize),
        chunk_offsets=np.empty(0, np.int64),
        chunk_sizes=np.empty(0, np.uint32),
        values=data.view(np.uint8),
        texts=Names.of(values.labels or () if text else ()),
    )
