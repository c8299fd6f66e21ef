"""Reads and checks the bounds that cut rows into pieces: `segments`, `ragged` and CSR's pointers.

The rows that one list of bounds cuts are those of a match, or of a file where no path depends on
the match.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, printable, quoted
from h5feed_server.catalog.csv_table import CsvColumns
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.model import Source
from h5feed_server.catalog.types import element_of
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import BoundsConfig, FieldConfig
from h5feed_server.config.selection import parse_selection
from h5feed_server.ints import Ints, broadcast, expand, pick, smallest


class Pieces(NamedTuple):
    """The pieces of the rows of all matches, which are taken to follow each other."""

    bounds: Indices
    """Where each piece begins, and where the last one ends."""
    first: Ints
    """For each match, its first piece."""
    counts: Ints
    """For each match, its number of pieces."""


class Cuts(NamedTuple):
    """The segments of all matches, one after another."""

    starts: Indices
    """Each one's first row in its match."""
    lengths: Indices
    counts: Indices
    """For each match, its number of segments."""
    records: Indices | None
    """Where the bounds come from a CSV file, each segment's record in it."""


class _Entries(NamedTuple):
    """The entries of one array of bounds, for each list of rows in turn."""

    values: Indices
    counts: Indices
    place: Callable[[int], str]
    """Names where the entries for a list of rows come from."""
    records: Indices | None = None


class BoundsReader:
    """Cuts the rows of one source's arrays."""

    def __init__(
        self, finder: SourceFinder, source: Source, rows: Ints, by_match: bool = False
    ) -> None:
        """`rows` has the number of rows for each match.

        Unless `by_match` is set, matches that have the same arrays share their pieces.
        """
        self._by_match = by_match
        self._finder, self._matches, self._source, self._rows = finder, finder.matches, source, rows

    def pieces(self, config: BoundsConfig) -> Pieces:
        return self._pieces(config, *self._all_entries(config))

    def segments(self, config: BoundsConfig) -> Cuts:
        entries, by_file = self._all_entries(config)
        if config.is_paired:
            return self._from_pairs(config, *entries)
        bounds, first, counts = self._pieces(config, entries, by_file)
        counts, records = broadcast(counts, len(self._matches)), entries[0].records
        if records is not None and len(records) != len(bounds) - 1:
            records = None
        starts = bounds[:-1] - bounds[pick(first, expand(counts)[0])]
        return Cuts(starts, np.diff(bounds), counts, records)

    def _all_entries(self, config: BoundsConfig) -> tuple[list[_Entries], bool]:
        """Also whether the lists of rows are the files', and not the matches'."""
        if config.arrays[0].csv:
            return self._csv_entries(config.arrays), False
        found = self._finder.identify([Location.of(array) for array in config.arrays])
        by_file = not self._by_match and self._source.per_file
        by_file &= all(location.array.per_file for location, _ in found)
        entries = [
            self._entries(array, location, by_file)
            for array, (location, _) in zip(config.arrays, found, strict=True)
        ]
        return entries, by_file

    def _pieces(self, config: BoundsConfig, entries: list[_Entries], by_file: bool) -> Pieces:
        arrays = self._arrays(self._source, by_file)
        rows = broadcast(self._rows, len(self._matches))
        if by_file:
            rows = rows[broadcast(self._matches.file, len(rows)).searchsorted(arrays)]
        if config.last:
            ends, counts = self._from_flags(entries, rows, arrays)
        else:
            ends, counts = self._from_numbers(config, entries[0], rows, arrays)
        first, which = np.cumsum(counts) - counts, self._matches.file if by_file else slice(None)
        return Pieces(np.concatenate([[0], ends]), pick(first, which), pick(counts, which))

    def _csv_entries(self, configs: Sequence[FieldConfig]) -> list[_Entries]:
        csv, key, on = configs[0].csv, configs[0].key, configs[0].on
        columns = [str(config.column) for config in configs]
        file = self._finder.csv_columns(str(csv), [key, *columns])
        name = printable(file.path)
        keys = self._finder.names(on) if key else [""] * len(self._matches)
        if not key and keys[1:]:
            raise ConfigError(
                f"{name} does not say which of the {len(keys)} items each line cuts; give the "
                'bounds the key column that names those, and on = "file" if it names files'
            )
        of_key = defaultdict[str, list[int]](list)
        for record, cell in enumerate(file.cells[key] if key else [""] * len(file.lines)):
            of_key[cell].append(record)
        records = np.array([record for own in keys for record in of_key[own]], np.int64)
        if not len(records):
            raise ConfigError(
                f"no line of {name} is for {listing(keys, 3)}; check key, and whether it holds the "
                'names of items, or those of files without their endings, which takes on = "file"'
            )
        counts = np.array([len(of_key[own]) for own in keys])
        return [
            _Entries(
                _counts_in(file, column)[records],
                counts,
                functools.partial(_csv_place, f"the column {quoted(column)} of {name}", keys),
                records,
            )
            for column in columns
        ]

    def _arrays(self, source: Source, by_file: bool) -> Indices:
        if by_file:
            return np.arange(source.size)
        count = len(self._matches)
        return broadcast(self._matches.array_of(source, np.arange(count)), count)

    def _entries(self, config: FieldConfig, location: Location, by_file: bool) -> _Entries:
        source, column = self._finder.source(location), config.column
        assert not isinstance(column, tuple)
        element = element_of(config, column, self._matches, source)
        index = self._index(config, source, [*source.shape, *element.shape])
        values = self._finder.values(location, column, index)
        numbers = self._whole_numbers(values, source)
        arrays = self._arrays(source, by_file)
        if len(arrays) != source.size:
            owner, number = expand(values.sizes[arrays])
            numbers = numbers[values.first[arrays][owner] + number]
        return _Entries(
            numbers, values.sizes[arrays], lambda at: self._matches.place(source, int(arrays[at]))
        )

    def _index(
        self, config: FieldConfig, source: Source, shape: list[Ints]
    ) -> tuple[int | None, ...]:
        """What to take of each axis, so that one number is left for each row."""
        others = [axis for axis in range(len(shape)) if axis != config.axis % len(shape)]
        terms = [] if config.select is None else list(parse_selection(config.select))
        if ... in terms:
            others, terms = others[::-1], terms[:0:-1] if terms[0] is ... else terms
        index: list[int | None] = [None] * len(shape)
        single = len(terms) <= len(others) and -len(shape) <= config.axis < max(len(shape), 1)
        for number, axis in enumerate(others):
            term = terms[number] if number < len(terms) else None
            if isinstance(term, int) and max(term, -term - 1) < smallest(shape[axis]):
                index[axis] = term
            elif term is not None or np.any(shape[axis] != 1):
                single = False
        if not single:
            chosen = "" if config.select is None else f" under select {quoted(config.select)}"
            raise ConfigError(
                f"{self._matches.place(source, 0)} has the shape "
                f"{tuple(pick(extent, 0) for extent in shape)}, which is not one number a row"
                f'{chosen}; choose a column of it, as in {{ path = "…", select = "0" }}'
            )
        return tuple(index)

    def _whole_numbers(self, values: Values, source: Source) -> Indices:
        if values.labels is not None:
            raise ConfigError(f"{self._matches.place(source, 0)} holds text; bounds are numbers")
        data = values.data
        if data.dtype.kind in "fu":
            wrong = ~(np.abs(data, dtype=float) < 2.0**62)
            wrong |= data != np.trunc(data) if data.dtype.kind == "f" else False
            if wrong.any():
                array, entry = values.array_at(at := int(wrong.argmax()))
                raise DataError(
                    f"entry {entry} of {self._matches.place(source, array)} is {data[at]}, which "
                    "is no count of rows; correct it, or name another array"
                )
        return data if data.dtype.kind == "b" else data.astype(np.int64)

    def _from_flags(
        self, entries: list[_Entries], rows: Indices, arrays: Indices
    ) -> tuple[Indices, Indices]:
        stops = np.cumsum(rows)
        for flagged in entries:
            if (unequal := flagged.counts != rows).any():
                at = int(unequal.argmax())
                raise DataError(
                    f"{flagged.place(at)} has {flagged.counts[at]} flags but "
                    f"{self._rows_of(arrays, rows, at)}; last takes a flag for each row"
                )
        flags = np.logical_or.reduce([flagged.values != 0 for flagged in entries])
        flags[stops[rows > 0] - 1] = True  # An array may end within a piece.
        ends = np.flatnonzero(flags) + 1
        return ends, np.diff(ends.searchsorted(stops, "right"), prepend=0)

    def _from_pairs(self, config: BoundsConfig, others: _Entries, firsts: _Entries) -> Cuts:
        arrays, rows = self._arrays(self._source, False), broadcast(self._rows, len(self._matches))
        if (unequal := others.counts != firsts.counts).any():
            at = int(unequal.argmax())
            raise DataError(
                f"{others.place(at)} has {others.counts[at]} entries but {firsts.place(at)} has "
                f"{firsts.counts[at]}; each segment needs one of both"
            )
        starts = firsts.values.astype(np.int64)
        lengths = others.values - starts * bool(config.ends)
        beyond = starts + lengths > np.repeat(rows, firsts.counts)
        self._refuse(firsts, rows, arrays, starts < 0, "is negative")
        self._refuse(others, rows, arrays, lengths < 0, "ends a segment before its start")
        self._refuse(others, rows, arrays, beyond, "takes a segment past the last row")
        return Cuts(starts, lengths, firsts.counts, firsts.records)

    def _from_numbers(
        self, config: BoundsConfig, entries: _Entries, rows: Indices, arrays: Indices
    ) -> tuple[Indices, Indices]:
        values, counts = entries.values.astype(np.int64, copy=False), entries.counts
        owner, number = expand(counts)
        first, own_rows = np.cumsum(counts) - counts, rows[owner]

        refuse = functools.partial(self._refuse, entries, rows, arrays)
        refuse(values < 0, "is negative")
        refuse(values > own_rows, "reaches past the last row")
        ends = values
        if config.lengths:
            sums = np.cumsum(values)
            ends = sums - (sums - values)[first[owner]]
            refuse(ends > own_rows, "makes the lengths overrun the rows")
        else:
            refuse((values < np.roll(values, 1)) & (number > 0), "is less than the one before it")
        if config.starts:
            refuse((values > 0) & (number == 0), "leaves the first rows out")
            last = number == counts[owner] - 1
            closing = last & (values == own_rows)
            ends, owner = np.where(last, own_rows, np.roll(values, -1))[~closing], owner[~closing]
            counts = np.bincount(owner, minlength=len(rows))
        reached = np.where(counts > 0, np.append(ends, 0)[np.cumsum(counts) - 1], 0)
        if (short := reached != rows).any():
            at = int(short.argmax())
            raise DataError(
                f"{entries.place(at)} covers {reached[at]} rows with its "
                f"{entries.counts[at]} entries, but {self._rows_of(arrays, rows, at)}; correct "
                "it, or check whether the array holds lengths, ends or starts"
            )
        return ends + (np.cumsum(rows) - rows)[owner], counts

    def _refuse(
        self,
        entries: _Entries,
        rows: Indices,
        arrays: Indices,
        wrong: NDArray[np.bool_],
        fault: str,
    ) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            owner, number = (column[at] for column in expand(entries.counts))
            raise DataError(
                f"entry {number} of {entries.place(owner)} is {entries.values[at]}, which {fault}, "
                f"and {self._rows_of(arrays, rows, owner)}; correct it, or check whether the array "
                "holds lengths, ends or starts"
            )

    def _rows_of(self, arrays: Indices, rows: Indices, at: int) -> str:
        return f"{self._matches.place(self._source, int(arrays[at]))} has {rows[at]} rows"


def _counts_in(file: CsvColumns, column: str) -> Indices:
    values = file.values(column)
    if isinstance(values, np.ndarray):
        wrong = ~(np.abs(values, dtype=float) < 2.0**62) | (values != np.trunc(values))
    else:
        wrong = np.array([not (cell.isdecimal() and len(cell) < 19) for cell in values])
    if wrong.any():
        record = int(wrong.argmax())
        raise DataError(
            f"{file.place(column, record)} is {quoted(file.cells[column][record])}, which is no "
            "count of rows; correct it"
        )
    return np.array(values, np.int64)


def _csv_place(column: str, keys: list[str], match: int) -> str:
    return f"{column}, for {quoted(keys[match])}," if keys[match] else column
