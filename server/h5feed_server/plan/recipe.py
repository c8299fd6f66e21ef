"""What one client's batches consist of, and how each lies in its buffer.

The dispatcher and the workers each derive a recipe from the same `Start`, so a task needs to
carry only the request.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.columns import Column as Described
from h5feed_protocol.columns import Dense, Ragged, aligned, pack_layout
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.order import Order
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted, suggestion
from h5feed_server import columns
from h5feed_server.catalog.model import HANDLE, Catalog, Field
from h5feed_server.catalog.samples import SAMPLE_KEYS, WINDOW_MASK
from h5feed_server.columns import largest, picks, product, spread
from h5feed_server.plan.boxes import Place, boxes_covering, boxes_of
from h5feed_server.plan.dataset import Planned
from h5feed_server.plan.samples import Samples, locate, spans

_PIECE_WEIGHT = 512
"""Planning one piece of a chunk takes about as much memory and time as copying so many bytes."""


class Layout(msgspec.Struct, frozen=True):
    size: int
    packed: bytes
    places: dict[str, Place]
    extras: dict[str, Dense]
    """The columns that are computed and not read."""
    padded: dict[str, Dense]
    """The padded columns, which have bytes that no box writes."""


class Extra(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


def field_infos(catalog: Catalog) -> list[FieldInfo]:
    """The fields as a client sees them, where there is no transform."""
    infos = []
    for field in catalog.fields:
        shape: list[int | None] = [one if type(one) is int else None for one in field.shape]
        shape += [None] if field.variable and not field.text else []
        dtype = None if field.text else dtypes.describe(field.dtype)
        padded = field.pad_value is not None
        infos.append(
            FieldInfo(
                field.name, tuple(shape), dtype, (field.ragged or field.variable) and not padded
            )
        )
        if padded:
            infos.append(FieldInfo(f"{field.name}_shape", (len(shape),), HANDLE.str))
    if any(catalog.config.window_pad):
        infos.append(FieldInfo(WINDOW_MASK, (catalog.config.window,), "|b1"))
    return infos


class Recipe:
    def __init__(self, planned: Planned, infos: list[FieldInfo], start: Start) -> None:
        """Raises ConfigError or ValueError where `start` does not suit the dataset."""
        self.planned, self.start = planned, start
        self.catalog = catalog = planned.catalog
        if start.plan.samples != catalog.samples:
            raise ValueError("the plan is for a dataset of another length")
        self._order = Order(start.plan, start.seed, start.shuffle)
        self.infos = _chosen(catalog, infos, start)
        names = {info.name for info in self.infos}
        self.fields = [
            field for field in catalog.fields if catalog.transform or field.name in names
        ]
        self.staged = bool(catalog.transform) or any(_is_staged(catalog, f) for f in self.fields)
        """Whether a batch is gathered in the worker's own memory before it goes to its slot."""
        self.ragged = any(field.ragged for field in self.fields)
        self.padded = any(f.ragged and f.pad_value is not None for f in self.fields)
        self.sources = list(dict.fromkeys(field.source for field in self.fields))
        self.cached = [number for number in self.sources if number in planned.blocks]
        self.meta = _meta(catalog) if start.meta else {}
        self._extras = {} if self.staged else dict(self.meta)
        if any(catalog.config.window_pad) and (catalog.transform or WINDOW_MASK in names):
            self._extras[WINDOW_MASK] = Extra((catalog.config.window or 1,), "|b1")
        self._layouts: dict[int, Layout] = {}
        self._results = _uniform_results(catalog, self.infos)
        self.sized = not self.staged or bool(self._results)
        """Whether a batch's layout is known ahead, so that several workers can make it."""

    def samples(self, read: Read) -> Samples:
        index = read.indices
        if index is None:
            index = self._order.samples(read.epoch, read.spans())
        return locate(self.catalog, index, read.draws, self.start.seed, read.epoch)

    def blocks_of(self, samples: Samples, source: int) -> Indices:
        fields = [field for field in self.fields if field.source == source]
        if len(fields) == 1 and (runs := self.planned.runs.get(fields[0].name)):
            array = self.catalog.items.array_of(self.catalog.sources[source], samples.item)
            return columns.distinct(runs.cells(array, samples)[0])
        boxes = [boxes_of(self.catalog, field, samples, None) for field in fields]
        return self.planned.blocks[source].touched_by(boxes)

    def blocks_within(self, starts: Indices, stops: Indices) -> dict[int, Indices]:
        """By source, the blocks worth leasing for ranges of samples."""
        runs = spans(self.catalog, starts, stops)
        return {
            source: self.planned.blocks[source].touched_by(
                [boxes_covering(self.catalog, f, runs) for f in self.fields if f.source == source]
            )
            for source in self.cached
            if self.planned.costs[source].costly
        }

    def typical_size(self, count: int) -> int:
        """The bytes of a batch: exactly where samples are alike, and else on average."""
        size = sum(
            aligned(count * math.prod(e.shape) * np.dtype(e.dtype).itemsize)
            for e in self._extras.values()
        )
        for field in self.fields:
            sample = product(field.shape) * stored_as(field).itemsize
            size += aligned(max(math.ceil(count * np.mean(sample)), largest(sample)))
        return int(size)

    def sample_weight(self) -> int:
        """The work in one sample, in bytes."""
        pieces = sum(
            self.planned.costs[source].pieces
            for source in self.sources
            if source not in self.cached
        )
        return self.typical_size(1024) // 1024 + int(
            max(pieces - len(self.sources), 0) * _PIECE_WEIGHT
        )

    def layout(self, count: int, samples: Samples | None) -> Layout:
        """The batch as it is read. Only a ragged recipe needs the samples."""
        if self.ragged:
            return self._lay_out(count, samples)
        if count not in self._layouts:
            if len(self._layouts) > 16:
                self._layouts.clear()
            self._layouts[count] = self._lay_out(count, None)
        return self._layouts[count]

    def transformed(self, count: int) -> Layout:
        """The batch as it is delivered, for a recipe that is both staged and sized."""
        computed, size = _in_a_row(self._results | self.meta, count, 0)
        return Layout(size, pack_layout([*computed.values()]), {}, computed, {})

    def _lay_out(self, count: int, samples: Samples | None) -> Layout:
        described: list[Described] = []
        places, padded_columns, extras = {}, {}, dict(self._extras)
        offset = 0
        for field in self.fields:
            dtype, shape = stored_as(field), list(field.shape)
            if samples is not None:
                source = self.catalog.sources[field.source]
                shape = picks(shape, self.catalog.items.array_of(source, samples.item))
            padded = field.pad_value is not None and not self.staged
            if padded:
                extras[f"{field.name}_shape"] = Extra((len(shape),), HANDLE.str)
                shape = list(map(largest, shape))
            size = product(shape) * dtype.itemsize
            strides = columns.strides(shape, dtype.itemsize)
            if field.ragged and not padded:
                sizes = spread(aligned(size), count)
                places[field.name] = Place(offset + np.cumsum(sizes) - sizes, strides)
                shapes = list(
                    zip(*(spread(extent, count).tolist() for extent in shape), strict=True)
                )
                described.append(Ragged(field.name, offset, dtypes.describe(dtype), shapes))
                offset += int(sizes.sum())
                continue
            step = max(size, 1)
            places[field.name] = Place(range(offset, offset + count * step, step), strides)
            column = Dense(field.name, offset, dtypes.describe(dtype), (count, *shape))
            described.append(column)
            if padded and field.ragged:
                padded_columns[field.name] = column
            offset += aligned(count * size)
        computed, offset = _in_a_row(extras, count, offset)
        return Layout(
            offset, pack_layout([*described, *computed.values()]), places, computed, padded_columns
        )


def _in_a_row(extras: dict[str, Extra], count: int, offset: int) -> tuple[dict[str, Dense], int]:
    """The columns from an offset on, and where they end."""
    placed = {}
    for name, extra in extras.items():
        placed[name] = Dense(name, offset, extra.dtype, (count, *extra.shape))
        offset += aligned(count * math.prod(extra.shape) * np.dtype(extra.dtype).itemsize)
    return placed, offset


def _uniform_results(catalog: Catalog, infos: list[FieldInfo]) -> dict[str, Extra]:
    """A transform's results, provided that each is of numbers, in one shape for all samples."""
    padded = {field.name for field in catalog.fields if field.pad_value is not None}
    if not catalog.transform or any(
        info.listed or info.name in padded or dtypes.rebuild(info.dtype).kind not in "biufc"
        for info in infos
    ):
        return {}
    return {info.name: Extra(tuple(n or 0 for n in info.shape), info.dtype) for info in infos}


def stored_as(field: Field) -> dtypes.DType:
    """A field's type while its batch is gathered."""
    return HANDLE if field.variable else field.dtype


def _is_staged(catalog: Catalog, field: Field) -> bool:
    # Converting a compound skips its gaps, which in a slot would show an earlier batch.
    encodings = catalog.sources[field.source].encodings
    converted = any(one.member(field.column)[0].base != field.dtype for one in encodings)
    return field.variable or (field.dtype.names is not None and converted)


def _meta(catalog: Catalog) -> dict[str, Extra]:
    meta = {name: Extra((), HANDLE.str) for name in ("_index", "_item", "_row")}
    if catalog.config.crop:
        meta["_origin"] = Extra((len(catalog.config.crop),), HANDLE.str)
    return {**meta, "_valid": Extra((), "|b1")}


def _chosen(catalog: Catalog, infos: list[FieldInfo], start: Start) -> list[FieldInfo]:
    known = [info.name for info in infos]
    names = set(known if start.fields is None else start.fields)
    for name in start.fields or ():
        if name not in known:
            raise ConfigError(
                f"{catalog.name} has no field {quoted(name)}; {suggestion(name, known)}"
            )
    for field in catalog.fields:
        pair = {field.name, f"{field.name}_shape"}
        if field.pad_value is not None and names & pair:
            names |= pair
    if start.meta and (taken := names.intersection(SAMPLE_KEYS)):
        raise ConfigError(
            f"{catalog.name} has a field {quoted(taken.pop())}, which meta=True would overwrite; "
            "give the field another name"
        )
    return [info for info in infos if info.name in names]
