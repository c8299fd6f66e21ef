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
from h5feed_server.index.model import Route
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.shuffle import is_too_narrow, leading_group_sizes
from h5feed_server.plan.spec import sample_sizes
from h5feed_server.plan.tiers import Tier, choose_tiers
from h5feed_server.tools.inspection.lengths import variable_bytes
from h5feed_server.tools.inspection.resources import PlanningLimits
from h5feed_server.tools.inspection.tree import type_name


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
    """The bytes that a sample, a shuffle window and all the blocks take."""

    sample: int
    variable: int
    """The mean bytes of a sample's variable-length values, which `sample` leaves out."""
    window: int
    cache: int
    window_on_disk: int
    """The part of a shuffle window that lies in `cache_dir`, which `window` leaves out."""
    disk: int
    """What a `cache_dir` takes once it has all the blocks, or 0 without one."""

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
    decoded_bytes: int
    decoded_per_byte: float
    fields: list[FieldFigures]
    plan: PlanFigures
    memory: MemoryFigures
    images: list[str]
    """The fields with `decode`. All sizes here count them as they are stored."""


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"


def output_of(info: FieldInfo) -> FieldDescription:
    dtype = "text" if info.dtype is None else type_name(dtypes.rebuild(info.dtype))
    return FieldDescription(info.name, info.shape, dtype)


def figures_of(
    planned: DatasetPlan, files: int, items: int, limits: PlanningLimits
) -> DatasetFigures:
    """Where the catalog has fewer `items` than the dataset, the others are taken to be alike."""
    catalog, costs = planned.catalog, planned.costs
    scale = items / len(catalog.items)
    wanted = sum(cost.wanted for cost in costs)
    plan, window = _plan(planned, scale, limits)
    sample = sum(math.ceil(max(sample_sizes(field))) for field in catalog.fields)
    variable = variable_bytes(catalog)
    # The costs count a fixed-size handle in the place of each variable-length value.
    variable_sources = {field.source for field in catalog.fields if field.variable}
    fixed = sum(cost.wanted for number, cost in enumerate(costs) if number not in variable_sources)
    kept = [planned.blocks[n].cost if n in planned.blocks else one for n, one in enumerate(costs)]
    cache = round(sum(cost.total for cost in kept) * scale)
    disk = cache if limits.disk else 0
    return DatasetFigures(
        files=files,
        items=items,
        samples=round(catalog.samples * scale),
        estimated=scale != 1,
        epoch_bytes=round((fixed + variable * catalog.samples) * scale),
        decoded_bytes=round(sum(cost.total for cost in costs) * scale),
        decoded_per_byte=_ratio(sum(cost.alone for cost in costs), wanted),
        fields=_fields(planned),
        plan=plan,
        memory=MemoryFigures(
            sample, round(variable), window[Tier.MEMORY], cache, window[Tier.DISK], disk
        ),
        images=[field.name for field in catalog.fields if field.image],
    )


def _fields(planned: DatasetPlan) -> list[FieldFigures]:
    outputs = {info.name: output_of(info) for info in field_infos(planned.catalog)}
    fields = []
    for field in planned.catalog.fields:
        name = f"{field.name}_data" if field.as_csr else field.name
        output, cost = outputs[name], planned.costs[field.source]
        routes = {encoding.route for encoding in planned.catalog.sources[field.source].encodings}
        paths = [route.value for route in Route if route in routes]
        ratio = _ratio(cost.alone, cost.wanted)
        fields.append(FieldFigures(output.name, output.shape, output.dtype, paths, ratio))
    return fields


def _plan(
    planned: DatasetPlan, scale: float, limits: PlanningLimits
) -> tuple[PlanFigures, dict[Tier, int]]:
    """The plan, and what one of its shuffle windows takes of each tier."""
    catalog, costs, plan = planned.catalog, planned.costs, planned.plan
    samples = round(catalog.samples * scale)
    leased = [number for number, kept in planned.kept.items() if kept.essential and plan.groups]
    decoded = sum(cost.least if n in leased else cost.alone for n, cost in enumerate(costs))
    ratio = _ratio(decoded, sum(cost.wanted for cost in costs))
    if not plan.groups:
        return PlanFigures("full", 1, 1, samples, ratio), dict.fromkeys(Tier, 0)
    groups, window = len(plan.sizes()), plan.window
    tiers, each = {n: planned.kept[n].tier for n in leased}, planned.shuffle_bytes
    if scale != 1:
        groups, window, each = _windows_at_scale(planned, leased, scale)
        tiers = choose_tiers(planned.blocks, each, limits.budget.shared, limits.disk)
    needs = {tier: sum(each[n] for n in leased if tiers[n] is tier) for tier in Tier}
    if window >= groups:
        return PlanFigures("cached", 1, 1, samples, ratio), needs
    mixed = samples // math.ceil(groups / window)
    return PlanFigures("windows", groups, window, mixed, ratio), needs


def _windows_at_scale(
    planned: DatasetPlan, leased: list[int], scale: float
) -> tuple[int, int, dict[int, int]]:
    """Estimates the whole dataset's groups, those in a window, and a window's bytes by source.

    The catalog's own plan is no guide: its few items may fit `shuffle_buffer` when all do not.
    """
    catalog, blocks = planned.catalog, planned.blocks
    sizes = leading_group_sizes(catalog, {number: blocks[number] for number in leased})
    groups, decoded = round(len(sizes) * scale), scale * sum(blocks[n].cost.total for n in leased)
    window = int(np.clip(catalog.config.buffer_size * groups // decoded, 1, groups))
    if is_too_narrow(catalog, window, groups, round(catalog.samples * scale)):
        window = groups
    whole = planned.window_bytes(Plan.of_groups(sizes, len(sizes)))
    return groups, window, {n: math.ceil(whole[n] * scale * window / groups) for n in leased}


def _ratio(decoded: float, wanted: float) -> float:
    return round(decoded / wanted, 2) if wanted else 1.0
