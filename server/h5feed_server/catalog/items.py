"""Finds the items in files, and the arrays in an item. Runs in the workers."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Iterator, Sequence

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted, suggestion
from h5feed_server.catalog import hdf5
from h5feed_server.catalog.hdf5 import Handle
from h5feed_server.catalog.model import place
from h5feed_server.catalog.names import Names, decode, encode, natural


def find_items(files: Sequence[str], patterns: Sequence[str]) -> list[Names]:
    found = []
    for path in files:
        with hdf5.open_file(path, many_objects=True) as file:
            found.append(Names.of(item for pattern in patterns for item in _items(file, pattern)))
    return found


def arrays_in(path: str, item: str) -> dict[str, tuple[int, ...] | None]:
    """The shapes of the arrays directly in an item, or under "." that of the item itself."""
    with hdf5.open_file(path, many_objects=True) as file:
        found = open_object(file, item)
        if isinstance(found, h5py.h5d.DatasetID):
            return {".": found.shape}
        members = ((name, lookup(found, name)) for name in sorted(children(found), key=natural))
        return {name: one.shape for name, one in members if isinstance(one, h5py.h5d.DatasetID)}


def children(group: Handle) -> list[str]:
    """The names in a group. Iterating over an h5py.Group restarts for each, and is quadratic."""
    names: list[bytes] = []
    if isinstance(group, h5py.h5g.GroupID):
        group.links.iterate(names.append)
    return list(map(decode, names))


def lookup(group: Handle, path: str) -> Handle | None:
    try:
        return h5py.h5o.open(group, encode(path))
    except hdf5.FAULTS:
        return None


def open_object(file: h5py.File, path: str) -> Handle:
    try:
        return h5py.h5o.open(file.id, encode(path))
    except hdf5.FAULTS as error:
        raise missing(file, path, error) from None


def missing(file: h5py.File, path: str, error: Exception | None = None) -> ConfigError:
    """Says why a path cannot be opened."""
    parent, name = posixpath.split(path)
    while (group := lookup(file.id, parent)) is None and parent != "/":
        parent, name = posixpath.split(parent)
    names = children(group)
    if name in names and error:
        return ConfigError(
            f"{place(file.filename, path)} cannot be opened: {printable(error)}; it is a broken "
            "link or is damaged, so restore what it points to or leave it out"
        )
    return ConfigError(
        f"there is no {place(file.filename, path)}; in {quoted(parent)}, {suggestion(name, names)}"
    )


def _items(file: h5py.File, pattern: str) -> list[str]:
    path = posixpath.normpath("/" + pattern.lstrip("/"))
    if not glob.has_magic(path) or lookup(file.id, path) is not None:
        open_object(file, path)
        return [path]
    try:
        found = set(_matches(h5py.h5o.open(file.id, b"/"), "", path[1:].split("/"), frozenset()))
    except hdf5.FAULTS as error:
        raise ConfigError(
            f"the groups of {printable(file.filename)} cannot be listed: {printable(error)}; "
            "it is damaged, so copy or write it again"
        ) from None
    if not found:
        raise ConfigError(
            f"no item matches {place(file.filename, pattern)}; `h5feed inspect` shows what it holds"
        )
    return sorted(found, key=natural)


def _matches(
    group: Handle, prefix: str, parts: list[str], above: frozenset[Handle]
) -> Iterator[str]:
    """`**` stands for any groups in between and, at the end, for every array below."""
    part, rest = parts[0], parts[1:]
    if part == "**":
        if group in above:  # Links can form a loop.
            return
        if rest:
            yield from _matches(group, prefix, rest, above)
        for name in children(group):
            child = lookup(group, name)
            if isinstance(child, h5py.h5g.GroupID):
                yield from _matches(child, f"{prefix}/{name}", parts, above | {group})
            elif isinstance(child, h5py.h5d.DatasetID) and not rest:
                yield f"{prefix}/{name}"
        return
    if glob.has_magic(part):
        names = list(filter(re.compile(fnmatch.translate(part)).match, children(group)))
    else:
        names = [part] if group.links.exists(encode(part)) else []
    for name in names:
        if not rest:
            yield f"{prefix}/{name}"
        elif isinstance(child := lookup(group, name), h5py.h5g.GroupID):
            yield from _matches(child, f"{prefix}/{name}", rest, above)
