"""Opens the object at a path of a file, or says why that cannot be done."""

import posixpath
from typing import Any

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted, suggestion
from h5feed_server.index.model import place
from h5feed_server.names import decode, encode
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle


def children(group: Handle) -> list[str]:
    """The names in a group. Iterating over an h5py.Group restarts for each, and is quadratic."""
    return list(links_of(group)) if isinstance(group, h5py.h5g.GroupID) else []


def links_of(group: Handle) -> dict[str, int | None]:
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


def nearest_above(file: h5py.File, path: str) -> tuple[Handle | None, str, str]:
    """The last object that opens on the way to a path, its own path, and the name that follows."""
    parent, name = posixpath.split(path)
    while (found := lookup(file.id, parent)) is None and parent != "/":
        parent, name = posixpath.split(parent)
    return found, parent, name


def open_object(file: h5py.File, path: str) -> Handle:
    try:
        return h5py.h5o.open(file.id, encode(path))
    except hdf5.FAULTS as error:
        raise _missing(file, path, error) from None


def _missing(file: h5py.File, path: str, error: Exception) -> ConfigError:
    """Says why a path cannot be opened."""
    group, parent, name = nearest_above(file, path)
    try:
        names = children(group)
        is_attribute = group is not None and bool(name) and h5py.h5a.exists(group, encode(name))
    except hdf5.FAULTS:
        return unlistable(file, error)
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


def unlistable(file: h5py.File, error: Exception) -> ConfigError:
    return ConfigError(
        f"the groups of {printable(file.filename)} cannot be listed: {printable(error)}; "
        "it is damaged, so copy or write it again"
    )
