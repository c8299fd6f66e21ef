"""The catalog: everything that a read needs to know, in a few flat arrays.

An *array* is one HDF5 dataset or attribute. A *source* is the arrays at one path, one for each
*match*, which is a path that `items` matches. An *item* is a match, or a segment or an index of
one. A *field* says which part of its source's arrays is a sample. Its axes are the stored ones
followed by those inside an element, where that is of an array type or a list of columns.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.messages import ROLES, Role
from h5feed_protocol.permutation import Indices
from h5feed_server.config.model import Color, DatasetConfig, Label, Transform
from h5feed_server.config.selection import Term
from h5feed_server.index.model import Encoding, hdf5_path, is_per_file, place
from h5feed_server.ints import Ints, collapse, pick
from h5feed_server.kernels.arithmetic import Alignment, Unpacking
from h5feed_server.names import Names
from h5feed_server.store.versions import FileVersion


class Source(msgspec.Struct, frozen=True):
    """The arrays at one path in every match, and where their bytes lie."""

    path: str
    attr: str | None
    size: int
    """The number of arrays: one for each match or, under an absolute path, for each file."""
    opened: Ints
    """The file in which the path is looked up."""
    holder: Ints
    """The file that holds the bytes. An external link makes it another."""
    others: dict[int, tuple[int, ...]]
    """For virtual arrays and external storage, the further files that they read."""
    stacks: dict[int, "Stack"]
    """The virtual arrays whose sources are read in their place."""
    shape: tuple[Ints, ...]
    chunk: tuple[Ints, ...]
    """The shape itself where an array is not chunked."""
    encoding: Ints
    encodings: tuple[Encoding, ...]
    address: Ints
    """An offset in the holder or in `values`, or else the first entry in the chunk tables."""
    chunk_offsets: Indices
    chunk_sizes: np.ndarray[tuple[int], np.dtype[np.uint32]]
    values: Bytes
    """The bytes of attributes, and of the columns that the catalog holds."""
    texts: Names
    """What the handles among those bytes stand for."""
    paths: Names | None = None
    """Each array's path, where the arrays are those of a stack and not those of the items."""
    opaque: bool = False
    """Whether its last axis is the bytes of opaque values, and so is no axis to HDF5."""
    absent: Ints = 0
    """For each array, whether its match lacks it. It then has no elements, and another's type."""

    @property
    def per_file(self) -> bool:
        return is_per_file(self.path)

    def files_of(self, array: int) -> tuple[int, ...]:
        """All that HDF5 opens for an array, beginning with the one that it is looked up in."""
        direct = pick(self.opened, array), pick(self.holder, array)
        return tuple(dict.fromkeys(direct + self.others.get(array, ())))

    def holds_only(self, kinds: str) -> bool:
        """Whether all its arrays hold values of a fixed size, and of these kinds of NumPy's."""
        return all(not form.variable and form.dtype.kind in kinds for form in self.encodings)

    def by_encoding(self, values: list[int]) -> Ints:
        """A column over the arrays, from one value for each encoding."""
        if len(set(values)) == 1:
            return int(values[0])
        return np.array(values, np.int64)[self.encoding]

    @property
    def itemsize(self) -> Ints:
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
    """What `select` leaves of one axis, for each item. On a window's axis, of the window."""

    start: Ints
    count: Ints
    step: int = 1
    entries: tuple[int, ...] | None = None
    """A list's entries, as written. `start` and `count` then run over them."""


class Runs(msgspec.Struct, frozen=True):
    """Turns each row of a field into a run of stored rows, as `ragged` and a CSR matrix do."""

    axis: int
    bounds: Indices
    """Where each run begins and the last one ends, with all arrays taken as one."""
    first: Ints
    """For each item, its array's first entry in `bounds`."""
    mean: float
    longest: int
    position: int = 0
    """Where the run's axis stands among those of one row."""


class SparseMatrix(msgspec.Struct, frozen=True):
    """The two arrays from which the rows of a sparse field are made."""

    data: "ResolvedField"
    indices: "ResolvedField"
    as_csr: bool


class Gaps(msgspec.Struct, frozen=True):
    """Where a field's samples have values that are not stored."""

    absent: Ints
    """For each item, whether it lacks the array, and gets the default throughout."""
    short: Ints
    """For each item, whether its array ends early. What lies beyond is missing."""
    default: Label | None


class ImageForm(msgspec.Struct, frozen=True):
    """How a field's bytes become pixels."""

    color: Color
    resize: int | tuple[int, int] | None
    upright: bool
    """Whether the EXIF orientation is applied."""
    bits: int | None
    """The bits that a 16-bit image uses, of which the highest eight are kept."""


class ResolvedField(msgspec.Struct, frozen=True):
    """A field of the config, with its type and its geometry worked out for every item."""

    name: str
    source: int
    column: str | None
    row_axis: int | None
    """None where every sample of an item gets the item's whole part of the array."""
    extents: tuple[Ints, ...]
    """Those of the item's part. Along the axis of `runs` they count runs, as all else here does."""
    cuts: tuple[Cut, ...]
    axes: tuple[int, ...]
    """The axes that a sample keeps, in its order."""
    crop_axes: tuple[int, ...]
    shape: tuple[Ints, ...]
    """A sample's, for each item."""
    dtype: DType
    """What the trainer gets: for variable-length arrays, the type inside them."""
    variable: bool
    text: bool
    pad_value: bool | int | float | None
    terms: tuple[Term, ...] = ()
    """What `select` says of each axis."""
    corner: dict[int, Ints] = {}
    """Where the item's part begins, on the axes along which it is not the whole array."""
    runs: Runs | None = None
    sparse: SparseMatrix | None = None
    members: tuple[str, ...] = ()
    """The members of a compound that are stacked on the last axis."""
    unpacking: Unpacking | None = None
    alignment: Alignment | None = None
    """Of a dense field, `cuts` then takes that axis whole. `shape` has the tables' width there."""
    flips: dict[int, Ints] = {}
    """By axis and for each item, whether its array runs the other way than the samples do."""
    gaps: Gaps | None = None
    categories: tuple[Label, ...] | None = None
    columns: tuple[str, ...] | None = None
    """The names along a sample's labelled axis."""
    units: str = ""
    dimensions: tuple[tuple[str, int], ...] = ()
    """The name and the direction of each named axis of a sample."""
    inner: tuple[int | None, ...] = (None,)
    """The shape of each variable-length array."""
    image: ImageForm | None = None
    """Under `decode`. All else here describes the encoded bytes."""
    crop_scales: tuple[int, ...] = ()
    """For each of `crop_axes`, how many times finer it is than the crop's grid."""
    padded_crop: bool = False
    """Whether some item is smaller than the crop, whose rest `pad_value` fills."""

    @property
    def ragged(self) -> bool:
        """Whether samples differ in shape."""
        return bool(self.runs) or any(type(extent) is not int for extent in self.shape)

    @property
    def nested(self) -> bool:
        """Whether a sample is lists of values."""
        return self.runs.axis in self.axes if self.runs else self.variable and bool(self.axes)

    @property
    def normalizes_in_gather(self) -> bool:
        """Whether its `Destination` may have a normalization."""
        return not (self.ragged or self.variable or self.sparse or self.alignment)

    @property
    def as_csr(self) -> bool:
        return bool(self.sparse and self.sparse.as_csr)

    @property
    def is_unsized(self) -> bool:
        """Whether only reading a sample tells its size."""
        return self.variable or (self.as_csr and bool(self.alignment))

    @property
    def stored(self) -> tuple["ResolvedField", ...]:
        """What is read for it, as fields of one source each."""
        return (self.sparse.data, self.sparse.indices) if self.sparse else (self,)


class ItemTable(msgspec.Struct, frozen=True):
    """A dataset's files, and the items in them."""

    versions: list[FileVersion]
    """The dataset's own files, and then every other one that it reads."""
    file: Ints
    """For each match, its file's number in `versions`."""
    paths: Names
    """Those of the matches."""
    match: Ints | None = None
    """For each item, its match. None where the items are the matches."""
    count: int | None = None
    spans: tuple[Indices, Indices] | None = None
    """Where segments overlap, each one's first row and its end, counted through all arrays."""

    def __len__(self) -> int:
        return len(self.paths) if self.count is None else self.count

    @property
    def is_remote(self) -> bool:
        """Whether any of the files lies behind a URL."""
        return any(file.url for file in self.versions)

    def match_of(self, item: Ints) -> Ints:
        return item if self.match is None else pick(self.match, item)

    def array_of(self, source: Source, item: Ints) -> Ints:
        match = self.match_of(item)
        return pick(self.file, match) if source.per_file else match

    def per_item(self, source: Source, column: Ints) -> Ints:
        """A column over the items, from one over a source's arrays."""
        return self.spread(pick(column, self.file) if source.per_file else column)

    def spread(self, column: Ints) -> Ints:
        """A column over the items, from one over the matches."""
        return column if self.match is None else collapse(pick(column, self.match))

    def path_of(self, source: Source, array: int) -> str:
        if source.paths is not None:
            return source.paths[array]
        return hdf5_path("/" if source.per_file else self.paths[array], source.path)

    def place(self, source: Source, array: int) -> str:
        """An array, as messages name it."""
        file = self.versions[pick(source.opened, array)].name
        return place(file, self.path_of(source, array), source.attr)

    def place_in(self, source: Source, item: int) -> str:
        """An item's array, as messages name it."""
        return self.place(source, int(self.array_of(source, item)))

    def item_place(self, item: int) -> str:
        return place(self.file_name(item), self.item_path(item))

    def item_path(self, item: int) -> str:
        return self.paths[int(self.match_of(item))]

    def file_name(self, item: int) -> str:
        return self.versions[pick(self.file, self.match_of(item))].name


class KeptSteps(msgspec.Struct, frozen=True):
    """What `where` leaves. A *step* is a row, a window or a whole item, before it is cropped."""

    rows: Indices
    """Each step's first row."""
    first: Indices
    """Each item's first step."""
    breaks: Indices
    """The samples that begin an item or follow a gap in its rows, and then their number."""


class Foreground(msgspec.Struct, frozen=True):
    """Some non-zero elements of the field of `crop_focus`, for every row of every item."""

    keys: Indices
    """For each element, the number of its row among those of all arrays. They ascend."""
    first: Ints
    """For each item, the key of its first row."""
    rows: Ints
    """For each item, the rows that one sample has."""
    by_row: bool
    """Whether those begin at the sample's own row, and not at the item's first."""
    centres: tuple[NDArray[Any] | None, ...]
    """For each axis of the crop, the elements' places. None for the axis of the rows."""


class Catalog(msgspec.Struct, frozen=True):
    """Which samples a dataset has, and where their bytes are. It never changes."""

    name: str
    config: DatasetConfig
    transform: Transform | None
    items: ItemTable
    sources: tuple[Source, ...]
    fields: tuple[ResolvedField, ...]
    rows: Ints
    """For each item, its rows, or 1 where it is one sample."""
    crop_extents: tuple[Ints, ...]
    """Empty where random crops are cut from records, whose shapes are not known ahead."""
    crops: Ints
    """For each item, the samples that one row, window or whole item becomes."""
    bounds: Indices
    """Each item's first sample, and then the number of samples."""
    warnings: tuple[str, ...]
    first_row: Ints = 0
    """For each item, where its first window begins, unless `kept` says otherwise."""
    row_bounds: Indices | None = None
    """Under `window_across`, each item's first row among all, and then the number of rows."""
    kept: KeptSteps | None = None
    foreground: Foreground | None = None
    probes: dict[int, dict[int, int]] = {}
    """By file and offset, checksums of some of the arrays' bytes."""
    prepare: Transform | None = None
    batch_transform: Transform | None = None

    @property
    def samples(self) -> int:
        return int(self.bounds[-1])

    @property
    def functions(self) -> dict[Role, Transform]:
        return {role: function for role in ROLES if (function := getattr(self, role))}

    def readers_of(self, source: int) -> list[ResolvedField]:
        return [part for field in self.fields for part in field.stored if part.source == source]

    def is_rearranged(self, source: int) -> bool:
        """Whether a source's samples are anything but all the rows, or all, of each array."""
        if self.items.match is not None or self.kept or self.row_bounds is not None:
            return True
        return any(f.corner or f.runs or f.flips or f.gaps for f in self.readers_of(source))
