"""The first stage: reads the stored values of samples, as `select` and a crop of boxes cut them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import CSR_PARTS, Bytes, csr_rows
from h5feed_server.catalog.model import ResolvedField
from h5feed_server.index.model import Route
from h5feed_server.ints import broadcast, picks
from h5feed_server.names import decode
from h5feed_server.pipeline.normalizing import Normalizer
from h5feed_server.pipeline.stage import Sample, SlotPart, Stage, Written
from h5feed_server.pipeline.writer import ColumnWriter
from h5feed_server.plan.layout import BatchLayout, Shape
from h5feed_server.plan.outputs import computed_column
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec, GatherLayout, gathered_as, place_field
from h5feed_server.read.blocks import BlockReader
from h5feed_server.read.dataset import DatasetReader, FieldTarget
from h5feed_server.read.sparse import aligned_columns
from h5feed_server.read.targets import Destination

_WARM_AT_ONCE = 3 << 20
"""So many bytes of samples fit the memory that `malloc` keeps."""
_ASSUMED_VALUE_SIZE = 8 << 20
_STREAMED_FROM = 1 << 20
"""A smaller slot may well be in the processor's caches still, where a further stage wants it."""


class Select(Stage):
    """As the last stage it gathers each value straight into the slot, and sees no single sample."""

    name = "reading"

    def __init__(
        self,
        spec: BatchSpec,
        reader: DatasetReader,
        blocks: Mapping[int, BlockReader],
        scratch_size: int,
    ) -> None:
        super().__init__(spec)
        self.scratch_size = scratch_size
        """The bytes of samples to hold at a time, unless a single one is larger."""
        self.reader, self.blocks, self._catalog = reader, blocks, spec.catalog
        self._value_sizes: dict[str, int] = {}
        """By variable-length field, the bytes that a sample has lately had."""

    def obtain(self, samples: Samples, images: bool = True) -> None:
        for source, blocks in self.blocks.items():
            if images or not all(field.image for field in self.spec.readers[source]):
                blocks.entries.obtain(self.spec.blocks_of(samples, source), blocks)

    def write(self, part: SlotPart) -> Written:
        spec, gathered = self.spec, self.spec.gather_layout(part.batch)
        if gathered.layout.size > len(part.slot):
            return Written(b"", gathered.layout.size)
        streamed = gathered.layout.size >= _STREAMED_FROM and not (spec.whole or spec.is_summary)
        self._gather(part, gathered, spec.fixed, streamed)
        if not spec.unsized:
            return Written(gathered.packed, gathered.layout.size)
        samples = part.samples
        writer = ColumnWriter(gathered.layout.copy(), part.slot, len(samples), part.limit)
        for field in spec.unsized:
            if field.as_csr:
                writer.csr(field.name, self._csr_arrays(field, samples))
                continue
            runs = self._values(field, samples, writer)
            values: Iterator[Any] = itertools.chain.from_iterable(runs)
            dtype = spec.as_gathered(field).dtype
            if field.name in self.normalizers:
                typed = (np.asarray(array, field.dtype) for array in values)
                values = map(self.normalizers[field.name].applied, typed)
            if field.text:
                writer.text(field.name, runs, self._nest(field, samples))
            elif field.pad_value is not None:
                writer.padded(field.name, list(values), dtype, field.pad_value)
            else:
                writer.ragged(field.name, values, dtype, self._nest(field, samples))
            if writer.estimate:
                return Written(b"", writer.estimate)
        return Written(writer.layout.packed(spec.column_names), writer.layout.size)

    def each(self, samples: Samples, images: bool = True) -> Iterator[Sample]:
        """They lie in the worker's own memory, which is never rewritten."""
        fields = [field for field in self.spec.fields if images or not field.image]
        length = max(self._bytes_at_once() // max(self.spec.sample_weight, 1), 1)
        for start in range(0, len(samples), length):
            run = samples.cut(start, min(start + length, len(samples)))
            columns = self._columns(run, fields)
            rows = zip(*columns.values(), strict=True) if columns else [()] * len(run)
            yield from (dict(zip(columns, row, strict=True)) for row in rows)

    def _bytes_at_once(self) -> int:
        """Slow storage is asked for more at a time."""
        direct = (self.reader.sources[n] for n in self.spec.readers if n not in self.blocks)
        warm = all(source.ranges.warmth.warm and not self.reader.remote for source in direct)
        return min(_WARM_AT_ONCE, self.scratch_size) if warm else self.scratch_size

    def _columns(self, samples: Samples, fields: list[ResolvedField]) -> dict[str, Any]:
        """Under each key of a sample, something that gives the samples' values in turn."""
        gathered, count = self.spec.gather_layout(samples), len(samples)
        layout, buffer = gathered.layout, np.empty(gathered.layout.size, np.uint8)
        fixed = [field for field in fields if not field.is_unsized]
        self._gather(SlotPart(samples, 0, count, buffer, 0), gathered, fixed, streamed=False)
        columns: dict[str, Any] = {}
        for field in fields:
            if field.as_csr:
                unread = field.is_unsized
                arrays = (
                    self._csr_arrays(field, samples) if unread else layout.parts(field.name, buffer)
                )
                rows = zip(
                    *(csr_rows(arrays, at, at + 1, count) for at in range(count)), strict=True
                )
                columns |= zip((f"{field.name}_{part}" for part in CSR_PARTS), rows, strict=True)
            elif field.variable:
                columns[field.name] = self._nested_values(field, samples)
            else:
                values = columns[field.name] = layout.samples(field.name, buffer)
                if (edges := gathered.places[field.name].edges) is not None:
                    columns[field.name] = [values[a:b] for a, b in itertools.pairwise(edges)]
        return columns | {name: layout.array(name, buffer) for name in gathered.computed}

    def _gather(
        self, part: SlotPart, gathered: GatherLayout, fields: list[ResolvedField], streamed: bool
    ) -> None:
        layout, rows, samples = gathered.layout, part.places, part.samples
        for name, value in self.spec.prefills.items():
            column = layout.samples(name, part.slot)
            if isinstance(column, np.ndarray):
                column[rows] = value
            else:  # Only a transform gets the padded crops of samples that still differ in shape.
                for sample in column:
                    sample[...] = value
        targets, normalizers = [], {} if self.spec.by_sample else self.normalizers
        for field in fields:
            to = Destination(part.slot, field.dtype, field.column, streamed)
            if normalizer := normalizers.get(field.name):
                if not field.normalizes_in_gather:
                    if not part.portion.number:
                        self._normalize_apart(field, part, gathered, normalizer)
                    continue
                how = normalizer.of(tuple(map(int, field.shape)), field.dtype)
                to = to._replace(normalization=how)
            targets.append(FieldTarget(field, gathered.places[field.name].at(rows), to))
        if targets:
            self.reader.gather(samples, targets, self.blocks, part.portion)
        for name in () if part.portion.number else gathered.computed:
            column = computed_column(self._catalog, name, samples, part.own_repeats)
            layout.array(name, part.slot)[rows] = column

    def _normalize_apart(
        self, field: ResolvedField, part: SlotPart, gathered: GatherLayout, normalizer: Normalizer
    ) -> None:
        """For the fields that the gather cannot normalize on the way."""
        samples = part.samples
        column: Any = gathered.layout.samples(field.name, part.slot)
        places = np.arange(len(part.batch))[part.places]
        if (edges := gathered.places[field.name].edges) is not None:
            places = np.arange(edges[part.start], edges[part.stop])
        layout, buffer = self._read_apart(field, samples)
        values: Any = layout.samples(field.name, buffer)
        if field.pad_value is not None:
            shapes = computed_column(self._catalog, f"{field.name}_shape", samples, 0).tolist()
            for at, sample, shape in zip(places, values, shapes, strict=True):
                box = tuple(map(slice, shape))
                column[at][box] = normalizer.applied(sample[box])
        elif isinstance(column, np.ndarray) and part.rows is None:
            normalizer.write(values, column[part.places])
        else:
            for at, sample in zip(places, values, strict=True):
                normalizer.write(sample, column[at] if field.ragged else column[at : at + 1])

    def _read_apart(
        self, field: ResolvedField, samples: Samples, values: list[Any] | None = None
    ) -> tuple[BatchLayout, Bytes]:
        """Reads one field into a buffer of its own."""
        place = place_field(layout := BatchLayout(), self._catalog, field, samples)
        buffer = np.empty(layout.size, np.uint8)
        to = Destination(buffer, gathered_as(field), field.column, values=values, inner=field.dtype)
        self.reader.gather(samples, [FieldTarget(field, place, to)], self.blocks)
        return layout, buffer

    def _csr_arrays(self, field: ResolvedField, samples: Samples) -> list[NDArray[Any]]:
        layout, buffer = self._read_apart(field, samples)
        return aligned_columns(self._catalog, field, samples, layout.parts(field.name, buffer))

    def _values(
        self, field: ResolvedField, samples: Samples, writer: ColumnWriter | None = None
    ) -> Iterator[list[Any]]:
        """A variable-length field's values, sample after sample and in C order within each.

        They come in lists that each take little memory, until the writer gives up.
        """
        start = 0
        while start < len(samples):
            each = self._value_sizes.get(field.name, _ASSUMED_VALUE_SIZE)
            stop = min(start + self._bytes_at_once() // each + 1, len(samples))
            values = self._read_values(field, samples.cut(start, stop))
            size = sum(map(len, values)) * (1 if field.text else field.dtype.itemsize)
            # The guess falls only step by step, since the next values may be far larger.
            self._value_sizes[field.name] = max(size // (stop - start), each // 4) + 128
            yield writer.held(values, size) if writer else values
            del values
            if writer and writer.has_given_up(stop):
                return
            start = stop

    def _read_values(self, field: ResolvedField, samples: Samples) -> list[Any]:
        source, found = self._catalog.sources[field.source], list[Any]()
        layout, buffer = self._read_apart(field, samples, found)
        handles = layout.samples(field.name, buffer)
        if not isinstance(handles, np.ndarray):
            handles = np.concatenate([array.ravel() for array in handles])
        if source.encodings[0].route is Route.ATTRIBUTE:
            return source.texts.encoded(handles.ravel())
        return list(map(found.__getitem__, handles.ravel().tolist()))

    def _nested_values(self, field: ResolvedField, samples: Samples) -> Iterator[Any]:
        found = itertools.chain.from_iterable(self._values(field, samples))
        values = map(decode, found) if field.text else (row.astype(field.dtype) for row in found)
        return (
            _nested(values, shape) for shape in self._nest(field, samples) or [()] * len(samples)
        )

    def _nest(self, field: ResolvedField, samples: Samples) -> list[Shape] | None:
        """Where a sample has several variable-length values: the shape of each sample's lists."""
        if not field.shape:
            return None
        extents = picks(field.shape, samples.item)
        return list(zip(*(broadcast(n, len(samples)).tolist() for n in extents), strict=True))


def _nested(values: Iterator[Any], shape: Shape) -> Any:
    return [_nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)
