"""The fields that a client sees, and the columns that are computed and not read."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import CSR_PARTS
from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo, Start
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.casts import can_hold
from h5feed_server.catalog import crops
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.catalog.samples import SAMPLE_KEYS, WINDOW_MASK
from h5feed_server.ints import broadcast, pick, picks
from h5feed_server.plan import results
from h5feed_server.plan.runs import stored_runs
from h5feed_server.plan.samples import Samples, cropped

INT64, BOOL = np.dtype(np.int64), np.dtype(bool)
_CHANNELS = {"rgb": 3, "gray": 1, "rgba": 4, "raw": 1}


class SampleForm(NamedTuple):
    """The shape and type that every sample has in a dense column."""

    shape: tuple[int, ...]
    dtype: DType


def field_infos(catalog: Catalog) -> list[FieldInfo]:
    """The fields as a client sees them, where there is neither a transform nor a prepare.

    Only a decoded image can tell the type and the channels of a raw one.
    """
    infos = []
    for field in catalog.fields:
        shape: list[int | None] = [
            extent if type(extent) is int else None for extent in field.shape
        ]
        if field.sparse and field.as_csr:
            index = field.sparse.indices.dtype.str
            for part, dtype in zip(CSR_PARTS, (field.dtype.str, index, index), strict=True):
                name, width = f"{field.name}_{part}", int(field.shape[-1])
                columns = field.columns if part == "indices" else None
                infos.append(FieldInfo(name, (None,), dtype, width=width, columns=columns))
            continue
        if field.runs:
            shape.insert(field.runs.position + field.nested, None)
        shape += field.inner if field.variable and not field.text else ()
        described = None if field.text else dtypes.describe(field.dtype)
        padded = field.pad_value is not None
        listed = (field.ragged or field.variable) and not padded
        if catalog.config.has_records and not field.text and (field.image or not field.nested):
            shape = _shape_in_batch(catalog, field, shape)
            described, listed = "|u1" if field.image else described, None in shape and not padded
        padding = packed_padding(field.pad_value, described)
        infos.append(
            FieldInfo(
                field.name,
                tuple(shape),
                described,
                listed,
                field.categories,
                padding=padding,
                columns=field.columns,
                units=field.units or None,
                axes=field.dimensions,
            )
        )
        if padded:
            infos.append(FieldInfo(f"{field.name}_shape", (len(shape),), INT64.str))
    if any(catalog.config.window_pad):
        infos.append(FieldInfo(WINDOW_MASK, (catalog.config.window,), BOOL.str))
    return infos


def _shape_in_batch(
    catalog: Catalog, field: ResolvedField, shape: list[int | None]
) -> list[int | None]:
    """What decoding and the crop make of a stored sample's shape."""
    if image := field.image:
        size = image.resize if isinstance(image.resize, tuple) else (None, None)
        shape = [*(shape if field.dtype.kind in "SV" else shape[:-1]), *size]
        shape.append(_CHANNELS[image.color])
    axes = crops.axes_of_result(catalog, field.name, shape)
    crop = catalog.config.crop or ()
    scales = crops.scales_of(crop, (catalog.config.fields or {}).get(field.name))
    for axis, extent, scale in zip(axes, crop, scales, strict=False):
        shape[axis] = extent * scale
    return shape


def packed_padding(pad_value: Any, described: Any) -> bytes | None:
    """The value of `FieldInfo.padding`, for a field whose `dtype` is `described`."""
    if pad_value is None or described is None:
        return None
    dtype = dtypes.rebuild(described)
    # A value that the stored type cannot hold is meant for what a transform makes of the field.
    return np.full((), pad_value, dtype).tobytes() if can_hold(pad_value, dtype) else None


def normalized_infos(catalog: Catalog, infos: list[FieldInfo]) -> list[FieldInfo]:
    """The fields after `normalize`. Raises ConfigError where an entry does not suit its field."""
    known = {info.name: info for info in infos}
    for name, entry in (catalog.config.normalize or {}).items():
        info = known.get(name) or known.get(f"{name}_data")
        if info and info.width is not None:
            raise ConfigError(f"normalize would fill the sparse {quoted(name)}; remove sparse")
        if name not in known or not info:
            raise ConfigError(
                f"normalize names {quoted(name)}, which is not among the fields; "
                + suggestion(name, known)
            )
        if info.dtype is None or info.categories or dtypes.rebuild(info.dtype).kind not in "biuf":
            raise ConfigError(
                f"normalize takes real numbers, and {quoted(name)} has none; remove it"
            )
        _check_broadcast(catalog, info, entry.shape)
        dtype = normalized_type(dtypes.rebuild(info.dtype)).str
        padding = packed_padding(info.padding and results.pad_value(catalog, name), dtype)
        known[name] = msgspec.structs.replace(info, dtype=dtype, padding=padding)
    return list(known.values())


def normalized_type(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype.kind == "f" and dtype.itemsize > 4 else np.float32)


def _check_broadcast(catalog: Catalog, info: FieldInfo, shape: tuple[int, ...]) -> None:
    # Of a function's result that varies, no axis is known, so each sample is checked by itself.
    unknown = [None] if catalog.transform or catalog.prepare else []
    pairs = zip(shape[::-1], info.shape[::-1], strict=False)
    if len(shape) <= len(info.shape) and all(n == 1 or own in (n, *unknown) for n, own in pairs):
        return
    remedy = "give what statistics gives for this field, at the same crop and select"
    if len(shape) == 1 and shape[0] in info.shape:
        after = len(info.shape) - 1 - info.shape.index(shape[0])
        remedy = f"for a number a channel, give them the shape {(*shape, *[1] * after)}"
    raise ConfigError(
        f"normalize has the shape {shape} for {quoted(info.name)}, which does not broadcast "
        f"against a sample of the shape {info.shape}; {remedy}"
    )


def chosen_infos(catalog: Catalog, infos: list[FieldInfo], start: Start) -> list[FieldInfo]:
    """The fields that a client has asked for. Those that one field gives come together."""
    known = [info.name for info in infos]
    names = set(known if start.fields is None else start.fields)
    nested = [info.name for info in infos if info.path]
    valid = {*known, *(field.name for field in catalog.fields if field.as_csr)}
    for name in start.fields or ():
        if within := [inner for inner in nested if inner.startswith(f"{name}/")]:
            names.update(within)
        elif name not in valid:
            raise ConfigError(
                f"{catalog.name} has no field {quoted(name)}; {suggestion(name, known)}"
            )
    for name in results.pad_values(catalog, infos):
        if names & (pair := {name, f"{name}_shape"}):
            names |= pair
    for field in catalog.fields:
        parts = {field.name, *(f"{field.name}_{part}" for part in CSR_PARTS)}
        if field.as_csr and names & parts:
            names |= parts
    if start.meta and (taken := names.intersection(SAMPLE_KEYS)):
        raise ConfigError(
            f"{catalog.name} has a field {quoted(taken.pop())}, which meta=True would overwrite; "
            "give the field another name"
        )
    return [info for info in infos if info.name in names]


def meta_forms(catalog: Catalog) -> dict[str, SampleForm]:
    """The columns that `meta=True` adds."""
    forms = {name: SampleForm((), INT64) for name in ("_index", "_item", "_row")}
    if catalog.config.crop:
        forms["_origin"] = SampleForm((len(catalog.config.crop),), INT64)
    return {**forms, "_valid": SampleForm((), BOOL)}


def uniform_results(catalog: Catalog, infos: list[FieldInfo]) -> dict[str, SampleForm]:
    """Those of a sample's results that are of numbers, in one shape for all samples."""
    padded = results.pad_values(catalog, infos)
    padded |= {f"{name}_shape": 0 for name in padded}
    return {
        info.name: SampleForm(tuple(n or 0 for n in info.shape), dtypes.rebuild(info.dtype))
        for info in infos
        if not (info.listed or info.width or info.name in padded)
        and dtypes.rebuild(info.dtype).kind in "biufc"
    }


def computed_column(catalog: Catalog, name: str, samples: Samples, repeats: int) -> NDArray[Any]:
    """A meta column, the window's mask or a padded field's shapes. `repeats` only pad the batch."""
    count = len(samples)
    if name == "_valid":
        return np.arange(count) < count - repeats
    if name == WINDOW_MASK:
        rows = broadcast(samples.row, count)[:, None] + np.arange(catalog.config.window or 1)
        if (bounds := catalog.row_bounds) is not None:
            rows += bounds[broadcast(samples.item, count), None]
            return (rows >= 0) & (rows < int(bounds[-1]))
        return (rows >= 0) & (rows < broadcast(pick(catalog.rows, samples.item), count)[:, None])
    plain = {"_index": samples.index, "_item": samples.item, "_row": samples.row}
    if name in plain:
        return broadcast(plain[name], count)
    table = samples.origin
    for field in () if name == "_origin" else catalog.fields:
        if name == f"{field.name}_shape":
            table = picks(field.shape, samples.item)
            for axis, (_, extent) in cropped(catalog, field, samples.item, samples.origin).items():
                table[field.axes.index(axis)] = extent
            if field.runs:
                table.insert(field.runs.position, stored_runs(catalog, field, samples).length)
    return np.array([broadcast(column, count) for column in table], np.int64).reshape(-1, count).T
