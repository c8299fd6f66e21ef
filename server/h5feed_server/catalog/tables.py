"""The fields that come from no array: names, and the columns of CSV files.

Each is one column that the catalog holds, and in which every item has its own entries.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable, quoted
from h5feed_server.casts import WIDEN, misfits, parsed
from h5feed_server.catalog.content import Content, TableEntries
from h5feed_server.catalog.csv_table import CsvColumns
from h5feed_server.catalog.finder import SourceFinder
from h5feed_server.catalog.values import Values, held_source
from h5feed_server.config.model import FieldConfig
from h5feed_server.index.values import numbered
from h5feed_server.ints import collapse


class TableColumns:
    """Makes the names and CSV columns of one catalog. It reads each CSV file once."""

    def __init__(self, finder: SourceFinder, fields: Iterable[FieldConfig]) -> None:
        self._finder = finder
        wanted: dict[str, list[str | None]] = {}
        for field in fields:
            if field.csv:
                wanted.setdefault(field.csv, []).extend([field.key, *field.column_names])
        self._files = {csv: finder.csv_columns(csv, names) for csv, names in wanted.items()}

    def content(self, config: FieldConfig) -> tuple[Content, NDArray[np.bool_] | None]:
        """Under a default, it also says which cells are given. The others hold any value."""
        given = None
        if config.name:
            labels, entries = numbered(self._finder.names(config.name))
            table = TableEntries(f"the {config.name} name", entries.astype(np.int64))
            column: Sequence[str] | NDArray[Any] = labels
            if config.dtype not in (None, "str") and not config.categorical:
                column = _parsed(labels, config.dtype, lambda _: f"a {config.name} name")
        else:
            column, table, given = self._from_csv(config)
        labelled = not isinstance(column, np.ndarray)
        labels, data = numbered(column) if not isinstance(column, np.ndarray) else ([], column)
        first = np.zeros(len(self._finder.files), np.int64)
        values = Values(data.ravel(), data.shape, first, labels if labelled else None)
        return held_column(self._finder, config, values, table, labelled), given

    def having(self, config: FieldConfig) -> NDArray[np.bool_]:
        """For each match, whether a CSV file with a key has a line for it, with all its cells."""
        file, table = self._keyed(config)
        given = [file.given(column, _is_text(config)) for column in config.column_names]
        found: NDArray[np.bool_] = np.append(np.all(given, axis=0), False)[table.of_match]
        return found

    def _keyed(self, config: FieldConfig) -> tuple[CsvColumns, TableEntries]:
        assert config.csv
        file = self._files[config.csv]
        if not config.key:
            return file, TableEntries(printable(file.path))
        table = self._by_key(file, config.key, config.on)
        return file.without_remarks(config.key, np.asarray(table.of_match)), table

    def _from_csv(
        self, config: FieldConfig
    ) -> tuple[Sequence[str] | NDArray[Any], TableEntries, NDArray[np.bool_] | None]:
        (file, table), names, given = self._keyed(config), config.column_names, None
        stacked = isinstance(config.column, tuple)
        if config.default is not None or (config.key and self._finder.config.missing == "skip"):
            if config.key:  # An item without a line gets an empty one.
                entries = np.asarray(table.of_match)
                if (entries < 0).all():
                    raise ConfigError(
                        f"no item's key, such as {quoted((table.keys or [''])[0])}, is in "
                        f"{table.name}; keys are compared as text"
                    )
                table = table._replace(of_match=np.where(entries < 0, len(file.lines), entries))
                file = file.with_empty_record()
            masks = {name: file.given(name, _is_text(config)) for name in names}
            file = file.without_gaps(masks)
            if config.default is not None:
                given = np.stack([masks[n] for n in names], axis=-1) if stacked else masks[names[0]]
        columns = [_column(file, name, config) for name in names]
        return np.stack(columns, axis=-1) if stacked else columns[0], table, given

    def _by_key(self, file: CsvColumns, column: str, on: str) -> TableEntries:
        name, lines = printable(file.path), dict[str, int]()
        for entry, key in enumerate(file.cells[column]):
            if key and lines.setdefault(key, entry) != entry:
                raise ConfigError(
                    f"{name} has the key {quoted(key)} on line {file.lines[lines[key]]} and again "
                    f"on line {file.lines[entry]}; remove one, or name a key column that is unique"
                )
        keys = self._finder.names(on)
        entries = np.array([lines.get(key, -1) for key in keys], np.int64)
        first = f", which begins with {quoted(next(iter(lines)))}" if lines else ""
        return TableEntries(f"the column {quoted(column)} of {name}{first}", entries, keys)


def held_column(
    finder: SourceFinder,
    config: FieldConfig,
    values: Values,
    table: TableEntries | None,
    text: bool,
) -> Content:
    """A column that all files share."""
    source = held_source(values, "/", None, collapse(np.arange(len(finder.files))), text)
    dtype = source.encodings[0].dtype
    return Content(config, source, dtype, values.shape, values=values, table=table)


def _is_text(config: FieldConfig) -> bool:
    listed = config.categorical if isinstance(config.categorical, tuple) else ()
    return config.dtype == "str" or any(isinstance(label, str) for label in listed)


def _column(file: CsvColumns, column: str, config: FieldConfig) -> Sequence[str] | NDArray[Any]:
    texts = file.cells[column]
    values = texts if _is_text(config) else file.values(column)
    stacked = isinstance(config.column, tuple)
    if config.categorical or config.dtype == "str" or not (config.dtype or stacked):
        return values

    where = functools.partial(file.place, column)
    if not isinstance(values, np.ndarray):
        return _parsed(texts, config.dtype or "float64", where)
    dtype = np.dtype(config.dtype or values.dtype).newbyteorder("=")
    if (wrong := misfits(values, dtype)).any():
        entry = int(wrong.argmax())
        if np.isnan(values[entry]):
            raise ConfigError(
                f"{where(entry)} has no number, and {dtype} has no NaN; fill it in, or remove dtype"
            )
        raise DataError(f"{where(entry)} is {values[entry]}, which {dtype} cannot hold; {WIDEN}")
    return values.astype(dtype)


def _parsed(texts: Sequence[str], dtype: Any, where: Callable[[int], str]) -> NDArray[Any]:
    """Text that a field wants as numbers."""
    values = np.empty(len(texts), np.dtype(dtype).newbyteorder("="))
    for entry, text in enumerate(texts):
        try:
            values[entry] = parsed([text], values.dtype)[0]
        except ValueError:
            raise ConfigError(
                f"{where(entry)} is {quoted(text)}, which is no {values.dtype}; correct it, or "
                "serve it as text or with categorical = true"
            ) from None
    return values
