"""The dataset key `missing = "skip"`: leaves out unreadable files, and items that lack a field.

They go before anything else is worked out, so the rest of the catalog never meets them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import abridged, counted, printable, quoted
from h5feed_server.catalog.content_finder import ContentFinder
from h5feed_server.catalog.finder import FileLists, Location, SourceFinder
from h5feed_server.catalog.keys import rows_by_key
from h5feed_server.catalog.tables import TableColumns
from h5feed_server.config.model import DatasetDefinition, FieldConfig
from h5feed_server.index.indexer import Indexer, UnreadableFiles
from h5feed_server.index.model import ArrayPath
from h5feed_server.store.versions import FileVersion

Built = TypeVar("Built")
Fields = Mapping[str, FieldConfig]
_MOST_NAMED = 20


def built_of_the_rest(
    dataset: DatasetDefinition,
    indexer: Indexer,
    lists: FileLists,
    fields_of: Callable[[SourceFinder], Fields],
    build: Callable[[SourceFinder, Fields], Built],
) -> tuple[Built, list[str]]:
    """What is built from the usable items, and the reports of those that are not."""
    reasons = {file: file.fault for files in lists.values() for file in files if file.fault}
    with indexer.tolerating():
        # A file can turn out to be damaged at any step. Each try finds all that fail at one.
        while True:
            try:
                finder = SourceFinder(dataset, indexer, _readable(dataset, lists, reasons))
                finder.having(Location(ArrayPath("/")))
                globs, reports = ContentFinder(finder), [*_files_report(reasons)]
                fields = globs.without_globs(fields_of(finder))
                for having in (_having_arrays, _having_keys):
                    finder = _keeping(finder, dict(having(finder, fields)), reports)
                _check_pairing(finder, fields, bool(reports))
                return build(finder, fields), [*globs.warnings, *reports]
            except UnreadableFiles as failure:
                reasons |= failure.reasons


def _readable(
    dataset: DatasetDefinition, lists: FileLists, reasons: Mapping[FileVersion, str]
) -> FileLists:
    """A file goes together with its partners. One that all need cannot be left out."""
    own = lists[dataset.config.files]
    paired = [key for key, files in lists.items() if len(files) == len(own)]
    kept = [n for n in range(len(own)) if not any(lists[key][n] in reasons for key in paired)]
    needed = [file for key in lists.keys() - paired for file in lists[key] if file in reasons]
    if needed or not kept:
        raise ConfigError(reasons[needed[0]] if needed else next(iter(reasons.values())))
    return lists | {key: [lists[key][number] for number in kept] for key in paired}


def _having_arrays(finder: SourceFinder, fields: Fields) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """For each field that is stored, and for the bounds, the matches that have it."""
    wanted = [(name, field) for name, field in fields.items() if field.default is None]
    cuts = {"segments": finder.config.segments} | {name: f.ragged for name, f in fields.items()}
    wanted += [(name, array) for name, cut in cuts.items() if cut for array in cut.arrays]
    found: dict[str, NDArray[np.bool_]] = {}
    for name, field in wanted:
        if not (field.csv or field.name):
            [(location, _)] = finder.identify([Location.of(field)])
            having = finder.having(location)
            if location.array.per_file:
                having = np.broadcast_to(having[finder.matches.file], len(finder.matches))
            found[name] = found.get(name, True) & having
    return iter(found.items())


def _having_keys(finder: SourceFinder, fields: Fields) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """For each field with a key, the matches that it has a row or a line for."""
    keyed = {name: field for name, field in fields.items() if field.key and field.default is None}
    columns = TableColumns(finder, keyed.values())
    for name, field in keyed.items():
        if field.csv:
            yield name, columns.having(field)
        elif rows := rows_by_key(finder, ContentFinder(finder).named({name: field})[name]):
            yield name, np.asarray(rows.of_match) >= 0


def _keeping(
    finder: SourceFinder, having: Mapping[str, NDArray[np.bool_]], reports: list[str]
) -> SourceFinder:
    """A field that no item has is most likely misspelt, so it stays and gives its own error."""
    kept = np.ones(len(finder.matches), bool)
    for name, found in having.items():
        if found.any() and not found.all():
            lacking = np.flatnonzero(~found).tolist()
            named = [finder.matches.item_place(item) for item in abridged(lacking, _MOST_NAMED)]
            reports.append(
                f"{len(lacking):,} of {counted(len(found), 'item')} lack {quoted(name)} and are "
                f"left out: {', '.join(named)}{_more(len(lacking) - len(named))}"
            )
            kept &= found
    if not kept.any():
        raise ConfigError(f"no item has all the fields, so give some a default: {reports[-1]}")
    return finder if kept.all() else finder.keeping(kept)


def _files_report(reasons: Mapping[FileVersion, str]) -> Iterator[str]:
    if named := abridged(list(reasons.values()), _MOST_NAMED):
        yield (
            f"{counted(len(reasons), 'file')} cannot be read and {'are' if named[1:] else 'is'} "
            f"left out: {'. '.join(map(printable, named))}{_more(len(reasons) - len(named))}"
        )


def _more(count: int) -> str:
    return f" and {count:,} more" if count else ""


def _check_pairing(finder: SourceFinder, fields: Fields, any_left_out: bool) -> None:
    """A list that is paired with the items by position would shift against those that remain."""
    segments = finder.config.segments
    events = {array.csv for array in segments.arrays if array.key} if segments else set()
    for name, field in fields.items():
        by_line = field.csv and not field.key and field.csv not in events and any_left_out
        by_row = field.per_item and ArrayPath(field.path).per_file and finder.has_thinned_files
        if by_line or by_row:
            raise ConfigError(
                f'{quoted(name)} is paired with the items by position, and missing = "skip" '
                "leaves some of them out; give the field a key, or give what they lack a default"
            )
