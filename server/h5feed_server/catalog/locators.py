"""Cuts the matches into items, and says which part of each field's arrays belongs to each item."""

import os
import posixpath
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog.bounds import BoundsReader
from h5feed_server.catalog.content import Content, TableEntries
from h5feed_server.catalog.defaults import completed
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.keys import listed_names, rows_by_key
from h5feed_server.catalog.model import ItemTable
from h5feed_server.config.model import DatasetConfig, FieldConfig
from h5feed_server.config.selection import parse_rows
from h5feed_server.index.model import ArrayPath
from h5feed_server.ints import Ints, broadcast, collapse, expand, largest, pick, picks, sliced


class Locator(NamedTuple):
    """Each item's part of its array."""

    corner: dict[int, Ints]
    """Where it begins, on the axes along which it is not the whole array."""
    extents: list[Ints]
    axis: int | None = None
    """The axis that counts its rows, where anything does."""
    indexed: int | None = None
    """The axis of which it is one index, and which samples therefore lack."""

    def take(self, which: Any) -> "Locator":
        corner = {axis: collapse(pick(start, which)) for axis, start in self.corner.items()}
        return self._replace(corner=corner, extents=list(map(collapse, picks(self.extents, which))))


def locate_items(
    config: DatasetConfig, finder: SourceFinder, contents: Mapping[str, Content]
) -> tuple[ItemTable, dict[str, Locator]]:
    """The items that the dataset keeps, and the locator of each field."""
    contents = completed(config, contents)
    cutter = _ItemCutter(config, finder, list(contents.values()))
    stored = {name: content for name, content in contents.items() if not content.table}
    tables = {
        name: content.table or rows_by_key(finder, content) for name, content in contents.items()
    }
    locators = {name: cutter.locator(content, tables[name]) for name, content in stored.items()}
    rows = next((loc.extents[loc.axis] for loc in locators.values() if loc.axis is not None), None)
    for name, content in contents.items():
        if content.table:
            locators[name] = cutter.table_locator(content, content.table, rows)
    items = cutter.items
    if config.items_from:
        match = broadcast(items.match_of(np.arange(len(items))), len(items))
        kept = np.flatnonzero(_named(finder, config.items_from)[match])
        spans = items.spans and (items.spans[0][kept], items.spans[1][kept])
        items = msgspec.structs.replace(_with_matches(items, match[kept]), spans=spans)
        locators = {name: locator.take(kept) for name, locator in locators.items()}
    for name, table in tables.items():
        if table and table.keys and contents[name].config.default is None:
            _check_keys(items, table, locators[name])
    return items, locators


class _ItemCutter:
    """Knows all the items, including those that `items_from` will drop."""

    def __init__(
        self, config: DatasetConfig, finder: SourceFinder, contents: list[Content]
    ) -> None:
        self._config, self._finder, self._matches = config, finder, finder.matches
        self.items = finder.matches
        self._counts = np.ones(len(self.items), np.int64)
        """For each match, its items."""
        self._match, self._number = expand(self._counts)
        self._records: dict[str, Indices] = {}
        """By the path of the CSV file that has the bounds, each item's record in it."""
        if not config.segments and config.item_axis is None:
            return
        leaders = [content for content in contents if content.config.has_rows and not content.table]
        if not leaders:
            key = "segments" if config.segments else "item_axis"
            raise ConfigError(f"no field has an array with rows for {key} to cut; add one")
        self._leader = leader = leaders[0]
        if config.segments:
            self._total = leader.shape[self._row_axis(leader, None)]
            reader = BoundsReader(finder, leader.source, self._total, by_match=True)
            self._starts, lengths, counts, records = reader.segments(config.segments)
            self._lengths, self._counts = collapse(lengths), counts
            if records is not None:
                self._records[self._csv_path(config.segments.arrays[0])] = records
        else:
            self._total = leader.shape[self._item_axis(leader)]
            self._counts = broadcast(self._total, len(self.items))
        self._match, self._number = expand(self._counts)
        self.items = _with_matches(self.items, self._match)
        if config.segments and config.segments.is_paired:
            self.items = msgspec.structs.replace(self.items, spans=self._overlapping_spans())

    def _overlapping_spans(self) -> tuple[Indices, Indices] | None:
        """As `ItemTable.spans`."""
        array = self._matches.array_of(self._leader.source, self._match)
        starts = array * largest(self._total) + self._starts
        stops, order = starts + self._lengths, starts.argsort()
        return (starts, stops) if (stops[order[:-1]] > starts[order[1:]]).any() else None

    def _csv_path(self, config: FieldConfig) -> str:
        return os.path.realpath(self._finder.csv_file(config.csv).name) if config.csv else ""

    def locator(self, content: Content, keyed: TableEntries | None) -> Locator:
        dataset, config = self._config, content.config
        extents = [self._per_item(extent) for extent in content.shape]
        if config.per_item or keyed:
            axis = self._row_axis(content, None)
            extents[axis] = 1
            if keyed and keyed.of_match is not None:
                return Locator({axis: self._per_item(keyed.of_match)}, extents, indexed=axis)
            return Locator({axis: self._own_row(content, axis)}, extents, indexed=axis)
        if not config.has_rows:
            return Locator({}, extents)
        corner, indexed = {}, None
        if dataset.item_axis is not None:
            indexed = self._item_axis(content)
            self._check_total(content, indexed, f"entries along item_axis {dataset.item_axis}")
            corner[indexed], extents[indexed] = collapse(self._number), 1
        if dataset.sample == "item" and not (dataset.segments or config.rows):
            return Locator(corner, extents, None, indexed)
        axis = self._row_axis(content, indexed)
        if dataset.segments:
            self._check_total(content, axis, "rows")
            corner[axis], extents[axis] = collapse(self._starts), self._lengths
        if config.rows:
            start, extents[axis] = sliced(parse_rows(config.rows), extents[axis])
            corner[axis] = corner.get(axis, 0) + start
        return Locator(corner, extents, axis, indexed)

    def table_locator(self, content: Content, table: TableEntries, rows: Ints | None) -> Locator:
        """`rows` has each item's rows, where any other field has some."""
        lines, others = int(content.shape[0]), content.shape[1:]
        if table.of_match is not None:
            return Locator({0: self._per_item(table.of_match)}, [1, *others], indexed=0)
        if (records := self._records.get(self._csv_path(content.config))) is not None:
            return Locator({0: collapse(records)}, [1, *others], indexed=0)
        if self._config.sample == "item" or content.config.per_item:
            if lines not in (len(self.items), len(self._matches)):
                raise _miscounted(table, lines, f"{len(self.items)} items")
            entry = self._first_entries(content, table.name, None if lines < len(self.items) else 1)
            return Locator({0: collapse(entry)}, [1, *others], indexed=0)
        if rows is None:
            raise ConfigError(
                f"{table.name} has a line for each row, but no array has rows; add a field that has"
            )
        counts = broadcast(rows, len(self.items))
        if lines != counts.sum():
            raise _miscounted(table, lines, f"{counts.sum()} rows")
        first = self._first_entries(content, table.name, counts)
        return Locator({0: collapse(first)}, [rows, *others], 0)

    def _first_entries(self, content: Content, name: str, counts: Ints | None) -> Indices:
        """Where each item begins in a list that has so many entries for each, in the field's order.

        Without `counts` the list has one entry for each match. A CSV file covers all files, and an
        array only its own.
        """
        order = content.config.order
        listed = np.arange(len(self._matches))
        if order != "natural":
            stored = self._finder.stored_order(across_files=bool(content.table))
            if order is None and (differ := stored != listed).any():
                at = int(differ.argmax())
                mine, theirs = map(self._matches.item_place, (at, int(stored[at])))
                raise ConfigError(
                    f"{name} is paired with the items by position, and they have two orders: "
                    f"{mine} comes where h5py, or sorted() for files, has {theirs}; give the field "
                    'order = "stored" if it was written in a loop over those, or order = "natural" '
                    "if it has 2 before 10"
                )
            listed = stored
        match = self._match
        if counts is None:
            first = np.argsort(listed)[match]
        else:
            items = np.argsort(np.argsort(listed)[match], kind="stable")
            sizes, first = broadcast(counts, len(match))[items], np.empty_like(match)
            first[items] = np.cumsum(sizes) - sizes
        if not content.table:
            file = broadcast(self._matches.file, len(listed))[match]
            # An array's rows count from its file's first entry, and files stay in their order.
            first -= np.sort(first)[file.searchsorted(file)]
        return first

    def _per_item(self, column: Ints) -> Ints:
        return collapse(self.items.spread(column))

    def _place(self, content: Content, match: int = 0) -> str:
        return self._matches.place_in(content.source, match)

    def _item_axis(self, content: Content) -> int:
        axis, rank = self._config.item_axis or 0, len(content.shape)
        if content.pieces:
            raise ConfigError(
                f"{self._place(content)} is ragged or sparse, so item_axis cannot index it; give "
                "the field per_item = true, or use segments"
            )
        if not -rank <= axis < rank:
            raise ConfigError(
                f"{self._place(content)} has {rank} axes, so item_axis cannot be {axis}; if it "
                "belongs to all items, give the field static = true"
            )
        return axis % rank

    def _row_axis(self, content: Content, indexed: int | None) -> int:
        axes = [axis for axis in range(len(content.shape)) if axis != indexed]
        if not axes and indexed is not None:
            raise ConfigError(
                f"{self._place(content)} has one value for each item, and no rows; give the field "
                "per_item = true"
            )
        if not axes:
            advice = (
                "give the field static = true" if content.config.has_rows else "remove per_item"
            )
            raise ConfigError(f"{self._place(content)} is a single value and has no rows; {advice}")
        if not -len(axes) <= content.config.axis < len(axes):
            raise ConfigError(
                f"{self._place(content)} has {len(axes)} axes"
                f"{'' if indexed is None else ' beside item_axis'}, so axis cannot be "
                f"{content.config.axis}"
            )
        return axes[content.config.axis]

    def _check_total(self, content: Content, axis: int, what: str) -> None:
        if np.any(unequal := content.shape[axis] != self._total):
            match = int(np.argmax(unequal))
            raise ConfigError(
                f"{self._place(content, match)} has {pick(content.shape[axis], match)} {what} but "
                f"{self._place(self._leader, match)} has {pick(self._total, match)}; a field with "
                "a row for each item needs per_item = true, and one for all static = true"
            )

    def _own_row(self, content: Content, axis: int) -> Ints:
        """Each item's row in an array that has one for each item of its match or of its file."""
        rows, counts = broadcast(content.shape[axis], len(self._matches)), self._counts
        row, wanted, owner = self._number, counts, "its item has"
        if content.source.per_file:
            file = broadcast(self._matches.file, len(counts))
            matches, items = np.bincount(file), np.bincount(file, counts).astype(np.int64)
            if (rows == matches[file]).all() and not (rows == items[file]).all():
                return collapse(self._first_entries(content, self._place(content), None))
            wanted, owner = items[file], "its file has"
        if (unequal := rows != wanted).any():
            match = int(unequal.argmax())
            raise ConfigError(
                f"{self._place(content, match)} has {rows[match]} rows, and per_item needs one "
                f"for each of the {wanted[match]} items or segments that {owner}; items must "
                'match all that it has rows for, and a path from "/" counts the whole file\'s'
            )
        if content.source.per_file:
            row = self._first_entries(content, self._place(content), 1)
        return collapse(row)


def _with_matches(items: ItemTable, match: Indices) -> ItemTable:
    if not len(match):
        raise ConfigError(f"there are no samples: {items.item_place(0)} has no rows")
    return msgspec.structs.replace(items, match=collapse(match), count=len(match))


def _miscounted(table: TableEntries, lines: int, wanted: str) -> ConfigError:
    return ConfigError(
        f"{table.name} has {lines} lines of values but the dataset has {wanted}, and without a "
        "key they are paired in order; correct the file, or give the field a key"
    )


def _check_keys(items: ItemTable, table: TableEntries, locator: Locator) -> None:
    lacking = np.flatnonzero(broadcast(locator.corner[locator.indexed or 0], len(items)) < 0)
    if len(lacking) and table.keys:
        item = int(lacking[0])
        raise ConfigError(
            f"the key {quoted(table.keys[items.match_of(item)])} of {items.item_place(item)} is "
            f"not in {table.name}; {len(lacking)} of {len(items)} items lack a line, so add "
            "those, or leave the items out; keys are compared as text"
        )


def _named(finder: SourceFinder, path: str) -> np.ndarray[Any, np.dtype[np.bool_]]:
    """For each match, whether its file's array at this path names it."""
    location, matches = Location(ArrayPath("/" + path.lstrip("/"))), finder.matches
    source, listed = finder.source(location), listed_names(finder.values(location))
    entries = [entry for _, entry in listed]
    files = broadcast(matches.file, len(matches)).tolist()
    names = list(zip(files, map(posixpath.basename, matches.paths), strict=True))
    paths = list(zip(files, matches.paths, strict=True))
    wanted = set(listed)
    known = {name for _, name in (*names, *paths)}
    known |= {*finder.skipped, *map(posixpath.basename, finder.skipped)}
    if absent := [entry for entry in dict.fromkeys(entries) if entry and entry not in known]:
        array = listed[entries.index(absent[0])][0]
        raise ConfigError(
            f"items_from: {matches.place(source, array)} names {listing(absent, 3)}, but items "
            f"matches no such item, and its first is {quoted(matches.paths[0])}; widen items or "
            "correct the list, or keep some items with where and a field that has name"
        )
    kept = np.array(
        [name in wanted or path in wanted for name, path in zip(names, paths, strict=True)]
    )
    if not kept.any():
        raise ConfigError(f"items_from keeps no item: {matches.place(source, 0)} names none")
    return kept
