"""A dataset's batches through h5py alone, read as a careful user would read them.

The catalog only says which sample lies where. The values equal those that h5feed serves, so both
sides of a comparison do the same job.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from h5feed_protocol.order import Order, Plan
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import broadcast, pick, picks
from h5feed_server.names import decode, encode
from h5feed_server.pipeline.transform import transformed
from h5feed_server.pipeline.user_function import UserFunction
from h5feed_server.plan.boxes import boxes_of
from h5feed_server.plan.samples import Samples, locate
from h5feed_server.store import hdf5

_OPEN_ARRAYS = 256
_CHUNK_CACHE, _CHUNK_SLOTS = 8 << 20, 8191
"""HDF5 2.0's defaults, which are well above the earlier ones."""
_PLAIN_KEYS = {"path", "attr", "files", "axis", "static", "select", "dtype", "crop_axes"}


def beyond_h5py(catalog: Catalog) -> str | None:
    """Names what the dataset uses that one index into each array would not read, if anything."""
    config, fields = catalog.config, catalog.config.fields or {}
    used: dict[str, object] = {
        "the key segments": config.segments,
        "the key item_axis": config.item_axis is not None,
        "the key window_across": config.window_across,
        "the key window_pad": any(config.window_pad),
        "the key prepare": config.prepare,
        "the key varying": config.varying,
    }
    used |= {
        f"the key {key}": True for f in fields.values() for key in sorted(f.given - _PLAIN_KEYS)
    }
    for field in catalog.fields:
        source, rank = catalog.sources[field.source], len(catalog.sources[field.source].shape)
        plain = all(cut.step > 0 and not cut.entries for cut in field.cuts)
        plain &= list(field.axes) == sorted(field.axes) and max(field.crop_axes, default=-1) < rank
        plain &= all(term == slice(None) for term in field.terms[rank:])
        for reason, applies in {
            "a sparse matrix": field.sparse,
            "opaque values of several sizes": source.opaque,
            # The codes of a single array are served as they are stored.
            "a categorical": field.categories is not None and source.size > 1,
            "a selection that is no plain slicing": not plain,
        }.items():
            used[reason] = used.get(reason) or applies
    return next((reason for reason, applies in used.items() if applies), None)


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
        catalog, field, count = self._catalog, self._catalog.fields[number], len(samples)
        boxes, rank = (
            boxes_of(catalog, field, samples, None),
            len(catalog.sources[field.source].shape),
        )
        if len(boxes) < count:
            return [
                np.empty(picks(field.shape, pick(samples.item, at)), field.dtype)
                for at in range(count)
            ]
        terms: list[list[Any]] = []
        for axis in range(rank):
            starts = broadcast(boxes.start[axis], count)
            stops, step = starts + boxes.count[axis] * boxes.step[axis], boxes.step[axis]
            cuts = map(slice, starts.tolist(), stops.tolist(), itertools.repeat(step))
            terms.append(list(cuts) if axis in field.axes else starts.tolist())
        # A user would leave out the last axes, where those are whole.
        while terms and (field.terms[axis := len(terms) - 1], False) == (
            slice(None),
            axis == field.row_axis or axis in field.crop_axes,
        ):
            terms.pop()
        items = broadcast(samples.item, count).tolist()
        if (
            len(terms) == 1
            and 0 not in field.axes
            and len(catalog.items) == 1
            and not field.variable
        ):
            array = self._array(number, 0)
            distinct = field.row_axis == 0 and (np.diff(terms[0]) > 0).all()
            if distinct and (not array.chunks or _overflows_chunk_cache(array)):
                return np.asarray(
                    array[terms[0]], field.dtype
                )  # One read for the batch is quicker.
        indexes = zip(*terms, strict=True) if terms else [()] * count
        values = [self._array(number, item)[at] for item, at in zip(items, indexes, strict=True)]
        if field.variable:
            return [_variable(value, field) for value in values]
        return [np.asarray(value, field.dtype) for value in values]

    def _open(self, number: int, item: int) -> Any:
        items, field = self._catalog.items, self._catalog.fields[number]
        source = self._catalog.sources[field.source]
        array = items.array_of(source, item)
        file = self._file(items.versions[pick(source.opened, array)])
        path = items.path_of(source, array)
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
    for one in filters:
        hdf5.has_filter(one)  # Asking for a filter loads its plugin.
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    # Without a chunk cache HDF5 reads unfiltered chunks straight into place.
    access.set_chunk_cache(_CHUNK_SLOTS, _CHUNK_CACHE if filters else 0, 0.75)
    return access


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
