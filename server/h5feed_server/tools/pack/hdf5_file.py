"""An HDF5 file as the source. Only the layout of its arrays changes: paths, types and values stay.

Virtual arrays and external storage become ordinary arrays. Links stay links.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import h5py

import h5feed
from h5feed_protocol.errors import DataError
from h5feed_protocol.text import listing, printable
from h5feed_server.index.externals import externals_of
from h5feed_server.index.model import place
from h5feed_server.names import encode, long_series
from h5feed_server.store import hdf5
from h5feed_server.store.local import handle_allowance
from h5feed_server.tools.pack import attributes
from h5feed_server.tools.pack.objects import LinkKind, LinkTree, RowStorage, keeps_order
from h5feed_server.tools.pack.report import SourceSummary, row_cost
from h5feed_server.tools.pack.rows import PackRowReader
from h5feed_server.tools.pack.target import PackOutput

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
                    attributes.copy_attributes(tree, path, writer.file)
                copied = kind is LinkKind.ARRAY and path not in self.layouts
                if copied and attributes.has_references(tree.open(path).get_type()):
                    attributes.copy_references(tree, path, writer.file)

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
        missing = [number for number in filters if not hdf5.has_filter(number)]
        if array.shape and array.size and attributes.is_self_contained(array.id.get_type()):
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
                output.create_group(name, track_order=keeps_order(tree.open(path)))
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
