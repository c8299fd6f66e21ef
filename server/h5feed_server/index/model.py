"""The values that a scan gives. They hold numbers and bytes only, so they can be saved."""

import enum
import functools
import posixpath
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.text import printable, quoted
from h5feed_server.store.versions import FileVersion

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, ZSTD = 32000, 32001, 32004, 32015
COMPRESSORS = (DEFLATE, LZF, BLOSC, LZ4, ZSTD)
"""The filters that h5feed undoes itself, by the numbers that the HDF Group has registered."""
IRREGULAR = -1
"""In place of a chunk's offset: only HDF5 can say what this chunk holds."""
HANDLE = np.dtype(np.int64)
"""The type of the numbers that stand for variable-length values while a batch is gathered."""
REFERENCE = np.dtype([("length", "<u4"), ("collection", "<u8"), ("number", "<u4")])
"""What an array stores for a variable-length value, in a file with addresses of eight bytes."""
ABSENT = -1
"""In place of an array's number of axes: the item has no such array."""
ITEM_NAME = "\0"
"""Stands for `{item}` in a path. No HDF5 name holds it, whereas one may hold braces."""


class Route(enum.Enum):
    """How an array's bytes become values. The values appear in the JSON of `h5feed inspect`."""

    CONTIGUOUS = "direct, contiguous"
    CHUNKS = "direct, unfiltered chunks"
    INFLATED = "direct, decoded by h5feed"
    FILTERED = "decoded by h5py"
    LIBRARY = "read by h5py"
    ATTRIBUTE = "held in the catalog"


class Encoding(msgspec.Struct, frozen=True):
    """How an array is stored, apart from its shape and its place."""

    route: Route
    dtype: DType
    """An element as h5py gives it, with `HANDLE` for a variable-length value."""
    filters: tuple[int, ...] = ()
    vlen: DType | None = None
    """The type inside variable-length arrays."""
    text: bool = False
    indexed: bool = False
    """Whether the array has entries in the chunk tables. For h5py's routes they are only hints."""
    referred: tuple[int | None, ...] | None = None
    """Where it holds object references, the shape of the arrays that they lead to.

    Arrays of one shape count as elements of an array type, and others as variable-length values.
    A scan leaves the shape empty, since it follows no reference.
    """

    @property
    def variable(self) -> bool:
        return self.text or self.vlen is not None

    @property
    def compressed(self) -> bool:
        return self.route in (Route.INFLATED, Route.FILTERED)

    def member(self, column: str | None) -> tuple[DType, int]:
        """The type of an element or of one of its members, and its offset in the element."""
        if column is None or self.dtype.fields is None:
            return self.dtype, 0
        return self.dtype.fields[column][:2]


@functools.lru_cache(maxsize=1024)
def pack_encoding(encoding: Encoding) -> bytes:
    vlen = None if encoding.vlen is None else dtypes.describe(encoding.vlen)
    parts = encoding.route.name, dtypes.describe(encoding.dtype), encoding.filters, vlen
    return msgspec.msgpack.encode((*parts, encoding.text, encoding.indexed, encoding.referred))


def unpack_encoding(packed: bytes) -> Encoding:
    route, dtype, filters, vlen, text, indexed, referred = msgspec.msgpack.decode(packed)
    inside, shape = None if vlen is None else dtypes.rebuild(vlen), None if referred is None else ()
    return Encoding(
        Route[route], dtypes.rebuild(dtype), tuple(filters), inside, text, indexed, shape
    )


class ArrayPath(NamedTuple):
    """Which array or attribute to describe in each item."""

    path: str
    attr: str | None = None
    cast: str | None = None
    """An attribute's `dtype`. The scan applies it, since "12" and 12 can then be one field."""
    optional: bool = False
    """Whether an item may lack it."""

    @property
    def per_file(self) -> bool:
        return is_per_file(self.path)


class ArrayTable(msgspec.Struct, array_like=True):
    """The arrays at one `ArrayPath` in consecutive items of one file.

    Its columns are packed int64, apart from `chunk_sizes`, which is uint32.
    """

    ranks: bytearray = bytearray()
    shapes: bytearray = bytearray()
    chunks: bytearray = bytearray()
    encoding: bytearray = bytearray()
    """For each array, its entry in `encodings`."""
    encodings: list[bytes] = []
    address: bytearray = bytearray()
    """An offset in the file or in `values`, or else the first entry in the chunk tables."""
    chunk_offsets: bytearray = bytearray()
    chunk_sizes: bytearray = bytearray()
    values: bytearray = bytearray()
    """The attributes' bytes. For text they are handles, which count within `texts`."""
    texts: bytearray = bytearray()
    text_lengths: bytearray = bytearray()
    marks: list[bytes] = []
    """The names of the first array's attributes, which show whether a format has a say."""


class Links(msgspec.Struct):
    """The other files that a table's arrays read, by the arrays' numbers in the table."""

    holders: dict[int, FileVersion] = {}
    """Where an external link leads."""
    others: dict[int, list[FileVersion]] = {}
    """The sources of virtual arrays, and external storage."""
    stacks: dict[int, "StackScan"] = {}


class StackScan(msgspec.Struct):
    """A virtual array that only stacks the rows of its sources, which are described instead."""

    sources: ArrayTable
    files: list[FileVersion]
    paths: list[str]
    mappings: list[tuple[int, int, int]]
    """In order of rows: a first row in the virtual array, the source, and the first row there."""


class ScanResult(NamedTuple):
    """A table, with the links of any arrays that reach beyond their file."""

    table: ArrayTable
    links: Links | None = None
    """None only where all of the table, with its attributes and what is absent, is the file's."""


def is_per_file(path: str) -> bool:
    """Whether a path leads to the same object from every item of a file."""
    return path.startswith("/") and ITEM_NAME not in path


def hdf5_path(item: str, path: str) -> str:
    if ITEM_NAME in path:
        path = path.replace(ITEM_NAME, posixpath.basename(item))
    return item if path == "." else posixpath.normpath(posixpath.join(item, path))


def place(file: str, path: str, attr: str | None = None) -> str:
    """An object of a file, as messages name it."""
    attribute = f"the attribute {quoted(attr)} of " if attr else ""
    return f"{attribute}{quoted(path)} in {printable(file)}"
