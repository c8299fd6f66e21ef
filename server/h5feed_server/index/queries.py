"""Queries: questions about what groups and small arrays hold, as opposed to where arrays lie.

A query is a frozen value. It is answered in the workers, and its text is the key under which its
answer is saved with the file's index.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import h5py
import msgspec
import numpy as np

from h5feed_server.index.encodings import Unservable, error_at, load_filters, reads_other_files
from h5feed_server.index.externals import externals_of
from h5feed_server.index.model import hdf5_path, place
from h5feed_server.index.objects import lookup, nearest_above, open_object
from h5feed_server.names import Names, encode
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle
from h5feed_server.store.versions import FileVersion

Answer_co = TypeVar("Answer_co", covariant=True)


class QueriedFile:
    """An open file, which notes the object that is being read and whether any lay elsewhere."""

    def __init__(self, file: h5py.File) -> None:
        self.file, self.path, self.linked = file, "/", False
        self.number = file.id.fileno
        """By this, HDF5 tells the file from those that it links to."""
        self.known_paths: dict[Handle, str] = {}
        """Those of the objects that references have led to."""

    def noted(self, found: Handle) -> Handle:
        """Every object that an answer rests on passes through here."""
        self.linked |= found.fileno != self.number
        return found

    def open(self, path: str) -> Handle:
        self.path = path
        return self.noted(open_object(self.file, path))

    def lookup(self, path: str) -> Handle | None:
        if (found := lookup(self.file.id, path)) is not None:
            return self.noted(found)
        self._is_broken(path)  # That nothing is there may rest on another file too.
        return None

    def exists(self, path: str, attr: str | None = None) -> bool:
        """What is damaged, or lies behind a broken link, counts as there, so as to be reported."""
        if (found := lookup(self.file.id, path)) is None:
            return self._is_broken(path)
        self.noted(found)
        return not attr or bool(h5py.h5a.exists(found, encode(attr)))

    def _is_broken(self, path: str) -> bool:
        """Whether a path that cannot be opened ends at damage or at a link that leads nowhere."""
        above, _, name = nearest_above(self.file, path)
        try:
            is_group = above is not None and isinstance(self.noted(above), h5py.h5g.GroupID)
            broken = above is None or (is_group and bool(above.links.exists(encode(name))))
        except hdf5.FAULTS:
            broken = True
        self.linked |= broken
        return broken

    def array(self, path: str) -> h5py.Dataset:
        """Where h5py could not convert its type, this is the array's values."""
        found = self.open(path)
        if not isinstance(found, h5py.h5d.DatasetID):
            raise Unservable("is not an array; name one")
        creation = found.get_create_plist()
        load_filters(hdf5.filters_of(creation))
        if reads_other_files(creation):
            self.linked = True
            externals_of(found, hdf5.file_of(found), place(self.file.filename, path))  # It checks.
            found.close()  # HDF5 takes the folder of external storage from the first opening.
            found = hdf5.open_array(self.file, path, 0)
        if found.shape is not None and hdf5.has_byte_flags(found):
            values = np.zeros(found.shape, found.dtype)
            found.read(h5py.h5s.ALL, h5py.h5s.ALL, values, found.get_type())
            return values
        return h5py.Dataset(found, readonly=True)

    def paths(self, items: Names, path: str) -> Iterator[str]:
        return (hdf5_path(item, path) for item in items)


class Query(Protocol[Answer_co]):
    """A question about the object at one path in each of some items."""

    @property
    def path(self) -> str: ...

    @property
    def answer_type(self) -> type[Answer_co]: ...

    def answer(self, file: QueriedFile, items: Names) -> Answer_co: ...


class PresenceQuery(msgspec.Struct, frozen=True):
    """Asks whether each item has an object or an attribute. The answer has a byte for each."""

    path: str
    attr: str | None = None

    answer_type = bytes

    def answer(self, file: QueriedFile, items: Names) -> bytes:
        return bytes(file.exists(path, self.attr) for path in file.paths(items, self.path))


class PackedAnswer(NamedTuple):
    """An answer as it travels and is saved."""

    data: bytes
    linked: bool
    """Whether it depends on other files, so that it must not be saved."""


def answer_queries(
    asked: Sequence[tuple[FileVersion, Names, Query[object]]], listing: bool
) -> list[PackedAnswer]:
    """`listing` says that the queries go through the members of groups."""
    answers = []
    for version, group in itertools.groupby(asked, lambda question: question[0]):
        questions = list(group)
        with hdf5.open_file(version, many_objects=listing or len(questions[0][1]) > 1) as opened:
            for _, items, query in questions:
                file = QueriedFile(opened)
                try:
                    data = msgspec.msgpack.encode(query.answer(file, items))
                except (Unservable, *hdf5.FAULTS) as error:
                    raise error_at(place(version.name, file.path), error) from None
                answers.append(PackedAnswer(data, file.linked))
    return answers
