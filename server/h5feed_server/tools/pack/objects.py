"""What an HDF5 file holds: its links, and each object once, whatever leads to it."""

import enum
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple, Self

import h5py

from h5feed_server.index.objects import links_of
from h5feed_server.names import encode
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.tools.pack.target import IN_PLACE, decoding


class LinkKind(enum.Enum):
    """What a link in the source leads to, which decides how it is copied."""

    GROUP = enum.auto()
    ARRAY = enum.auto()
    TYPE = enum.auto()
    ALIAS = enum.auto()
    """A further hard link to an object that came earlier."""
    SOFT = enum.auto()
    EXTERNAL = enum.auto()
    FOREIGN = enum.auto()
    """A user-defined link, which only its own program can follow."""


class TreeLink(NamedTuple):
    """One link in the source file: its path, and what it leads to."""

    path: str
    kind: LinkKind


class RowStorage(NamedTuple):
    """How the rows of an array are stored, which decides what reading one of them costs."""

    rows: int
    row_bytes: int
    block_rows: int
    """The number of consecutive rows that lie in the same chunks."""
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


def row_cost(layouts: Collection[RowStorage]) -> str:
    """The cost of reading every row of these arrays by itself."""
    if not any(layout.filtered and layout.nbytes for layout in layouts):
        return IN_PLACE
    decoded = sum(
        layout.nbytes * (layout.block_rows if layout.filtered else 1) for layout in layouts
    )
    return decoding(decoded, sum(layout.nbytes for layout in layouts))


_LINKS = {h5py.h5l.TYPE_SOFT: LinkKind.SOFT, h5py.h5l.TYPE_EXTERNAL: LinkKind.EXTERNAL}
_OBJECTS = {h5py.h5o.TYPE_GROUP: LinkKind.GROUP, h5py.h5o.TYPE_DATASET: LinkKind.ARRAY}


class LinkTree:
    """Every link of an open HDF5 file, and the first path that leads to each object."""

    def __init__(self, file: h5py.File) -> None:
        self.file = file
        self.root = h5py.h5g.open(file.id, b"/")
        self._paths = {h5py.h5o.get_info(self.root).addr: "/"}
        self.links = list(self._walk())
        """A group comes before its members."""
        self.arrays = [path for path, kind in self.links if kind is LinkKind.ARRAY]

    def array(self, path: str) -> h5py.Dataset:
        handle = self.open(path)
        if handle.get_create_plist().get_external_count():
            # `open_array` makes HDF5 look for external storage beside the file. It is used only
            # here, since all open handles of an array must agree on that setting, and a handle
            # that comes from a reference cannot have it.
            del handle
            handle = hdf5.open_array(self.file, path, chunk_cache=0)
        return h5py.Dataset(handle, readonly=True)

    def open(self, path: str) -> Handle:
        return h5py.h5o.open(self.root, encode(path))

    def path_of(self, handle: Handle) -> str | None:
        """The first path to an object, if any leads to it."""
        return self._paths.get(h5py.h5o.get_info(handle).addr)

    def _walk(self) -> Iterator[TreeLink]:
        groups = [""]
        for parent in groups:
            group = self.open(parent or "/")
            for name, address in links_of(group).items():
                path, stored = f"{parent}/{name}", encode(name)
                if address is None:
                    kind = _LINKS.get(group.links.get_info(stored).type, LinkKind.FOREIGN)
                elif self._paths.setdefault(address, path) != path:
                    kind = LinkKind.ALIAS
                else:
                    kind = _OBJECTS.get(h5py.h5o.get_info(group, stored).type, LinkKind.TYPE)
                if kind is LinkKind.GROUP:
                    groups.append(path)
                yield TreeLink(path, kind)
