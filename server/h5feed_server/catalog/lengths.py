"""Serves the lengths of variable-length arrays in place of their values.

Such an array stores a reference for each value, which begins with its length. So its chunks can be
read as those of a compound, without touching the heap where the values lie.
"""

import numpy as np
from msgspec.structs import replace

from h5feed_server.catalog.model import Catalog
from h5feed_server.index.model import DEFLATE, HANDLE, IRREGULAR, REFERENCE, Encoding, Route


def as_lengths(catalog: Catalog) -> Catalog:
    """For a catalog of one field. It stays as it is where only HDF5 can find the references."""
    [field], source = catalog.fields, catalog.sources[0]
    if not field.variable or field.text or field.image or field.axes or len(source.shape) != 1:
        return catalog
    readable = all(
        encoding.indexed and encoding.dtype == HANDLE and encoding.filters in ((), (DEFLATE,))
        for encoding in source.encodings
    )
    if not readable or (source.chunk_offsets == IRREGULAR).any():
        return catalog
    encodings = tuple(
        Encoding(Route.INFLATED if filters else Route.CHUNKS, REFERENCE, filters, indexed=True)
        for filters in (encoding.filters for encoding in source.encodings)
    )
    lengths = replace(
        field, column="length", dtype=np.dtype(np.int64), variable=False, pad_value=None
    )
    return replace(catalog, fields=(lengths,), sources=(replace(source, encodings=encodings),))
