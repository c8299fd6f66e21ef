"""Fetches one fact about every sample of a dataset: a field's value, its shape, or its place."""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset.fields import dtype_of
from h5feed._dataset.parts import Part, Served
from h5feed._net.queue import PendingRequest
from h5feed._order.numbers import FEWER_SAMPLES, Numbers
from h5feed_protocol import limits, messages
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.host import check_room
from h5feed_protocol.messages import Fact, FieldInfo, Items, Read, SampleFacts, Start
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted, size

_BYTES_OF_A_READ = 256 << 10
_READS_AHEAD = 4
_FIRST_LISTED_READ, _LARGEST_LISTED_READ = 16, 4096
_LARGEST_COLUMN = 4 << 30
"""For fields of several values a sample. It stops a slip such as `ds.column("images")`."""


class Item(NamedTuple):
    """A group or array that samples are taken from, as `Dataset.items` gives it."""

    file: str
    path: str
    samples: range


class LazyItems(Sequence[Item]):
    """The sequence that `Dataset.items` gives. It fetches pages, which the dataset keeps."""

    def __init__(self, part: Part, pages: dict[int, Items]) -> None:
        self._part, self._count, self._pages = part, part.served.opened.items, pages

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<{self._count} items>"

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self[at] for at in range(self._count)[index]]
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"index {index} is outside the dataset's {self._count} items")
        number, at = divmod(index % self._count, limits.MAX_ITEMS_LISTED)
        if number not in self._pages:
            request = messages.ListItems(number * limits.MAX_ITEMS_LISTED)
            page = self._part.served.ask(request, Items)
            bounds = self._part.samples.count_below(np.array(page.bounds)).tolist()
            self._pages[number] = Items(page.files, page.paths, bounds)
        page = self._pages[number]
        if not at < len(page.files) == len(page.paths) == len(page.bounds) - 1:
            raise ProtocolError("a list of items is incomplete")
        return Item(page.files[at], page.paths[at], range(*page.bounds[at : at + 2]))


def values_of(part: Part, name: str) -> NDArray[Any]:
    with _FieldReader(part, name) as reader:
        info = reader.info
        shape = [extent for extent in info.shape if extent is not None]
        if len(shape) < len(info.shape):
            raise ConfigError(
                f"the samples of {quoted(info.name)} differ in shape, so they make no one array; "
                "ds.shapes gives their shapes, and a Loader their values"
            )
        dtype = dtype_of(info)
        total = reader.count * math.prod(shape) * dtype.itemsize
        if math.prod(shape) > 1 and total > _LARGEST_COLUMN:
            raise ConfigError(
                f"all of {quoted(info.name)} takes {size(total)}, and the limit of a column is "
                f"{size(_LARGEST_COLUMN)}; read it with a Loader, or take a subset first"
            )
        column = _table(reader.count, shape, dtype)
        for places, batch in reader.batches():
            column[places] = batch[info.name]
        return reader.in_order(column)


def shapes_of(part: Part, name: str) -> Indices:
    with _FieldReader(part, name) as reader:
        shape = reader.info.shape
        shapes = _table(len(part.samples), [len(shape)], np.dtype(np.int64))
        if None not in shape:
            shapes[:] = np.array(shape, np.int64)
        elif not _fill(shapes, reader.served, part.samples, "shape", name):
            with _FieldReader(part, name, lengths=True) as measurer:
                _measure(measurer, shapes)
                return measurer.in_order(shapes)
        return shapes


def info_of(part: Part, name: str) -> FieldInfo:
    """The field as it is before `prepare` and `transform`."""
    with _FieldReader(part, name) as reader:
        return reader.info


def facts_of(served: Served, samples: Numbers, fact: Fact, width: int = 1) -> Indices:
    """A row for each sample: its file or item by number, its first row there, or its span.

    A span is a range of rows. Samples whose spans do not meet share no stored value.
    """
    if not _fill(table := _table(len(samples), [width], np.dtype(np.int64)), served, samples, fact):
        raise ProtocolError("a list of samples is incomplete")
    return table


def _table(count: int, shape: list[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    needed = count * math.prod(shape) * dtype.itemsize
    check_room(f"a column of {count:,} samples", needed, FEWER_SAMPLES)
    return np.empty((count, *shape), dtype)


def _fill(table: Indices, served: Served, samples: Numbers, fact: Fact, field: str = "") -> bool:
    """Fills a table from the daemon's catalog. False if that does not hold the fact."""
    done = 0
    for indices in samples.pages(limits.MAX_SAMPLES_LISTED):
        request = messages.ListSamples(indices, fact, field)
        if not (page := served.ask(request, SampleFacts).columns):
            return False
        if [len(column) for column in page] != [len(indices)] * table.shape[1]:
            raise ProtocolError("a list of samples is incomplete")
        table[done : done + len(indices)] = np.stack(page, axis=1)
        done += len(indices)
    return True


class _FieldReader(contextlib.AbstractContextManager["_FieldReader"]):
    """A connection for one call. It visits the wanted samples in ascending order."""

    def __init__(self, part: Part, name: str, lengths: bool = False) -> None:
        self.served = Served(part.served.connector.of_field(name, lengths), quiet=True)
        self._name, self._wanted, self._order = name, part.samples, None
        if not part.samples.ascending:
            wanted, self._order = np.unique(part.samples.array(), return_inverse=True)
            self._wanted = Numbers(wanted)
        self.count = len(self._wanted)

    def __exit__(self, *_: object) -> None:
        self.served.close()

    @property
    def info(self) -> FieldInfo:
        for info in self.served.opened.fields:
            if info.name == self._name:
                return info
        raise ProtocolError("the daemon has left out the field that was asked for")

    def in_order(self, table: NDArray[Any]) -> NDArray[Any]:
        """From a row for each visited sample, to one for each sample of the subset."""
        return table if self._order is None else table[self._order]

    def batches(self) -> Iterator[tuple[slice, dict[str, Any]]]:
        """The field in batches, each with its place among the visited samples."""
        info, queue = self.info, self.served.queue
        self.served.connector.begin(queue, Start(self.served.opened.plan, fields=[info.name]))
        sized = info.dtype is not None and None not in info.shape
        count = _FIRST_LISTED_READ
        if sized:
            each = math.prod(n or 1 for n in info.shape) * dtype_of(info).itemsize
            count = max(_BYTES_OF_A_READ // max(each, 1), 1)
        asked = done = 0
        while done < self.count:
            while asked < self.count and len(queue.pending) < _READS_AHEAD:
                read = Read(0, min(count, self.count - asked), start=asked)
                if not self._wanted.whole:
                    read = Read(0, read.count, indices=self._wanted.at(read.positions()))
                queue.submit(PendingRequest(read, [read.count]))
                asked += read.count
            answer = queue.take()
            if isinstance(answer, Exception):
                raise answer
            values = answer[0][info.name]
            yield slice(done, done + len(values)), answer[0]
            done += len(values)
            if not sized:
                fitting = _BYTES_OF_A_READ * len(values) // max(_bytes_in(values), 1)
                count = max(min(fitting, 4 * count, _LARGEST_LISTED_READ), 1)


def _bytes_in(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, str) else int(value.nbytes)


def _measure(reader: _FieldReader, shapes: Indices) -> None:
    """Fills in the shapes from the field's lengths where those come, and else from its values."""
    info = reader.info
    for places, batch in reader.batches():
        if not info.shape:
            shapes[places, 0] = batch[info.name]
        elif info.listed:
            shapes[places] = [_measured(sample, len(info.shape)) for sample in batch[info.name]]
        else:
            shapes[places] = batch[f"{info.name}_shape"]


def _measured(value: Any, axes: int) -> list[int]:
    """A sample's shape. Of lists of arrays, that is the least shape which holds them all."""
    if not isinstance(value, list):
        return list(np.shape(value))
    inner = [_measured(entry, axes - 1) for entry in value] or [[0] * (axes - 1)]
    return [len(value), *map(max, zip(*inner, strict=True))]
