"""A dataset's batches through h5py alone, read as a careful user would read them.

The catalog only says which sample lies where. The values equal those that h5feed serves, so both
sides of a comparison do the same job.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.order import Order, Plan
from h5feed_protocol.permutation import Indices
from h5feed_server.bench.cutter import Cutter
from h5feed_server.catalog import hdf5
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.columns import pick, spread
from h5feed_server.plan.samples import Samples, locate
from h5feed_server.storage.warmth import Times
from h5feed_server.workers.transform import Transformer

_OPEN_ARRAYS = 256
_CHUNK_CACHE = 8 << 20
"""HDF5 2.0's default, and eight times the earlier one."""
_KEPT_WHOLE = 1 << 20
"""A static array up to this size is read only once."""


class PlainReader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._file = functools.lru_cache(_OPEN_ARRAYS)(hdf5.open_file)
        self._cutter = functools.lru_cache(_OPEN_ARRAYS)(self._open)
        self._transformer = Transformer(catalog, Times())

    def batch(self, indices: Indices, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """`indices` must rise, as h5py needs them to."""
        catalog = self._catalog
        samples = locate(catalog, indices, None, seed, epoch)
        batch = self._read(samples)
        if catalog.transform:
            batch = self._transformer.apply(batch, samples, self._transformed_fields, None)
        for field in catalog.fields:
            if field.pad_value is not None and field.name in batch:
                batch |= _padded(field.name, batch[field.name], field.pad_value)
        listed = {field.name for field in catalog.fields if field.ragged or field.variable}
        return {
            name: values if name in listed or isinstance(values[0], str) else np.asarray(values)
            for name, values in batch.items()
        }

    @functools.cached_property
    def _transformed_fields(self) -> list[FieldInfo]:
        first = locate(self._catalog, np.array([0]), None, 0, 0)
        return self._transformer.describe(self._read(first), first)

    def _read(self, samples: Samples) -> dict[str, Any]:
        catalog, count = self._catalog, len(samples)
        rows = spread(samples.row, count)
        origins = np.transpose(samples.origin).tolist() if samples.origin else [[]] * count
        batch: dict[str, Any] = {}
        for number, field in enumerate(catalog.fields):
            arrays = catalog.items.array_of(catalog.sources[field.source], samples.item)
            if len(catalog.items) == 1 and self._cutter(number, 0).takes_lists:
                batch[field.name] = self._cutter(number, 0).rows(rows)
                continue
            places = zip(spread(arrays, count).tolist(), rows.tolist(), origins, strict=True)
            batch[field.name] = [
                self._cutter(number, array).sample(row, origin) for array, row, origin in places
            ]
        if any(catalog.config.window_pad):
            window = rows[:, None] + np.arange(catalog.config.window or 1)
            lengths = spread(pick(catalog.rows, samples.item), count)
            batch[WINDOW_MASK] = (window >= 0) & (window < lengths[:, None])
        return batch

    def _open(self, number: int, array: int) -> Cutter:
        catalog = self._catalog
        field = catalog.fields[number]
        source = catalog.sources[field.source]
        file = self._file(catalog.items.files[pick(source.opened, array)])
        path = catalog.items.path_of(source, array)
        if source.attr:
            stored = np.asarray(file[path].attrs[source.attr], object if field.text else None)
            return Cutter(catalog.config, field, array, stored)
        filters = source.encodings[pick(source.encoding, array)].filters
        for one in filters:
            hdf5.has_filter(one)  # It loads the plugins.
        # Without a chunk cache HDF5 reads unfiltered chunks straight into place.
        handle = hdf5.open_array(file, path, _CHUNK_CACHE if filters else 0)
        stored = h5py.Dataset(handle, readonly=True)
        static = catalog.config.fields and catalog.config.fields[field.name].static
        if static and stored.nbytes <= _KEPT_WHOLE:
            stored = stored[...]
        return Cutter(catalog.config, field, array, stored)


def _padded(name: str, arrays: Sequence[Any], value: float) -> dict[str, Any]:
    shapes = np.array([array.shape for array in arrays], np.int64)
    padded = np.full((len(arrays), *shapes.max(axis=0)), value, arrays[0].dtype)
    for target, array in zip(padded, arrays, strict=True):
        target[(*map(slice, array.shape), ...)] = array
    return {name: padded, f"{name}_shape": shapes}


def batches(catalog: Catalog, size: int, seed: int, start: int, stop: int) -> Iterator[int]:
    """h5py's side of a race: these positions of a full shuffle, epoch after epoch."""
    reader, order = PlainReader(catalog), Order(Plan(catalog.samples), seed, shuffle=True)

    def sizes() -> Iterator[int]:
        # Batches grow from one sample, so that a rate is known even where a whole one takes ages.
        count = 1
        for epoch in itertools.count():
            position = start
            while position < stop:
                indices = order.samples(epoch, position, min(position + count, stop))
                reader.batch(np.sort(indices), seed, epoch)
                yield len(indices)
                position, count = position + len(indices), min(2 * count, size)

    return sizes()
