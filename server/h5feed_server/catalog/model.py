"""The catalog: everything that a read needs to know, in a few flat arrays.

An *array* is one HDF5 dataset or attribute. A *source* is the arrays at one path, one for each
item. A *field* says which part of its source's arrays is a sample. Its axes are the stored ones
followed by those inside an element, where that is of an array type.
"""

import enum
import posixpath

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog.files import Stamp
from h5feed_server.catalog.names import Names
from h5feed_server.columns import Column, pick
from h5feed_server.config.model import DatasetConfig, Transform

DEFLATE, SHUFFLE = 1, 2
IRREGULAR = -1
"""In place of a chunk's offset: only HDF5 can say what this chunk holds."""
HANDLE = np.dtype(np.int64)
"""Stands in for a variable-length value while a batch is gathered."""


class Route(enum.Enum):
    """How an array's bytes become values."""

    CONTIGUOUS = "direct, contiguous"
    CHUNKS = "direct, unfiltered chunks"
    INFLATED = "direct, decoded by h5feed"
    FILTERED = "decoded by h5py"
    LIBRARY = "read by h5py"
    ATTRIBUTE = "held in the catalog"


class Encoding(msgspec.Struct, frozen=True):
    route: Route
    dtype: DType
    """An element as h5py gives it, with `HANDLE` for a variable-length value."""
    filters: tuple[int, ...] = ()
    vlen: DType | None = None
    """The type inside variable-length arrays."""
    text: bool = False

    @property
    def variable(self) -> bool:
        return self.text or self.vlen is not None

    def member(self, column: str | None) -> tuple[DType, int]:
        """The type of an element or of one of its members, and its offset in the element."""
        if column is None or self.dtype.fields is None:
            return self.dtype, 0
        return self.dtype.fields[column][:2]


class Source(msgspec.Struct, frozen=True):
    path: str
    attr: str | None
    size: int
    """The number of arrays: one for each item or, under an absolute path, for each file."""
    opened: Column
    """The file in which the path is looked up."""
    holder: Column
    """The file that holds the bytes. An external link makes it another."""
    others: dict[int, tuple[int, ...]]
    """For virtual arrays and external storage, the further files that they read."""
    shape: tuple[Column, ...]
    chunk: tuple[Column, ...]
    """The shape itself where an array is not chunked."""
    encoding: Column
    encodings: tuple[Encoding, ...]
    address: Column
    """An offset in the holder or in `values`, or else the first entry in the chunk tables."""
    chunk_offsets: Indices
    chunk_sizes: np.ndarray[tuple[int], np.dtype[np.uint32]]
    values: Bytes
    """The attributes' bytes."""
    texts: Names
    """What the handles among those bytes stand for."""

    @property
    def per_file(self) -> bool:
        return self.path.startswith("/")

    def files_of(self, array: int) -> tuple[int, ...]:
        """All that HDF5 opens for an array, beginning with the one that it is looked up in."""
        own = pick(self.opened, array), pick(self.holder, array)
        return tuple(dict.fromkeys(own + self.others.get(array, ())))

    def by_encoding(self, values: list[int]) -> Column:
        """A column over the arrays, from one value for each encoding."""
        if len(set(values)) == 1:
            return int(values[0])
        return np.array(values, np.int64)[self.encoding]

    @property
    def itemsize(self) -> Column:
        return self.by_encoding([encoding.dtype.itemsize for encoding in self.encodings])


class Cut(msgspec.Struct, frozen=True):
    """What `select` leaves of one axis, for each array. On a window's axis, of the window."""

    start: Column
    count: Column
    step: int = 1
    entries: tuple[int, ...] | None = None
    """A list's entries, as written. `start` and `count` then run over them."""


class Field(msgspec.Struct, frozen=True):
    name: str
    source: int
    column: str | None
    row_axis: int | None
    """None where every sample of an item gets the whole array."""
    extents: tuple[Column, ...]
    cuts: tuple[Cut, ...]
    axes: tuple[int, ...]
    """The axes that a sample keeps, in its order."""
    crop_axes: tuple[int, ...]
    shape: tuple[Column, ...]
    """A sample's, for each array."""
    dtype: DType
    """What the trainer gets: for variable-length arrays, the type inside them."""
    variable: bool
    text: bool
    pad_value: bool | int | float | None

    @property
    def ragged(self) -> bool:
        return any(type(extent) is not int for extent in self.shape)


class Items(msgspec.Struct, frozen=True):
    files: list[str]
    """The dataset's own files, and then every other one that it reads."""
    stamps: list[Stamp]
    file: Column
    paths: Names

    def __len__(self) -> int:
        return len(self.paths)

    def array_of(self, source: Source, item: Column) -> Column:
        return pick(self.file, item) if source.per_file else item

    def per_item(self, source: Source, column: Column) -> Column:
        return pick(column, self.file) if source.per_file else column

    def path_of(self, source: Source, array: int) -> str:
        return hdf5_path("/" if source.per_file else self.paths[array], source.path)

    def place(self, source: Source, array: int) -> str:
        """An array, for a message."""
        file = self.files[pick(source.opened, array)]
        return place(file, self.path_of(source, array), source.attr)

    def item_place(self, item: int) -> str:
        return place(self.files[pick(self.file, item)], self.paths[item])


def hdf5_path(item: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(item, path))


def place(file: str, path: str, attr: str | None = None) -> str:
    attribute = f"the attribute {quoted(attr)} of " if attr else ""
    return f"{attribute}{quoted(path)} in {printable(file)}"


class Catalog(msgspec.Struct, frozen=True):
    name: str
    config: DatasetConfig
    transform: Transform | None
    items: Items
    sources: tuple[Source, ...]
    fields: tuple[Field, ...]
    rows: Column
    """For each item, its rows, or 1 where it is one sample."""
    crop_extents: tuple[Column, ...]
    crops: Column
    """For each item, the samples that one row, window or whole item becomes."""
    bounds: Indices
    """Each item's first sample, and then the number of samples."""
    warnings: tuple[str, ...]

    @property
    def samples(self) -> int:
        return int(self.bounds[-1])
