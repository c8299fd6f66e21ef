"""What an HDF5 file holds: its links, and each object once, whatever leads to it."""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import h5py

from h5feed_server.catalog import hdf5
from h5feed_server.catalog.hdf5 import Handle
from h5feed_server.catalog.names import encode


class Kind(enum.Enum):
    GROUP = enum.auto()
    ARRAY = enum.auto()
    TYPE = enum.auto()
    ALIAS = enum.auto()
    """A further hard link to an object that came earlier."""
    SOFT = enum.auto()
    EXTERNAL = enum.auto()
    FOREIGN = enum.auto()
    """A user-defined link, which only its own program can follow."""


class Link(NamedTuple):
    path: str
    kind: Kind


class Layout(NamedTuple):
    """How the rows of an array are stored."""

    rows: int
    row_bytes: int
    block_rows: int
    """The rows that share their chunks."""
    filtered: bool

    @classmethod
    def of(cls, array: h5py.Dataset, virtual_chunk: tuple[int, ...] | None = None) -> Self:
        """`virtual_chunk` is that of a virtual array's filtered sources."""
        rows, *shape = array.shape
        filtered = bool(virtual_chunk or array.id.get_create_plist().get_nfilters())
        height = (array.chunks or virtual_chunk or (1,))[0]
        width = math.prod(shape) * array.id.get_type().get_size()
        return cls(rows, width, min(height, rows), filtered)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


_LINKS = {h5py.h5l.TYPE_SOFT: Kind.SOFT, h5py.h5l.TYPE_EXTERNAL: Kind.EXTERNAL}
_OBJECTS = {h5py.h5o.TYPE_GROUP: Kind.GROUP, h5py.h5o.TYPE_DATASET: Kind.ARRAY}


def keeps_order(group: Handle) -> bool:
    return bool(group.get_create_plist().get_link_creation_order())


class Tree:
    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.root = h5py.h5g.open(file.id, b"/")
        self._paths = {h5py.h5o.get_info(self.root).addr: "/"}
        self.links = list(self._walk())
        """A group comes before its members."""
        self.arrays = [path for path, kind in self.links if kind is Kind.ARRAY]

    def array(self, path: str) -> h5py.Dataset:
        handle = self.open(path)
        if handle.get_create_plist().get_external_count():
            # Only this way is the storage found beside its file. All open handles of an array must
            # agree on that, and those that come from references cannot.
            del handle
            handle = hdf5.open_array(self.file, path, chunk_cache=0)
        return h5py.Dataset(handle, readonly=True)

    def open(self, path: str) -> Handle:
        return h5py.h5o.open(self.root, encode(path))

    def path_of(self, handle: Handle) -> str | None:
        """The first path to an object, if any leads to it."""
        return self._paths.get(h5py.h5o.get_info(handle).addr)

    def _walk(self) -> Iterator[Link]:
        groups = [""]
        for parent in groups:
            group = self.open(parent or "/")
            names: list[bytes] = []
            order = h5py.h5.INDEX_CRT_ORDER if keeps_order(group) else h5py.h5.INDEX_NAME
            group.links.iterate(names.append, idx_type=order)
            for name in names:
                path = f"{parent}/{name.decode(errors='surrogateescape')}"
                link = group.links.get_info(name)
                if link.type != h5py.h5l.TYPE_HARD:
                    kind = _LINKS.get(link.type, Kind.FOREIGN)
                elif self._paths.setdefault(link.u, path) != path:
                    kind = Kind.ALIAS
                else:
                    kind = _OBJECTS.get(h5py.h5o.get_info(group, name).type, Kind.TYPE)
                if kind is Kind.GROUP:
                    groups.append(path)
                yield Link(path, kind)
