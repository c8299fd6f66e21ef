"""What serving a dataset costs, from the catalog and the plan that the daemon would use.

The structs here are the JSON of `h5feed inspect`: a key may be added, and never changed.
"""

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import h5py
import msgspec
import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.order import Plan
from h5feed_protocol.text import printable
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.config.model import Server
from h5feed_server.index.model import Route
from h5feed_server.ints import pick, product
from h5feed_server.names import encode
from h5feed_server.plan.dataset import DatasetPlan, plan_dataset
from h5feed_server.plan.outputs import field_infos
from h5feed_server.plan.shuffle import is_too_narrow, leading_group_sizes
from h5feed_server.plan.spec import sample_sizes
from h5feed_server.plan.tiers import DiskTier, Tier, choose_tiers
from h5feed_server.schedule.admission import Budget
from h5feed_server.store import hdf5
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.tools.inspection.tree import type_name

_DRAWS, _DRAWS_FROM_URLS = 256, 16
"""Behind a URL, each draw waits for two round trips."""
_ENOUGH_BYTES = 64 << 20
"""A field's draws end once they have read this much."""


class PlanningLimits(NamedTuple):
    """What a server's settings come to on this host."""

    budget: Budget
    disk: DiskTier | None = None
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, server: Server) -> Self:
        budget = Budget.of(server.memory, server.workers)
        if not server.cache_dir:
            return cls(budget)
        cache = CacheFolder(server.cache_dir, server.cache_size)
        try:
            cache.prepare()
            return cls(budget, DiskTier(cache.size, cache.path.stat().st_dev))
        except OSError as error:
            warning = (
                f"the cache_dir {printable(server.cache_dir)} cannot be used: {error.strerror}; "
                "choose a local folder that you may write to"
            )
            return cls(budget, None, (warning,))

    def plan(self, catalog: Catalog) -> DatasetPlan:
        return plan_dataset(catalog, self.budget.shared, self.disk)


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
    kept = [planned.blocks[n].cost if n in planned.blocks else cost for n, cost in enumerate(costs)]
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


def variable_bytes(catalog: Catalog) -> float:
    """Estimates the mean bytes of a sample's text and variable-length arrays, by reading some."""
    fields = [field for field in catalog.fields if field.variable]
    return sum(statistics.fmean(list(_drawn_sizes(catalog, field)) or [0]) for field in fields)


def _drawn_sizes(catalog: Catalog, field: ResolvedField) -> Iterator[int]:
    """For random samples, the size of one random element times the sample's number of elements."""
    rng, source = np.random.default_rng(0), catalog.sources[field.source]
    if len(source.texts) and not source.attr:  # These are names, or a column of a CSV file.
        yield len(source.texts.data) // len(source.texts)
        return
    # The draws are random, since evenly spread ones could fall in step with a pattern in the data.
    count = _DRAWS_FROM_URLS if catalog.items.is_remote else _DRAWS
    items = catalog.bounds.searchsorted(rng.integers(catalog.samples, size=count), "right") - 1
    elements, read = product(field.shape), 0
    for item, draws in itertools.groupby(items.tolist()):
        array = catalog.items.array_of(source, item)
        # `inspect` does not look for damaged values, so one that it meets is passed over.
        with (
            contextlib.suppress(*hdf5.FAULTS),
            hdf5.open_file(catalog.items.versions[pick(source.opened, array)]) as file,
        ):
            found = file[encode(catalog.items.path_of(source, int(array)))]
            stored = np.asarray(found.attrs[source.attr], object) if source.attr else found
            for _ in draws:
                size = _size_of_an_element(stored, rng)
                yield size * pick(elements, item)
                if (read := read + size) > _ENOUGH_BYTES:
                    return


def _size_of_an_element(
    stored: h5py.Dataset | np.ndarray[Any, Any], rng: np.random.Generator
) -> int:
    if not stored.size:
        return 0
    value = stored[tuple(int(rng.integers(extent)) for extent in stored.shape)]
    if isinstance(value, str):
        return len(encode(value))
    return len(value) if isinstance(value, bytes) else np.asarray(value).nbytes
