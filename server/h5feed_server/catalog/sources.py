"""Joins the tables of one array path, from all files, into a source."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.meanings import PLAIN, Meanings, restated
from h5feed_server.catalog.model import ItemTable, Source, Stack
from h5feed_server.formats.references import with_rank
from h5feed_server.index.model import (
    ABSENT,
    HANDLE,
    ArrayPath,
    ArrayTable,
    Encoding,
    ScanResult,
    StackScan,
    unpack_encoding,
)
from h5feed_server.ints import Ints, broadcast, collapse
from h5feed_server.names import Names
from h5feed_server.store.versions import FileVersion

FileNumbers = Callable[[FileVersion], int]
"""Gives a file's number in the catalog, and enters the file there if it is new."""


class SourceList:
    """A catalog's sources while it is built. Fields that read the same arrays get one number."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._numbers: dict[int, int] = {}

    def number_of(self, source: Source) -> int:
        if id(source) not in self._numbers:
            self._numbers[id(source)] = len(self.sources)
            self.sources.append(source)
        return self._numbers[id(source)]


def join(
    path: ArrayPath,
    results: Sequence[ScanResult],
    items: ItemTable,
    opened: Ints,
    number_of: FileNumbers,
    meanings: Meanings = PLAIN,
    by_name: bool = False,
) -> Source:
    """The arrays get the types and the shapes of their `meanings`. One that is absent is empty."""
    tables = [result.table for result in results]
    ranks = _column(table.ranks for table in tables)
    counts = _lengths(table.ranks for table in tables) // 8
    first_arrays = np.cumsum(counts) - counts

    def shift(lengths: Indices) -> Indices:
        """For each array, the sum of the lengths of the tables before its own."""
        return np.repeat(np.cumsum(lengths) - lengths, counts)

    packed: dict[bytes, int] = {}
    numbers = [packed.setdefault(raw, len(packed)) for table in tables for raw in table.encodings]
    encodings = tuple(map(unpack_encoding, packed))
    local = _column(table.encoding for table in tables)
    entries = local + shift(_lengths(table.encodings for table in tables))
    absent = ranks == ABSENT
    encoding = np.array([*numbers, ABSENT])[np.where(absent, -1, entries)]
    if meanings is not PLAIN or absent.any():
        encodings, encoding = restated(meanings, encodings, encoding, by_name)

    address = _column(table.address for table in tables)
    chunked = np.array([encoding.indexed for encoding in encodings])
    address = address + chunked[encoding] * shift(_lengths(t.chunk_offsets for t in tables) // 8)
    values, texts = _attribute_values(tables, all(encoding.text for encoding in encodings))
    if path.attr:
        address += shift(_lengths(table.values for table in tables))
    void = absent | (np.asarray(meanings.each([m.empty for m in meanings.distinct])) > 0)
    address[void] = 0

    holder, others, stacks = opened, {}, {}
    for first, (_, links) in zip(first_arrays.tolist(), results, strict=True):
        if not links:
            continue
        if links.holders and holder is opened:
            holder = broadcast(opened, len(ranks)).copy()
        for array, file in links.holders.items():
            assert isinstance(holder, np.ndarray)
            holder[first + array] = number_of(file)
        for array, files in links.others.items():
            others[first + array] = tuple(map(number_of, files))
        for array, stack in links.stacks.items():
            stacks[first + array] = _stack(
                stack, encodings[encoding[first + array]], items, number_of
            )
    source = Source(
        path=path.path,
        attr=path.attr,
        size=len(ranks),
        opened=opened,
        holder=holder if holder is opened else collapse(holder),
        others=others,
        stacks=stacks,
        shape=(),
        chunk=(),
        encoding=collapse(encoding),
        encodings=encodings,
        address=collapse(address),
        chunk_offsets=_column(table.chunk_offsets for table in tables),
        chunk_sizes=_column((table.chunk_sizes for table in tables), np.uint32),
        values=values,
        texts=texts,
        absent=collapse(absent.astype(np.int64)),
    )
    empty = {number: m.shape or () for number, m in enumerate(meanings.distinct) if m.empty}
    leader = int(void.argmin())
    rank = max(map(len, empty.values())) if void[leader] else int(ranks[leader])
    if (unequal := (ranks != rank) & ~void).any():
        odd = int(unequal.argmax())
        raise ConfigError(
            f"{items.place(source, odd)} has {ranks[odd]} axes but {items.place(source, leader)} "
            f"has {rank}; the arrays of a field may differ in length but not in their number of "
            "axes, so serve them as two datasets"
        )
    shapes, units = np.zeros((2, len(ranks), rank), np.int64)
    stored = np.repeat(~void, np.maximum(ranks, 0)) if void.any() else slice(None)
    rows = np.flatnonzero(~void) if void.any() else slice(None)
    shapes[rows] = _column(t.shapes for t in tables)[stored].reshape((~void).sum(), rank)
    units[rows] = _column(t.chunks for t in tables)[stored].reshape((~void).sum(), rank)
    for number, extents in empty.items():
        shapes[broadcast(meanings.of_array, len(ranks)) == number] = with_rank(extents, rank)
    units = np.maximum(units, 1)
    shape, chunk = (tuple(collapse(axis.copy()) for axis in table.T) for table in (shapes, units))
    return msgspec.structs.replace(source, shape=shape, chunk=chunk)


def _attribute_values(tables: Sequence[ArrayTable], text: bool) -> tuple[Any, Names]:
    lengths = _column(table.text_lengths for table in tables)
    data = _column((table.texts for table in tables), np.uint8)
    texts = Names(data, np.concatenate([[0], np.cumsum(lengths)]))
    if text:  # Each table's handles count up from zero, so the joined ones do too.
        return np.arange(len(lengths), dtype=HANDLE).view(np.uint8), texts
    return _column((table.values for table in tables), np.uint8), texts


def _stack(scan: StackScan, outer: Encoding, items: ItemTable, number_of: FileNumbers) -> Stack:
    files = collapse(np.array(list(map(number_of, scan.files))))
    source = join(ArrayPath("."), [ScanResult(scan.sources)], items, files, number_of)
    starts, arrays, rows = np.array(scan.mappings).T.copy()
    # The sources store the same type as the virtual array, which says what that type means.
    encodings = tuple(msgspec.structs.replace(own, dtype=outer.dtype) for own in source.encodings)
    source = msgspec.structs.replace(source, paths=Names.of(scan.paths), encodings=encodings)
    return Stack(source, starts, arrays, rows)


def _column(parts: Iterable[bytearray], dtype: type = np.int64) -> Any:
    return np.frombuffer(b"".join(parts), dtype)


def _lengths(parts: Iterable[Any]) -> Indices:
    return np.array(list(map(len, parts)), np.int64)
