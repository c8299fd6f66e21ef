"""The other files that a virtual array or external storage reads.

HDF5 gives fill values for a virtual source that is missing, stray values for one that is too small
and zeros for external storage that is too short, all without an error. So they are looked for
here, and watched afterwards.
"""

import collections
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

import h5py

from h5feed_protocol.errors import DataError
from h5feed_protocol.text import printable
from h5feed_server.catalog import hdf5
from h5feed_server.catalog.files import absolute
from h5feed_server.catalog.hdf5 import Handle
from h5feed_server.catalog.items import lookup
from h5feed_server.catalog.model import place

_MAX_DEPTH = 8


class Externals(NamedTuple):
    files: list[str]
    filters: tuple[int, ...] = ()
    """Those of the virtual sources."""
    chunk: tuple[int, ...] | None = None
    """That of the first filtered source."""


def externals_of(array: Handle, holder: str, where: str, depth: int = 0) -> Externals:
    creation = array.get_create_plist()
    if creation.get_layout() != h5py.h5d.VIRTUAL:
        return Externals(list(_raw_files(array, creation, holder, where)))
    if depth > _MAX_DEPTH:
        raise DataError(f"{where} is virtual more than {_MAX_DEPTH} levels deep; copy its data")
    files: list[str] = []
    filters: dict[int, None] = {}
    chunk = None
    for named, source in _sources(creation, holder, where):
        file = hdf5.file_of(source)
        inner, own = externals_of(source, file, where, depth + 1), source.get_create_plist()
        files += [file, absolute(named), *inner.files]  # They differ behind an external link.
        filters |= dict.fromkeys(hdf5.filters_of(own) + inner.filters)
        chunk = chunk or (own.get_chunk() if own.get_nfilters() else inner.chunk)
    return Externals(list(dict.fromkeys(files)), tuple(filters), chunk)


def _raw_files(array: Handle, creation: Handle, holder: str, where: str) -> Iterator[str]:
    if not creation.get_external_count():
        return
    left = array.get_space().get_simple_extent_npoints() * array.get_type().get_size()
    for index in range(creation.get_external_count()):
        name, offset, size = creation.get_external(index)
        path = os.path.join(os.path.dirname(holder), os.fsdecode(name))
        if left <= 0:
            return
        if not os.path.isfile(path) or os.path.getsize(path) < offset + min(size, left):
            raise DataError(
                f"{where} keeps its data in {printable(path)}, which is missing or too short; "
                "put it there"
            )
        left -= size
        yield path


def _sources(creation: Handle, holder: str, where: str) -> Iterator[tuple[str, Handle]]:
    """Each source with the file that is named for it. It is open until the next is asked for."""
    mappings = collections.defaultdict(list)
    for index in range(creation.get_virtual_count()):
        key = creation.get_virtual_filename(index), creation.get_virtual_dsetname(index)
        mappings[key].append(index)
    for mapping, indices in mappings.items():
        numbered = any("%b" in part.replace("%%", "") for part in mapping)
        for number in itertools.count() if numbered else [0]:
            name, path = (_numbered(part, number) for part in mapping)
            file = _find(name, holder)
            with hdf5.open_file(file) if file else contextlib.nullcontext() as opened:
                source = lookup(opened.id, path) if opened else None
                if file and isinstance(source, h5py.h5d.DatasetID):
                    if not all(_covers(source, creation, index) for index in indices):
                        raise DataError(
                            f"{where} is virtual, and does not fit the {source.shape} that its "
                            f"source {place(name, path)} holds; write the virtual array again"
                        )
                    yield file, source
                elif number:  # A numbered series ends at its first gap.
                    break
                else:
                    raise DataError(
                        f"{where} is virtual, and its source {place(name, path)} is missing; "
                        "put it beside the virtual file"
                    )


def _covers(source: Handle, creation: Handle, index: int) -> bool:
    """Whether a source has all that a mapping takes. An unlimited one takes what it finds."""
    taken, given = creation.get_virtual_srcspace(index), creation.get_virtual_vspace(index)
    if given.get_select_type() == h5py.h5s.SEL_HYPERSLABS and given.is_regular_hyperslab():
        _, _, count, block = given.get_regular_hyperslab()
        if h5py.h5s.UNLIMITED in count + block:
            return True
    if taken.get_select_type() == h5py.h5s.SEL_ALL:
        return bool(given.get_select_npoints() == source.get_space().get_select_npoints())
    _, last = taken.get_select_bounds() or ((), ())
    return all(at < extent for at, extent in zip(last, source.shape or (), strict=False))


def _numbered(name: str, number: int) -> str:
    return "%".join(part.replace("%b", str(number)) for part in name.split("%%"))


def _find(name: str, holder: str) -> str | None:
    """The file that HDF5 takes for a source's name, by its own order of places."""
    if name == ".":
        return holder
    folder = os.path.dirname(holder)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(":")
    absolute, relative = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(holder))]
    places = absolute + [os.path.join(one, relative) for one in folders]
    return next(filter(os.path.isfile, places), None)
