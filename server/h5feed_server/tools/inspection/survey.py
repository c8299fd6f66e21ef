"""Reads a file's structure into a tree, opening a bounded number of its objects.

Whatever is wrong with one object becomes its `problem`, and the survey goes on.
"""

import contextlib
import dataclasses
import math
import os
import posixpath
from pathlib import Path
from typing import Any

import h5py
import msgspec

from h5feed_protocol.errors import Error
from h5feed_protocol.text import printable
from h5feed_protocol.urls import is_url, shown
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.model import DatasetConfig, DatasetDefinition, FieldConfig
from h5feed_server.formats.conventions import meaning_of, offers_unpacking, why_no_data
from h5feed_server.formats.model import Meaning
from h5feed_server.formats.node import Node
from h5feed_server.index.chunks import can_index, grid_of
from h5feed_server.index.encodings import Unservable, encoding_of, load_filters, reads_other_files
from h5feed_server.index.model import place
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import decode, encode, natural
from h5feed_server.store import hdf5
from h5feed_server.store.finding import version_of
from h5feed_server.store.hdf5 import Handle
from h5feed_server.tools.inspection.series import outline
from h5feed_server.tools.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    some_of,
)
from h5feed_server.tools.inspection.words import is_numbered, without_numbers

_MOST_OBJECTS, _MOST_DEPTH, _MOST_NAMES, _MOST_ATTRIBUTES = 4000, 16, 4096, 256
_WHOLE_UP_TO, _SAMPLE = 512, 24
_ENOUGH_ALIKE = 400
"""After this many objects below one group, the survey skips members that look the same."""

_STORAGE = {
    h5py.h5d.COMPACT: "compact",
    h5py.h5d.CONTIGUOUS: "contiguous",
    h5py.h5d.CHUNKED: "chunked",
    h5py.h5d.VIRTUAL: "virtual",
}
_FILTERS = {1: "gzip", 307: "bzip2", 32004: "lz4", 32008: "bitshuffle", 32015: "zstd"}
_MOST_REMOTE_CHUNKS = 1024
"""Counting more would take a request for every few dozen."""
_MOST_MEASURED = 1 << 16
"""Among more chunks, the smaller ones at the edges count as whole, which is far quicker."""


def survey(path: str) -> GroupNode:
    """Reads a file's tree. Raises ConfigError where the file cannot be opened."""
    with hdf5.open_file(version_of(path), many_objects=True) as file:
        root = _Survey(path, QueriedFile(file)).member(file.id, "/", ())
    if isinstance(root, GroupNode):
        return root
    return GroupNode(path="/", members=(), names=(), count=0, problem=root.problem)


class _Survey:
    """One walk through a file. It counts the objects that it opens, so as to stop in time."""

    def __init__(self, file: str, opened: QueriedFile) -> None:
        self._file, self._opened, self._objects = file, opened, 0

    def member(self, parent: Handle, path: str, above: tuple[Handle, ...]) -> TreeNode:
        self._objects += 1
        name = encode(posixpath.basename(path) or "/")
        facts: dict[str, Any] = {"path": path}
        try:
            kind = parent.links.get_info(name).type if above else h5py.h5l.TYPE_HARD
            if kind == h5py.h5l.TYPE_SOFT:
                facts |= {"link": decode(parent.links.get_val(name)), "alias": True}
            elif kind == h5py.h5l.TYPE_EXTERNAL:
                facts["link"] = ":".join(map(decode, parent.links.get_val(name)))
            elif kind != h5py.h5l.TYPE_HARD:
                return TreeNode(**facts, problem="is a user-defined link, which cannot be followed")
            found = h5py.h5o.open(parent, name)
            facts["attributes"] = _attribute_names(found)
            if isinstance(found, h5py.h5d.DatasetID):
                return self._with_meaning(self._array(found, facts))
            if not isinstance(found, h5py.h5g.GroupID):
                return TreeNode(**facts, problem="is a named type")
            if found in above:
                return TreeNode(**facts, problem="leads back to a group above it")
            if len(above) >= _MOST_DEPTH:
                return TreeNode(**facts, problem="lies too deep to be shown")
            return self._with_meaning(self._group(found, facts, (*above, found)))
        except hdf5.FAULTS as error:
            broken = "link" in facts and "attributes" not in facts
            reason = "is a broken link" if broken else f"cannot be read: {printable(error)}"
            return TreeNode(**facts, problem=reason)

    def _with_meaning(self, found: TreeNode) -> TreeNode:
        """Adds what the formats say. Of a plain array, that is what `unpack` would make of it."""
        node = Node(self._opened, found.path)
        no_data = why_no_data(node)
        try:
            meaning = meaning_of(node)
            if not meaning.format and offers_unpacking(node):
                meaning = msgspec.structs.replace(meaning_of(node, unpack=True), format="")
        except (Unservable, Error, *hdf5.FAULTS) as error:
            meaning = Meaning(problem=printable(error))
        problem = found.problem or (None if no_data else meaning.problem or None)
        return dataclasses.replace(found, meaning=meaning, no_data=no_data, problem=problem)

    def _group(self, group: Handle, facts: dict[str, Any], above: tuple[Handle, ...]) -> GroupNode:
        listed: list[bytes] = []

        def note(name: bytes) -> bool | None:
            listed.append(name)
            return len(listed) >= _MOST_NAMES or None

        # In any other order, HDF5 first sorts all of a large group's names.
        stopped, _ = group.links.iterate(note, order=h5py.h5.ITER_NATIVE)
        names = sorted(map(decode, listed), key=natural)
        chosen, began = _names_to_open(names), self._objects
        members: list[TreeNode] = []
        for name in chosen:
            if self._objects > _MOST_OBJECTS:
                break
            members.append(self.member(group, posixpath.join(facts["path"], name), above))
            plenty = self._objects - began > _ENOUGH_ALIKE and len(chosen) > 8 and len(members) > 2
            last = members[-3:]
            if plenty and isinstance(last[0], GroupNode) and len(set(map(outline, last))) == 1:
                break
        members.sort(key=lambda member: natural(member.name))
        count = group.get_num_objs() if stopped else len(names)
        return GroupNode(**facts, members=tuple(members), names=tuple(names), count=count)

    def _array(self, array: Handle, facts: dict[str, Any]) -> TreeNode:
        if array.shape is None:
            return TreeNode(**facts, problem="holds no data at all")
        creation = array.get_create_plist()
        storage = "external" if creation.get_external_count() else _STORAGE[creation.get_layout()]
        filters = [creation.get_filter(index) for index in range(creation.get_nfilters())]
        found = ArrayNode(
            **facts,
            shape=array.shape,
            dtype=array.dtype,
            storage=storage,
            chunks=creation.get_chunk() if storage == "chunked" else None,
            filters=tuple(
                _filter_name(number, values, name) for number, _, values, name in filters
            ),
            scales=_scales(array, facts["path"], facts["attributes"]),
            unwritten=unwritten_share(array, creation, is_url(self._file)),
        )
        try:
            encoding = encoding_of(array, creation)
            if reads_other_files(creation) or load_filters(encoding.filters):
                self._try_to_catalog(found.path)
        except (Unservable, Error) as error:
            problem = str(error).removeprefix(f"{place(shown(self._file), found.path)} ")
            return dataclasses.replace(found, problem=problem)
        return found

    def _try_to_catalog(self, path: str) -> None:
        config = DatasetConfig((self._file,), sample="item", fields={"data": FieldConfig(path)})
        describe_dataset(DatasetDefinition("", Path(), config))


def _names_to_open(names: list[str]) -> list[str]:
    """All names, or else the odd ones out and a sample of the others."""
    odd = [name for name in names if not is_numbered(name)]
    odd = odd if len(odd) <= min(_SAMPLE, len(names) // 4) else []
    patterns = {without_numbers(name) for name in names if name not in odd}
    if len(names) <= _WHOLE_UP_TO and (len(names) <= 2 * _SAMPLE or len(patterns) > 4):
        return names
    return odd + some_of([name for name in names if name not in odd], _SAMPLE)


def _attribute_names(found: Handle) -> tuple[str, ...]:
    names: list[str] = []

    def note(name: bytes) -> bool | None:
        names.append(decode(name))
        return len(names) >= _MOST_ATTRIBUTES or None

    h5py.h5a.iterate(found, note, order=h5py.h5.ITER_NATIVE)
    return tuple(sorted(names, key=natural))


def _filter_name(number: int, values: tuple[int, ...], stored: bytes) -> str:
    if number == h5py.h5z.FILTER_DEFLATE and values:
        return f"gzip {values[0]}"
    name = decode(stored)
    return _FILTERS.get(number) or (name if name.isidentifier() else f"filter {number}")


def _scales(array: Handle, path: str, attributes: tuple[str, ...]) -> tuple[str | None, ...]:
    if "REFERENCE_LIST" in attributes and array.rank == 1:
        return (path,)
    if "DIMENSION_LIST" not in attributes:
        return ()
    try:
        lists = h5py.Dataset(array).attrs["DIMENSION_LIST"]
        names = [h5py.h5r.get_name(refs[0], array) if len(refs) else None for refs in lists]
    except hdf5.FAULTS:
        return ()
    return tuple(name and decode(name) for name in names) if len(names) == array.rank else ()


def unwritten_share(array: Handle, creation: Handle, remote: bool) -> float | None:
    """The share of its elements that were never written, or None where they were not counted."""
    if not (total := math.prod(array.shape)) or creation.get_external_count():
        return 0.0
    match creation.get_layout():
        case h5py.h5d.CHUNKED:
            return _unwritten_of_chunks(array, creation.get_chunk(), remote)
        case h5py.h5d.CONTIGUOUS if not array.get_storage_size():
            return 1.0
        case h5py.h5d.CONTIGUOUS if not remote:
            return _unwritten_of_holes(array)
        case h5py.h5d.VIRTUAL:
            spaces = map(creation.get_virtual_vspace, range(creation.get_virtual_count()))
            try:
                return max(1 - sum(space.get_select_npoints() for space in spaces) / total, 0.0)
            except hdf5.FAULTS:  # An unlimited mapping has no count.
                return None
    return 0.0


def _unwritten_of_chunks(array: Handle, chunk: tuple[int, ...], remote: bool) -> float | None:
    shape: tuple[int, ...] = array.shape
    expected = math.prod(grid_of(shape, chunk))
    if remote and expected > _MOST_REMOTE_CHUNKS:
        return None
    stored: int = array.get_num_chunks()
    if stored >= min(expected, _MOST_MEASURED) or not can_index(array, array.get_space(), chunk):
        return max(1 - stored / expected, 0.0)
    written = 0

    def add(info: h5py.h5d.StoreInfo) -> None:
        nonlocal written
        sides = zip(chunk, shape, info.chunk_offset, strict=True)
        written += math.prod(min(unit, extent - start) for unit, extent, start in sides)

    array.chunk_iter(add)
    return 1 - written / math.prod(shape)


def _unwritten_of_holes(array: Handle) -> float:
    """HDF5 allots all the room at the first write, but a file system keeps only what is written."""
    size: int = array.get_storage_size()
    position, missing = array.get_offset(), 0
    end = position + size
    with open(hdf5.file_of(array), "rb", buffering=0) as file:
        while position < end and (hole := file.seek(position, os.SEEK_HOLE)) < end:
            position = end
            with contextlib.suppress(OSError):  # The hole may reach to the file's end.
                position = min(file.seek(hole, os.SEEK_DATA), end)
            missing += position - hole
    return missing / size
