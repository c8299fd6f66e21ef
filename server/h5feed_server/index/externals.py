"""The other files that a virtual array or external storage reads.

HDF5 gives fill values for a virtual source that is missing, stray values for one that is too small
and zeros for external storage that is too short, all without an error. So they are looked for
here, and watched afterwards.
"""

import collections
import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import h5py

from h5feed_protocol.errors import DataError
from h5feed_protocol.text import printable
from h5feed_server.index.encodings import reads_other_files
from h5feed_server.index.model import Encoding, place
from h5feed_server.index.objects import lookup
from h5feed_server.store import hdf5
from h5feed_server.store.finding import absolute
from h5feed_server.store.hdf5 import Handle

_MAX_DEPTH = 8


class Externals(NamedTuple):
    """What an array reads beyond its own bytes."""

    files: list[str]
    filters: tuple[int, ...] = ()
    """Those of the virtual sources."""
    chunk: tuple[int, ...] | None = None
    """That of the first filtered source."""


class VirtualSource(NamedTuple):
    """One source of a virtual array, while its file is open."""

    file: str
    path: str
    array: Handle
    mappings: list[int]
    plain: bool
    """Whether it lies in that file itself, and is not one of a numbered series."""


def externals_of(
    array: Handle,
    holder: str,
    where: str,
    visit: Callable[[VirtualSource], None] = lambda _: None,
    depth: int = 0,
) -> Externals:
    """`visit` is shown each source of a virtual array."""
    creation = array.get_create_plist()
    if creation.get_layout() != h5py.h5d.VIRTUAL:
        return Externals(list(_raw_files(array, creation, holder, where)))
    if depth > _MAX_DEPTH:
        raise DataError(f"{where} is virtual more than {_MAX_DEPTH} levels deep; copy its data")
    files: list[str] = []
    filters: dict[int, None] = {}
    chunk = None
    for source in _sources(creation, holder, where):
        visit(source)
        file, plist = hdf5.file_of(source.array), source.array.get_create_plist()
        inner = externals_of(source.array, file, where, depth=depth + 1)
        files += [file, source.file, *inner.files]  # They differ behind an external link.
        filters |= dict.fromkeys(hdf5.filters_of(plist) + inner.filters)
        chunk = chunk or (plist.get_chunk() if plist.get_nfilters() else inner.chunk)
    return Externals(list(dict.fromkeys(files)), tuple(filters), chunk)


def _raw_files(array: Handle, creation: Handle, holder: str, where: str) -> Iterator[str]:
    if not creation.get_external_count():
        return
    left = array.get_space().get_simple_extent_npoints() * array.get_type().get_size()
    for index in range(creation.get_external_count()):
        name, offset, size = creation.get_external(index)
        path = _raw_file(os.fsdecode(name), holder, where)
        if left <= 0:
            return
        if not os.path.isfile(path) or os.path.getsize(path) < offset + min(size, left):
            raise DataError(
                f"{where} keeps its data in {printable(path)}, which is missing or too short; "
                "put it there, or name its folder in HDF5_EXTFILE_PREFIX"
            )
        left -= size
        yield path


def _raw_file(name: str, holder: str, where: str) -> str:
    """The file that HDF5 reads for a name of external storage, if the user has admitted it."""
    # A worker always has HDF5_EXTFILE_PREFIX, and keeps what the user had set in the other.
    prefix = os.environ.get("H5FEED_EXTFILE_PREFIX", os.environ.get("HDF5_EXTFILE_PREFIX"))
    folder = os.path.dirname(holder)
    admitted = [folder, os.path.dirname(os.path.realpath(holder))]
    path = os.path.join(folder, name)
    if prefix:
        if prefix.startswith(hdf5.BESIDE_THE_FILE):
            prefix = f"{folder}/{prefix.removeprefix(hdf5.BESIDE_THE_FILE)}"
        path, admitted = absolute(os.path.join(prefix, name)), [*admitted, prefix]
    elif os.path.isfile(name) and os.path.isfile(path) and not os.path.samefile(name, path):
        raise DataError(
            f"{where} keeps its data in {printable(name)}, and there is one beside it and another "
            "in the current folder, where h5py would look; choose by setting HDF5_EXTFILE_PREFIX "
            f"to '{hdf5.BESIDE_THE_FILE}' or to ."
        )
    if not any(_lies_openly_in(path, tree) for tree in admitted):
        raise DataError(
            f"{where} keeps its data in {printable(os.path.realpath(path))}, which is hidden or "
            "lies outside that file's folder, and may be anything of yours; if you trust the file, "
            "set HDF5_EXTFILE_PREFIX to a folder that holds its raw files"
        )
    return path


def _lies_openly_in(path: str, folder: str) -> bool:
    """A file that was saved to the home folder must not reach what lies in `.ssh` there."""
    steps = os.path.relpath(os.path.realpath(path), os.path.realpath(folder)).split(os.sep)
    return not any(step.startswith(".") for step in steps)


def _sources(creation: Handle, holder: str, where: str) -> Iterator[VirtualSource]:
    """Each source is open until the next is asked for."""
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
                    plain = bool(opened and not numbered and source.fileno == opened.id.fileno)
                    yield VirtualSource(absolute(file), path, source, indices, plain)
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
    exact, relative = ([name], os.path.basename(name)) if os.path.isabs(name) else ([], name)
    folders = [*filter(None, prefixes), folder, "", os.path.dirname(os.path.realpath(holder))]
    places = exact + [os.path.join(directory, relative) for directory in folders]
    return next(filter(os.path.isfile, places), None)


class StackBuilder:
    """Collects the mappings of one virtual array, for as long as each is of whole rows.

    HDF5 goes through all mappings for each read of a virtual array, and keeps every source open.
    The usual one only stacks whole rows, and its sources are read like any other arrays instead.
    """

    def __init__(self, array: Handle, creation: Handle, encoding: Encoding) -> None:
        self._array, self._creation = array, creation
        self._shape: tuple[int, ...] = array.shape
        self._possible = bool(self._shape) and not encoding.variable
        self._sources = 0
        self._rows: list[tuple[int, int, int, int]] = []
        """For each mapping: its first row, its source, its first row there, and its row count."""

    def add(self, source: VirtualSource) -> bool:
        """Returns whether the array may still be a stack. The source then has the next number."""
        plist, shape = source.array.get_create_plist(), source.array.shape
        as_row = shape == self._shape[1:]
        self._possible = (
            self._possible
            and source.plain
            and not reads_other_files(plist)
            and source.array.get_type().equal(self._array.get_type())
            and (as_row or (bool(shape) and shape[1:] == self._shape[1:]))
            and all(self._add_mapping(index, shape, as_row) for index in source.mappings)
        )
        self._sources += 1
        return self._possible

    def mappings(self) -> list[tuple[int, int, int]]:
        """In the form of `StackScan.mappings`, or none unless each row comes from one source."""
        reached = 0
        for first, _, _, count in sorted(self._rows):
            self._possible &= first == reached
            reached += count
        whole = self._possible and reached == self._shape[0]
        return [row[:3] for row in sorted(self._rows)] if whole else []

    def _add_mapping(self, index: int, shape: tuple[int, ...], as_row: bool) -> bool:
        given = _whole_rows(self._creation.get_virtual_vspace(index), self._shape)
        taken = _whole_rows(self._creation.get_virtual_srcspace(index), shape)
        if as_row:
            taken = range(1) if not shape or taken == range(shape[0]) else None
        if not given or not taken or len(given) != len(taken):
            return False
        self._rows.append((given.start, self._sources, taken.start, len(given)))
        return True


def _whole_rows(space: Handle, shape: tuple[int, ...]) -> range | None:
    """The rows that a selection consists of, if they are consecutive and whole."""
    if not shape:
        return None
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    if space.is_regular_hyperslab() and any(
        h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab()
    ):
        return None
    low, high = space.get_select_bounds()
    rows = range(low[0], high[0] + 1)
    full = len(low) == len(shape) and not any(low[1:])
    full = full and tuple(last + 1 for last in high[1:]) == shape[1:]
    return rows if full and space.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None
