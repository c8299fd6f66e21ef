"""Counts each item's samples, once its fields are known to agree with each other."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.columns import CSR_PARTS
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.limits import MAX_SAMPLES
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted
from h5feed_server.catalog.model import Catalog, ItemTable, ResolvedField, Source
from h5feed_server.config.model import DatasetConfig, DatasetDefinition
from h5feed_server.ints import Ints, broadcast, collapse, pick, picks, product

SAMPLE_KEYS = ("_index", "_item", "_row", "_origin", "_valid", "_file", "_path")
WINDOW_MASK = "window_mask"


def count_samples(
    dataset: DatasetDefinition,
    items: ItemTable,
    sources: Sequence[Source],
    fields: Sequence[ResolvedField],
) -> Catalog:
    config = dataset.config
    _check_names(config, fields)
    rows = _rows(config, items, sources, fields)
    steps = broadcast(collapse(_steps(config, rows)), len(items))
    first_row: Ints = -config.window_pad[0]
    row_bounds, empty = None, steps == 0
    if config.window_across:
        _check_joinable(items, sources, fields)
        row_bounds = np.concatenate([[0], np.cumsum(broadcast(rows, len(items)))])
        steps, first_row = _steps_across(config, row_bounds)
        empty = (np.diff(row_bounds) == 0) | (not steps.any())
    extents = _crop_extents(config, items, sources, fields, steps > 0)
    crops = product(tile_counts(config, extents)) if config.crop_stride else config.crops_per_sample
    # The sum in floats cannot overflow, and the one in integers is exact.
    if (steps * np.asarray(crops, float)).sum() > MAX_SAMPLES or (
        steps * crops
    ).sum() > MAX_SAMPLES:
        raise ConfigError(
            "there are more than 2**56 samples, which is the limit; take fewer files or crops, or "
            "a longer stride"
        )
    return Catalog(
        name=dataset.name,
        config=config,
        transform=dataset.transform,
        items=items,
        sources=tuple(sources),
        fields=tuple(fields),
        rows=rows,
        crop_extents=extents,
        crops=collapse(np.maximum(crops, 1)),
        bounds=np.concatenate([[0], np.cumsum(steps * crops)]),
        warnings=_empty_items(config, items, broadcast(rows, len(items)), empty),
        first_row=first_row,
        row_bounds=row_bounds,
        prepare=dataset.prepare,
        batch_transform=dataset.batch_transform,
    )


def _steps(config: DatasetConfig, rows: Ints) -> Ints:
    """The rows or windows that so many rows give."""
    padded = rows + sum(config.window_pad)
    return np.maximum((padded - (config.window or 1)) // config.stride + 1, 0) * (rows > 0)


def _steps_across(config: DatasetConfig, row_bounds: Indices) -> tuple[Indices, Ints]:
    """For each item, the windows that begin in it, and the first row of the first of them."""
    rows, before = row_bounds[-1], config.window_pad[0]
    total = _steps(config, rows)
    first = np.minimum(-(-(row_bounds + before) // config.stride), total)
    first = np.where(row_bounds == rows, total, first) * (row_bounds > 0)
    return np.diff(first), collapse((first * config.stride - before - row_bounds)[:-1])


def _check_joinable(
    items: ItemTable, sources: Sequence[Source], fields: Sequence[ResolvedField]
) -> None:
    for field in fields:
        free = field.row_axis, field.alignment and field.alignment.axis
        others = [extent for axis, extent in enumerate(field.extents) if axis not in free]
        for extent in others if field.row_axis is not None else ():
            if item := int(np.argmax(extent != pick(extent, 0))):
                source = sources[field.source]
                raise ConfigError(
                    f"a row of {items.place_in(source, item)} has the shape "
                    f"{tuple(picks(others, item))} but one of {items.place_in(source, 0)} has "
                    f"{tuple(picks(others, 0))}, so no window can hold both; remove window_across"
                )


def tile_counts(config: DatasetConfig, extents: Sequence[Ints]) -> list[Ints]:
    """The tiles along each cropped axis. The last one is flush with the edge."""
    axes = zip(extents, config.crop or (), config.crop_stride or (), strict=True)
    return [-((crop - extent) // step) + 1 for extent, crop, step in axes]


def _check_names(config: DatasetConfig, fields: Sequence[ResolvedField]) -> None:
    taken = {f"{field.name}_shape" for field in fields if field.pad_value is not None}
    taken |= {f"{field.name}_{part}" for field in fields if field.as_csr for part in CSR_PARTS}
    taken |= {WINDOW_MASK} if any(config.window_pad) else set()
    taken |= set(SAMPLE_KEYS) if config.runs_code or config.decodes else set()
    for field in fields:
        if field.name in taken:
            raise ConfigError(
                f"the field {quoted(field.name)} has a name that h5feed itself gives here; "
                'choose another, as in fields = { other = "path" }'
            )


def _rows(
    config: DatasetConfig,
    items: ItemTable,
    sources: Sequence[Source],
    fields: Sequence[ResolvedField],
) -> Ints:
    if config.sample == "item":
        return 1
    counted = [
        (sources[field.source], field.extents[field.row_axis])
        for field in fields
        if field.row_axis is not None
    ]
    if not counted:
        raise ConfigError('no field has rows; add one that has, or set sample = "item"')
    first, rows = counted[0]
    for source, others in counted:
        if np.any(unequal := others != rows):
            item = int(np.argmax(unequal))
            raise ConfigError(
                f"{items.place_in(source, item)} has {pick(others, item)} rows but "
                f"{items.place_in(first, item)} has {pick(rows, item)}; the fields of a dataset "
                "must be equally long"
            )
    return rows


def _crop_extents(
    config: DatasetConfig,
    items: ItemTable,
    sources: Sequence[Source],
    fields: Sequence[ResolvedField],
    used: NDArray[np.bool_],
) -> tuple[Ints, ...]:
    if not config.crop:
        return ()
    if config.has_records:
        return config.tiled_size if config.crop_stride else ()
    cropped = [field for field in fields if field.crop_axes]
    if not cropped:
        raise ConfigError(
            f"crop {list(config.crop)} cuts no field: none has samples of {len(config.crop)} "
            'axes; for whole volumes set sample = "item", and for image files decode = "image"'
        )

    def measures(field: ResolvedField, item: int) -> str:
        extents = [pick(field.cuts[axis].count, item) for axis in field.crop_axes]
        scaled = f" at crop_scale {list(field.crop_scales)}" * (max(field.crop_scales) > 1)
        return f"{items.place_in(sources[field.source], item)} measures {extents}{scaled}"

    first = min(cropped, key=lambda field: field.crop_scales)
    grid = [
        first.cuts[a].count // n for a, n in zip(first.crop_axes, first.crop_scales, strict=True)
    ]
    for field in cropped:
        axes = zip(field.crop_axes, field.crop_scales, grid, config.crop, strict=True)
        for axis, scale, extent, crop in axes:
            if np.any(unequal := (field.cuts[axis].count != extent * scale) & used):
                item = int(np.argmax(unequal))
                if field is first:
                    raise ConfigError(f"{measures(field, item)}, which is no multiple; correct it")
                raise ConfigError(
                    f"{measures(field, item)} on the cropped axes but {measures(first, item)}; set "
                    "crop_scale on the finer field, or crop_axes, to [] for one that stays whole"
                )
            if not field.padded_crop and np.any(short := (extent < crop) & used):
                item = int(np.argmax(short))
                raise ConfigError(
                    f"{measures(field, item)}, less than the crop {list(config.crop)}; "
                    + _how_to_fit(config, field, item)
                )
    # A sample that is padded has one place for the crop, like one that is just as large.
    return tuple(map(collapse, map(np.maximum, grid, config.crop)))


def _how_to_fit(config: DatasetConfig, field: ResolvedField, item: int) -> str:
    """The advice for a sample that is too small. It never overrules the field's `crop_axes`."""
    crop, advice = config.crop or (), "take a smaller crop, or leave that item out"
    advice = advice if field.sparse else f"give the field a pad_value, {advice}"
    if (table := (config.fields or {}).get(field.name)) and table.crop_axes:
        return advice
    lengths = [pick(field.cuts[axis].count, item) for axis in field.axes]
    for first in reversed(range(len(lengths) - len(crop) + 1)):
        if all(length >= extent for length, extent in zip(lengths[first:], crop, strict=False)):
            return (
                f"a sample has the shape {tuple(lengths)}, and crop cuts its last axes unless told "
                f"otherwise; give the field crop_axes = {list(range(first, first + len(crop)))}, "
                f"or {advice}"
            )
    return advice


def _empty_items(
    config: DatasetConfig, items: ItemTable, rows: Ints, empty: NDArray[np.bool_]
) -> tuple[str, ...]:
    if empty.all():
        rows = broadcast(rows, len(items))
        longest = int(rows.argmax())
        if not rows[longest]:
            raise ConfigError(f"there are no samples: {items.item_place(0)} has no rows")
        raise ConfigError(
            f"there are no samples: the window has {config.window} rows, and the longest item, "
            f"{items.item_place(longest)}, has {rows[longest]}; shorten window or set window_pad"
        )
    if not empty.any():
        return ()
    reason = (
        f"are shorter than the window of {config.window} rows" if config.window else "are empty"
    )
    return (
        f"{empty.sum()} of {len(items)} items {reason} and give no samples, the first being "
        f"{items.item_place(int(empty.argmax()))}",
    )
