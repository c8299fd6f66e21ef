"""Asks HDF5 where items keep their arrays, and what their attributes hold. Runs in the workers."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import h5py
import msgspec
import numpy as np

from h5feed_protocol.errors import DataError
from h5feed_protocol.text import listing
from h5feed_server.index import chunks
from h5feed_server.index.encodings import (
    Unservable,
    encoding_of,
    error_at,
    is_exact,
    load_filters,
    reads_other_files,
)
from h5feed_server.index.externals import StackBuilder, VirtualSource, externals_of
from h5feed_server.index.model import (
    ABSENT,
    HANDLE,
    ArrayPath,
    ArrayTable,
    Encoding,
    Links,
    Route,
    ScanResult,
    StackScan,
    hdf5_path,
    pack_encoding,
    place,
)
from h5feed_server.index.objects import children, open_object
from h5feed_server.index.queries import QueriedFile
from h5feed_server.index.values import AttributeReader
from h5feed_server.names import Names
from h5feed_server.store import hdf5
from h5feed_server.store.files import OpenFiles
from h5feed_server.store.finding import version_of
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.local import handle_allowance
from h5feed_server.store.versions import FileVersion

_HEADER = 4096
"""The bytes of an object's header that may come before its compact data."""
_int64 = struct.Struct("=q").pack


class ScanRequest(NamedTuple):
    """Consecutive items of one file, and the arrays to describe in each."""

    file: FileVersion
    items: Names
    paths: Sequence[ArrayPath]


def scan(requests: Sequence[ScanRequest], index_chunks: bool) -> list[list[ScanResult]]:
    """For each request, a result for each path. Without `index_chunks` nothing can be read."""
    scanners: dict[ArrayPath, _Scanner] = {}
    results = []
    for version, items, paths in requests:
        here = [scanners.get(path) or _Scanner(path, index_chunks) for path in paths]
        scanners |= zip(paths, here, strict=True)
        with hdf5.open_file(version, many_objects=len(items) > 1) as file:
            opened = _ScannedFile(version, file.id.fileno)
            # Each path notes by itself whether it leads out of the file.
            watched = [(scanner, QueriedFile(file)) for scanner in here]
            for item in items:
                objects: dict[str, Handle] = {}  # An array and its attribute are opened once.
                for scanner, queried in watched:
                    path = hdf5_path(item, scanner.wanted.path)
                    if scanner.wanted.optional and not queried.exists(path, scanner.wanted.attr):
                        scanner.add_absent()
                        continue
                    if path not in objects:
                        objects[path] = open_object(file, path)
                    if scanner.wanted.attr:  # For an array, the scanner notes the very file.
                        queried.noted(objects[path])
                    scanner.describe(opened, path, objects[path])
        results.append([scanner.take_result(queried.linked) for scanner, queried in watched])
    return results


class _ScannedFile(NamedTuple):
    """An open file, with the number by which HDF5 tells it from those that it links to."""

    version: FileVersion
    number: object


class _Scanner:
    """Describes the arrays at one path, one after another, into a table."""

    def __init__(self, wanted: ArrayPath, index_chunks: bool) -> None:
        self.wanted = wanted
        self._table, self._links, self._count = ArrayTable(), Links(), 0
        self._index_chunks = index_chunks
        self._attributes = AttributeReader(wanted.attr or "", wanted.cast)
        self._previous: tuple[Handle, Handle, Encoding] | None = None
        self._files = OpenFiles(most=1)
        self._versions: dict[str, FileVersion] = {}
        self._trusted: set[FileVersion] = set()
        """The files in which a chunk table has proved right."""

    def take_result(self, linked: bool = False) -> ScanResult:
        table, links = self._table, self._links
        self._table, self._links, self._count = ArrayTable(), Links(), 0
        return ScanResult(table, links if linked or links.holders or links.others else None)

    def describe(self, file: _ScannedFile, path: str, found: Handle) -> None:
        try:
            if self.wanted.attr:
                self._attribute(found)
            else:
                if not self._table.encodings:
                    h5py.h5a.iterate(found, self._table.marks.append, order=h5py.h5.ITER_NATIVE)
                self._array(file, path, found)
        except (Unservable, *hdf5.FAULTS) as error:
            raise error_at(place(file.version.name, path, self.wanted.attr), error) from None

    def add_absent(self) -> None:
        self._table.ranks += _int64(ABSENT)
        self._table.encoding += _int64(0)
        self._table.address += _int64(0)
        self._count += 1

    def _add(self, encoding: Encoding, shape: Sequence[int], chunk: Sequence[int], at: int) -> None:
        table, packed = self._table, pack_encoding(encoding)
        if packed not in table.encodings:
            table.encodings.append(packed)
        table.ranks += _int64(len(shape))
        table.shapes += b"".join(map(_int64, shape))
        table.chunks += b"".join(map(_int64, chunk))
        table.encoding += _int64(table.encodings.index(packed))
        table.address += _int64(at)
        self._count += 1

    def _attribute(self, owner: Handle) -> None:
        table = self._table
        encoding, shape, value = self._attributes.read(owner)
        self._add(encoding, shape, shape, len(table.values))
        if isinstance(value, bytes):
            table.values += value
            return
        for text in value:
            table.values += _int64(len(table.text_lengths) // HANDLE.itemsize)
            table.texts += text
            table.text_lengths += _int64(len(text))

    def _array(self, file: _ScannedFile, path: str, array: Handle, as_row: bool = False) -> None:
        """`as_row` describes the array with a further first axis, of length 1."""
        if not isinstance(array, h5py.h5d.DatasetID):
            if isinstance(array, h5py.h5t.TypeID):
                raise Unservable("is a named type and holds no data; leave it out")
            raise Unservable(f"is a group; name an array in it: {listing(children(array))}")
        space = array.get_space()
        shape = chunk = space.shape
        if shape is None:
            raise Unservable("holds no data at all; leave it out")
        holder = file.version
        if array.fileno != file.number:
            _refuse_links_from_url(file.version)
            holder = self._links.holders[self._count] = self._version(hdf5.file_of(array))
        stored, previous = array.get_type(), self._previous
        alike = previous is not None and previous[0].equal(stored)
        # Only a contiguous array within the file has an offset, so one of the same type as the
        # last needs no look at its properties, which would take as long as all else here.
        offset = array.get_offset()
        if previous and alike and previous[2].route is Route.CONTIGUOUS and _is_offset(offset):
            creation, encoding = None, previous[2]
        else:
            creation = array.get_create_plist()
            if previous and alike and previous[1].equal(creation):
                encoding = previous[2]
            else:
                encoding = encoding_of(array, creation)
                self._previous = stored.copy(), creation, encoding
        chunked = creation is not None and creation.get_layout() == h5py.h5d.CHUNKED
        if creation is not None and chunked:
            chunk = creation.get_chunk()
        address: int | None = 0
        if not (size := math.prod(shape) * encoding.dtype.itemsize):
            pass
        elif encoding.route is Route.CONTIGUOUS:
            # An array that was never written can report an offset all the same.
            address = offset if array.get_storage_size() == size else None
            if address is not None and address + size > holder.size:
                raise ValueError("it reaches past the end of the file")
        elif chunked and (encoding.route is not Route.LIBRARY or encoding.variable):
            indexable = chunks.can_index(array, space, chunk)
            address = self._add_chunks(array, encoding, chunk, holder) if indexable else None
            encoding = _with_table(encoding, address is not None)
        elif encoding.variable and _is_offset(offset) and array.get_storage_size() == 2 * size:
            # The references to the values count as the array's one chunk.
            address, encoding = len(self._table.chunk_offsets) // 8, _with_table(encoding, True)
            self._table.chunk_offsets += _int64(offset)
            self._table.chunk_sizes += bytes(4)
        elif not chunked:
            where = place(file.version.name, path)
            encoding, chunk = self._externals(array, encoding, holder, where)
            if creation is not None and (found := self._one_run(array, creation, holder, size)):
                encoding = msgspec.structs.replace(encoding, route=Route.CONTIGUOUS)
                address = found[1]
                if found[0] is not holder:
                    self._links.holders[self._count] = found[0]
        if address is None and not encoding.variable:
            route = Route.FILTERED if encoding.filters else Route.LIBRARY
            encoding = msgspec.structs.replace(encoding, route=route)
        if size and (missing := load_filters(encoding.filters)):
            _try_filters(array, missing, place(file.version.name, path))
        self._add(encoding, (1,) * as_row + shape, (1,) * as_row + chunk, address or 0)

    def _add_chunks(
        self, array: Handle, encoding: Encoding, chunk: tuple[int, ...], holder: FileVersion
    ) -> int | None:
        """Returns the array's first entry in the chunk tables, or None if HDF5 must read it."""
        first = len(self._table.chunk_offsets) // 8
        if not self._index_chunks:
            return first
        offsets, sizes = chunks.chunk_table(array, chunk, encoding, holder.size)
        if holder not in self._trusted and sizes.any():
            if not chunks.agrees_with_hdf5(array, holder, chunk, offsets, sizes):
                return None
            self._trusted.add(holder)
        self._table.chunk_offsets += offsets.tobytes()
        self._table.chunk_sizes += sizes.astype(np.uint32).tobytes()
        return first

    def _one_run(
        self, array: Handle, creation: Handle, holder: FileVersion, size: int
    ) -> tuple[FileVersion, int] | None:
        """The file and the offset of a compact or external array that can be read as it lies."""
        if array.dtype.hasobject or not is_exact(array):
            return None
        if creation.get_external_count() == 1:
            return self._links.others[self._count][0], creation.get_external(0)[1]
        if creation.get_layout() != h5py.h5d.COMPACT:
            return None
        # HDF5 gives no offset for data within an object's header. But any place that holds the
        # same bytes will do, since the file must not change.
        values = np.zeros(array.shape, array.dtype)
        array.read(h5py.h5s.ALL, h5py.h5s.ALL, values, array.get_type())
        start = h5py.h5o.get_info(array).addr
        header = self._files.get(holder).read(start, min(size + _HEADER, holder.size - start))
        found = header.find(values.tobytes())
        return (holder, start + found) if found >= 0 else None

    def _externals(
        self, array: Handle, encoding: Encoding, holder: FileVersion, where: str
    ) -> tuple[Encoding, tuple[int, ...]]:
        """Notes the files behind a virtual array or external storage. Gives a chunk for blocks."""
        creation = array.get_create_plist()
        if reads_other_files(creation):
            _refuse_links_from_url(holder)
        stack = StackBuilder(array, creation, encoding)
        inner, versions, paths = _Scanner(ArrayPath("."), self._index_chunks), [], []

        def describe_source(source: VirtualSource) -> None:
            if stack.add(source):
                versions.append(self._version(source.file))
                paths.append(source.path)
                file = _ScannedFile(versions[-1], source.array.fileno)
                inner._array(file, source.path, source.array, source.array.rank < array.rank)

        files, filters, chunk = externals_of(array, holder.name, where, describe_source)
        if mappings := stack.mappings():
            table = inner.take_result().table
            self._links.stacks[self._count] = StackScan(table, versions, paths, mappings)
        elif len(files) > handle_allowance():
            raise Unservable(
                f"reads {len(files)} other files, and HDF5 gives fill values for those that it "
                f"cannot keep open; set `ulimit -n {4 * len(files)}`, or name these files in files"
            )
        if files:
            self._links.others[self._count] = list(map(self._version, files))
        encoding = msgspec.structs.replace(encoding, filters=filters)
        if chunk is None or encoding.variable or not array.rank:
            return encoding, array.shape
        # Blocks in the shape of the sources' chunks keep those from being decoded for every row.
        chunk = ((1,) * array.rank + chunk)[-array.rank :]
        return msgspec.structs.replace(encoding, route=Route.FILTERED), chunk

    def _version(self, path: str) -> FileVersion:
        if path not in self._versions:
            self._versions[path] = version_of(path)
        return self._versions[path]


def _with_table(encoding: Encoding, indexed: bool) -> Encoding:
    return msgspec.structs.replace(encoding, indexed=indexed)


def _is_offset(offset: int | None) -> bool:
    """Behind a user block, HDF5 reports "no offset" as its last byte, which is at 2**n - 1."""
    return offset is not None and bool((offset + 1) & offset)


def _refuse_links_from_url(file: FileVersion) -> None:
    if file.url:
        raise Unservable(
            "keeps its data in other files, which cannot be followed from a URL; name those files "
            "in files, or download them all"
        )


def _try_filters(array: Handle, missing: list[int], where: str) -> None:
    """HDF5 misses a filter only when a chunk needs it, and an optional filter may be unused."""
    try:
        h5py.Dataset(array)[(0,) * array.rank]
    except OSError:
        raise DataError(
            f"{where} needs HDF5 filter {missing[0]}, which is not installed; put its plugin on "
            "HDF5_PLUGIN_PATH, or rewrite the file with another filter"
        ) from None
