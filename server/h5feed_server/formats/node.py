"""An object of an open file, with the few ways in which formats look at it and its neighbours."""

import functools
import posixpath
from typing import Any, Protocol

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_server.formats.model import Meaning, StoredLabel
from h5feed_server.index.encodings import Unservable
from h5feed_server.index.objects import children
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import decode, encode
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle

_MOST_NEIGHBOURS = 64


class Node:
    """What lies at an absolute path, which may be nothing. A node is true where it exists."""

    def __init__(self, file: QueriedFile, path: str) -> None:
        self.file, self.path = file, path
        self.parent_path, self.name = posixpath.split(path)

    @functools.cached_property
    def handle(self) -> Handle:
        return self.file.lookup(self.path)

    def __bool__(self) -> bool:
        return self.handle is not None

    def __truediv__(self, path: str) -> "Node":
        return Node(self.file, posixpath.normpath(posixpath.join(self.path, path)))

    @functools.cached_property
    def parent(self) -> "Node":
        return Node(self.file, self.parent_path)

    @property
    def is_array(self) -> bool:
        return isinstance(self.handle, h5py.h5d.DatasetID)

    @property
    def is_group(self) -> bool:
        return isinstance(self.handle, h5py.h5g.GroupID)

    def holds(self, *names: str) -> bool:
        return self.is_group and all(self.handle.links.exists(encode(name)) for name in names)

    def has(self, attribute: str) -> bool:
        return bool(self) and bool(h5py.h5a.exists(self.handle, encode(attribute)))

    def attribute(self, name: str) -> Any:
        """As h5py gives it, which unpickles nothing. None where there is no value to read."""
        if not self.has(name):
            return None
        try:
            stored = h5py.h5a.open(self.handle, encode(name))
            if stored.get_type().get_class() == h5py.h5t.BITFIELD:
                # PyTables stores a bool so, and HDF5 converts not every such type.
                stored.read(value := np.zeros(stored.shape, stored.dtype), stored.get_type())
                return value
            value = h5py.HLObject(self.handle).attrs[name]
        except hdf5.FAULTS:
            return None
        return None if isinstance(value, h5py.Empty) else value

    def text(self, attribute: str) -> str:
        """An attribute that holds text, or else nothing."""
        value = self.attribute(attribute)
        value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
        return as_name(value) if isinstance(value, bytes | str) else ""

    def numbers(self, attribute: str) -> NDArray[Any]:
        """The numbers of an attribute, also where they are written as text. None gives none."""
        value = self.attribute(attribute)
        values = np.ravel(() if value is None else value)
        if values.dtype.kind in "biuf":
            return values
        try:
            words = " ".join(map(as_name, values.tolist())).replace(",", " ").split()
            return np.array([float(word.removesuffix("f")) for word in words])
        except ValueError:
            raise Unservable(
                f"has a {attribute} that is no number; correct it, or set unpack = false"
            ) from None

    def dereference(self, reference: Any) -> Handle:
        """None for a reference that leads to nothing."""
        try:
            return h5py.h5r.dereference(reference, self.handle) if reference else None
        except hdf5.FAULTS:
            return None

    def follow(self, reference: Any, what: str = "a dimension") -> "Node":
        """The object that a reference among its attributes leads to."""
        found = self.dereference(reference)
        if found is not None and found not in self.file.known_paths:
            self.file.known_paths[found] = self._path_of(found, reference)
        if found is None or not self.file.known_paths[found]:
            raise Unservable(f"has a reference to nothing in place of {what}; write it again")
        node = Node(self.file, self.file.known_paths[found])
        node.handle = found  # It may lie in a linked file.
        return node

    def _path_of(self, found: Handle, reference: Any) -> str:
        """HDF5 would search the whole file, and most objects lie beside what refers to them."""
        beside = (self.parent / name for name in children(self.parent.handle)[:_MOST_NEIGHBOURS])
        path = next((node.path for node in beside if node.handle == found), "")
        return path or decode(h5py.h5r.get_name(reference, self.handle) or b"")

    def read(self, member: str | None = None) -> NDArray[Any]:
        array = self.file.array(self.path)
        return np.asarray(array[member] if member else array[...])

    def labels(self, member: str | None = None) -> tuple[StoredLabel, ...]:
        return as_labels(self.read(member))


class Format(Protocol):
    """What the module of each format has."""

    MARKS: frozenset[str]
    """Attributes by which an array may belong to it."""

    def meaning(self, node: Node) -> Meaning | None:
        """None where the object is not the format's."""

    def why_no_data(self, node: Node) -> str:
        """Why an object holds nothing of the samples, worded to follow its name, or else ""."""


def as_labels(stored: Any) -> tuple[StoredLabel, ...]:
    values = tuple(encode(v) if isinstance(v, str) else v for v in np.ravel(stored).tolist())
    if not all(isinstance(value, bytes | int | float) for value in values):
        raise Unservable("holds neither real numbers nor text; write it again")
    return values


def as_name(label: object) -> str:
    """Text that is valid Unicode, so that it can be saved and sent."""
    label = encode(label) if isinstance(label, str) else label
    return label.decode("utf-8", "backslashreplace") if isinstance(label, bytes) else str(label)


def as_names(labels: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(map(as_name, labels))


def matrix_shape(extents: NDArray[Any]) -> tuple[int, ...]:
    """The shape that a sparse matrix stores beside its arrays."""
    if extents.shape != (2,) or extents.dtype.kind not in "iu" or extents.min() < 0:
        raise Unservable("is a sparse matrix without a valid shape; write it again")
    return tuple(extents.tolist())


CSR_ARRAYS = {"values": "data", "indices": "indices", "pointers": "indptr"}
"""The `Meaning.parts` of a sparse matrix, as SciPy names them."""
ROW_NAMES = "holds the names of the rows; name it in fields to get them as text"
OF_GENES = "describes genes, not cells"
