"""Decides how an array is read. The direct routes are taken only where they are provably exact."""

from collections.abc import Iterable

import h5py
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError, DataError, Error
from h5feed_protocol.text import printable
from h5feed_server.index.model import (
    BLOSC,
    COMPRESSORS,
    FLETCHER32,
    HANDLE,
    SHUFFLE,
    Encoding,
    Route,
)
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle

_SNAPPY = 3
"""Among the compressors within Blosc, the one that imagecodecs lacks."""


class Unservable(Exception):
    """Why an array cannot be served, worded to follow its name."""


def error_at(where: str, cause: Exception) -> Error:
    """What the user is told of an `Unservable`, or of one of `hdf5.FAULTS`, at this place."""
    if isinstance(cause, Unservable):
        return ConfigError(f"{where} {cause}")
    return DataError(
        f"{where} cannot be read: {printable(cause)}; the file is damaged, so copy or write it "
        "again"
    )


def encoding_of(array: Handle, creation: Handle) -> Encoding:
    try:
        dtype = array.dtype
    except hdf5.FAULTS as error:
        raise Unservable(f"has a type that h5py cannot read ({error}); leave it out") from None
    filters = hdf5.filters_of(creation)
    if dtype.hasobject:
        return _variable(dtype, filters)
    exact = is_exact(array)
    layout = creation.get_layout()
    if layout == h5py.h5d.CHUNKED and filters:
        known = exact and _can_decode(creation, filters, dtype.itemsize)
        route = Route.INFLATED if known else Route.FILTERED
    elif exact and layout == h5py.h5d.CHUNKED:
        route = Route.CHUNKS
    elif exact and layout == h5py.h5d.CONTIGUOUS and not creation.get_external_count():
        route = Route.CONTIGUOUS
    else:
        route = Route.LIBRARY
    return Encoding(route, plain(dtype), filters)


def reads_other_files(creation: Handle) -> bool:
    """Whether an array is virtual, or has external storage."""
    return bool(creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count())


def load_filters(numbers: Iterable[int]) -> list[int]:
    """Loads the plugins of these filters, and gives those that are not installed."""
    return [number for number in numbers if not hdf5.has_filter(number)]


def is_exact(array: Handle) -> bool:
    """Whether HDF5 would convert nothing, as it does 12-bit integers and space-padded strings."""
    same = array.get_type().equal(h5py.h5t.py_create(array.dtype, logical=True))
    return bool(same) or hdf5.has_byte_flags(array)


def _can_decode(creation: Handle, filters: tuple[int, ...], itemsize: int) -> bool:
    """Whether these are shuffle, Fletcher-32 and at most one compressor that h5feed knows."""
    compressors = [number for number in filters if number not in (SHUFFLE, FLETCHER32)]
    settings = [(number, creation.get_filter(index)[2]) for index, number in enumerate(filters)]
    # Shuffle goes by a width that is stored with the filter, whatever the type's is.
    return (
        len(compressors) < 2
        and set(compressors).issubset(COMPRESSORS)
        and all(values == (itemsize,) for number, values in settings if number == SHUFFLE)
        and all(values[6:] != (_SNAPPY,) for number, values in settings if number == BLOSC)
    )


def _variable(dtype: DType, filters: tuple[int, ...]) -> Encoding:
    handle = np.dtype((HANDLE, dtype.shape))
    if h5py.check_string_dtype(dtype.base):
        return Encoding(Route.LIBRARY, handle, filters, text=True)
    inside = h5py.check_vlen_dtype(dtype.base)
    if inside is not None and not inside.hasobject and not inside.shape:
        return Encoding(Route.LIBRARY, handle, filters, vlen=plain(inside))
    if h5py.check_ref_dtype(dtype) is h5py.Reference:
        return Encoding(Route.LIBRARY, handle, filters, referred=())
    if h5py.check_ref_dtype(dtype.base):
        raise Unservable("holds references to regions, which cannot be served; leave it out")
    if dtype.base.names:
        raise Unservable(
            "is a compound with variable-length members or references, which cannot be served; "
            "store its members as arrays of their own"
        )
    raise Unservable("holds nested variable-length values, which cannot be served; leave it out")


def plain(dtype: DType) -> DType:
    """The same layout without h5py's annotations, and with nested array types as one."""
    if dtype.subdtype is not None:
        base = plain(dtype.base)
        return np.dtype((base.base, dtype.shape + base.shape))
    if dtype.names is None or dtype.fields is None:
        return np.dtype(dtype.str)
    return np.dtype(
        {
            "names": dtype.names,
            "formats": [plain(dtype.fields[name][0]) for name in dtype.names],
            "offsets": [dtype.fields[name][1] for name in dtype.names],
            "itemsize": dtype.itemsize,
        }
    )
