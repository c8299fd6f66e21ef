"""Makes one client's batches. Without a transform, every value goes straight to the slot."""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.messages import FieldInfo, Read
from h5feed_server.blocks.reader import BlockReader
from h5feed_server.blocks.record_table import RecordPlaces, RecordsMade
from h5feed_server.catalog.model import ResolvedField
from h5feed_server.index.model import Route
from h5feed_server.ints import broadcast, picks
from h5feed_server.names import decode
from h5feed_server.pipeline.results import ResultWriter
from h5feed_server.pipeline.stages import SampleStages
from h5feed_server.pipeline.writer import ColumnWriter
from h5feed_server.plan.layout import BatchLayout, Shape
from h5feed_server.plan.outputs import computed_column
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec, GatherLayout, place_field
from h5feed_server.read.dataset import DatasetReader, FieldTarget
from h5feed_server.read.targets import Destination, bytes_of
from h5feed_server.workers.tasks import GatherTask

_VALUES_AT_ONCE = 2 << 20
"""The bytes of variable-length arrays that a worker holds on their way to the slot."""
_READ_AT_ONCE, _READ_FROM_SLOW = 3 << 20, 32 << 20
"""The bytes of samples that wait for a transform. The first fits memory that `malloc` keeps."""


class BatchMaker:
    """Belongs to one worker and one client."""

    def __init__(
        self,
        reader: DatasetReader,
        spec: BatchSpec,
        blocks: Mapping[int, BlockReader],
        stages: SampleStages | None = None,
    ) -> None:
        self.spec = spec
        self._reader, self._blocks, self._stages = reader, blocks, stages
        self._results = ResultWriter(spec.catalog, spec.infos) if stages else None
        self._stored_bytes = spec.sample_weight() if stages else 0
        self._catalog = spec.catalog
        self._values_at_once: dict[str, int] = {}
        """By variable-length field, the samples to read at a time."""

    def make(self, task: GatherTask, slot: Bytes) -> tuple[bytes, int]:
        """The batch's layout and size. Where that exceeds the slot, the batch is not there."""
        for source, blocks in self._blocks.items():
            blocks.absent, blocks.leased = task.absent.get(source), task.leased.get(source)
        samples = self.spec.samples(task.read)
        if self._stages:
            return self._make_transformed(self._stages, task, samples, slot)
        gathered = self.spec.gather_layout(len(samples), samples)
        self._gather(task, samples, gathered, slot)
        if self.spec.sized:
            return gathered.packed, gathered.layout.size
        writer = ColumnWriter(gathered.layout.copy(), slot)
        for field in self.spec.variable:
            if field.text:
                writer.text(field.name, self._values(field, samples), self._nest(field, samples))
            elif field.pad_value is not None:
                writer.padded(
                    field.name, self._values(field, samples), field.dtype, field.pad_value
                )
            else:
                arrays = itertools.chain.from_iterable(self._few_values(field, samples))
                writer.ragged(field.name, arrays, field.dtype, self._nest(field, samples))
        return writer.layout.packed(self.spec.column_names), writer.layout.size

    def probe(self) -> tuple[list[FieldInfo], dict[str, int]]:
        """Describes what the first sample turns into."""
        assert self._stages
        return self._stages.describe(self.spec.samples(Read(id=0, count=1)), self.probe_inputs)

    def probe_inputs(self, samples: Samples, images: bool) -> dict[str, Any]:
        return self._inputs(Read(id=0, count=1), samples, images)

    def take_records_made(self) -> RecordsMade | None:
        """What the last task has made, whether or not it then failed."""
        return self._stages.records.take_made() if self._stages and self._stages.records else None

    def _make_transformed(
        self, stages: SampleStages, task: GatherTask, samples: Samples, slot: Bytes
    ) -> tuple[bytes, int]:
        spec, own, results = self.spec, samples.cut(task.start, task.stop), self._results
        assert results
        layout = spec.result_layout(len(samples))
        if layout.size > len(slot):
            return b"", layout.size
        columns = {
            name: layout.array(name, slot)[task.start : task.stop] for name in layout.columns
        }
        origins = columns.get("_origin") if stages.records and spec.meta else None
        read, places = functools.partial(self._inputs, task.read), task.records or RecordPlaces()
        while True:
            had_torch = "torch" in sys.modules
            with results.filling({name: columns[name] for name in spec.results}) as others:
                stages.run(own, read, self._run_length(), places, origins, results.write)
            # A transform that imports torch only when it is called has drawn from it unseeded.
            if had_torch or "torch" not in sys.modules or not self._catalog.transform:
                break
        if stages.records:  # Records that were there have not been near their files.
            fields = [one for field in spec.fields for one in field.stored]
            guard = self._reader.guard
            files = set[int]().union(*(guard.files_of_field(one, own) for one in fields))
            guard.check(files, own, fields)
        for name in () if task.start else spec.meta:
            if name != "_origin" or origins is None:
                column = computed_column(self._catalog, name, samples, task.read.repeats)
                layout.array(name, slot)[...] = column
        writer = ColumnWriter(layout, slot)
        for info in spec.infos:
            if info.name in others:  # The shapes of a padded field come with that field.
                writer.result(info, others[info.name], results.pad_values.get(info.name))
        return layout.packed(spec.keys), layout.size

    def _run_length(self) -> int:
        """The samples to read at a time. Slow storage is asked for more of them at once."""
        each, reader = max(self._stored_bytes, 1), self._reader
        if self._stages and self._stages.records:
            return max(_READ_FROM_SLOW // max(each, self._stages.records.typical_size), 1)
        in_files = (reader.sources[n] for n in self.spec.sources if n not in self._blocks)
        warm = not reader.remote and all(source.ranges.warmth.warm for source in in_files)
        return max((_READ_AT_ONCE if warm else _READ_FROM_SLOW) // each, 1)

    def _inputs(self, read: Read, samples: Samples, images: bool) -> dict[str, Any]:
        """The samples as a transform gets them, in the worker's own memory."""
        gathered = self.spec.gather_layout(len(samples), samples)
        # Sparse rows and the gaps of compounds are not written.
        partial = any(field.sparse or field.dtype.names for field in self.spec.fixed)
        buffer = (np.zeros if partial else np.empty)(gathered.layout.size, np.uint8)
        self._gather(GatherTask(0, 0, read, 0, len(samples)), samples, gathered, buffer, images)
        batch: dict[str, Any] = {}
        for field in self.spec.fields:
            if field.image and not images:
                continue
            if not field.variable:
                arrays = batch[field.name] = gathered.layout.samples(field.name, buffer)
                if (edges := gathered.places[field.name].edges) is not None:
                    batch[field.name] = [arrays[a:b] for a, b in itertools.pairwise(edges)]
                continue
            found = self._values(field, samples)
            values = (
                map(decode, found) if field.text else (one.astype(field.dtype) for one in found)
            )
            nest = self._nest(field, samples) or [()] * len(samples)
            batch[field.name] = [_nested(values, shape) for shape in nest]
        return batch | {name: gathered.layout.array(name, buffer) for name in gathered.computed}

    def _gather(
        self,
        task: GatherTask,
        samples: Samples,
        gathered: GatherLayout,
        buffer: Bytes,
        images: bool = True,
    ) -> None:
        """Reads the task's part of the fields of fixed length."""
        layout, start, stop = gathered.layout, task.start, task.stop
        for name, value in self.spec.prefills.items():
            own = layout.samples(name, buffer)[start:stop]
            for array in [own] if isinstance(own, np.ndarray) else own:
                if value is None:
                    bytes_of(array)[...] = 0
                else:
                    array[...] = value
        targets = [
            FieldTarget(
                field,
                gathered.places[field.name].cut(start, stop),
                Destination(buffer, field.dtype, field.column),
            )
            for field in self.spec.fixed
            if images or not field.image
        ]
        self._reader.gather(samples.cut(start, stop), targets, self._blocks, task.portion)
        if not (start or task.portion.number):
            for name in gathered.computed:
                column = computed_column(self._catalog, name, samples, task.read.repeats)
                layout.array(name, buffer)[...] = column

    def _values(self, field: ResolvedField, samples: Samples) -> list[Any]:
        """All values of a variable-length field, sample after sample and in C order within each."""
        layout, values = BatchLayout(), list[Any]()
        place = place_field(layout, self._catalog, field, len(samples), samples)
        buffer = np.empty(layout.size, np.uint8)
        to = Destination(buffer, np.dtype(np.int64), field.column, values, field.dtype)
        self._reader.gather(samples, [FieldTarget(field, place, to)], {})
        handles = layout.samples(field.name, buffer)
        flat = (
            handles.ravel()
            if isinstance(handles, np.ndarray)
            else np.concatenate([one.ravel() for one in handles])
        )
        source = self._catalog.sources[field.source]
        if source.encodings[0].route is Route.ATTRIBUTE:
            return source.texts.encoded(flat)
        return list(map(values.__getitem__, flat.tolist()))

    def _few_values(self, field: ResolvedField, samples: Samples) -> Iterator[list[Any]]:
        """As `_values`, in lists that each take little memory."""
        start = 0
        while start < len(samples):
            stop = min(start + self._values_at_once.get(field.name, 4), len(samples))
            values = self._values(field, samples.cut(start, stop))
            each = sum(value.nbytes for value in values) // (stop - start) + 128
            self._values_at_once[field.name] = min(_VALUES_AT_ONCE // each + 1, 16 * len(samples))
            yield values
            start = stop

    def _nest(self, field: ResolvedField, samples: Samples) -> list[Shape] | None:
        """Where a sample has several variable-length values: the shape of each sample's lists."""
        if not field.shape:
            return None
        extents = (
            broadcast(extent, len(samples)).tolist() for extent in picks(field.shape, samples.item)
        )
        return list(zip(*extents, strict=True))


def _nested(values: Iterator[Any], shape: Shape) -> Any:
    return [_nested(values, shape[1:]) for _ in range(shape[0])] if shape else next(values)
