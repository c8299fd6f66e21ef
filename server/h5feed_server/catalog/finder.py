"""Asks the indexer about the arrays at a path in all of a dataset's files at once."""

import copy
import glob
import itertools
import os
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable, quoted
from h5feed_protocol.urls import is_url, shown
from h5feed_server.catalog import sources
from h5feed_server.catalog.csv_table import CsvColumns, read_csv_columns
from h5feed_server.catalog.meanings import PLAIN, Meanings
from h5feed_server.catalog.model import ItemTable, Source
from h5feed_server.catalog.pairing import partners
from h5feed_server.catalog.values import Values, join_values
from h5feed_server.config.model import DatasetDefinition, FieldConfig
from h5feed_server.formats.conventions import MARKS
from h5feed_server.formats.model import ColumnNames, Kind, Meaning
from h5feed_server.formats.queries import GlobQuery, MeaningQuery, MeantValueQuery
from h5feed_server.index.indexer import Answer, ArrayQuestion, Indexer
from h5feed_server.index.items import FoundItems
from h5feed_server.index.model import (
    ITEM_NAME,
    ArrayPath,
    ScanResult,
    hdf5_path,
    place,
    unpack_encoding,
)
from h5feed_server.index.queries import PresenceQuery, Query
from h5feed_server.index.values import ValueQuery
from h5feed_server.ints import Ints, broadcast, collapse, pick
from h5feed_server.names import Names, decode, natural
from h5feed_server.store.finding import each_once, joined, matches_of, version_of, versions_of
from h5feed_server.store.local import ChangeDetector
from h5feed_server.store.overlap import overlapped
from h5feed_server.store.versions import FileVersion

FileLists = dict[tuple[str, ...], list[FileVersion]]
"""The files that each `files` and `csv` key of a dataset stands for."""


def files_of(dataset: DatasetDefinition) -> FileLists:
    config = dataset.config
    fields = list((config.fields or {}).values())
    for bounds in filter(None, (config.segments, *[field.ragged for field in fields])):
        fields += bounds.arrays
    entries = each_once([matches_of(pattern, dataset.folder) for pattern in config.files])
    skips = config.missing == "skip"
    look_at = _versions_or_faults if skips else versions_of
    lists = {config.files: look_at(joined(entries))}
    for patterns in dict.fromkeys(field.files for field in fields if field.files):
        if patterns not in lists:
            others = [matches_of(pattern, dataset.folder) for pattern in patterns]
            found = partners(entries, others, partly=skips)
            versions = iter(look_at(list(filter(None, found))))
            lists[patterns] = [
                next(versions)
                if partner
                else _faulty(own, f"{printable(shown(own))} has no partner")
                for partner, own in zip(
                    found, itertools.chain(joined(entries), found), strict=False
                )
            ]
    for csv in dict.fromkeys(field.csv for field in fields if field.csv):
        lists[csv,] = versions_of([str(dataset.folder / os.path.expanduser(csv))])
    return lists


def _versions_or_faults(locations: Sequence[str]) -> list[FileVersion]:
    """A server that does not answer now may well do so later, so its files are never left out."""

    def look_at(location: str) -> FileVersion:
        try:
            return version_of(location)
        except ConfigError as error:
            if is_url(location):
                raise
            return _faulty(location, str(error))

    return overlapped(look_at, locations)


def _faulty(location: str, fault: str) -> FileVersion:
    return FileVersion(shown(location), "", 0, "", fault=fault)


class Location(NamedTuple):
    """An array or attribute of every match, and the files to look in."""

    array: ArrayPath
    files: tuple[str, ...] | None = None
    shared: bool = False
    """Whether a single file may pair with all of the dataset's."""
    unpack: bool | None = None
    by_name: bool = False
    """Whether columns are taken from it by their names."""

    @classmethod
    def of(cls, field: FieldConfig) -> "Location":
        cast = field.dtype if field.attr and not field.categorical else None
        shared = bool(field.files and field.static)
        array = ArrayPath(field.path, field.attr, cast, optional=field.default is not None)
        unpack = False if field.decode else field.unpack
        return cls(array, field.files, shared, unpack, bool(field.column))

    def at(self, path: str) -> "Location":
        return self._replace(array=self.array._replace(path=path))

    def member(self, name: str) -> "Location":
        return self.at(posixpath.normpath(posixpath.join(self.array.path, name)))


class SourceFinder:
    """Finds the sources of one dataset, each once. The dataset's `CatalogBasis` keeps it."""

    def __init__(self, dataset: DatasetDefinition, indexer: Indexer, lists: FileLists) -> None:
        self.config, self.indexer = dataset.config, indexer
        self.skipped: frozenset[str] = frozenset()
        """The paths of the items that `missing` has left out."""
        self.has_thinned_files = False
        """Whether any of those lie in files that remain."""
        self._globbed = any(map(glob.has_magic, map(shown, dataset.config.files)))
        self._begin(lists, indexer.items(lists[dataset.config.files], dataset.config.items))

    def _begin(self, lists: FileLists, found: list[FoundItems]) -> None:
        self.lists, self.files, self._found = lists, lists[self.config.files], found
        self._names = [items.names for items in found]
        file = np.repeat(np.arange(len(self.files)), list(map(len, self._names)))
        self.matches = ItemTable(list(self.files), collapse(file), Names.joined(self._names))
        self._numbers = {file: number for number, file in enumerate(self.files)}
        self._sources: dict[Location, Source] = {}
        self._meanings: dict[Location, Meanings] = {}
        self.directions: dict[str, tuple[tuple[str, ...] | None, int]] = {}
        """By name, the `files` of the first field that has an axis, and the direction there."""

    def using(self, indexer: Indexer) -> "SourceFinder":
        """A finder of the same sources, which asks another indexer."""
        other = copy.copy(self)
        other.indexer = indexer
        return other

    def keeping(self, kept: NDArray[np.bool_]) -> "SourceFinder":
        """A finder of only these matches, and of only the files that have some."""
        masks = np.split(kept, np.cumsum(list(map(len, self._names)))[:-1])
        files = [number for number, mask in enumerate(masks) if mask.any()]
        lists = {
            key: [versions[n] for n in files] if len(versions) == len(self.files) else versions
            for key, versions in self.lists.items()
        }
        other = copy.copy(self)
        other.skipped |= set(itertools.compress(self.matches.paths, ~kept))
        other.has_thinned_files |= not all(masks[number].all() for number in files)
        other._begin(lists, [self._found[number].keeping(masks[number]) for number in files])
        return other

    def stored_order(self, across_files: bool) -> Indices:
        """The matches as h5py lists them, in files that are sorted as Python's `sorted` does."""
        edges = np.cumsum([0, *map(len, self._names)])
        parts = [
            first + (stored if len(stored) else np.arange(len(names)))
            for first, (names, stored) in zip(edges, self._found, strict=False)
        ]
        if across_files and self._globbed:
            # Each glob's files ascend in natural order, so a descent begins another entry.
            keys = [natural(file.name) for file in self.files]
            entry = np.cumsum([0, *(a >= b for a, b in itertools.pairwise(keys))])
            order = sorted(range(len(parts)), key=lambda n: (entry[n], self.files[n].name))
            parts = list(map(parts.__getitem__, order))
        return np.concatenate(parts)

    def find(self, locations: Iterable[Location]) -> None:
        """Scans for several sources in one pass over the files."""
        new = [location for location in dict.fromkeys(locations) if location not in self._sources]
        questions = [
            ArrayQuestion(file, names, location.array)
            for location in new
            for file, names in zip(self.paired(location), self._names, strict=True)
        ]
        answers = iter(self.indexer.arrays(questions))
        scans = {at: [*itertools.chain(*itertools.islice(answers, len(self.files)))] for at in new}
        self.interpret(location for location in new if _is_marked(scans[location]))
        for location in new:
            meanings, key = self.known(location), location
            if not any(m.dtype or m.empty or m.table or m.referents for m in meanings.distinct):
                # Fields then share the source, whatever each makes of its values.
                meanings, key = PLAIN, location._replace(unpack=None, by_name=False)
            if key not in self._sources:
                if not any(result.table.encodings for result in scans[location]):
                    raise ConfigError(
                        f"there is no {self.place(location, 0)}, nor in any other item, so its "
                        "type and its shape are unknown; check the name, or leave the field out"
                    )
                scanned = location.array, scans[location], self.matches, self.opened(location)
                self._sources[key] = sources.join(*scanned, self._number_of, meanings, key.by_name)
            self._sources[location] = self._sources[key]

    def source(self, location: Location) -> Source:
        self.find([location])
        return self._sources[location]

    def identify(self, locations: Sequence[Location]) -> list[tuple[Location, Meaning]]:
        """What lies at each location in the first match that has it. `{item}` is resolved too."""
        found = list(zip(locations, self._first_meanings(locations), strict=True))
        for number, (location, first) in enumerate(found):
            if first.kind is Kind.ABSENT and "{item}" in location.array.path:
                location = location.at(location.array.path.replace("{item}", ITEM_NAME))
                [first] = self._first_meanings([location])
            if first.kind is Kind.ABSENT and location.array.optional and not location.array.attr:
                [first] = self._first_meanings([location], int(self.having(location).argmax()))
            found[number] = location, first
        return found

    def matching(self, location: Location) -> list[tuple[bytes, Kind]]:
        """What a glob matches in the first match."""
        query = GlobQuery(location.array.path)
        return self.indexer.answers([(*self._one(location, 0), query)])[0][0]

    def having(self, location: Location) -> NDArray[np.bool_]:
        """For each array of a location, whether it exists."""
        runs = self.ask(location, PresenceQuery(location.array.path, location.array.attr))
        return np.frombuffer(b"".join(runs), bool)

    def interpret(self, locations: Iterable[Location]) -> None:
        """Asks the formats about every array of these locations, in one pass over the files."""
        new = [at for at in dict.fromkeys(locations) if not (at in self._meanings or at.array.attr)]
        files = [self.paired(location) for location in new]
        answers = self.indexer.answers(
            [
                (paired[file], names, MeaningQuery(location.array.path, location.unpack))
                for file, names in enumerate(self._names if new else ())
                for location, paired in zip(new, files, strict=True)
            ]
        )
        for number, location in enumerate(new):
            self._meanings[location] = Meanings.of([*itertools.chain(*answers[number :: len(new)])])

    def known(self, location: Location) -> Meanings:
        """What has been asked so far. Arrays are plain until something suggests otherwise."""
        return self._meanings.get(location, PLAIN)

    def meanings(self, location: Location) -> Meanings:
        if location not in self._meanings:
            self.find([location])  # The scan sees any marks.
        return self.known(location)

    def column_names(self, location: Location, arrays: Sequence[int]) -> list[ColumnNames]:
        """Those of some arrays, whose meanings have only a digest of them."""
        query = MeaningQuery(location.array.path, location.unpack, with_names=True)
        answers = self.indexer.answers([(*self._one(location, array), query) for array in arrays])
        return [names for runs in answers if (names := Meanings.of(runs).distinct[0].columns)]

    def names(self, kind: str) -> list[str]:
        """For each match, the name of its "item", its "parent" or its "file"."""
        matches = self.matches
        if kind == "file":
            stems = [PurePosixPath(file.name).stem for file in self.files]
            return [stems[file] for file in broadcast(matches.file, len(matches)).tolist()]
        paths = map(posixpath.dirname, matches.paths) if kind == "parent" else matches.paths
        return list(map(posixpath.basename, paths))

    def values(
        self,
        location: Location,
        column: str | None = None,
        index: tuple[int | None, ...] = (),
        decoded: bool = False,
    ) -> Values:
        query = ValueQuery(*location.array, column, index)
        if self.meanings(location) is not PLAIN:
            query = MeantValueQuery(*location.array, column, index, location.unpack, decoded)
        return join_values(self.ask(location, query), self.place(location, 0))

    def csv_file(self, csv: str) -> FileVersion:
        return self.lists[csv,][0]

    def csv_columns(self, csv: str, names: Iterable[str | None]) -> CsvColumns:
        version = self.csv_file(csv)
        file = read_csv_columns(Path(version.name), list(dict.fromkeys(filter(None, names))))
        # A view reads the file again, and must find the lines that its dataset's fields are from.
        if changed := ChangeDetector().change(version):
            raise DataError(
                f"{printable(version.name)} {changed} since it was loaded; open or reload the "
                "dataset anew"
            )
        return file

    def count(self, location: Location) -> int:
        """The number of its arrays."""
        return len(self.files) if location.array.per_file else len(self.matches)

    def opened(self, location: Location) -> Ints:
        """For each of its arrays, the file in which it is looked up."""
        opened = np.array(list(map(self._number_of, self.paired(location))))
        return collapse(opened if location.array.per_file else opened[self.matches.file])

    def place(self, location: Location, array: int) -> str:
        """One of its arrays, as messages name it."""
        file, names = self._one(location, array)
        return place(file.name, hdf5_path(names[0], location.array.path), location.array.attr)

    def ask(self, location: Location, query: Query[Answer]) -> list[Answer]:
        """The answers for all arrays, in runs."""
        pairs = zip(self.paired(location), self._names, strict=True)
        return list(itertools.chain(*self.indexer.answers([(*pair, query) for pair in pairs])))

    def _one(self, location: Location, array: int) -> tuple[FileVersion, Names]:
        """The file and the match of one array."""
        if location.array.per_file:
            return self.paired(location)[array], self._names[array].cut(0, 1)
        file = pick(self.matches.file, array)
        return self.paired(location)[file], self.matches.paths.cut(array, array + 1)

    def _first_meanings(self, locations: Sequence[Location], array: int = 0) -> list[Meaning]:
        """Of an attribute's owner, it matters only whether it exists."""
        questions: list[tuple[FileVersion, Names, Query[Any]]] = [
            (*self._one(at, array), PresenceQuery(at.array.path))
            if at.array.attr
            else (*self._one(at, array), MeaningQuery(at.array.path, at.unpack))
            for at in locations
        ]
        return [
            Meaning(Kind.ARRAY if any(runs[0]) else Kind.ABSENT)
            if location.array.attr
            else Meanings.of(runs).distinct[0]
            for location, runs in zip(locations, self.indexer.answers(questions), strict=True)
        ]

    def _number_of(self, file: FileVersion) -> int:
        if file not in self._numbers:
            self._numbers[file] = len(self.matches.versions)
            self.matches.versions.append(file)
        return self._numbers[file]

    def paired(self, location: Location) -> Sequence[FileVersion]:
        files, offered = self.files, self.lists[location.files] if location.files else self.files
        if len(offered) == 1 and location.shared:
            return offered * len(files)
        if len(offered) != len(files):
            unpaired = max(offered, files, key=len)[min(len(offered), len(files))]
            raise ConfigError(
                f"a field's files, {quoted(offered[0].name)} and on, number {len(offered)} but the "
                f"dataset's number {len(files)}, so {quoted(unpaired.name)} has no partner; each "
                "needs one, and only a static field may have one file for all"
            )
        return offered


def _is_marked(results: Sequence[ScanResult]) -> bool:
    """Whether a scan has met anything that a format may have more to say of."""
    marks = {mark for result in results for mark in result.table.marks}
    encodings = {encoding for result in results for encoding in result.table.encodings}
    refers = any(unpack_encoding(encoding).referred is not None for encoding in encodings)
    return refers or not MARKS.isdisjoint(map(decode, marks))
