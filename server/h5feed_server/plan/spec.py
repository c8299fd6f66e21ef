"""What one client's batches consist of.

The dispatcher and the workers each derive a spec from the same `Start`, so a task needs to carry
only the request. Once a spec is made, nothing that it does for a request grows with the dataset.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.columns import ALIGNMENT
from h5feed_protocol.dtypes import DType
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.order import PlainOrder
from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.index.model import HANDLE
from h5feed_server.ints import broadcast, largest, picks, product
from h5feed_server.kernels import library
from h5feed_server.plan import outputs, results
from h5feed_server.plan.boxes import CsrPlace, Place, boxes_covering, boxes_of
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.layout import BatchLayout, Shape
from h5feed_server.plan.outputs import SampleForm
from h5feed_server.plan.runs import stored_runs
from h5feed_server.plan.samples import Samples, locate, row_runs
from h5feed_server.plan.summaries import SummaryStart

_PIECE_WEIGHT = 512
"""Planning one piece of a chunk takes about as much memory and time as copying so many bytes."""
_REMEMBERED_LAYOUTS = 16


class GatherLayout(NamedTuple):
    """The columns of a batch whose size is known before anything is read."""

    layout: BatchLayout
    places: dict[str, Place]
    """By field, where its samples go."""
    computed: list[str]
    packed: bytes
    """The layout as it is sent, where these are all of the batch's columns."""


class BatchSpec:
    """The fields, the order and the layout of one client's batches."""

    def __init__(
        self,
        plan: DatasetPlan,
        infos: list[FieldInfo],
        start: Start,
        sizes: dict[str, int] | None = None,
    ) -> None:
        """Raises ConfigError or ValueError where `start` does not suit the dataset.

        `sizes` has, for results that vary in shape, the bytes of the first sample's.
        """
        self.plan, self.start, self._first_sizes = plan, start, sizes or {}
        self.catalog = catalog = plan.catalog
        if start.plan.samples != catalog.samples:
            raise ValueError("the plan is for a dataset of another length")
        self._order = PlainOrder(start.plan, start.seed, start.shuffle, library.permute)
        self.is_summary = isinstance(start, SummaryStart)
        self.whole = bool(catalog.batch_transform) and not (start.as_samples or self.is_summary)
        """Whether a `batch_transform` follows. Only `sized` and the like are then of its result."""
        wanted = msgspec.structs.replace(start, fields=None) if self.whole else start
        infos = infos if self.is_summary or not infos else outputs.normalized_infos(catalog, infos)
        self.infos = outputs.chosen_infos(catalog, infos, wanted)
        entries = {} if self.is_summary else catalog.config.normalize or {}
        self.normalized = {i.name: entries[i.name] for i in self.infos if i.name in entries}
        self.meta = (
            outputs.meta_forms(catalog) if start.meta or self.whole or self.is_summary else {}
        )
        keys = [(info.name, info.width) for info in self.infos] + [(key, None) for key in self.meta]
        names = dict.fromkeys(
            key if width is None else key.rpartition("_")[0] for key, width in keys
        )
        self.column_names = list(names)
        """The keys of a batch, but that the three arrays of a sparse matrix are one column."""
        self.by_sample = bool(catalog.transform or plan.records)
        """Whether samples pass through Python one by one: for decode, prepare or a transform."""
        self.fields = [field for field in catalog.fields if self.by_sample or field.name in names]
        """Those that are read."""
        self.fixed = [field for field in self.fields if not field.is_unsized]
        self.unsized = [field for field in self.fields if field.is_unsized]
        self.readers: dict[int, list[ResolvedField]] = {}
        """By source, what is read of it."""
        for stored in (stored for field in self.fields for stored in field.stored):
            self.readers.setdefault(stored.source, []).append(stored)
        self.kept = [number for number in self.readers if number in plan.kept]
        self.essential = [number for number in self.kept if plan.kept[number].essential]
        direct = [plan.costs[number] for number in self.readers if number not in plan.kept]
        self.decodes_every_batch = any(cost.total for cost in direct)
        self._ragged = any(field.ragged or field.as_csr for field in self.fixed)
        padded = [field for field in self.fields if field.pad_value is not None]
        self.prefills = {
            field.name: field.pad_value
            for field in padded
            if (field.padded_crop or (field.ragged and not self.by_sample)) and not field.variable
        }
        """By field, what to write first where the boxes leave some of its bytes as they are."""
        self._computed = {} if self.by_sample else dict(self.meta)
        if any(catalog.config.window_pad) and (self.by_sample or WINDOW_MASK in names):
            self._computed[WINDOW_MASK] = SampleForm((catalog.config.window or 1,), outputs.BOOL)
        if self.by_sample:
            self.padded = bool(results.pad_values(catalog, self.infos)) or any(
                dtypes.rebuild(info.dtype).kind == "S" for info in self.infos if info.dtype
            )
            self.results = outputs.uniform_results(catalog, self.infos)
        else:
            self.padded, self.results = any(f.ragged or f.variable for f in padded), {}
            for field in (field for field in padded if not field.is_unsized):
                axes = len(field.shape) + bool(field.runs)
                self._computed[f"{field.name}_shape"] = SampleForm((axes,), outputs.INT64)
        self.sized = len(self.results) == len(self.infos) if self.by_sample else not self.unsized
        """Whether a batch's layout follows from its samples, so that workers can share it."""
        self.uniform = self.sized and (self.by_sample or not self._ragged)
        """Whether it even follows from their number."""
        if self.whole or self.is_summary:
            self.sized, self.uniform, self.padded = False, False, True
        self._layouts: dict[int, GatherLayout] = {}
        self._latest_size = -1, 0
        stored_sizes = [
            *map(sample_sizes, map(self.as_gathered, self.fields)),
            *map(_sizes_of, self._computed.values()),
        ]
        served = [*map(self._result_sizes, self.infos), *map(_sizes_of, self.meta.values())]
        self._sizes = np.array(served if self.by_sample else stored_sizes).reshape(-1, 2).T
        pieces = max(sum(cost.pieces for cost in direct) - len(self.readers), 0)
        self.sample_weight = int(sum(mean for mean, _ in stored_sizes) + pieces * _PIECE_WEIGHT)
        """The work of reading one sample, in bytes."""

    def samples(self, read: Read) -> Samples:
        index = read.indices
        if index is None:
            index = self._order.samples(read.epoch, read.positions())
        elif read.rows is not None:
            # Those of other datasets only give the batch its length, so any number does for them.
            index = np.minimum(index, self.catalog.samples - 1)
        return locate(self.catalog, index, read.draws, self.start.seed, read.epoch)

    def blocks_of(self, samples: Samples, source: int) -> Indices:
        boxes = [boxes_of(self.catalog, field, samples, None) for field in self.readers[source]]
        return self.plan.kept[source].blocks.touched_by(boxes)

    def blocks_within(self, starts: Indices, stops: Indices, source: int) -> Indices:
        """All that these ranges of samples may need."""
        runs = row_runs(self.catalog, starts, stops)
        boxes = [boxes_covering(self.catalog, field, runs) for field in self.readers[source]]
        return self.plan.kept[source].blocks.touched_by(boxes)

    def as_gathered(self, field: ResolvedField) -> ResolvedField:
        """The field in the type that it has after the gather, which may have normalized it."""
        if self.by_sample or field.name not in self.normalized:
            return field
        return msgspec.structs.replace(field, dtype=outputs.normalized_type(field.dtype))

    def typical_size(self, count: int) -> int:
        """What a batch is expected to need of its slot."""
        return ALIGNMENT if self.is_summary else self.gathered_size(count)

    def gathered_size(self, count: int) -> int:
        """The bytes of a batch: exactly where the spec is `uniform`, and else on average.

        Of variable-length values, and of a transform's strings, nothing is known ahead.
        """
        if count != self._latest_size[0]:
            mean, most = self._sizes
            sizes = np.ceil(np.maximum(count * mean, most) / ALIGNMENT) * ALIGNMENT
            self._latest_size = count, int(sizes.sum())
        return self._latest_size[1]

    def gather_layout(self, samples: Samples) -> GatherLayout:
        """Where the fields whose size is known ahead are read to."""
        if self._ragged:
            return self._lay_out(samples)
        if len(samples) not in self._layouts:
            if len(self._layouts) > _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[len(samples)] = self._lay_out(samples)
        return self._layouts[len(samples)]

    def result_layout(self, count: int) -> BatchLayout:
        """Where samples go by one, the columns whose size is known ahead."""
        layout = BatchLayout()
        for name, form in (self.results | self.meta).items():
            layout.dense(name, form.dtype, (count, *form.shape))
        return layout

    def _result_sizes(self, info: FieldInfo) -> tuple[float, int]:
        elements = math.prod(1 if extent is None else extent for extent in info.shape)
        typical = elements * dtypes.rebuild(info.dtype or "|S16").itemsize
        return self._first_sizes.get(info.name) or typical, 0

    def _lay_out(self, samples: Samples) -> GatherLayout:
        layout, places = BatchLayout(), {}
        for field in self.fixed:
            padded = field.pad_value is not None and not self.by_sample
            places[field.name] = place_field(
                layout, self.catalog, self.as_gathered(field), samples, padded
            )
        for name, form in self._computed.items():
            layout.dense(name, form.dtype, (len(samples), *form.shape))
        packed = layout.packed(self.column_names) if not (self.unsized or self.by_sample) else b""
        return GatherLayout(layout, places, list(self._computed), packed)


def place_field(
    layout: BatchLayout,
    catalog: Catalog,
    field: ResolvedField,
    samples: Samples,
    padded: bool = False,
) -> Place:
    """Adds a field's column to a layout, and says where each sample goes."""
    dtype, shape, count = gathered_as(field), list(field.shape), len(samples)
    nest: list[Shape] | None = None
    edges = None
    if field.sparse and field.as_csr:
        lengths = stored_runs(catalog, field.sparse.data, samples).length
        index, values = field.sparse.indices.dtype, int(lengths.sum())
        pointers = np.append(0, np.cumsum(lengths))
        offset = layout.csr(field.name, dtype, index, len(lengths), values)
        return CsrPlace(
            range(offset, offset + 1), [], pointers=pointers, first=0, rows=len(lengths) // count
        )
    if field.runs:
        runs = stored_runs(catalog, field, samples)
        shape = picks(shape[field.nested :], runs.item)
        shape.insert(field.runs.position, runs.length)
        if field.nested:
            counts = np.bincount(runs.sample, minlength=count)
            nest, edges = [(n,) for n in counts.tolist()], np.append(0, np.cumsum(counts))
        count = len(runs.length)
    else:
        shape = picks(shape, samples.item)
    if padded:
        shape = list(map(largest, shape))
    strides = ints.strides(shape, dtype.itemsize)
    if field.ragged and not padded:
        shapes = list(zip(*(broadcast(extent, count).tolist() for extent in shape), strict=True))
        return Place(layout.ragged(field.name, dtype, shapes, nest), strides, edges)
    offset, step = (
        layout.dense(field.name, dtype, (count, *map(int, shape))),
        max(product(shape) * dtype.itemsize, 1),
    )
    return Place(range(offset, offset + count * step, step), strides)


def sample_sizes(field: ResolvedField) -> tuple[float, int]:
    """The mean bytes of a sample, and the most that one row of it has."""
    if field.as_csr:
        data, indices = map(sample_sizes, field.stored)
        return data[0] + indices[0], data[1] + indices[1]
    size = product(field.shape) * gathered_as(field).itemsize
    if not field.runs:
        return float(np.mean(size)), largest(size)
    row = product(field.shape[field.nested :]) * field.dtype.itemsize
    return float(np.mean(size)) * field.runs.mean, largest(row) * field.runs.longest


def gathered_as(field: ResolvedField) -> DType:
    """A field's type while its batch is gathered."""
    return HANDLE if field.variable else field.dtype


def _sizes_of(form: SampleForm) -> tuple[float, int]:
    return math.prod(form.shape) * form.dtype.itemsize, 0
