"""Reads and checks the bounds that cut rows into pieces: `segments`, `ragged` and CSR's pointers.

The rows that one list of bounds cuts are those of a match, or of a file where no path depends on
the match.
"""

from typing import NamedTuple

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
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


class _Entries(NamedTuple):
    """The entries of one array of bounds, for each list of rows in turn."""

    values: Indices
    counts: Indices
    source: Source
    arrays: Indices
    """For each list of rows, the array of `source` that its entries come from."""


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
        found = self._finder.identify([Location.of(array) for array in config.arrays])
        by_file = not self._by_match and self._source.per_file
        by_file &= all(location.array.per_file for location, _ in found)
        entries = [
            self._entries(array, location, by_file)
            for array, (location, _) in zip(config.arrays, found, strict=True)
        ]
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

    def _arrays(self, source: Source, by_file: bool) -> Indices:
        if by_file:
            return np.arange(source.size)
        count = len(self._matches)
        return broadcast(self._matches.array_of(source, np.arange(count)), count)

    def _entries(self, config: FieldConfig, location: Location, by_file: bool) -> _Entries:
        source, column = self._finder.source(location), config.column
        assert not isinstance(column, tuple)
        element = element_of(config, self._matches, source)
        index = self._index(config, source, [*source.shape, *element.shape])
        values = self._finder.values(location, column, index)
        numbers = self._whole_numbers(values, source)
        arrays = self._arrays(source, by_file)
        if len(arrays) != source.size:
            owner, number = expand(values.sizes[arrays])
            numbers = numbers[values.first[arrays][owner] + number]
        return _Entries(numbers, values.sizes[arrays], source, arrays)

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
                    f"{self._place(flagged, at)} has {flagged.counts[at]} flags but "
                    f"{self._rows_of(arrays, rows, at)}; last takes a flag for each row"
                )
        flags = np.logical_or.reduce([flagged.values != 0 for flagged in entries])
        flags[stops[rows > 0] - 1] = True  # An array may end within a piece.
        ends = np.flatnonzero(flags) + 1
        return ends, np.diff(ends.searchsorted(stops, "right"), prepend=0)

    def _from_numbers(
        self, config: BoundsConfig, entries: _Entries, rows: Indices, arrays: Indices
    ) -> tuple[Indices, Indices]:
        values, counts = entries.values.astype(np.int64, copy=False), entries.counts
        owner, number = expand(counts)
        first, own_rows = np.cumsum(counts) - counts, rows[owner]

        def refuse(wrong: np.ndarray[tuple[int], np.dtype[np.bool_]], fault: str) -> None:
            if wrong.any():
                at = int(wrong.argmax())
                raise DataError(
                    f"entry {number[at]} of {self._place(entries, owner[at])} is {values[at]}, "
                    f"which {fault}, and {self._rows_of(arrays, rows, owner[at])}; correct it, or "
                    "check whether the array holds lengths, ends or starts"
                )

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
                f"{self._place(entries, at)} covers {reached[at]} rows with its "
                f"{entries.counts[at]} entries, but {self._rows_of(arrays, rows, at)}; correct "
                "it, or check whether the array holds lengths, ends or starts"
            )
        return ends + (np.cumsum(rows) - rows)[owner], counts

    def _place(self, entries: _Entries, at: int) -> str:
        return self._matches.place(entries.source, int(entries.arrays[at]))

    def _rows_of(self, arrays: Indices, rows: Indices, at: int) -> str:
        return f"{self._matches.place(self._source, int(arrays[at]))} has {rows[at]} rows"
