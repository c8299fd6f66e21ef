"""An HDF5 file as the source. Only the layout of its arrays changes: paths, types and values stay.

Virtual arrays and external storage become ordinary arrays. Links stay links. Attributes keep their
exact types, and references point at the copies of their objects.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5r, h5t
from numpy.typing import NDArray

import h5feed
from h5feed_protocol.errors import ConfigError, DataError, Error
from h5feed_protocol.text import listing, printable, size
from h5feed_protocol.urls import shown
from h5feed_server.index.encodings import load_filters
from h5feed_server.index.externals import externals_of
from h5feed_server.index.model import place
from h5feed_server.names import encode, long_series
from h5feed_server.store import hdf5, remote
from h5feed_server.store.finding import find_files, version_of
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.local import handle_allowance
from h5feed_server.store.versions import FileVersion
from h5feed_server.tools.pack.objects import LinkKind, LinkTree, RowStorage, row_cost
from h5feed_server.tools.pack.rows import PackRowReader
from h5feed_server.tools.pack.target import PackOutput, SourceSummary

_STACK = (
    "The numbered arrays stay separate. If each is a sample, packing a config stacks them:\n"
    "save the one that `h5feed inspect` proposes, and run `h5feed pack feed.toml OUT.h5`."
)


def pack_hdf5(source: Path, target: PackOutput) -> SourceSummary:
    target.watch([source])
    with hdf5.open_file(str(source), many_objects=True) as file:
        with _reading(source, "/"):
            tree = LinkTree(file)
        job = _FileCopy(source, tree, target)
        with source.open("rb") as raw:
            user_block = raw.read(file.userblock_size)
        with (
            target.writer(user_block=user_block) as writer,
            PackRowReader(str(source.absolute()), target.memory) as reader,
        ):
            job.copy(writer, reader)
    foreign = [path for path, kind in tree.links if kind is LinkKind.FOREIGN]
    notes = [f"Left out user-defined links: {listing(foreign, 3)}"] if foreign else []
    return SourceSummary(
        row_cost(job.layouts.values()), notes, _STACK if long_series(tree.arrays) else ""
    )


def pack_url(url: str, target: PackOutput) -> SourceSummary:
    """Fetches the file from end to end, into a folder beside the output that is removed afterwards.

    Packing reads all of a file, in HDF5's order and in small pieces, and large ranges are quicker.
    """
    first, *others = find_files([url], Path())
    if others:
        raise ConfigError(f"{printable(shown(url))} matches several files; join them in a config")
    version, folder = version_of(first), target.path.resolve().parent
    _check_hdf5(version)
    if (free := target.free_if_short(version.size)) is not None:
        raise ConfigError(
            f"a copy of {printable(version.name)} needs {size(version.size)} beside the output, "
            f"but that disk has {size(free)} free; choose another, or pack through a config"
        )
    with tempfile.TemporaryDirectory(prefix=".h5feed-fetched-", dir=folder) as scratch:
        copy = Path(scratch, "source.h5")
        _fetch(version, copy, target)
        try:
            return pack_hdf5(copy, target)
        except Error as error:
            raise type(error)(str(error).replace(str(copy), printable(version.name))) from None


def _check_hdf5(version: FileVersion) -> None:
    """Refuses what cannot be packed before it is fetched."""
    try:
        hdf5.open_file(version).close()
    except ConfigError as error:
        if "not an HDF5 file" not in str(error):
            raise
        raise ConfigError(
            f"{printable(version.name)} is not an HDF5 file; download any other source first"
        ) from None


def _fetch(version: FileVersion, copy: Path, target: PackOutput) -> None:
    source = remote.open_version(version)
    with copy.open("wb") as file:
        for start in range(0, version.size, remote.AHEAD):
            source.prefetch([(start, start + 2 * remote.AHEAD)])
            file.write(source.read(start, min(remote.AHEAD, version.size - start)))
            target.fetching(file.tell(), version.size)


@contextlib.contextmanager
def _reading(source: Path, path: str) -> Iterator[None]:
    try:
        yield
    except hdf5.FAULTS as error:
        if getattr(error, "filename", None):  # Only the writer's errors name a file.
            raise
        raise DataError(
            f"cannot copy {place(str(source), path)}: {printable(error)}; if the file is not "
            "damaged, pack the arrays that you need through a config"
        ) from None


class _FileCopy:
    """The copying of one HDF5 file into the output.

    It surveys the whole source first, so that what cannot work fails before anything is written.
    """

    def __init__(self, source: Path, tree: LinkTree, target: PackOutput) -> None:
        self._source, self._tree, self._target = source, tree, target
        self.layouts: dict[str, RowStorage] = {}
        """The arrays that are rewritten. HDF5 copies the others as they are."""
        for path, kind in tree.links:
            with _reading(source, path):
                if kind is LinkKind.ARRAY:
                    self._survey(path)
                elif kind is LinkKind.EXTERNAL:
                    name, _ = tree.root.links.get_val(encode(path))
                    target.protect([source.parent / os.fsdecode(name)])
        target.expect(sum(layout.nbytes for layout in self.layouts.values()))

    def copy(self, writer: h5feed.Writer, reader: PackRowReader) -> None:
        tree = self._tree
        for path, kind in tree.links:
            with _reading(self._source, path):
                if path in self.layouts:
                    self._rewrite(path, writer, reader)
                else:
                    self._copy(path, kind, writer.file)
        for path, kind in [("/", LinkKind.GROUP), *tree.links]:
            with _reading(self._source, path):
                if kind in (LinkKind.GROUP, LinkKind.ARRAY, LinkKind.TYPE):
                    copy_attributes(tree, path, writer.file)
                copied = kind is LinkKind.ARRAY and path not in self.layouts
                if copied and has_references(tree.open(path).get_type()):
                    copy_references(tree, path, writer.file)

    def _survey(self, path: str) -> None:
        array, where = self._tree.array(path), place(str(self._source), path)
        externals = externals_of(array.id, str(self._source), where)
        self._target.watch(externals.files)
        if array.is_virtual and (count := len(externals.files)) > handle_allowance():
            raise DataError(
                f"{where} reads {count} other files, and HDF5 gives fill values for those that it "
                f"cannot keep open; set `ulimit -n {4 * count}`, or pack them through a config"
            )
        filters = hdf5.filters_of(array.id.get_create_plist()) + externals.filters
        missing = load_filters(filters)
        if array.shape and array.size and is_self_contained(array.id.get_type()):
            if missing:
                raise DataError(
                    f"{where} needs the HDF5 filter {missing[0]}, which is not installed; put its "
                    "plugin on HDF5_PLUGIN_PATH, or pack the other arrays through a config"
                )
            self.layouts[path] = RowStorage.of(array, externals.chunk)
        elif array.size and externals.files:
            # HDF5 would copy the pointer alone, and read fill values wherever that led nowhere.
            raise DataError(
                f"{where} keeps a scalar or variable-length values in other files, which pack "
                "cannot copy; pack the arrays that you need through a config"
            )

    def _rewrite(self, path: str, writer: h5feed.Writer, reader: PackRowReader) -> None:
        source = self._tree.array(path)
        with contextlib.closing(reader.batches(path, source, self.layouts[path])) as batches:
            writer.add_array(
                path.removeprefix("/"),
                self._target.tracked(batches),
                length=len(source),
                datatype=h5py.Datatype(source.id.get_type()),
            )

    def _copy(self, path: str, kind: LinkKind, output: h5py.File) -> None:
        tree, name = self._tree, encode(path)
        match kind:
            case LinkKind.GROUP:
                ordered = tree.open(path).get_create_plist().get_link_creation_order()
                output.create_group(name, track_order=bool(ordered))
            case LinkKind.ARRAY | LinkKind.TYPE:
                bare = h5py.h5p.create(h5py.h5p.OBJECT_COPY)
                bare.set_copy_object(h5py.h5o.COPY_WITHOUT_ATTR_FLAG)
                h5py.h5o.copy(tree.root, name, output.id, name, bare)
            case LinkKind.ALIAS:
                first = tree.path_of(tree.open(path))
                assert first is not None
                output.id.links.create_hard(name, output.id, encode(first))
            case LinkKind.SOFT:
                output.id.links.create_soft(name, tree.root.links.get_val(name))
            case LinkKind.EXTERNAL:
                file, inside = tree.root.links.get_val(name)
                output.id.links.create_external(name, self._from_output(file), inside)

    def _from_output(self, file: bytes) -> bytes:
        """A linked file's name, which HDF5 looks for beside the file that holds the link."""
        linked = self._source.parent / os.fsdecode(file)
        if os.path.isabs(file) or not linked.exists():
            return file
        return os.fsencode(os.path.relpath(linked.resolve(), self._target.path.resolve().parent))


def _type_parts(kind: Handle) -> Iterator[Handle]:
    yield kind
    if kind.get_class() == h5t.COMPOUND:
        for member in range(kind.get_nmembers()):
            yield from _type_parts(kind.get_member_type(member))
    elif kind.get_class() in (h5t.ARRAY, h5t.VLEN):
        yield from _type_parts(kind.get_super())


def has_references(kind: Handle) -> bool:
    return any(part.get_class() == h5t.REFERENCE for part in _type_parts(kind))


def is_self_contained(kind: Handle) -> bool:
    """Whether an element's bytes mean the same in any file."""
    return not any(
        part.get_class() in (h5t.VLEN, h5t.REFERENCE)
        or (part.get_class() == h5t.STRING and part.is_variable_str())
        for part in _type_parts(kind)
    )


def copy_attributes(tree: LinkTree, path: str, output: h5py.File) -> None:
    """Copy one object's attributes. Whatever they refer to must be in the output already."""
    source = tree.open(path)
    names: list[bytes] = []
    ordered = source.get_create_plist().get_attr_creation_order()
    order = h5py.h5.INDEX_CRT_ORDER if ordered else h5py.h5.INDEX_NAME
    h5a.iterate(source, names.append, index_type=order)
    for name in names:
        attribute = h5a.open(source, name)
        kind, owner = attribute.get_type().copy(), h5py.h5o.open(output.id, encode(path))
        copy = h5a.create(owner, name, kind, attribute.get_space())
        if attribute.shape is None or 0 in attribute.shape:
            continue
        if is_self_contained(kind):
            values, memory = np.empty(attribute.shape, f"V{kind.get_size()}"), kind
        else:
            values, memory = np.zeros(attribute.shape, kind.dtype), h5t.py_create(kind.dtype)
        attribute.read(values, memory)
        if has_references(kind):
            _repoint(values, tree, output)
        copy.write(values, memory)


def copy_references(tree: LinkTree, path: str, output: h5py.File) -> None:
    """Fill in an array of references, which HDF5's own copy leaves null."""
    source = tree.array(path)
    if source.size:
        values = np.zeros(source.shape, source.dtype)
        memory = h5t.py_create(source.dtype)
        source.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, memory)
        _repoint(values, tree, output)
        h5py.h5d.open(output.id, encode(path)).write(h5py.h5s.ALL, h5py.h5s.ALL, values, memory)


def _repoint(values: NDArray[Any], tree: LinkTree, output: h5py.File) -> None:
    for name in values.dtype.names or ():
        _repoint(values[name], tree, output)
    if values.dtype.kind != "O":
        return
    for index, value in np.ndenumerate(values):
        if isinstance(value, np.ndarray):
            _repoint(value, tree, output)
        elif isinstance(value, h5r.Reference) and value:
            values[index] = _counterpart(value, tree, output)


def _counterpart(reference: h5r.Reference, tree: LinkTree, output: h5py.File) -> h5r.Reference:
    try:
        path = tree.path_of(h5r.dereference(reference, tree.root))
    except (KeyError, ValueError):  # Its object was deleted.
        path = None
    if path is None:
        return type(reference)()
    if isinstance(reference, h5r.RegionReference):
        region = h5r.get_region(reference, tree.root)
        return h5r.create(output.id, encode(path), h5r.DATASET_REGION, region)
    return h5r.create(output.id, encode(path), h5r.OBJECT)
