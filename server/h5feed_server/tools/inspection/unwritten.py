"""Finds how much of an array has no storage, so that reading it gives the fill value."""

import contextlib
import math
import os
from collections.abc import Mapping

import h5py

from h5feed_protocol.text import abridged
from h5feed_protocol.urls import shown
from h5feed_server.index.chunks import can_index
from h5feed_server.index.model import place
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.tools.inspection.tree import GroupNode, arrays_below

_MOST_REMOTE_CHUNKS = 1024
"""Counting more would take a request for every few dozen."""
_MOST_MEASURED = 1 << 16
"""Among more chunks, the smaller ones at the edges count as whole, which is far quicker."""


def unwritten_share(array: Handle, creation: Handle, remote: bool) -> float | None:
    """The share of its elements that were never written, or None where they were not counted."""
    if not (total := math.prod(array.shape)) or creation.get_external_count():
        return 0.0
    match creation.get_layout():
        case h5py.h5d.CHUNKED:
            return _of_chunks(array, creation.get_chunk(), remote)
        case h5py.h5d.CONTIGUOUS if not array.get_storage_size():
            return 1.0
        case h5py.h5d.CONTIGUOUS if not remote:
            return _of_holes(array)
        case h5py.h5d.VIRTUAL:
            spaces = map(creation.get_virtual_vspace, range(creation.get_virtual_count()))
            try:
                return max(1 - sum(space.get_select_npoints() for space in spaces) / total, 0.0)
            except hdf5.FAULTS:  # An unlimited mapping has no count.
                return None
    return 0.0


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{100 * share if share == 1 else min(100 * share, 99.9):.3g}%"


def unwritten_remarks(trees: Mapping[str, GroupNode]) -> list[str]:
    """Covers also the files and arrays that the report shows only as "more like it"."""
    found = [
        f"{percent(array.unwritten)} of {place(shown(file), array.path)}"
        for file, tree in trees.items()
        for array in arrays_below(tree)
        if array.unwritten and not array.is_bare_dimension
    ]
    named = abridged(found, 4)
    more = f" and parts of {len(found) - len(named)} more" if len(named) < len(found) else ""
    return [f"never written, and served as the fill value: {', '.join(named)}{more}"] * bool(found)


def _of_chunks(array: Handle, chunk: tuple[int, ...], remote: bool) -> float | None:
    shape: tuple[int, ...] = array.shape
    expected = math.prod(-(-extent // unit) for extent, unit in zip(shape, chunk, strict=True))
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


def _of_holes(array: Handle) -> float:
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
