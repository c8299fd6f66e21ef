"""Compares two HDF5 files as h5py shows them: links, attributes, types and values."""

import contextlib
import os

import h5py
import numpy as np


def assert_same_content(source, packed):
    # External storage is looked for in the working directory.
    source, packed = os.path.abspath(source), os.path.abspath(packed)
    with contextlib.chdir(os.path.dirname(source)), h5py.File(source) as old:
        expected = list(_contents(old["/"], {}))
    with h5py.File(packed) as new:
        found = list(_contents(new["/"], {}))
    for one, other in zip(expected, found, strict=True):
        assert one == other, one[0]


def _contents(node, seen, path="/"):
    if node in seen:
        yield path, "alias", seen[node]
        return
    seen[node] = path
    for name in node.attrs:
        attribute = node.attrs.get_id(name)
        yield path, name, attribute.get_type(), attribute.shape, _read(node, node.attrs, name)
    if isinstance(node, h5py.Dataset):
        yield path, node.id.get_type().copy(), node.shape, _read(node, node, ())
    elif isinstance(node, h5py.Datatype):
        yield path, node.id.copy()
    else:
        for name in node:
            raw = name if isinstance(name, bytes) else name.encode()
            kind, inside = node.id.links.get_info(raw).type, f"{path}{name}/"
            if kind == h5py.h5l.TYPE_HARD:
                yield from _contents(node[name], seen, inside)
            elif kind == h5py.h5l.TYPE_SOFT:
                yield inside, node.id.links.get_val(raw)
            elif kind == h5py.h5l.TYPE_EXTERNAL:  # No program can follow another's own links.
                target = node.get(name)
                yield inside, target and (os.path.realpath(target.file.filename), target.name)


def _read(node, holder, key):
    try:
        return _plain(holder[key], node.file)
    except TypeError:  # NumPy has no such type.
        return None


def _plain(value, file):
    if isinstance(value, h5py.RegionReference) and value:
        return file[value].name, _plain(file[value][value], file)
    if isinstance(value, h5py.Reference):
        return file[value].name if value else None
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.dtype.names:
        return [_plain(value[name], file) for name in value.dtype.names]
    if value.dtype.hasobject:
        return [_plain(entry, file) for entry in value.flat]
    return value.tobytes()
