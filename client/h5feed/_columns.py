"""Fetches one fact about every sample of a dataset: a field's value, its shape, or its place."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from h5feed._connector import Connector
from h5feed._indices import FEWER_SAMPLES
from h5feed._names import as_text
from h5feed._queue import PendingRequest, RequestQueue
from h5feed_protocol import dtypes, limits
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import FieldInfo, ListSamples, Read, SampleFacts, Start
from h5feed_protocol.permutation import Indices
from h5feed_protocol.room import check_room
from h5feed_protocol.text import quoted, size

Place = Literal["file", "item", "row"]
_Fact = Place | Literal["span", "shape"]

_BYTES_OF_A_READ = 256 << 10
_READS_AHEAD = 4
_FIRST_LISTED_READ, _LARGEST_LISTED_READ = 16, 4096
_LARGEST_COLUMN = 4 << 30
"""For fields of several values a sample. It stops a slip such as `ds.column("images")`."""


def values_of(connector: Connector, name: object, indices: Indices | None) -> NDArray[Any]:
    """`indices` are those of a subset, here and below."""
    with _FieldReader(connector, _checked_name(name), indices) as reader:
        info = reader.info
        shape = [extent for extent in info.shape if extent is not None]
        if len(shape) < len(info.shape):
            raise ConfigError(
                f"the samples of {quoted(info.name)} differ in shape, so they make no one array; "
                "ds.shapes gives their shapes, and a Loader their values"
            )
        dtype = np.dtype(object) if info.dtype is None else dtypes.rebuild(info.dtype)
        total = reader.count * math.prod(shape) * dtype.itemsize
        if math.prod(shape) > 1 and total > _LARGEST_COLUMN:
            raise ConfigError(
                f"all of {quoted(info.name)} takes {size(total)}, and the limit of a column is "
                f"{size(_LARGEST_COLUMN)}; read it with a Loader, or take a subset first"
            )
        column = reader.table(shape, dtype)
        for part, batch in reader.batches():
            column[part] = batch[info.name]
        return reader.in_order(column)


def shapes_of(connector: Connector, name: object, indices: Indices | None) -> Indices:
    with _FieldReader(connector, _checked_name(name), indices) as reader:
        info = reader.info
        shapes = reader.table([len(info.shape)], np.dtype(np.int64))
        if None not in info.shape:
            shapes[:] = np.array(info.shape, np.int64)
        elif not reader.fill(shapes, "shape"):
            with _FieldReader(connector, info.name, indices, lengths=True) as measurer:
                _measure(measurer, shapes)
        return reader.in_order(shapes)


def places_of(connector: Connector, place: Place, indices: Indices | None) -> Indices:
    """Each sample's file or item by its number, or its first row in that item."""
    return _facts_of(connector, place, 1, indices)[:, 0]


def spans_of(connector: Connector, indices: Indices | None) -> Indices:
    """Each sample's range of rows. Samples whose ranges do not meet share no stored value."""
    return _facts_of(connector, "span", 2, indices)


def _facts_of(connector: Connector, fact: _Fact, width: int, indices: Indices | None) -> Indices:
    with _FieldReader(connector, "", indices) as reader:
        table = reader.table([width], np.dtype(np.int64))
        if not reader.fill(table, fact):
            raise ProtocolError("a list of samples is incomplete")
        return reader.in_order(table)


class _FieldReader(contextlib.AbstractContextManager["_FieldReader"]):
    """A connection for one call. It visits each wanted sample once, in ascending order."""

    def __init__(
        self, connector: Connector, name: str, indices: Indices | None, lengths: bool = False
    ) -> None:
        self._name, self._connector = name, connector.of_field(name, lengths)
        self._queue = RequestQueue(self._connector.connect)
        self._queue.connect()
        assert self._connector.opened
        self._opened = self._connector.opened
        self._wanted: Indices | None = None
        self._order: Indices | None = None
        if indices is not None:
            self._wanted, self._order = np.unique(indices, return_inverse=True)
        self.count = self._opened.plan.samples if self._wanted is None else len(self._wanted)

    def __exit__(self, *_: object) -> None:
        self._queue.close()

    @property
    def info(self) -> FieldInfo:
        for info in self._opened.fields:
            if info.name == self._name:
                return info
        raise ProtocolError("the daemon has left out the field that was asked for")

    def table(self, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """An empty array with a row for each visited sample."""
        needed = self.count * math.prod(shape) * dtype.itemsize
        check_room(f"a column of {self.count:,} samples", needed, FEWER_SAMPLES)
        return np.empty((self.count, *shape), dtype)

    def in_order(self, table: NDArray[Any]) -> NDArray[Any]:
        """From a row for each visited sample, to one for each sample of the subset."""
        return table if self._order is None else table[self._order]

    def fill(self, table: Indices, fact: _Fact) -> bool:
        """Fills a table from the daemon's catalog. False if that does not hold the fact."""
        done, wanted = 0, self._wanted
        while done < self.count:
            start = done if wanted is None else int(wanted[done])
            page = self._queue.ask(ListSamples(start, fact, self._name), SampleFacts).columns
            if not page:
                return False
            count = min(limits.MAX_SAMPLES_LISTED, self._opened.plan.samples - start)
            if [len(column) for column in page] != [count] * table.shape[1]:
                raise ProtocolError("a list of samples is incomplete")
            rows = np.stack(page, axis=1)
            if wanted is not None:
                rows = rows[wanted[done : wanted.searchsorted(start + count)] - start]
            table[done : done + len(rows)] = rows
            done += len(rows)
        return True

    def batches(self) -> Iterator[tuple[slice, dict[str, Any]]]:
        """The field in batches, each with its place among the visited samples."""
        info, queue = self.info, self._queue
        self._connector.begin(queue, Start(self._opened.plan, fields=[info.name]))
        sized = info.dtype is not None and None not in info.shape
        count = _FIRST_LISTED_READ
        if sized:
            each = math.prod(n or 1 for n in info.shape) * dtypes.rebuild(info.dtype).itemsize
            count = max(_BYTES_OF_A_READ // max(each, 1), 1)
        asked = done = 0
        while done < self.count:
            while asked < self.count and len(queue.pending) < _READS_AHEAD:
                own = min(count, self.count - asked)
                read = Read(0, own, start=asked)
                if self._wanted is not None:
                    read = Read(0, own, indices=self._wanted[asked : asked + own])
                queue.submit(PendingRequest(read))
                asked += own
            _, answer = queue.take()
            if isinstance(answer, Exception):
                raise answer
            values = answer[0][info.name]
            yield slice(done, done + len(values)), answer[0]
            done += len(values)
            if not sized:
                fitting = _BYTES_OF_A_READ * len(values) // max(_bytes_in(values), 1)
                count = max(min(fitting, 4 * count, _LARGEST_LISTED_READ), 1)


def _checked_name(name: object) -> str:
    name = as_text(name)
    if not (isinstance(name, str) and 0 < len(name) <= 1024):
        raise ValueError(f"name must be that of one field, and not {name!r:.80}")
    return name


def _bytes_in(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, str) else int(value.nbytes)


def _measure(reader: _FieldReader, shapes: Indices) -> None:
    """Fills in the shapes from the field's lengths where those come, and else from its values."""
    info = reader.info
    for part, batch in reader.batches():
        if not info.shape:
            shapes[part, 0] = batch[info.name]
        elif info.listed:
            shapes[part] = [_measured(one, len(info.shape)) for one in batch[info.name]]
        else:
            shapes[part] = batch[f"{info.name}_shape"]


def _measured(value: Any, axes: int) -> list[int]:
    """A sample's shape. Of lists of arrays, that is the least shape which holds them all."""
    if not isinstance(value, list):
        return list(np.shape(value))
    inner = [_measured(one, axes - 1) for one in value] or [[0] * (axes - 1)]
    return [len(value), *map(max, zip(*inner, strict=True))]
