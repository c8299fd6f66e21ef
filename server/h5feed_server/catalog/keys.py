"""Joins the rows of an array to the items, by a list of their names that the file keeps."""

import posixpath

import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server.catalog.content import Content, TableEntries
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.values import Values
from h5feed_server.index.model import ArrayPath
from h5feed_server.ints import broadcast, expand


def rows_by_key(finder: SourceFinder, content: Content) -> TableEntries | None:
    """Finds each match's row in an array, by the list of names that its file keeps beside it."""
    config, matches = content.config, finder.matches
    if not config.key:
        return None
    column = None if config.key.startswith("/") else config.key
    location = Location(ArrayPath(config.path if column else config.key), config.files)
    source = finder.source(location := location._replace(by_name=bool(column)))
    name = matches.place(source, 0)
    if column and not all(column in (form.dtype.names or ()) for form in source.encodings):
        raise ConfigError(
            f"{name} has no column {quoted(column)}; key names a column of it, or else a list of "
            'names by its path from "/"'
        )
    values, files = finder.values(location, column), broadcast(matches.file, len(matches))
    rank = len(content.shape)
    rows = content.shape[config.axis] if -rank <= config.axis < rank else -1
    if (unequal := (values.sizes[files] != rows) | (len(values.shape) != 1)).any():
        match = int(unequal.argmax())
        raise ConfigError(
            f"{matches.place(source, int(files[match]))} is no list with a name for each row of "
            f"{matches.place_in(content.source, match)}; correct key or axis"
        )
    found: dict[tuple[int, str], int] = {}
    for (file, key), row in zip(
        listed_names(values), expand(values.sizes)[1].tolist(), strict=True
    ):
        if key and found.setdefault((file, key), row) != row:
            raise ConfigError(
                f"{matches.place(source, file)} has the key {quoted(key)} in the rows "
                f"{found[file, key]} and {row}; remove one, or name a key that is unique"
            )
    keys = list(map(posixpath.basename, matches.paths))
    entries = [
        found.get((file, key), found.get((file, path), -1))
        for file, key, path in zip(files.tolist(), keys, matches.paths, strict=True)
    ]
    return TableEntries(f"{quoted(config.key)} of its file", np.array(entries, np.int64), keys)


def listed_names(values: Values) -> list[tuple[int, str]]:
    """The entries of each file's list of names, as text, and each with its file's number."""
    labels = values.labels
    entries = [str(value) if labels is None else labels[value] for value in values.data.tolist()]
    return list(zip(expand(values.sizes)[0].tolist(), entries, strict=True))
