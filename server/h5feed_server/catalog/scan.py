"""Asks HDF5 where a run of items keeps its arrays. Runs in the workers."""

import array as packed
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, printable, quoted, suggestion
from h5feed_server.catalog import chunks, hdf5
from h5feed_server.catalog.encodings import Unservable, encoding_of, plain
from h5feed_server.catalog.externals import externals_of
from h5feed_server.catalog.files import Stamp, first_stamp, handle_allowance
from h5feed_server.catalog.hdf5 import Handle
from h5feed_server.catalog.items import children, open_object
from h5feed_server.catalog.model import HANDLE, Encoding, Route, hdf5_path, place
from h5feed_server.catalog.names import Names, decode

_INDEXED = (Route.CHUNKS, Route.INFLATED)
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class Target(NamedTuple):
    """What a source is, within an item."""

    path: str
    attr: str | None = None
    cast: str | None = None
    """An attribute's `dtype`. It is applied here, since "12" and 12 can then be one field."""


class Run(NamedTuple):
    """Consecutive items of one file."""

    files: Sequence[str]
    """For each target, the file to look in."""
    items: Names
    first: bool
    """Whether these are the file's first items, which also stand for its absolute paths."""


class Scanned:
    """One target's arrays, in the order of the items. Addresses count from this scan's start."""

    def __init__(self) -> None:
        self.ranks, self.encoding, self.address = (packed.array("q") for _ in range(3))
        self.shapes, self.chunks = packed.array("q"), packed.array("q")
        self.encodings: dict[Encoding, int] = {}
        self.chunk_offsets, self.chunk_sizes = packed.array("q"), packed.array("I")
        self.values = bytearray()
        self.texts: list[str] = []
        self.holders: dict[int, str] = {}
        self.others: dict[int, list[str]] = {}
        self.stamps: dict[str, Stamp] = {}

    def add(self, encoding: Encoding, shape: Sequence[int], chunk: Sequence[int], at: int) -> None:
        self.ranks.append(len(shape))
        self.shapes.extend(shape)
        self.chunks.extend(chunk)
        self.encoding.append(self.encodings.setdefault(encoding, len(self.encodings)))
        self.address.append(at)


def scan(targets: Sequence[Target], runs: Sequence[Run], index_chunks: bool) -> list[Scanned]:
    """`index_chunks` may be false where nothing will be read."""
    scanners = [_Scanner(target, index_chunks) for target in targets]
    for run in runs:
        for path in dict.fromkeys(run.files):
            here = [one for one, file in zip(scanners, run.files, strict=True) if file == path]
            with hdf5.open_file(path, many_objects=True) as file:
                opened = _File(file, path, file.id.fileno, os.path.getsize(path), set())
                for index in range(len(run.items)):
                    item, first = run.items[index], run.first and not index
                    for scanner in here:
                        if first or not scanner.target.path.startswith("/"):
                            scanner.describe(opened, hdf5_path(item, scanner.target.path))
    return [scanner.found for scanner in scanners]


class _File(NamedTuple):
    file: h5py.File
    path: str
    number: object
    size: int
    trusted: set[str]
    """The holders in which a chunk table has proved right."""


class _Scanner:
    def __init__(self, target: Target, index_chunks: bool) -> None:
        self.target = target
        self.found = Scanned()
        self._index_chunks = index_chunks
        self._previous: tuple[Handle, Handle, Encoding] | None = None

    def describe(self, file: _File, path: str) -> None:
        found = open_object(file.file, path)
        try:
            if self.target.attr:
                self._attribute(found, self.target.attr)
            else:
                self._array(file, path, found)
        except Unservable as error:
            where = place(file.path, path, self.target.attr)
            raise ConfigError(f"{where} {error}") from None
        except hdf5.FAULTS as error:
            raise DataError(
                f"{place(file.path, path, self.target.attr)} cannot be read: {printable(error)}; "
                "the file is damaged, so copy or write it again"
            ) from None

    def _array(self, file: _File, path: str, array: Handle) -> None:
        if isinstance(array, h5py.h5t.TypeID):
            raise Unservable("is a named type and holds no data; leave it out")
        if not isinstance(array, h5py.h5d.DatasetID):
            raise Unservable(f"is a group; name an array in it: {listing(children(array))}")
        space, creation = array.get_space(), array.get_create_plist()
        shape = space.shape
        if shape is None:
            raise Unservable("holds no data at all; leave it out")
        encoding = self._encoding(array, creation)
        chunked = creation.get_layout() == h5py.h5d.CHUNKED
        chunk = creation.get_chunk() if chunked else shape
        holder, holder_size = file.path, file.size
        if array.fileno != file.number:
            holder = hdf5.file_of(array)
            self.found.holders[len(self.found.ranks)] = holder
            holder_size = self.found.stamps.setdefault(holder, first_stamp(holder))[1]
        address: int | None = 0
        if not (size := math.prod(shape) * encoding.dtype.itemsize):
            pass
        elif encoding.route is Route.CONTIGUOUS:
            # An array that was never written can report an offset all the same.
            address = array.get_offset() if array.get_storage_size() == size else None
            if address is not None and address + size > holder_size:
                raise ValueError("it reaches past the end of the file")
        elif encoding.route in _INDEXED:
            address = None
            if chunks.can_index(space, shape, chunk):
                address = self._index(file, array, encoding, chunk, holder, holder_size)
        elif not chunked:
            encoding, chunk = self._externals(array, encoding, holder, place(file.path, path))
        if address is None:
            route = Route.FILTERED if encoding.filters else Route.LIBRARY
            encoding = msgspec.structs.replace(encoding, route=route)
        if size and not all(map(hdf5.has_filter, encoding.filters)):
            _try_filters(array, encoding, place(file.path, path))
        self.found.add(encoding, shape, chunk, address or 0)

    def _encoding(self, array: Handle, creation: Handle) -> Encoding:
        """Neighbouring arrays are mostly alike, and comparing is far quicker than deciding."""
        stored = array.get_type()
        previous = self._previous
        if previous and previous[0].equal(stored) and previous[1].equal(creation):
            return previous[2]
        encoding = encoding_of(array, creation)
        self._previous = stored.copy(), creation, encoding
        return encoding

    def _index(
        self,
        file: _File,
        array: Handle,
        encoding: Encoding,
        chunk: tuple[int, ...],
        holder: str,
        holder_size: int,
    ) -> int | None:
        address = len(self.found.chunk_offsets)
        if not self._index_chunks:
            return address
        offsets, sizes = chunks.chunk_table(array, chunk, encoding, holder_size)
        if holder not in file.trusted and sizes.any():
            if not chunks.agrees_with_hdf5(array, holder, chunk, offsets, sizes):
                return None
            file.trusted.add(holder)
        self.found.chunk_offsets.frombytes(offsets.tobytes())
        self.found.chunk_sizes.frombytes(sizes.astype(np.uint32).tobytes())
        return address

    def _externals(
        self, array: Handle, encoding: Encoding, holder: str, where: str
    ) -> tuple[Encoding, tuple[int, ...]]:
        files, filters, chunk = externals_of(array, holder, where)
        if len(files) > handle_allowance():
            raise Unservable(
                f"reads {len(files)} other files, and HDF5 gives fill values for those that it "
                f"cannot keep open; set `ulimit -n {4 * len(files)}`, or name these files in files"
            )
        if files:
            self.found.others[len(self.found.ranks)] = files
            self.found.stamps |= {file: first_stamp(file) for file in files}
        encoding = msgspec.structs.replace(encoding, filters=filters)
        if chunk is None or encoding.variable or not array.rank:
            return encoding, array.shape
        # Blocks in the shape of the sources' chunks keep those from being decoded for every row.
        chunk = ((1,) * array.rank + chunk)[-array.rank :]
        return msgspec.structs.replace(encoding, route=Route.FILTERED), chunk

    def _attribute(self, owner: Handle, name: str) -> None:
        attributes = h5py.HLObject(owner).attrs
        if name not in attributes:
            raise Unservable(f"does not exist; {suggestion(name, map(str, attributes))}")
        value = _attribute_value(attributes[name], self.target.cast)
        if text := value.dtype.hasobject:
            first = len(self.found.texts)
            self.found.texts += value.ravel().tolist()
            value = np.arange(first, first + value.size, dtype=HANDLE).reshape(value.shape)
        encoding = Encoding(Route.ATTRIBUTE, plain(value.dtype), text=text)
        self.found.add(encoding, value.shape, value.shape, len(self.found.values))
        self.found.values += value.tobytes()


def _attribute_value(stored: Any, cast: str | None) -> np.ndarray[Any, Any]:
    """An array of plain values, or of `str` objects."""
    if isinstance(stored, h5py.Empty):
        raise Unservable("has no value; leave it out")
    value = np.asarray(stored, object if isinstance(stored, str) else None)
    if value.dtype.hasobject and not all(isinstance(one, str | bytes) for one in value.flat):
        raise Unservable("holds references or variable-length arrays, which cannot be served")
    if cast == "str" or (value.dtype.hasobject and not cast):
        return np.array(_texts(value), object).reshape(value.shape)
    if not cast or value.dtype.kind not in "OS":
        return value
    try:
        if np.dtype(cast).kind == "b":  # To NumPy, "False" and "0" are true.
            truths = [_TRUTHS[text.strip().lower()] for text in _texts(value)]
            return np.array(truths, bool).reshape(value.shape)
        return value.astype(cast)
    except (KeyError, ValueError, OverflowError):
        raise Unservable(
            f'is {quoted(stored)[:80]}, which is no {cast}; give the field dtype = "str" and '
            "convert it in a transform"
        ) from None


def _texts(value: np.ndarray[Any, Any]) -> list[str]:
    return [decode(one) if isinstance(one, bytes) else str(one) for one in value.flat]


def _try_filters(array: Handle, encoding: Encoding, where: str) -> None:
    """HDF5 misses a filter only when a chunk needs it, and an optional one may be unused."""
    try:
        h5py.Dataset(array)[(0,) * array.rank]
    except OSError:
        absent = [number for number in encoding.filters if not hdf5.has_filter(number)]
        raise DataError(
            f"{where} needs HDF5 filter {absent[0]}, which is not installed; put its plugin on "
            "HDF5_PLUGIN_PATH, or rewrite the file with another filter"
        ) from None
