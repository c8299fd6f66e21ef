"""The catalog: everything that a read needs to know, in a few flat arrays.

An *array* is one HDF5 dataset or attribute. A *source* is the arrays at one path, one for each
item. A *field* says which part of its source's arrays is a sample. Its axes are the stored ones
followed by those inside an element, where that is of an array type.
"""

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.permutation import Indices
from h5feed_server.columns import Column, pick
from h5feed_server.config.model import DatasetConfig, Transform
from h5feed_server.index.model import Encoding, hdf5_path, place
from h5feed_server.names import Names
from h5feed_server.store.versions import FileVersion


class Source(msgspec.Struct, frozen=True):
    """The arrays at one path in every item, and where their bytes lie."""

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
    stacks: dict[int, "Stack"]
    """The virtual arrays whose sources are read in their place."""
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
    paths: Names | None = None
    """Each array's path, where the arrays are those of a stack and not those of the items."""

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


class Stack(msgspec.Struct, frozen=True):
    """A virtual array that only stacks the rows of other arrays."""

    source: Source
    starts: Indices
    """For each mapping, its first row in the virtual array. They ascend."""
    arrays: Indices
    """For each mapping, its array in `source`."""
    rows: Indices
    """For each mapping, its first row in that array."""


class Cut(msgspec.Struct, frozen=True):
    """What `select` leaves of one axis, for each array. On a window's axis, of the window."""

    start: Column
    count: Column
    step: int = 1
    entries: tuple[int, ...] | None = None
    """A list's entries, as written. `start` and `count` then run over them."""


class ResolvedField(msgspec.Struct, frozen=True):
    """A field of the config, with its type and its geometry worked out for every array."""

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


class ItemTable(msgspec.Struct, frozen=True):
    """A dataset's files, and the items in them."""

    versions: list[FileVersion]
    """The dataset's own files, and then every other one that it reads."""
    file: Column
    """For each item, its file's number in `versions`."""
    paths: Names

    def __len__(self) -> int:
        return len(self.paths)

    def array_of(self, source: Source, item: Column) -> Column:
        return pick(self.file, item) if source.per_file else item

    def per_item(self, source: Source, column: Column) -> Column:
        return pick(column, self.file) if source.per_file else column

    def path_of(self, source: Source, array: int) -> str:
        if source.paths is not None:
            return source.paths[array]
        return hdf5_path("/" if source.per_file else self.paths[array], source.path)

    def place(self, source: Source, array: int) -> str:
        """An array, as messages name it."""
        file = self.versions[pick(source.opened, array)].name
        return place(file, self.path_of(source, array), source.attr)

    def item_place(self, item: int) -> str:
        return place(self.file_name(item), self.paths[item])

    def file_name(self, item: int) -> str:
        return self.versions[pick(self.file, item)].name


class Catalog(msgspec.Struct, frozen=True):
    """Which samples a dataset has, and where their bytes are. It never changes."""

    name: str
    config: DatasetConfig
    transform: Transform | None
    items: ItemTable
    sources: tuple[Source, ...]
    fields: tuple[ResolvedField, ...]
    rows: Column
    """For each item, its rows, or 1 where it is one sample."""
    crop_extents: tuple[Column, ...]
    crops: Column
    """For each item, the samples that one row, window or whole item becomes."""
    bounds: Indices
    """Each item's first sample, and then the number of samples."""
    warnings: tuple[str, ...]
    probes: dict[int, dict[int, int]] = {}
    """By file and offset, checksums of some of the arrays' bytes."""

    @property
    def samples(self) -> int:
        return int(self.bounds[-1])
