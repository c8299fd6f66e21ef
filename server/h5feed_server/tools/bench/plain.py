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
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.ints import broadcast, pick
from h5feed_server.names import encode
from h5feed_server.pipeline.transform import Transformer
from h5feed_server.plan.samples import Samples, locate
from h5feed_server.store import hdf5
from h5feed_server.tools.bench.cutter import Cutter, cutter, is_uncut

_OPEN_ARRAYS = 256
_CHUNK_CACHE, _CHUNK_SLOTS = 8 << 20, 8191
"""HDF5 2.0's defaults, which are well above the earlier ones."""
_KEPT_WHOLE = 1 << 20
"""A static array up to this size is read only once."""
_LAYOUT_KEYS = {"ragged", "per_item", "rows", "name", "csv", "categorical", "unpack", "decode"}


def beyond_h5py(catalog: Catalog) -> str | None:
    """Names what the dataset uses that a few lines of h5py would not read, if there is any."""
    config, fields = catalog.config, catalog.config.fields or {}
    keys = ["segments"] * bool(config.segments) + ["item_axis"] * (config.item_axis is not None)
    keys += ["window_across"] * config.window_across
    keys += ["prepare"] * bool(config.prepare) + ["varying"] * bool(config.varying)
    keys += sorted({key for field in fields.values() for key in field.given & _LAYOUT_KEYS})
    keys = [f"the key {key}" for key in keys]
    for field in catalog.fields:
        keys += ["a sparse matrix"] * bool(field.sparse) + ["a list in column"] * bool(
            field.members
        )
        keys += ["opaque values of several sizes"] * catalog.sources[field.source].opaque
        # The codes of a single array are served as they are stored.
        several = catalog.sources[field.source].size > 1
        keys += ["a categorical"] * (field.categories is not None and several)
    return next(iter(keys), None)


class PlainReader:
    """Reads a dataset's batches with h5py alone. Each of h5py's reading processes has one."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._file = functools.lru_cache(_OPEN_ARRAYS)(hdf5.open_file)
        self._cutter = functools.lru_cache(_OPEN_ARRAYS)(self._new_cutter)
        self._transformer = Transformer(catalog) if catalog.transform else None

    def batch(self, indices: Indices, seed: int = 0, epoch: int = 0) -> dict[str, Any]:
        """Reads one batch. `indices` must rise, as h5py needs them to."""
        catalog = self._catalog
        samples = locate(catalog, indices, None, seed, epoch)
        batch = self._read(samples)
        if self._transformer:
            batch = self._transformer.apply(batch, samples, self._transformed_fields)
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
        assert self._transformer
        first = locate(self._catalog, np.array([0]), None, 0, 0)
        return self._transformer.describe(self._read(first), first)

    @functools.cached_property
    def _read_by_batch(self) -> dict[int, h5py.Dataset]:
        """The arrays for which one indexed read of a batch is quicker than a read a sample."""
        config = self._catalog.config
        if len(self._catalog.items) > 1 or config.window or config.crop:
            return {}
        arrays = {
            number: self._open(field, 0)
            for number, field in enumerate(self._catalog.fields)
            if field.row_axis == 0 and is_uncut(config, field)
        }
        return {
            number: array
            for number, array in arrays.items()
            if not array.chunks or _overflows_chunk_cache(array)
        }

    def _read(self, samples: Samples) -> dict[str, Any]:
        catalog, count = self._catalog, len(samples)
        rows = broadcast(samples.row, count)
        origins = np.transpose(samples.origin).tolist() if samples.origin else [[]] * count
        batch: dict[str, Any] = {}
        for number, field in enumerate(catalog.fields):
            if number in self._read_by_batch:
                batch[field.name] = np.asarray(self._read_by_batch[number][rows], field.dtype)
                continue
            places = zip(
                broadcast(samples.item, count).tolist(), rows.tolist(), origins, strict=True
            )
            batch[field.name] = [
                self._cutter(number, item)(row, origin) for item, row, origin in places
            ]
        if any(catalog.config.window_pad):
            window = rows[:, None] + np.arange(catalog.config.window or 1)
            lengths = broadcast(pick(catalog.rows, samples.item), count)
            batch[WINDOW_MASK] = (window >= 0) & (window < lengths[:, None])
        return batch

    def _new_cutter(self, number: int, item: int) -> Cutter:
        field = self._catalog.fields[number]
        return cutter(self._catalog.config, field, item, self._open(field, item))

    def _open(self, field: ResolvedField, item: int) -> Any:
        """h5py's array, or the values themselves where they are few and never change."""
        items, fields = self._catalog.items, self._catalog.config.fields
        source = self._catalog.sources[field.source]
        array = items.array_of(source, item)
        file = self._file(items.versions[pick(source.opened, array)])
        path = items.path_of(source, array)
        if source.attr:
            return np.asarray(file[path].attrs[source.attr], object if field.text else None)
        access = _access(source.encodings[pick(source.encoding, array)].filters)
        stored = h5py.Dataset(h5py.h5d.open(file.id, encode(path), access), readonly=True)
        static = fields and fields[field.name].static
        return stored[...] if static and stored.nbytes <= _KEPT_WHOLE else stored


def _overflows_chunk_cache(array: h5py.Dataset) -> bool:
    """Whether samples that share chunks would each decode them again, if read one by one."""
    rows = array.chunks[0]
    filtered = array.id.get_create_plist().get_nfilters()
    return bool(filtered and rows > 1 and rows * array.nbytes > _CHUNK_CACHE * len(array))


@functools.cache
def _access(filters: tuple[int, ...]) -> hdf5.Handle:
    for one in filters:
        hdf5.has_filter(one)  # Asking for a filter loads its plugin.
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    # Without a chunk cache HDF5 reads unfiltered chunks straight into place.
    access.set_chunk_cache(_CHUNK_SLOTS, _CHUNK_CACHE if filters else 0, 0.75)
    return access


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
                indices = order.samples(epoch, [(position, min(position + count, stop))])
                reader.batch(np.sort(indices), seed, epoch)
                yield len(indices)
                position, count = position + len(indices), min(2 * count, size)

    return sizes()
