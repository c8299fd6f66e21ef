"""Estimates the size of variable-length values, which no shape tells, by reading some of them."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import pick, product
from h5feed_server.names import encode
from h5feed_server.store import hdf5

_DRAWS, _DRAWS_FROM_URLS = 256, 16
"""Behind a URL, each draw waits for two round trips."""
_ENOUGH_BYTES = 64 << 20
"""A field's draws end once they have read this much."""


def variable_bytes(catalog: Catalog) -> float:
    """The mean bytes of the text and variable-length arrays in one sample."""
    fields = [field for field in catalog.fields if field.variable]
    return sum(statistics.fmean(list(_sizes(catalog, field)) or [0]) for field in fields)


def _sizes(catalog: Catalog, field: ResolvedField) -> Iterator[int]:
    """For random samples, the size of one random element times the sample's number of elements."""
    rng, source = np.random.default_rng(0), catalog.sources[field.source]
    if len(source.texts) and not source.attr:  # These are names, or a column of a CSV file.
        yield len(source.texts.data) // len(source.texts)
        return
    # The draws are random, since evenly spread ones could fall in step with a pattern in the data.
    count = _DRAWS_FROM_URLS if any(file.url for file in catalog.items.versions) else _DRAWS
    items = catalog.bounds.searchsorted(rng.integers(catalog.samples, size=count), "right") - 1
    elements, read = product(field.shape), 0
    for item, draws in itertools.groupby(items.tolist()):
        array = catalog.items.array_of(source, item)
        # `inspect` does not look for damaged values, so one that it meets is passed over.
        with (
            contextlib.suppress(*hdf5.FAULTS),
            hdf5.open_file(catalog.items.versions[pick(source.opened, array)]) as file,
        ):
            found = file[encode(catalog.items.path_of(source, array))]
            stored = np.asarray(found.attrs[source.attr], object) if source.attr else found
            for _ in draws:
                size = _size_of_an_element(stored, rng)
                yield size * pick(elements, item)
                if (read := read + size) > _ENOUGH_BYTES:
                    return


def _size_of_an_element(
    stored: h5py.Dataset | np.ndarray[Any, Any], rng: np.random.Generator
) -> int:
    if not stored.size:
        return 0
    value = stored[tuple(int(rng.integers(extent)) for extent in stored.shape)]
    if isinstance(value, str):
        return len(encode(value))
    return len(value) if isinstance(value, bytes) else np.asarray(value).nbytes
