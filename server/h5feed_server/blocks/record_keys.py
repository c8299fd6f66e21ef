"""Numbers and names a dataset's records, so that every dataset and every server knows them again.

The records of one file's items form a segment. Its key covers whatever decides their values: the
versions of the files that they read, how the fields are cut from those, and `prepare`. It covers
nothing of the dataset's name, its other files, its crop, its `where` or its transform.
"""

import itertools
from collections.abc import Iterator

import msgspec
import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.columns import Column, broadcast, collapse, distinct, pick
from h5feed_server.names import Names

FORMAT = 1
"""Raise it whenever a record's bytes, or their place in a cache file, change."""


class RecordKeys(msgspec.Struct, frozen=True):
    """The records of one dataset. Each row, window or item has one, which its crops share."""

    first_of_item: Indices
    first_row: Column
    """For each item, where the window of its first record begins."""
    stride: int
    first_of_segment: Indices
    """Each segment's first record, and then the number of records."""
    inputs: Names
    """For each segment, a digest of all that decides its records but the code of `prepare`."""
    names: Names
    """Each segment's file, as it may be shown. It is no part of the key."""

    def numbers(self, item: Column, row: Column, count: int) -> Indices:
        """The record of each of so many samples."""
        within = (row - pick(self.first_row, item)) // self.stride
        return broadcast(pick(self.first_of_item, item) + within, count)

    def segment_of(self, number: int) -> int:
        return int(self.first_of_segment.searchsorted(number, "right")) - 1

    def key(self, segment: int, code: str) -> str:
        """`code` is the digest of the modules of `prepare`, which only a worker can find."""
        return digest([self.inputs[segment], code])


def record_keys_of(catalog: Catalog) -> RecordKeys:
    config, items, count = catalog.config, catalog.items, len(catalog.items)
    reach = catalog.rows + config.window_pad[1] - catalog.first_row
    counts = broadcast(collapse(np.maximum(-(-reach // config.stride), 0)), count)
    first = np.concatenate([[0], np.cumsum(counts)])
    files = broadcast(pick(items.file, items.match_of(np.arange(count))), count)
    # A window that may run into the next file makes all files one segment.
    changes = [] if config.window_across else (np.flatnonzero(np.diff(files)) + 1).tolist()
    edges, common = [0, *changes, count], digest(_common_parts(catalog))
    inputs = (
        digest([common, *_own_parts(catalog, np.arange(start, stop))])
        for start, stop in itertools.pairwise(edges)
    )
    names = Names.of(map(items.file_name, edges[:-1]))
    return RecordKeys(
        first, catalog.first_row, config.stride, first[edges], Names.of(inputs), names
    )


def _common_parts(catalog: Catalog) -> Iterator[object]:
    config, prepare = catalog.config, catalog.prepare
    yield FORMAT, config.sample, config.item_axis, config.stride
    yield config.window, config.window_pad, config.window_across
    yield prepare and (prepare.target, prepare.arguments, prepare.pickled)
    for field in catalog.fields:
        yield field.name, field.dtype, field.categories
        if own := (config.fields or {}).get(field.name):
            yield msgspec.structs.replace(own, files=None, crop_axes=None, pad_value=None)
            source = catalog.sources[field.source]
            # A CSV file, and bounds from other files, are known only by what was read from them.
            if own.csv or own.name:
                yield source.values, source.texts.edges, source.texts.data, source.address
            if field.runs and own.ragged and any(one.files for one in own.ragged.arrays):
                yield field.runs.bounds


def _own_parts(catalog: Catalog, own: Indices) -> Iterator[object]:
    """What decides the records of some consecutive items."""
    items = catalog.items
    matches = broadcast(items.match_of(own), len(own))
    paths = items.paths.cut(int(matches.min()), int(matches.max()) + 1)
    yield paths.edges, paths.data, matches - matches.min()
    yield collapse(pick(catalog.rows, own)), collapse(pick(catalog.first_row, own))
    for field in catalog.fields:
        for stored in field.stored:
            yield [items.versions[file].key for file in _files_of(catalog, stored, own)]
        yield [collapse(pick(one, own)) for one in (*field.extents, *field.corner.values())]


def _files_of(catalog: Catalog, field: ResolvedField, own: Indices) -> list[int]:
    source = catalog.sources[field.source]
    arrays = distinct(broadcast(catalog.items.array_of(source, own), len(own)))
    matches = catalog.items.match_of(own)
    columns = pick(catalog.items.file, matches), pick(source.opened, arrays)
    files = [file for column in columns for file in np.ravel(collapse(column)).tolist()]
    files += np.ravel(collapse(pick(source.holder, arrays))).tolist()
    if source.others:
        files += (file for array in arrays.tolist() for file in source.others.get(array, ()))
    return list(dict.fromkeys(files))
