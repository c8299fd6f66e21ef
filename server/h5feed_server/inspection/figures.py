"""What serving a dataset costs, from the catalog and the plan that the daemon would use.

These types are the JSON of `h5feed inspect`: a key may be added, and never changed.
"""

import math
from typing import Literal

import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.order import Plan
from h5feed_server.columns import largest, product
from h5feed_server.index.model import Route
from h5feed_server.inspection.lengths import variable_bytes
from h5feed_server.inspection.tree import type_name
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.shuffle import group_sizes


class FieldDescription(msgspec.Struct, frozen=True):
    """A field's name, and the shape and type that it has in one sample."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str


class FieldFigures(FieldDescription, frozen=True):
    """A stored field, with how it is read and what a random read of it decodes."""

    read_paths: list[str]
    decoded_per_byte: float


class PlanFigures(msgspec.Struct, frozen=True):
    """How an epoch is shuffled, and what it decodes when it is read in that order."""

    kind: Literal["full", "cached", "windows"]
    groups: int
    groups_per_window: int
    samples_per_window: int
    decoded_per_byte: float


class MemoryFigures(msgspec.Struct, frozen=True):
    """The bytes that a sample, a shuffle window and the fully decoded data take."""

    sample: int
    variable: int
    """The mean bytes of a sample's variable-length values, which `sample` leaves out."""
    window: int
    cache: int

    @property
    def whole_sample(self) -> int:
        return self.sample + self.variable


class DatasetFigures(msgspec.Struct, frozen=True):
    """All the numbers that `inspect` reports on one dataset."""

    files: int
    items: int
    samples: int
    estimated: bool
    epoch_bytes: int
    decoded_per_byte: float
    fields: list[FieldFigures]
    plan: PlanFigures
    memory: MemoryFigures


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def output_of(info: FieldInfo) -> FieldDescription:
    dtype = "text" if info.dtype is None else type_name(dtypes.rebuild(info.dtype))
    return FieldDescription(info.name, info.shape, dtype)


def figures_of(planned: DatasetPlan, files: int, items: int) -> DatasetFigures:
    """Where the catalog has fewer `items` than the dataset, the others are taken to be alike."""
    catalog, costs = planned.catalog, planned.costs
    scale = items / len(catalog.items)
    wanted = sum(cost.wanted for cost in costs)
    plan, window = _plan(planned, scale)
    sample = sum(largest(product(field.shape)) * field.dtype.itemsize for field in catalog.fields)
    variable = variable_bytes(catalog)
    # The costs count a fixed-size handle in the place of each variable-length value.
    variable_sources = {field.source for field in catalog.fields if field.variable}
    fixed = sum(cost.wanted for number, cost in enumerate(costs) if number not in variable_sources)
    cache = round(sum(cost.total for cost in costs) * scale)
    return DatasetFigures(
        files=files,
        items=items,
        samples=round(catalog.samples * scale),
        estimated=scale != 1,
        epoch_bytes=round((fixed + variable * catalog.samples) * scale),
        decoded_per_byte=_ratio(sum(cost.alone for cost in costs), wanted),
        fields=_fields(planned),
        plan=plan,
        memory=MemoryFigures(sample, round(variable), window, cache),
    )


def _fields(planned: DatasetPlan) -> list[FieldFigures]:
    outputs = {info.name: output_of(info) for info in field_infos(planned.catalog)}
    fields = []
    for field in planned.catalog.fields:
        output, cost = outputs[field.name], planned.costs[field.source]
        routes = {encoding.route for encoding in planned.catalog.sources[field.source].encodings}
        paths = [route.value for route in Route if route in routes]
        ratio = _ratio(cost.alone, cost.wanted)
        fields.append(FieldFigures(output.name, output.shape, output.dtype, paths, ratio))
    return fields


def _plan(planned: DatasetPlan, scale: float) -> tuple[PlanFigures, int]:
    """The plan, and the memory that one of its shuffle windows takes."""
    catalog, costs, plan = planned.catalog, planned.costs, planned.plan
    samples, sources = round(catalog.samples * scale), range(len(costs))
    decoded = sum(cost.least if cost.costly and plan.groups else cost.alone for cost in costs)
    ratio = _ratio(decoded, sum(cost.wanted for cost in costs))
    if not plan.groups:
        return PlanFigures("full", 1, 1, samples, ratio), 0
    groups, window, memory = len(plan.sizes()), plan.window, planned.window_bytes(plan, sources)
    if scale != 1:
        groups, window, memory = _windows_at_scale(planned, scale)
    if window >= groups:
        return PlanFigures("cached", 1, 1, samples, ratio), memory
    mixed = samples // math.ceil(groups / window)
    return PlanFigures("windows", groups, window, mixed, ratio), memory


def _windows_at_scale(planned: DatasetPlan, scale: float) -> tuple[int, int, int]:
    """Estimates the groups, the groups in a window and a window's bytes for the whole dataset.

    The catalog's own plan is no guide: its few items may fit `shuffle_buffer` when all do not.
    """
    catalog, costs = planned.catalog, planned.costs
    costly = [number for number in planned.blocks if costs[number].costly]
    leader = max(costly, key=lambda number: costs[number].alone)
    sizes = group_sizes(catalog, leader, planned.blocks[leader])
    groups, decoded = round(len(sizes) * scale), scale * sum(costs[n].total for n in costly)
    window = int(np.clip(catalog.config.shuffle_buffer * groups // decoded, 1, groups))
    whole = planned.window_bytes(Plan.of_groups(sizes, len(sizes)), costly) * scale
    return groups, window, math.ceil(whole * window / groups)


def _ratio(decoded: float, wanted: float) -> float:
    return round(decoded / wanted, 2) if wanted else 1.0
