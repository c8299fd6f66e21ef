"""A dataset's batches from a plain h5py loop, which reads `array[row]` or `array[()]`.

The catalog only says which sample lies where. The values equal those that h5feed serves, so both
sides of a comparison do the same job. A dataset that needs more than such a loop is not read here.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from h5feed_protocol.order import PlainOrder, Plan
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.index.encodings import load_filters
from h5feed_server.ints import broadcast, pick
from h5feed_server.names import decode, encode
from h5feed_server.pipeline.transform import transformed
from h5feed_server.pipeline.user_function import UserFunction
from h5feed_server.plan.samples import Samples, locate
from h5feed_server.store import hdf5

_OPEN_ARRAYS = 256
_CHUNK_CACHE, _CHUNK_SLOTS = 8 << 20, 8191
"""HDF5 2.0's defaults, which are well above the earlier ones."""
_PLAIN_KEYS = {"path", "attr", "files", "static", "dtype"}


def beyond_h5py(catalog: Catalog) -> str | None:
    """Names what the dataset uses that a plain loop would not read, if anything."""
    config = catalog.config
    used: dict[str, object] = {
        "segments": config.segments,
        "item_axis": config.item_axis is not None,
        "window_across": config.window_across,
        "window_pad": any(config.window_pad),
        "prepare": config.prepare,
        "varying": config.varying,
        "normalize": config.normalize,
        "batch_transform": config.batch_transform,
        "crop": config.crop,
    }
    keys = [key for key, value in used.items() if value]
    for table in (config.fields or {}).values():
        keys += sorted(table.given - _PLAIN_KEYS)
    if keys:
        return f"the key {keys[0]}"
    for field in catalog.fields:
        source = catalog.sources[field.source]
        if field.sparse:
            return "a sparse matrix"
        if source.opaque:
            return "opaque values of several sizes"
        # The codes of a single array are served as they are stored.
        if field.categories is not None and source.size > 1:
            return "a categorical"
    return None


class PlainReader:
    """Reads a dataset's batches with h5py alone. Each of h5py's reading processes has one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._file = functools.lru_cache(_OPEN_ARRAYS)(hdf5.open_file)
        self._array = functools.lru_cache(_OPEN_ARRAYS)(self._open)
        self._transform = catalog.transform and UserFunction(
            catalog.name, catalog.transform, "transform", None
        )

    def batch(self, indices: Indices, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """Reads one batch. `indices` must rise, as h5py needs them to."""
        catalog = self._catalog
        samples = locate(catalog, indices, None, seed, epoch)
        batch = {f.name: self._read(number, samples) for number, f in enumerate(catalog.fields)}
        if self._transform:
            inputs = (
                dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)
            )
            results = list(transformed(catalog, self._transform, samples, inputs))
            batch = {
                key: [result[key] for result in results] for key in results[0] if key[:1] != "_"
            }
        listed = {field.name for field in catalog.fields if field.ragged or field.variable}
        return {
            name: values if name in listed or isinstance(values[0], str) else np.asarray(values)
            for name, values in batch.items()
        }

    def _read(self, number: int, samples: Samples) -> Any:
        field, window = self._catalog.fields[number], self._catalog.config.window
        items = broadcast(samples.item, len(samples)).tolist()
        indexes = broadcast(samples.row, len(samples)).tolist()
        if field.row_axis is None:
            indexes = [()] * len(samples)
        elif window:
            indexes = [slice(row, row + window) for row in indexes]
        elif len(self._catalog.items) == 1 and not field.variable:
            array = self._array(number, 0)
            if not array.chunks or _overflows_chunk_cache(array):
                return np.asarray(array[indexes], field.dtype)  # One read for all is quicker.
        values = [self._array(number, item)[at] for item, at in zip(items, indexes, strict=True)]
        if field.variable:
            return [_variable(value, field) for value in values]
        return [np.asarray(value, field.dtype) for value in values]

    def _open(self, number: int, item: int) -> Any:
        items, field = self._catalog.items, self._catalog.fields[number]
        source = self._catalog.sources[field.source]
        array = items.array_of(source, item)
        file = self._file(items.versions[pick(source.opened, array)])
        path = items.path_of(source, int(array))
        if source.attr:
            return np.asarray(file[path].attrs[source.attr], object if field.text else None)
        access = _access(source.encodings[pick(source.encoding, array)].filters)
        return h5py.Dataset(h5py.h5d.open(file.id, encode(path), access), readonly=True)


def _variable(value: Any, field: ResolvedField) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [_variable(entry, field) for entry in value]
    if field.text:
        return decode(value) if isinstance(value, bytes) else str(value)
    return value.astype(field.dtype, copy=False)


def _overflows_chunk_cache(array: h5py.Dataset) -> bool:
    """Whether samples that share chunks would each decode them again, if read one by one."""
    rows = array.chunks[0]
    filtered = array.id.get_create_plist().get_nfilters()
    return bool(filtered and rows > 1 and rows * array.nbytes > _CHUNK_CACHE * len(array))


@functools.cache
def _access(filters: tuple[int, ...]) -> hdf5.Handle:
    load_filters(filters)
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    # Without a chunk cache HDF5 reads unfiltered chunks straight into place.
    access.set_chunk_cache(_CHUNK_SLOTS, _CHUNK_CACHE if filters else 0, 0.75)
    return access


def batches(catalog: Catalog, size: int, seed: int, start: int, stop: int) -> Iterator[int]:
    """h5py's side of a comparison: these positions of a full shuffle, epoch after epoch."""
    reader, order = PlainReader(catalog), PlainOrder(Plan(catalog.samples), seed, shuffle=True)

    def sizes() -> Iterator[int]:
        # Batches grow from one sample, so that a rate is known even where a whole one takes ages.
        count = 1
        for epoch in itertools.count():
            position = start
            while position < stop:
                indices = order.samples(epoch, np.arange(position, min(position + count, stop)))
                reader.batch(np.sort(indices), seed, epoch)
                yield len(indices)
                position, count = position + len(indices), min(2 * count, size)

    return sizes()
