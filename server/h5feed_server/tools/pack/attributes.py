"""Copies attributes in their exact types, and points references at the copies of their objects."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5r, h5t
from numpy.typing import NDArray

from h5feed_server.names import encode
from h5feed_server.store.hdf5 import Handle
from h5feed_server.tools.pack.objects import LinkTree


def _parts(kind: Handle) -> Iterator[Handle]:
    yield kind
    if kind.get_class() == h5t.COMPOUND:
        for member in range(kind.get_nmembers()):
            yield from _parts(kind.get_member_type(member))
    elif kind.get_class() in (h5t.ARRAY, h5t.VLEN):
        yield from _parts(kind.get_super())


def has_references(kind: Handle) -> bool:
    return any(part.get_class() == h5t.REFERENCE for part in _parts(kind))


def is_self_contained(kind: Handle) -> bool:
    """Whether an element's bytes mean the same in any file."""
    return not any(
        part.get_class() in (h5t.VLEN, h5t.REFERENCE)
        or (part.get_class() == h5t.STRING and part.is_variable_str())
        for part in _parts(kind)
    )


def copy_attributes(tree: LinkTree, path: str, output: h5py.File) -> None:
    """Copy one object's attributes. Whatever they refer to must be in the output already."""
    source = tree.open(path)
    names: list[bytes] = []
    ordered = source.get_create_plist().get_attr_creation_order()
    order = h5py.h5.INDEX_CRT_ORDER if ordered else h5py.h5.INDEX_NAME
    h5a.iterate(source, names.append, index_type=order)
    for name in names:
        attribute = h5a.open(source, name)
        kind, owner = attribute.get_type().copy(), h5py.h5o.open(output.id, encode(path))
        copy = h5a.create(owner, name, kind, attribute.get_space())
        if attribute.shape is None or 0 in attribute.shape:
            continue
        if is_self_contained(kind):
            values, memory = np.empty(attribute.shape, f"V{kind.get_size()}"), kind
        else:
            values, memory = np.zeros(attribute.shape, kind.dtype), h5t.py_create(kind.dtype)
        attribute.read(values, memory)
        if has_references(kind):
            _repoint(values, tree, output)
        copy.write(values, memory)


def copy_references(tree: LinkTree, path: str, output: h5py.File) -> None:
    """Fill in an array of references, which HDF5's own copy leaves null."""
    source = tree.array(path)
    if source.size:
        values = np.zeros(source.shape, source.dtype)
        memory = h5t.py_create(source.dtype)
        source.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, memory)
        _repoint(values, tree, output)
        h5py.h5d.open(output.id, encode(path)).write(h5py.h5s.ALL, h5py.h5s.ALL, values, memory)


def _repoint(values: NDArray[Any], tree: LinkTree, output: h5py.File) -> None:
    for name in values.dtype.names or ():
        _repoint(values[name], tree, output)
    if values.dtype.kind != "O":
        return
    for index, value in np.ndenumerate(values):
        if isinstance(value, np.ndarray):
            _repoint(value, tree, output)
        elif isinstance(value, h5r.Reference) and value:
            values[index] = _counterpart(value, tree, output)


def _counterpart(reference: h5r.Reference, tree: LinkTree, output: h5py.File) -> h5r.Reference:
    try:
        path = tree.path_of(h5r.dereference(reference, tree.root))
    except (KeyError, ValueError):  # Its object was deleted.
        path = None
    if path is None:
        return type(reference)()
    if isinstance(reference, h5r.RegionReference):
        region = h5r.get_region(reference, tree.root)
        return h5r.create(output.id, encode(path), h5r.DATASET_REGION, region)
    return h5r.create(output.id, encode(path), h5r.OBJECT)
