"""Finds the items in files, and the arrays in an item. Runs in the workers."""

import contextlib
import fnmatch
import glob
import posixpath
import re
from collections.abc import Iterator, Sequence

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted, suggestion
from h5feed_server.index.model import place
from h5feed_server.names import Names, decode, encode, natural
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.versions import FileVersion


def find_items(files: Sequence[FileVersion], patterns: Sequence[str]) -> list[Names]:
    found = []
    for version in files:
        with _listed(version) as file:
            found.append(Names.of(item for pattern in patterns for item in _items(file, pattern)))
    return found


def arrays_in(version: FileVersion, item: str) -> dict[str, tuple[int, ...] | None]:
    """The shapes of the arrays directly in an item, or under "." that of the item itself."""
    with _listed(version) as file:
        found = open_object(file, item)
        if isinstance(found, h5py.h5d.DatasetID):
            return {".": found.shape}
        names = sorted(children(found), key=natural)
        members = ((name, _member(file, found, posixpath.join(item, name))) for name in names)
        return {name: one.shape for name, one in members if isinstance(one, h5py.h5d.DatasetID)}


def paths_matching(file: h5py.File, item: str, pattern: str) -> list[str]:
    """What a glob matches from an item, as paths that are absolute if the glob is."""
    absolute = pattern.startswith("/")
    parts = posixpath.normpath(pattern).lstrip("/").split("/")
    start = "" if absolute else item.rstrip("/")
    group = open_object(file, start or "/")
    if not isinstance(group, h5py.h5g.GroupID):
        return []
    found = sorted(set(_matches(file, group, start, parts, frozenset())), key=natural)
    return found if absolute else [path[len(start) + 1 :] for path in found]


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
        raise _missing(file, path, error) from None


def _missing(file: h5py.File, path: str, error: Exception) -> ConfigError:
    """Says why a path cannot be opened."""
    parent, name = posixpath.split(path)
    while (group := lookup(file.id, parent)) is None and parent != "/":
        parent, name = posixpath.split(parent)
    try:
        names = children(group)
        is_attribute = group is not None and bool(name) and h5py.h5a.exists(group, encode(name))
    except hdf5.FAULTS:
        return _unlistable(file, error)
    if name in names:
        return ConfigError(
            f"{place(file.filename, path)} cannot be opened: {printable(error)}; it is a broken "
            "link or is damaged, so restore what it points to or leave it out"
        )
    advice = f"in {quoted(parent)}, {suggestion(name, names)}"
    if isinstance(group, h5py.h5d.DatasetID):
        advice = f'{quoted(parent)} is an array and not a group; the path "." is the item itself'
    if is_attribute:
        advice = (
            f"{quoted(parent)} has an attribute of that name, so write the field as "
            f"{{ attr = {quoted(name)} }}, with a path if that is not the item"
        )
    return ConfigError(f"there is no {place(file.filename, path)}; {advice}")


@contextlib.contextmanager
def _listed(version: FileVersion) -> Iterator[h5py.File]:
    """A file whose groups are about to be listed."""
    with hdf5.open_file(version, many_objects=True) as file:
        try:
            yield file
        except hdf5.FAULTS as error:
            raise _unlistable(file, error) from None


def _unlistable(file: h5py.File, error: Exception) -> ConfigError:
    return ConfigError(
        f"the groups of {printable(file.filename)} cannot be listed: {printable(error)}; "
        "it is damaged, so copy or write it again"
    )


def _member(file: h5py.File, group: Handle, path: str) -> Handle | None:
    """None for a link that stands for no data. Passing over damage or a lost file would hide it."""
    name = posixpath.basename(path)
    if (found := lookup(group, name)) is not None:
        return found
    kind = group.links.get_info(encode(name)).type
    holds_data = kind in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_EXTERNAL)
    return open_object(file, path) if holds_data else None


def _items(file: h5py.File, pattern: str) -> list[str]:
    path = posixpath.normpath("/" + pattern.lstrip("/"))
    if not glob.has_magic(path) or lookup(file.id, path) is not None:
        open_object(file, path)
        return [path]
    found = set(_matches(file, open_object(file, "/"), "", path[1:].split("/"), frozenset()))
    if not found:
        raise ConfigError(
            f"no item matches {place(file.filename, pattern)}; `h5feed inspect` shows what it holds"
        )
    return sorted(found, key=natural)


def _matches(
    file: h5py.File, group: Handle, prefix: str, parts: list[str], above: frozenset[Handle]
) -> Iterator[str]:
    """`**` stands for any groups in between and, at the end, for every array below."""
    part, rest = parts[0], parts[1:]
    if part == "**":
        if group in above:  # Links can form a loop.
            return
        if rest:
            yield from _matches(file, group, prefix, rest, above)
        for name in children(group):
            child = _member(file, group, f"{prefix}/{name}")
            if isinstance(child, h5py.h5g.GroupID):
                yield from _matches(file, child, f"{prefix}/{name}", parts, above | {group})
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
        elif isinstance(child := _member(file, group, f"{prefix}/{name}"), h5py.h5g.GroupID):
            yield from _matches(file, child, f"{prefix}/{name}", rest, above)
