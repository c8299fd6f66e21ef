"""The questions that a catalog puts to the formats. The workers answer, and indexes keep that."""

import hashlib
from typing import Any

import h5py
import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType
from h5feed_server.formats import references
from h5feed_server.formats.conventions import meaning_of, why_no_data
from h5feed_server.formats.model import Kind, Meaning, StoredLabel, TableColumn
from h5feed_server.formats.node import Node
from h5feed_server.index.encodings import Unservable, plain
from h5feed_server.index.items import paths_matching
from h5feed_server.index.model import hdf5_path
from h5feed_server.index.queries import QueriedFile
from h5feed_server.index.values import ValueQuery, numbered
from h5feed_server.names import Names, encode

_EXACT_IN_FLOAT64 = 2**53


class MeaningTable(msgspec.Struct, array_like=True):
    """What the objects at one path in consecutive items mean."""

    distinct: list[bytes]
    """Each is a packed `Meaning`."""
    numbers: bytes
    """For each item, its entry there, as int32."""


class MeaningQuery(msgspec.Struct, frozen=True):
    """Asks what lies at a path. Names of columns come only as a digest, unless they are wanted."""

    path: str
    unpack: bool | None = None
    with_names: bool = False

    answer_type = MeaningTable

    def answer(self, file: QueriedFile, items: Names) -> MeaningTable:
        found = (self._meaning(file, path) for path in file.paths(items, self.path))
        distinct, numbers = numbered(list(map(msgspec.msgpack.encode, found)))
        return MeaningTable(distinct, numbers.tobytes())

    def _meaning(self, file: QueriedFile, path: str) -> Meaning:
        found = _meaning(file, path, self.unpack)
        if (columns := found.columns) and not self.with_names:
            digest = hashlib.sha256(msgspec.msgpack.encode(columns)).hexdigest()
            return replace(found, columns=replace(columns, names=(), aliases=(), digest=digest))
        return found


class GlobQuery(msgspec.Struct, frozen=True):
    """Asks which objects a glob matches in one item, apart from those that hold no samples."""

    path: str

    answer_type = list[tuple[bytes, Kind]]

    def answer(self, file: QueriedFile, items: Names) -> list[tuple[bytes, Kind]]:
        matches = []
        for match in paths_matching(file, items[0], self.path):
            node = Node(file, hdf5_path(items[0], match))
            found = _meaning(file, node.path, None)
            is_group = found.kind in (Kind.GROUP, Kind.FRAME)
            if node and not ((is_group or found.problem) and why_no_data(node)):
                matches.append((encode(match), Kind.GROUP if is_group else found.kind))
        return matches


class MeantValueQuery(ValueQuery, frozen=True):
    """Asks for values in the shape and the type that they are meant to have, and with masks.

    Scales are left to the kernels, and a categorical gives its codes unless `decoded` is set.
    """

    unpack: bool | None = None
    decoded: bool = False
    """Whether codes become their labels."""

    def stored(self, file: QueriedFile, path: str) -> h5py.Dataset | NDArray[Any] | None:
        node, found = Node(file, path), _meaning(file, path, self.unpack)
        array = file.array(holder := (node / found.parts.get("values", ".")).path)
        mask = (node / found.parts["mask"]).read() if found.kind is Kind.NULLABLE else None
        file.path = path
        if found.characters:
            return np.array([b""], object) if found.empty else references.strings_of(array[...])
        if found.empty:
            return None
        if form := found.referents:
            if None in form.shape:
                raise Unservable("refers to arrays of several shapes, and not to single values")
            referred = references.referred_values(array.id, array[...], form)
            return np.array(referred, form.dtype or object).reshape(array.shape + form.shape)
        if mask is not None:
            return _masked(array[...], mask)
        if found.categories is not None and self.decoded:
            return _labelled(array[...], found.categories)
        if self.column and self.column not in (array.dtype.names or ()):
            dtype = with_columns(plain(array.dtype), found.table)
            return array[...].view(dtype) if self.column in (dtype.names or ()) else None
        if not (found.shape or (found.dtype and not self.column)):
            return super().stored(file, holder)
        values = np.asarray(array[...]).view(found.dtype or array.dtype)
        fills = (*(found.packing.missing if found.packing else ()), np.nan)
        whole = np.full(found.shape or values.shape, _fill(values.dtype, fills[0]), values.dtype)
        whole[tuple(map(slice, values.shape))] = values
        return whole


def with_columns(compound: DType, table: tuple[TableColumn, ...]) -> DType:
    """The same compound, with a further member over each column that lies within a block."""
    fields = {name: entry[:2] for name, entry in (compound.fields or {}).items()}
    for column in table:
        dtype, offset = fields[column.member]
        if column.index is not None:
            dtype, offset = dtype.base, offset + column.index * dtype.base.itemsize
        fields.setdefault(column.name, (dtype, offset))
    if not table:
        return compound
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": compound.itemsize}
    )


def _meaning(file: QueriedFile, path: str, unpack: bool | None) -> Meaning:
    try:
        found = meaning_of(Node(file, path), bool(unpack))
    finally:
        file.path = path  # A fault is told of the object that was asked about.
    return found.as_stored() if unpack is False else found


def _fill(dtype: DType, number: float) -> Any:
    return b"" if dtype.kind in "OS" else number if dtype.kind == "f" or number == number else 0


def _masked(values: NDArray[Any], mask: NDArray[Any]) -> NDArray[Any]:
    """Empty text or NaN where the mask is set. Without any such place, numbers keep their type."""
    if mask.shape != values.shape:
        raise Unservable(
            f"has values of the shape {values.shape} but a mask of {mask.shape}; write it again"
        )
    if not mask.any():
        return values
    if values.dtype.kind in "OS":
        return np.where(mask, np.array(b"", values.dtype), values)
    if values.dtype.kind in "iu" and (np.abs(values[mask == 0]) > _EXACT_IN_FLOAT64).any():
        raise Unservable(
            "has missing entries beside integers that no float can hold; name its values and its "
            "mask as two fields"
        )
    return np.where(mask, np.nan, values.astype(np.result_type(values, np.float32)))


def _labelled(codes: NDArray[Any], categories: tuple[StoredLabel, ...]) -> NDArray[Any]:
    if codes.dtype.kind not in "iu" or ((codes < -1) | (codes >= len(categories))).any():
        raise Unservable(f"has codes beyond its {len(categories)} categories; write it again")
    text = not categories or isinstance(categories[0], bytes)
    missing = [b"" if text else np.nan] * bool((codes < 0).any())
    labels: NDArray[Any] = np.array([*categories, *missing], object if text else None)[codes]
    return labels
