"""Numbers and names a dataset's records, so that every dataset and every server knows them again.

The records of one file's items form a segment. Its key covers whatever decides their values: the
versions of the files that they read, how the fields are cut from those, and `prepare`. It covers
nothing of the dataset's name, its other files, its crop, its `where` or its transform.

A record is one sample before it is cropped. But windows overlap, so where they are only decoded, a
record is one *frame*: the images of one row, and nothing else.
"""

import functools
import importlib.metadata
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.permutation import Hashes, Indices, hashed
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.ints import Ints, broadcast, collapse, distinct, pick
from h5feed_server.names import Names
from h5feed_server.plan.samples import Samples, within_items
from h5feed_server.plan.segments import FORMAT, Segments


class RecordKeys(msgspec.Struct, frozen=True):
    """The records of one dataset, numbered item by item."""

    first_of_item: Indices
    first_row: Ints
    """For each item, where the window of its first record begins."""
    stride: int
    frames: tuple[int, ...]
    """Where records are frames, the rows of a window that a sample has."""
    segments: Segments

    def numbers(self, catalog: Catalog, samples: Samples) -> Indices:
        """Each sample's record, or the records of its frames, one sample after another."""
        item, row, count = samples.item, samples.row, len(samples)
        if self.frames:
            rows = (broadcast(row, count)[:, None] + np.array(self.frames)).ravel()
            item, row = within_items(catalog, broadcast(item, count).repeat(len(self.frames)), rows)
        within = (row - pick(self.first_row, item)) // self.stride
        return broadcast(pick(self.first_of_item, item) + within, count)

    def in_edition(self, edition: str) -> Segments:
        return msgspec.structs.replace(self.segments, edition=edition)

    def samples_of(self, catalog: Catalog, numbers: Indices) -> Samples:
        """For each record, a sample that has it, where records are not frames."""
        item = self.first_of_item.searchsorted(numbers, "right") - 1
        row: Any = (numbers - self.first_of_item[item]) * self.stride + pick(self.first_row, item)
        return Samples(catalog.bounds[item], item, row, [], None)

    def seeds(self, numbers: Indices) -> Hashes:
        """What the draws of `prepare` follow from: a file's name, and a record's place in it."""
        segments = broadcast(self.segments.of(numbers), len(numbers))
        files = self.segments.names.encoded(segments)
        names = [zlib.crc32(os.path.basename(name)) for name in files]
        return hashed(numbers - self.segments.first[segments], hashed(np.array(names), 0))


def record_keys_of(catalog: Catalog) -> RecordKeys:
    config, items, count = catalog.config, catalog.items, len(catalog.items)
    frames = _frames_of(catalog)
    fields = [field for field in catalog.fields if field.image or not frames]
    first_row: Ints
    if frames:
        first_row, stride, counts, windows = 0, 1, catalog.rows, None
    else:
        first_row, stride = catalog.first_row, config.stride
        counts = np.maximum(-((first_row - catalog.rows - config.window_pad[1]) // stride), 0)
        windows = config.window, stride, config.window_pad, config.window_across
    first = np.concatenate([[0], np.cumsum(broadcast(collapse(counts), count))])
    files = broadcast(pick(items.file, items.match_of(np.arange(count))), count)
    # A record that may run into the next file makes all files one segment.
    joined = config.window_across and not frames
    edges = [0, *([] if joined else (np.flatnonzero(np.diff(files)) + 1).tolist()), count]
    common = digest([FORMAT, windows, *_common_parts(catalog, fields)])
    inputs = (
        digest([common, *_parts_of_items(catalog, fields, np.arange(start, stop))])
        for start, stop in itertools.pairwise(edges)
    )
    names = Names.of(map(items.file_name, edges[:-1]))
    return RecordKeys(
        first, first_row, stride, frames, Segments(Names.of(inputs), first[edges], names)
    )


def _frames_of(catalog: Catalog) -> tuple[int, ...]:
    """Empty unless every image field is the same rows of a window, with nothing to prepare."""
    window, found = catalog.config.window, set[tuple[int, ...]]()
    if catalog.prepare or not window:
        return ()
    for field in filter(lambda field: field.image, catalog.fields):
        bytes_on_an_axis = field.dtype.kind not in "SV" and not (field.variable or field.runs)
        if field.row_axis is None or field.axes[: -1 if bytes_on_an_axis else None][:1] != (
            field.row_axis,
        ):
            return ()
        cut = field.cuts[field.row_axis]
        rows = cut.entries or range(cut.start, cut.start + cut.count * cut.step, cut.step)
        found.add(tuple(row % window for row in rows))
    return found.pop() if len(found) == 1 else ()


def _common_parts(catalog: Catalog, fields: Sequence[ResolvedField]) -> Iterator[object]:
    config, prepare = catalog.config, catalog.prepare
    yield config.sample, config.item_axis
    yield bool(prepare), config.decodes and _decoder_versions()
    for field in fields:
        # These follow from all of the files, and not only from a segment's own.
        yield field.name, field.dtype, field.categories, field.unpacking and field.unpacking.single
        yield field.units, field.inner
        if table := (config.fields or {}).get(field.name):
            yield msgspec.structs.replace(
                table, files=None, crop_axes=None, crop_scale=None, pad_value=None
            )
            source = catalog.sources[field.source]
            # A CSV file, and bounds from other files, are known only by what was read from them.
            if table.csv or table.name:
                yield source.values, source.texts.edges, source.texts.data, source.address
            bounds = table.ragged.arrays if table.ragged else ()
            if field.runs and any(array.files or array.csv for array in bounds):
                yield field.runs.bounds


@functools.cache
def _decoder_versions() -> list[str]:
    names = "pillow", "simplejpeg"
    return [
        found.version for name in names for found in importlib.metadata.distributions(name=name)
    ]


def _parts_of_items(
    catalog: Catalog, fields: Sequence[ResolvedField], run: Indices
) -> Iterator[object]:
    """What decides the records of some consecutive items."""
    items = catalog.items
    matches = broadcast(items.match_of(run), len(run))
    paths = items.paths.cut(int(matches.min()), int(matches.max()) + 1)
    yield paths.edges, paths.data, matches - matches.min(), collapse(pick(catalog.rows, run))
    for field in fields:
        for stored in field.stored:
            yield [items.versions[file].key for file in _files_of(catalog, stored, run)]
        yield [collapse(pick(column, run)) for column in (*field.extents, *field.corner.values())]
        yield list(_arrangement(catalog, field, run))


def _arrangement(catalog: Catalog, field: ResolvedField, run: Indices) -> Iterator[object]:
    """How some items' values are moved so that they agree with those of the other files."""
    yield [collapse(pick(cut.start, run)) for cut in field.cuts]
    yield [(axis, own) for axis in field.flips if np.any(own := pick(field.flips[axis], run))]
    gaps = (field.gaps.absent, field.gaps.short) if field.gaps else (0, 0)
    yield [collapse(pick(column, run)) for column in gaps]
    if alignment := field.alignment:
        arrays = catalog.items.array_of(catalog.sources[field.source], run)
        used, places = np.unique(pick(alignment.table, arrays), return_inverse=True)
        yield alignment.columns[used], places


def _files_of(catalog: Catalog, field: ResolvedField, run: Indices) -> list[int]:
    source = catalog.sources[field.source]
    arrays = distinct(broadcast(catalog.items.array_of(source, run), len(run)))
    matches = catalog.items.match_of(run)
    columns = pick(catalog.items.file, matches), pick(source.opened, arrays)
    files = [file for column in columns for file in np.ravel(collapse(column)).tolist()]
    files += np.ravel(collapse(pick(source.holder, arrays))).tolist()
    if source.others:
        files += (file for array in arrays.tolist() for file in source.others.get(array, ()))
    return list(dict.fromkeys(files))
