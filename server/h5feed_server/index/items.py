"""Finds the items in files, and the arrays in an item. Runs in the workers."""

import contextlib
import fnmatch
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import h5py
import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_server.index.model import place
from h5feed_server.index.objects import children, links_of, lookup, unlistable
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import Names, encode, natural
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle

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


class PackedItems(NamedTuple):
    """The bytes of the arrays of `FoundItems`. The last two are int64."""

    data: bytes
    edges: bytes
    stored: bytes


class ItemsQuery(msgspec.Struct, frozen=True):
    """Asks what `items` matches."""

    patterns: tuple[str, ...]

    path = "/"
    answer_type = PackedItems

    def answer(self, file: QueriedFile, items: Names) -> PackedItems:
        paths: list[str] = []
        stored: list[int] = []
        seen: set[_Identity] = set()
        with _listing(file):
            for pattern in self.patterns:
                listed = _items(file, pattern, seen)
                order = sorted(range(len(listed)), key=list(map(natural, listed)).__getitem__)
                stored += (len(paths) + np.argsort(order)).tolist()
                paths += map(listed.__getitem__, order)
        names, differs = Names.of(paths), stored != list(range(len(paths)))
        numbers = np.array(stored * differs, np.int64)
        return PackedItems(names.data.tobytes(), names.edges.tobytes(), numbers.tobytes())


class MembersQuery(msgspec.Struct, frozen=True):
    """Asks for the shapes of the arrays directly in one item, or under "." for its own."""

    path = "."
    answer_type = dict[bytes, tuple[int, ...] | None]

    def answer(self, file: QueriedFile, items: Names) -> dict[bytes, tuple[int, ...] | None]:
        with _listing(file):
            found = file.open(items[0])
            if isinstance(found, h5py.h5d.DatasetID):
                return {b".": found.shape}
            names = sorted(children(found), key=natural)
            members = ((n, _member(file, found, posixpath.join(items[0], n))) for n in names)
            return {encode(n): m.shape for n, m in members if isinstance(m, h5py.h5d.DatasetID)}


@contextlib.contextmanager
def _listing(file: QueriedFile) -> Iterator[None]:
    try:
        yield
    except hdf5.FAULTS as error:
        raise unlistable(file.file, error) from None


def paths_matching(file: QueriedFile, item: str, pattern: str) -> list[str]:
    """What a glob matches from an item, as paths that are absolute if the glob is."""
    absolute = pattern.startswith("/")
    parts = posixpath.normpath(pattern).lstrip("/").split("/")
    start = "" if absolute else item.rstrip("/")
    group = file.open(start or "/")
    if not isinstance(group, h5py.h5g.GroupID):
        return []
    found = sorted(_each_once(_matches(file, group, start, parts, frozenset()), set()), key=natural)
    return found if absolute else [path[len(start) + 1 :] for path in found]


def _member(file: QueriedFile, group: Handle, path: str) -> Handle | None:
    """None for a link that stands for no data. Passing over damage or a lost file would hide it."""
    name = posixpath.basename(path)
    if (found := lookup(group, name)) is not None:
        return file.noted(found)
    kind = group.links.get_info(encode(name)).type
    holds_data = kind in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_EXTERNAL)
    return file.open(path) if holds_data else None


def _items(file: QueriedFile, pattern: str, seen: set[_Identity]) -> list[str]:
    """In the order in which h5py lists them. A glob leaves out what has been seen before."""
    path = posixpath.normpath("/" + pattern.lstrip("/"))
    if not glob.has_magic(path) or file.lookup(path) is not None:
        seen.add(_identity(file.open(path)))
        return [path]
    found = list(_matches(file, file.open("/"), "", path[1:].split("/"), frozenset()))
    if not found:
        where = place(file.file.filename, pattern)
        raise ConfigError(f"no item matches {where}; `h5feed inspect` shows what it holds")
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
    file: QueriedFile,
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
        members = {name: address for name, address in links_of(group).items() if fits(name)}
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
