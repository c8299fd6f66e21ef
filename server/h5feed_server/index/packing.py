"""Reads the attributes by which netCDF packs a variable."""

from typing import Any

import h5py
import msgspec
import numpy as np

from h5feed_server.index.encodings import Unservable
from h5feed_server.index.outlines import text_attribute
from h5feed_server.index.queries import QueriedFile
from h5feed_server.names import Names
from h5feed_server.store.hdf5 import Handle


class Packing(msgspec.Struct, frozen=True, array_like=True):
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

    answer_type = list[Packing]

    def answer(self, file: QueriedFile, items: Names) -> list[Packing]:
        return [_packing(file.open(path)) for path in file.paths(items, self.path)]


def _packing(array: Handle) -> Packing:
    attributes = h5py.HLObject(array).attrs

    def numbers(name: str) -> np.ndarray[Any, Any]:
        values = np.ravel(attributes.get(name, ()))
        if values.dtype.kind not in "biuf":
            raise Unservable(f"has a {name} that is no number; correct it, or remove unpack")
        return values

    scale, offset = numbers("scale_factor")[:1], numbers("add_offset")[:1]
    return Packing(
        unsigned=text_attribute(array, "_Unsigned").lower() == "true",
        single=all(one.dtype.str[1:] == "f4" for one in (scale, offset) if len(one)),
        scale=float(scale[0]) if len(scale) else 1.0,
        offset=float(offset[0]) if len(offset) else 0.0,
        missing=tuple(map(float, (*numbers("_FillValue"), *numbers("missing_value")))),
    )
