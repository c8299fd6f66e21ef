"""Asks the indexer about the arrays at a path in all of a dataset's files at once."""

import copy
import glob
import itertools
import os
import posixpath
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
from h5feed_protocol.urls import shown
from h5feed_server.catalog import sources
from h5feed_server.catalog.model import ItemTable, Source
from h5feed_server.catalog.pairing import partners
from h5feed_server.catalog.values import Values, join_values
from h5feed_server.config.model import DatasetDefinition, FieldConfig
from h5feed_server.index.indexer import Answer, ArrayQuestion, Indexer
from h5feed_server.index.model import ITEM_NAME, ArrayPath
from h5feed_server.index.outlines import ObjectKind, Outline, OutlineQuery
from h5feed_server.index.queries import Query
from h5feed_server.index.values import ValueQuery
from h5feed_server.ints import broadcast, collapse
from h5feed_server.names import Names, natural
from h5feed_server.store.finding import each_once, joined, matches_of, versions_of
from h5feed_server.store.versions import FileVersion

FileLists = dict[tuple[str, ...], list[FileVersion]]
"""The files that each `files` and `csv` key of a dataset stands for."""


def files_of(dataset: DatasetDefinition) -> FileLists:
    config = dataset.config
    fields = list((config.fields or {}).values())
    for bounds in filter(None, (config.segments, *[field.ragged for field in fields])):
        fields += bounds.arrays
    entries = each_once([matches_of(pattern, dataset.folder) for pattern in config.files])
    lists = {config.files: versions_of(joined(entries))}
    for patterns in dict.fromkeys(field.files for field in fields if field.files):
        if patterns not in lists:
            others = [matches_of(pattern, dataset.folder) for pattern in patterns]
            lists[patterns] = versions_of(partners(entries, others))
    for csv in dict.fromkeys(field.csv for field in fields if field.csv):
        lists[csv,] = versions_of([str(dataset.folder / os.path.expanduser(csv))])
    return lists


class Location(NamedTuple):
    """An array or attribute of every match, and the files to look in."""

    array: ArrayPath
    files: tuple[str, ...] | None = None
    shared: bool = False
    """Whether a single file may pair with all of the dataset's."""

    @classmethod
    def of(cls, field: FieldConfig) -> "Location":
        cast = field.dtype if field.attr and not field.categorical else None
        shared = bool(field.files and field.static)
        return cls(ArrayPath(field.path, field.attr, cast), field.files, shared)

    def at(self, path: str) -> "Location":
        return self._replace(array=self.array._replace(path=path))

    def member(self, name: str) -> "Location":
        return self.at(f"{self.array.path.rstrip('/')}/{name}")


class SourceFinder:
    """Finds the sources of one dataset, each once. The dataset's `CatalogBasis` keeps it."""

    def __init__(self, dataset: DatasetDefinition, indexer: Indexer, lists: FileLists) -> None:
        self.indexer, self.lists = indexer, lists
        self.files = lists[dataset.config.files]
        self._found = indexer.items(self.files, dataset.config.items)
        self._names = [found.names for found in self._found]
        self._globbed = any(map(glob.has_magic, map(shown, dataset.config.files)))
        file = np.repeat(np.arange(len(self.files)), list(map(len, self._names)))
        self.matches = ItemTable(list(self.files), collapse(file), Names.joined(self._names))
        self._numbers = {file: number for number, file in enumerate(self.files)}
        self._sources: dict[Location, Source] = {}

    def using(self, indexer: Indexer) -> "SourceFinder":
        """A finder of the same sources, which asks another indexer."""
        other = copy.copy(self)
        other.indexer = indexer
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
        for location in new:
            path = location.array
            opened = np.array(list(map(self._number_of, self.paired(location))))
            if not path.per_file:
                opened = opened[broadcast(self.matches.file, len(self.matches))]
            results = list(itertools.chain(*itertools.islice(answers, len(self.files))))
            self._sources[location] = sources.join(
                path, results, self.matches, collapse(opened), self._number_of
            )

    def source(self, location: Location) -> Source:
        self.find([location])
        return self._sources[location]

    def identify(self, locations: Sequence[Location]) -> list[tuple[Location, Outline]]:
        """What lies at each location in the first match. `{item}` is resolved on the way."""
        found = list(zip(locations, self._first_outlines(locations), strict=True))
        named = {
            number: location.at(location.array.path.replace("{item}", ITEM_NAME))
            for number, (location, outline) in enumerate(found)
            if "{item}" in location.array.path and outline.kind is ObjectKind.ABSENT
        }
        for number, outline in zip(named, self._first_outlines([*named.values()]), strict=True):
            found[number] = named[number], outline
        return found

    def outlines(self, location: Location) -> list[Outline]:
        """One for each array, with its details."""
        runs = self.ask(location, OutlineQuery(location.array.path, details=True))
        return list(itertools.chain(*runs))

    def names(self, kind: str) -> list[str]:
        """For each match, the name of its "item", its "parent" or its "file"."""
        matches = self.matches
        if kind == "file":
            stems = [PurePosixPath(file.name).stem for file in self.files]
            return [stems[file] for file in broadcast(matches.file, len(matches)).tolist()]
        paths = map(posixpath.dirname, matches.paths) if kind == "parent" else matches.paths
        return list(map(posixpath.basename, paths))

    def values(
        self, location: Location, column: str | None = None, index: tuple[int | None, ...] = ()
    ) -> Values:
        source = self.source(location)
        tables = self.ask(location, ValueQuery(*location.array, column, index))
        return join_values(tables, source, self.matches)

    def ask(self, location: Location, query: Query[Answer]) -> list[Answer]:
        """The answers for all arrays, in runs."""
        pairs = zip(self.paired(location), self._names, strict=True)
        return list(itertools.chain(*self.indexer.answers([(*pair, query) for pair in pairs])))

    def _first_outlines(self, locations: Sequence[Location]) -> list[Outline]:
        first = self._names[0].cut(0, 1)
        questions = [(self.paired(at)[0], first, OutlineQuery(at.array.path)) for at in locations]
        return [runs[0][0] for runs in self.indexer.answers(questions)]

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
