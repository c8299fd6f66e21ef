"""Recognises what AnnData, 10x Genomics, netCDF and `h5feed pack` mean by a group or an array."""

import enum
import glob
import hashlib
import posixpath
from typing import Any

import h5py
import msgspec
import numpy as np

from h5feed_server.index.encodings import Unservable
from h5feed_server.index.items import lookup, paths_matching
from h5feed_server.index.model import hdf5_path
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import Names, decode, encode
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle

NON_COORDINATE = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable whose own name a dimension has taken."""
CATEGORIES = "h5feed_categories"
"""The attribute that says what an array's codes stand for. No other program's has this name."""
_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"


class ObjectKind(enum.Enum):
    """What lies at a path. The values are as messages name them."""

    ABSENT = "missing"
    ARRAY = "a dense array"
    GROUP = "a plain group"
    CSR = "a CSR matrix"
    CSC = "a CSC matrix"
    TENX = "a 10x matrix"
    CATEGORICAL = "a categorical"
    CODES = "an array of category codes"
    DIMENSION = "a netCDF dimension without values"
    DISPLACED = "a netCDF dimension whose variable has another name"


class Outline(msgspec.Struct, frozen=True, array_like=True):
    """What one object is. All but the kind and the matches come only where details are asked."""

    kind: ObjectKind
    matches: list[tuple[bytes, ObjectKind]] = []
    """Where the path is a glob and no name, the objects that it matches."""
    shape: tuple[int, ...] = ()
    """A sparse matrix's rows and columns, with a row for each cell."""
    genes: str = ""
    """A digest of the names of a matrix's columns, where the file has them."""
    categories: list[Any] = []
    """Numbers, or text as bytes."""


class OutlineQuery(msgspec.Struct, frozen=True):
    """Asks what lies at a path."""

    path: str
    details: bool = False

    answer_type = list[Outline]

    def answer(self, file: QueriedFile, items: Names) -> list[Outline]:
        return [self._outline(file, item) for item in items]

    def _outline(self, file: QueriedFile, item: str) -> Outline:
        path = hdf5_path(item, self.path)
        if self.details:
            return _detailed(file, path)
        kind = _kind(file, path)
        if kind is not ObjectKind.ABSENT or not glob.has_magic(self.path):
            return Outline(kind)
        found = paths_matching(file.file, item, self.path)
        matches = [(encode(match), _kind(file, hdf5_path(item, match))) for match in found]
        return Outline(kind, matches)


def _kind(file: QueriedFile, path: str) -> ObjectKind:
    if lookup(file.file.id, path) is None:
        return ObjectKind.ABSENT
    found = file.open(path)
    if isinstance(found, h5py.h5d.DatasetID):
        if h5py.h5a.exists(found, encode(CATEGORIES)):
            return ObjectKind.CODES
        if not text_attribute(found, "NAME").startswith(_PLACEHOLDER):
            return ObjectKind.ARRAY
        displaced = lookup(file.file.id, displaced_path(path)) is not None
        return ObjectKind.DISPLACED if displaced else ObjectKind.DIMENSION

    def has(*names: str) -> bool:
        return all(lookup(found, name) is not None for name in names)

    if has("codes", "categories"):
        return ObjectKind.CATEGORICAL
    if has("data", "indices", "indptr"):
        form = text_attribute(found, "encoding-type") or text_attribute(found, "h5sparse_format")
        if form[:3] in ("csr", "csc"):
            return ObjectKind[form[:3].upper()]
        # Other writers store a shape in this way too, so only the barcodes tell what a column is.
        if has("shape", "barcodes"):
            return ObjectKind.TENX
    return ObjectKind.GROUP


def displaced_path(path: str) -> str:
    parent, name = posixpath.split(path)
    return posixpath.join(parent, NON_COORDINATE + name)


def _detailed(file: QueriedFile, path: str) -> Outline:
    found, kind = file.open(path), _kind(file, path)
    if kind is ObjectKind.CATEGORICAL:
        return Outline(kind, categories=_listed(file, f"{path}/categories"))
    if kind is ObjectKind.CODES:
        return Outline(kind, categories=_plain_values(h5py.HLObject(found).attrs[CATEGORIES]))
    if kind is ObjectKind.ARRAY:
        return Outline(kind, genes=_genes(file, _var_index(file, path)))
    if kind is ObjectKind.TENX:
        shape, names = file.array(f"{path}/shape")[...][::-1], ["features/id", "genes"]
        genes = _genes(file, [f"{path}/{name}" for name in names])
    elif kind is ObjectKind.CSR:
        attributes = h5py.HLObject(found).attrs
        shape = np.asarray(attributes.get("shape", attributes.get("h5sparse_shape", ())))
        genes = _genes(file, _var_index(file, path))
    else:
        return Outline(kind)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0:
        file.path = path
        raise Unservable("is a sparse matrix without a valid shape; write it again")
    return Outline(kind, shape=tuple(shape.tolist()), genes=genes)


def _var_index(file: QueriedFile, path: str) -> list[str]:
    """Where AnnData names the columns of `X` or of a layer."""
    parent, name = posixpath.split(path)
    if posixpath.basename(parent) == "layers":
        parent = posixpath.dirname(parent)
    elif name != "X":
        return []
    var = lookup(file.file.id, posixpath.join(parent, "var"))
    index = "" if var is None else text_attribute(var, "_index")
    return [posixpath.join(parent, "var", index)] if index else []


def _genes(file: QueriedFile, candidates: list[str]) -> str:
    for path in candidates:
        if lookup(file.file.id, path) is not None:
            return hashlib.sha256(ascii(_listed(file, path)).encode()).hexdigest()[:32]
    return ""


def _listed(file: QueriedFile, path: str) -> list[Any]:
    """An array's values. AnnData may store text as a group of values and a mask."""
    if _kind(file, path) is ObjectKind.CATEGORICAL:
        categories = _listed(file, f"{path}/categories")
        return [categories[code] for code in _listed(file, f"{path}/codes")]
    if isinstance(file.open(path), h5py.h5g.GroupID):
        path += "/values"
    return _plain_values(file.array(path)[...])


def _plain_values(stored: Any) -> list[Any]:
    listed = np.ravel(stored).tolist()
    values = [encode(value) if isinstance(value, str) else value for value in listed]
    if not all(isinstance(value, bytes | int | float) for value in values):
        raise Unservable("holds neither real numbers nor text; write it again")
    return values


def text_attribute(owner: Handle, name: str) -> str:
    """An attribute that holds text, or else nothing."""
    if not h5py.h5a.exists(owner, encode(name)):
        return ""
    try:
        value = h5py.HLObject(owner).attrs[name]
    except hdf5.FAULTS:  # An attribute of a type that h5py cannot read marks nothing.
        return ""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return decode(value) if isinstance(value, bytes) else value if isinstance(value, str) else ""


class NetcdfPacking(msgspec.Struct, frozen=True, array_like=True):
    """The attributes by which netCDF turns stored numbers into values."""

    unsigned: bool = False
    single: bool = True
    """Whether the scale and the offset are float32, in which netCDF then computes."""
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()


class PackingQuery(msgspec.Struct, frozen=True):
    """Asks how the arrays at a path are packed."""

    path: str

    answer_type = list[NetcdfPacking]

    def answer(self, file: QueriedFile, items: Names) -> list[NetcdfPacking]:
        return [_packing(file.open(path)) for path in file.paths(items, self.path)]


def _packing(array: Handle) -> NetcdfPacking:
    attributes = h5py.HLObject(array).attrs

    def numbers(name: str) -> np.ndarray[Any, Any]:
        values = np.ravel(attributes.get(name, ()))
        if values.dtype.kind not in "biuf":
            raise Unservable(f"has a {name} that is no number; correct it, or remove unpack")
        return values

    scale, offset = numbers("scale_factor")[:1], numbers("add_offset")[:1]
    return NetcdfPacking(
        unsigned=text_attribute(array, "_Unsigned").lower() == "true",
        single=all(factor.dtype.str[1:] == "f4" for factor in (scale, offset) if len(factor)),
        scale=float(scale[0]) if len(scale) else 1.0,
        offset=float(offset[0]) if len(offset) else 0.0,
        missing=tuple(map(float, (*numbers("_FillValue"), *numbers("missing_value")))),
    )
