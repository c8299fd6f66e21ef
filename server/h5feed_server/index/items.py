"""Finds the items in files, and the arrays in an item. Runs in the workers."""

import contextlib
import fnmatch
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable, quoted, suggestion
from h5feed_server.index.model import place
from h5feed_server.names import Names, decode, encode, natural
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.versions import FileVersion

_Identity = tuple[str, int]
"""An object's file, and its address there."""


class _Match(NamedTuple):
    """One path that a glob matches."""

    path: str
    identity: _Identity
    links: int
    """The soft and external links on the way."""


class FoundItems(NamedTuple):
    """The paths that `items` matches in one file."""

    names: Names
    stored: Indices
    """Their numbers in the order in which h5py lists them. Empty where that is their own order."""

    def keeping(self, kept: NDArray[np.bool_]) -> "FoundItems":
        stored = (kept.cumsum() - 1)[self.stored[kept[self.stored]]]
        return FoundItems(Names.of(itertools.compress(self.names, kept)), stored)


def find_items(files: Sequence[FileVersion], patterns: Sequence[str]) -> list[FoundItems]:
    found = []
    for version in files:
        paths: list[str] = []
        stored: list[int] = []
        seen: set[_Identity] = set()
        with _listed(version) as file:
            for pattern in patterns:
                listed = _items(file, pattern, seen)
                order = sorted(range(len(listed)), key=list(map(natural, listed)).__getitem__)
                stored += (len(paths) + np.argsort(order)).tolist()
                paths += map(listed.__getitem__, order)
        differs = stored != list(range(len(paths)))
        found.append(FoundItems(Names.of(paths), np.array(stored * differs, np.int64)))
    return found


def arrays_in(version: FileVersion, item: str) -> dict[str, tuple[int, ...] | None]:
    """The shapes of the arrays directly in an item, or under "." that of the item itself."""
    with _listed(version) as file:
        found = open_object(file, item)
        if isinstance(found, h5py.h5d.DatasetID):
            return {".": found.shape}
        names = sorted(children(found), key=natural)
        members = ((name, _member(file, found, posixpath.join(item, name))) for name in names)
        return {
            name: member.shape for name, member in members if isinstance(member, h5py.h5d.DatasetID)
        }


def paths_matching(file: h5py.File, item: str, pattern: str) -> list[str]:
    """What a glob matches from an item, as paths that are absolute if the glob is."""
    absolute = pattern.startswith("/")
    parts = posixpath.normpath(pattern).lstrip("/").split("/")
    start = "" if absolute else item.rstrip("/")
    group = open_object(file, start or "/")
    if not isinstance(group, h5py.h5g.GroupID):
        return []
    found = sorted(_each_once(_matches(file, group, start, parts, frozenset()), set()), key=natural)
    return found if absolute else [path[len(start) + 1 :] for path in found]


def children(group: Handle) -> list[str]:
    """The names in a group. Iterating over an h5py.Group restarts for each, and is quadratic."""
    return list(_links(group)) if isinstance(group, h5py.h5g.GroupID) else []


def _links(group: Handle) -> dict[str, int | None]:
    """By name, in h5py's order, the address that each hard link of a group leads to."""
    links: list[tuple[int, str, int | None]] = []

    def note(name: bytes, info: Any) -> None:
        hard = info.type == h5py.h5l.TYPE_HARD
        links.append((info.corder * info.corder_valid, decode(name), info.u if hard else None))

    group.links.iterate(note, info=True)
    links.sort(key=lambda link: link[0])  # They come by name, which stays unless order is tracked.
    return {name: address for _, name, address in links}


def lookup(group: Handle, path: str) -> Handle | None:
    try:
        return h5py.h5o.open(group, encode(path))
    except hdf5.FAULTS:
        return None


def exists(file: h5py.File, path: str, attr: str | None = None) -> bool:
    """What is damaged, or lies behind a broken link, counts as there, so that it is reported."""
    if (found := lookup(file.id, path)) is not None:
        return not attr or bool(h5py.h5a.exists(found, encode(attr)))
    parent, name = posixpath.split(path)
    if (group := lookup(file.id, parent)) is None:
        return parent == "/" or exists(file, parent)
    try:
        return isinstance(group, h5py.h5g.GroupID) and bool(group.links.exists(encode(name)))
    except hdf5.FAULTS:
        return True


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


def _items(file: h5py.File, pattern: str, seen: set[_Identity]) -> list[str]:
    """In the order in which h5py lists them. A glob leaves out what has been seen before."""
    path = posixpath.normpath("/" + pattern.lstrip("/"))
    if not glob.has_magic(path) or lookup(file.id, path) is not None:
        seen.add(_identity(open_object(file, path)))
        return [path]
    found = list(_matches(file, open_object(file, "/"), "", path[1:].split("/"), frozenset()))
    if not found:
        raise ConfigError(
            f"no item matches {place(file.filename, pattern)}; `h5feed inspect` shows what it holds"
        )
    return _each_once(found, seen)


def _each_once(matches: Iterable[_Match], seen: set[_Identity]) -> list[str]:
    """Of the paths to one object, the first in natural order of those with the fewest links."""
    matches = list(dict.fromkeys(matches))
    best: dict[_Identity, _Match] = {}
    for match in matches:
        if (other := best.setdefault(match.identity, match)) is not match:
            best[match.identity] = min(other, match, key=lambda m: (m.links, natural(m.path)))
    paths = [m.path for m in matches if best[m.identity] is m and m.identity not in seen]
    seen.update(best)
    return list(dict.fromkeys(paths))


def _identity(found: Handle) -> _Identity:
    return _name_of(found), h5py.h5o.get_info(found).addr


def _name_of(found: Handle) -> str:
    return os.path.realpath(os.fsdecode(h5py.h5f.get_name(found)))


def _matches(
    file: h5py.File,
    group: Handle,
    prefix: str,
    parts: list[str],
    above: frozenset[Handle],
    links: int = 0,
) -> Iterator[_Match]:
    """`**` stands for any groups in between and, at the end, for every array below."""
    part, rest, holder = parts[0], parts[1:], _name_of(group)
    if part == "**" and group in above:  # Links can form a loop.
        return
    if part == "**" and rest:
        yield from _matches(file, group, prefix, rest, above, links)
    if glob.has_magic(part):
        fits = re.compile(fnmatch.translate(part)).match
        members = {name: address for name, address in _links(group).items() if fits(name)}
    elif group.links.exists(encode(part)):
        info = group.links.get_info(encode(part))
        members = {part: info.u if info.type == h5py.h5l.TYPE_HARD else None}
    else:
        return
    for name, address in members.items():
        path, followed = f"{prefix}/{name}", links + (address is None)
        if not rest and part != "**" and address is not None:
            # Opening each of many items takes long.
            yield _Match(path, (holder, address), followed)
        elif not rest and part != "**":
            child = lookup(group, name)  # The scan says what is wrong with a broken link.
            yield _Match(path, _identity(child) if child else (path, 0), followed)
        elif isinstance(child := _member(file, group, path), h5py.h5g.GroupID):
            onward = (parts, above | {group}) if part == "**" else (rest, above)
            yield from _matches(file, child, path, *onward, followed)
        elif isinstance(child, h5py.h5d.DatasetID) and not rest:
            yield _Match(path, _identity(child) if address is None else (holder, address), followed)
