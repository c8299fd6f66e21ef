"""What one client's batches consist of.

The dispatcher and the workers each derive a spec from the same `Start`, so a task needs to carry
only the request. Once a spec is made, nothing that it does for a request grows with the dataset.
"""

import math
from typing import NamedTuple

import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.columns import CSR_PARTS, aligned
from h5feed_protocol.dtypes import DType
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.order import Order
from h5feed_protocol.permutation import Indices
from h5feed_server import ints
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.index.model import HANDLE
from h5feed_server.ints import broadcast, largest, picks, product
from h5feed_server.plan import outputs, results
from h5feed_server.plan.boxes import CsrPlace, Place, boxes_covering, boxes_of
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.layout import BatchLayout, Shape
from h5feed_server.plan.outputs import SampleForm
from h5feed_server.plan.runs import stored_runs
from h5feed_server.plan.samples import Samples, locate, row_runs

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
        self._order = Order(start.plan, start.seed, start.shuffle)
        self.infos = outputs.chosen_infos(catalog, infos, start)
        self.meta = outputs.meta_forms(catalog) if start.meta else {}
        self.keys = [*(info.name for info in self.infos), *self.meta]
        sparse = {f"{f.name}_{p}": f.name for f in catalog.fields if f.as_csr for p in CSR_PARTS}
        self.column_names = list(dict.fromkeys(sparse.get(key, key) for key in self.keys))
        """As `keys`, but that the three arrays of a sparse matrix are one column."""
        self.transformed = bool(catalog.transform or plan.records)
        """Whether samples pass through Python one by one: for decode, prepare or a transform."""
        self.fields = [
            field
            for field in catalog.fields
            if self.transformed
            or (f"{field.name}_data" if field.as_csr else field.name) in self.keys
        ]
        """Those that are read."""
        self.fixed = [field for field in self.fields if not field.variable]
        self.variable = [field for field in self.fields if field.variable]
        self._stored = [one for field in self.fields for one in field.stored]
        self.sources = list(dict.fromkeys(field.source for field in self._stored))
        self.kept = [number for number in self.sources if number in plan.kept]
        self.decodes_every_batch = any(
            plan.costs[n].total for n in self.sources if n not in self.kept
        )
        self.ragged = any(field.ragged or field.as_csr for field in self.fixed)
        """Whether a batch's layout depends on which samples it has."""
        if self.transformed:
            self.padded = bool(results.pad_values(catalog, self.infos)) or any(
                dtypes.rebuild(info.dtype).kind == "S" for info in self.infos if info.dtype
            )
        else:
            self.padded = any(
                field.pad_value is not None and (field.ragged or field.variable)
                for field in self.fields
            )
        self.results = outputs.uniform_results(catalog, self.infos) if self.transformed else {}
        self.sized = len(self.results) == len(self.infos) if self.transformed else not self.variable
        """Whether a batch's layout is known ahead, so that several workers can make it."""
        self.prefills = {} if self.transformed else _prefills(catalog, self.fixed)
        """By field, what to write first where the boxes leave some of its bytes as they are."""
        self._computed = {} if self.transformed else dict(self.meta)
        if any(catalog.config.window_pad) and (self.transformed or WINDOW_MASK in self.keys):
            self._computed[WINDOW_MASK] = SampleForm((catalog.config.window or 1,), outputs.BOOL)
        self._layouts: dict[int, GatherLayout] = {}
        self._field_sizes = list(map(sample_sizes, self.fields))

    def samples(self, read: Read) -> Samples:
        index = read.indices
        if index is None:
            index = self._order.samples(read.epoch, read.spans())
        return locate(self.catalog, index, read.draws, self.start.seed, read.epoch)

    # The blocks that batches need.

    def blocks_of(self, samples: Samples, source: int) -> Indices:
        fields = [field for field in self._stored if field.source == source]
        if len(fields) == 1 and (verbatim := self.plan.verbatim.get(fields[0].name)):
            array = self.catalog.items.array_of(self.catalog.sources[source], samples.item)
            return ints.distinct(verbatim.cells(array, samples)[0])
        boxes = [boxes_of(self.catalog, field, samples, None) for field in fields]
        return self.plan.blocks[source].touched_by(boxes)

    def blocks_within(self, starts: Indices, stops: Indices) -> dict[int, Indices]:
        """By source, the blocks that are worth leasing for these ranges of samples."""
        runs = row_runs(self.catalog, starts, stops)
        return {
            source: self.plan.blocks[source].touched_by(
                [boxes_covering(self.catalog, f, runs) for f in self._stored if f.source == source]
            )
            for source in self.kept
            if self.plan.kept[source].essential
        }

    # The size of batches.

    def typical_size(self, count: int) -> int:
        """The bytes of a batch: exactly where samples are alike, and else on average.

        Of variable-length values, and of a transform's strings, nothing is known ahead.
        """
        if not self.transformed:
            return self._read_size(count)
        sizes = [
            self._first_sizes.get(info.name)
            or math.prod(extent or 1 for extent in info.shape)
            * dtypes.rebuild(info.dtype or "|S16").itemsize
            for info in self.infos
        ]
        return sum(aligned(count * size) for size in sizes) + _size_of(self.meta, count)

    def sample_weight(self) -> int:
        """The work in one sample, in bytes."""
        pieces = sum(self.plan.costs[n].pieces for n in self.sources if n not in self.kept)
        return self._read_size(1024) // 1024 + int(
            max(pieces - len(self.sources), 0) * _PIECE_WEIGHT
        )

    # The layout of batches.

    def gather_layout(self, count: int, samples: Samples | None) -> GatherLayout:
        """Where the fields of fixed length are read to. Only a ragged spec needs the samples."""
        if self.ragged:
            return self._lay_out(count, samples)
        if count not in self._layouts:
            if len(self._layouts) > _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            self._layouts[count] = self._lay_out(count, None)
        return self._layouts[count]

    def result_layout(self, count: int) -> BatchLayout:
        """The columns of a transformed batch whose size is known ahead."""
        layout = BatchLayout()
        for name, form in (self.results | self.meta).items():
            layout.dense(name, form.dtype, (count, *form.shape))
        return layout

    def _read_size(self, count: int) -> int:
        sizes = (aligned(max(math.ceil(count * mean), most)) for mean, most in self._field_sizes)
        return int(sum(sizes)) + _size_of(self._computed, count)

    def _lay_out(self, count: int, samples: Samples | None) -> GatherLayout:
        layout, places, computed = BatchLayout(), {}, dict(self._computed)
        for field in self.fixed:
            padded = field.pad_value is not None and not self.transformed
            places[field.name] = place_field(layout, self.catalog, field, count, samples, padded)
            if padded:
                computed[f"{field.name}_shape"] = SampleForm(
                    (len(field.shape) + bool(field.runs),), outputs.INT64
                )
        for name, form in computed.items():
            layout.dense(name, form.dtype, (count, *form.shape))
        complete = self.sized and not self.transformed
        return GatherLayout(layout, places, list(computed), layout.packed() if complete else b"")


def place_field(
    layout: BatchLayout,
    catalog: Catalog,
    field: ResolvedField,
    count: int,
    samples: Samples | None,
    padded: bool = False,
) -> Place:
    """Adds a field's column to a layout, and says where each sample goes."""
    dtype, shape = gathered_as(field), list(field.shape)
    nest: list[Shape] | None = None
    edges = None
    if samples is not None and field.sparse and field.as_csr:
        lengths = stored_runs(catalog, field.sparse.data, samples).length
        index, values = field.sparse.indices.dtype, int(lengths.sum())
        pointers = np.append(0, np.cumsum(lengths))
        offset = layout.csr(field.name, dtype, index, len(lengths), values)
        return CsrPlace(
            range(offset, offset + 1), [], pointers=pointers, first=0, rows=len(lengths) // count
        )
    if samples is not None and field.runs:
        runs = stored_runs(catalog, field, samples)
        shape = picks(shape[field.nested :], runs.item)
        shape.insert(field.runs.position, runs.length)
        if field.nested:
            counts = np.bincount(runs.sample, minlength=count)
            nest, edges = [(n,) for n in counts.tolist()], np.append(0, np.cumsum(counts))
        count = len(runs.length)
    elif samples is not None:
        shape = picks(shape, samples.item)
    if padded:
        shape = list(map(largest, shape))
    strides = ints.strides(shape, dtype.itemsize)
    if field.ragged and not padded:
        shapes = list(zip(*(broadcast(extent, count).tolist() for extent in shape), strict=True))
        return Place(layout.ragged(field.name, dtype, shapes, nest), strides, edges)
    offset, step = (
        layout.dense(field.name, dtype, (count, *shape)),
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


def _prefills(catalog: Catalog, fields: list[ResolvedField]) -> dict[str, float | None]:
    """A pad value, or None for zeros: under sparse rows, and in a converted compound's gaps."""
    prefills: dict[str, float | None] = {}
    for field in fields:
        encodings = catalog.sources[field.source].encodings
        converted = any(one.member(field.column)[0].base != field.dtype for one in encodings)
        if field.ragged and field.pad_value is not None:
            prefills[field.name] = field.pad_value
        elif (field.sparse and not field.as_csr) or (field.dtype.names is not None and converted):
            prefills[field.name] = None
    return prefills


def _size_of(forms: dict[str, SampleForm], count: int) -> int:
    return sum(
        aligned(count * math.prod(form.shape) * form.dtype.itemsize) for form in forms.values()
    )
