"""netCDF-4 and the CF conventions: packed numbers, missing values, dimensions and times."""

import hashlib
import re
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType
from h5feed_server.formats import times
from h5feed_server.formats.model import ColumnNames, Dimension, Meaning, Number, Packing
from h5feed_server.formats.node import Node, as_name, as_names
from h5feed_server.index.encodings import Unservable

_OWN = ("_Netcdf4Coordinates", "_Netcdf4Dimid")
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
MARKS = frozenset({*_OWN, *PACKING})

DISPLACED = "_nc4_non_coord_"
"""netCDF puts this before the name of a variable whose own name a dimension has taken."""
_PLACEHOLDER = "This is a netCDF dimension but not a netCDF variable"
_DEFAULT_FILLS: dict[str, Number] = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    **dict.fromkeys(("f4", "f8"), 9.9692099683868690e36),
}
_MOST_COORDINATES = 1 << 16
_MOST_TIMES = 1 << 24


def meaning(node: Node) -> Meaning | None:
    if not node.is_array or node.handle.shape is None:
        return None
    if _is_placeholder(node):
        if node.parent / (DISPLACED + node.name):
            return Meaning(format="netCDF", parts={"values": f"../{DISPLACED}{node.name}"})
        problem = "is a netCDF dimension without values; name a variable instead"
        return Meaning(format="netCDF", problem=problem)
    scales = _scales(node)
    return variable(node, scales) if _is_netcdf(node, scales) else None


def why_no_data(node: Node) -> str:
    if node.name.startswith(DISPLACED):
        return f"is served as {node.name.removeprefix(DISPLACED)}"
    bare = node.is_array and _is_placeholder(node) and not node.parent / (DISPLACED + node.name)
    return "is a netCDF dimension without values" if bare else ""


def variable(node: Node, scales: list[Node | None]) -> Meaning:
    """What an array means as a variable with these dimensions, which may be none."""
    stored, shape = node.handle.dtype, _shape(node, scales)
    unsigned = node.text("_Unsigned").lower()
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((stored.kind, unsigned))
    dtype = np.dtype(stored.str.replace(stored.kind, kind)) if kind else stored
    numbers, short = stored.kind in "iuf", shape != node.handle.shape
    units = _units(node, scales) if numbers else ""
    names = [scale.name if scale else "" for scale in scales]
    timed = (axis for axis, name in enumerate(names) if re.search("time|sample", name.lower()))
    packing, problem = None, ""
    try:
        packing = _packing(node, dtype, short, bool(units)) if numbers else None
        times.check_calendar(units)
    except Unservable as error:
        problem = str(error)
    return Meaning(
        format="netCDF",
        shape=shape if short else None,
        dtype=str(dtype) if kind else "",
        packing=packing,
        unpack_problem=problem,
        units=units,
        columns=_names(node, scales),
        dimensions=tuple(map(_dimension, scales)),
        legend=_legend(node),
        sample_axis=next(timed, None),
    )


def _is_placeholder(node: Node) -> bool:
    return node.text("NAME").startswith(_PLACEHOLDER)


def _is_netcdf(node: Node, scales: list[Node | None]) -> bool:
    """Before version 4.4.1, netCDF left no mark of its own on a file, and few on its arrays."""
    root = node / "/"
    return (
        any(owner.has(mark) for owner in (node, *filter(None, scales)) for mark in _OWN)
        or any(map(root.has, ("_NCProperties", "_nc3_strict")))
        or bool(re.search(r"\b(CF-|COARDS)", root.text("Conventions")))
        or (any(scales) and any(map(node.has, PACKING)))
    )


def _scales(node: Node) -> list[Node | None]:
    """For each axis, the array that stands for its dimension."""
    if node.handle.rank == 1 and node.text("CLASS") == "DIMENSION_SCALE":
        return [node]
    listed = node.attribute("DIMENSION_LIST")
    if np.shape(listed) != (node.handle.rank,):
        return []
    try:
        scales = [node.follow(refs[0]) if np.size(refs) else None for refs in listed]
    except (Unservable, IndexError):  # Copying an array to another file breaks its references.
        return []
    return [scale if scale and scale.is_array and scale.handle.rank else None for scale in scales]


def _shape(node: Node, scales: list[Node | None]) -> tuple[int, ...]:
    """An unlimited dimension is as long as the longest variable that has it."""
    shape, limits = list(node.handle.shape), node.handle.get_space().get_simple_extent_dims(True)
    for axis, scale in enumerate(scales):
        if scale and limits[axis] >= 2**63:
            users = scale.attribute("REFERENCE_LIST")
            lengths = [0 if _is_placeholder(scale) else scale.handle.shape[0]]
            for reference, at in () if users is None else users.tolist():
                # The list keeps a variable that was deleted.
                if isinstance(user := scale.dereference(reference), h5py.h5d.DatasetID):
                    lengths += (user.shape or ())[at : at + 1]
            shape[axis] = max(shape[axis], *lengths)
    return tuple(shape)


def _coordinates(scale: Node | None) -> NDArray[Any] | None:
    """Text may be stored as a row of characters for each."""
    if not scale or _is_placeholder(scale) or not 1 < scale.handle.shape[0] <= _MOST_COORDINATES:
        return None
    if scale.handle.rank == 2 and scale.handle.dtype == "S1":
        return np.array([b"".join(row) for row in scale.read().tolist()], object)
    return scale.read() if scale.handle.rank == 1 else None


def _dimension(scale: Node | None) -> Dimension:
    name, values = as_name(scale.name) if scale else "", _coordinates(scale)
    if not scale or values is None or values.dtype.kind not in "iuf":
        return Dimension(name)
    values = values.astype(float) * _markers(scale, "scale_factor")[:1].prod()
    steps = np.diff(values)
    rounded = values.astype(np.float32) + np.float32(0)  # Files may differ in precision.
    members, order = (hashlib.sha256(v.data).hexdigest() for v in (np.sort(rounded), rounded))
    return Dimension(name, int((steps > 0).all()) - int((steps < 0).all()), members, order)


def _names(node: Node, scales: list[Node | None]) -> ColumnNames | None:
    """The coordinates of the last dimension that has text for them."""
    for axis, scale in reversed(list(enumerate(scales))):
        if scale and scale.handle.dtype.kind in "OS" and node.handle.dtype.kind in "iuf":
            values = _coordinates(scale)
            if values is not None and len(values) == node.handle.shape[axis]:
                return ColumnNames(axis, as_names(tuple(values)), local=True)
    return None


def _legend(node: Node) -> dict[str, str]:
    """What the numbers of an enumeration, or of a variable of flags, stand for."""
    if names := h5py.check_enum_dtype(node.handle.dtype):
        return {f"the value {number}": as_name(name) for name, number in names.items()}
    meanings = node.text("flag_meanings").split()
    values, masks = (_markers(node, name).tolist() for name in ("flag_values", "flag_masks"))
    what, numbers = ("value", values) if values else ("mask", masks)
    # Under masks, a value may come once for each.
    shared = values and masks
    return (
        {} if shared else {f"the {what} {n:g}": m for n, m in zip(numbers, meanings, strict=False)}
    )


def _units(node: Node, scales: list[Node | None]) -> str:
    """The bounds of a coordinate have its units."""
    owner, first = node, scales[0] if scales else None
    if first and node.name in (first.text("bounds"), first.text("climatology")):
        owner = node if node.has("units") else first
    return times.units_of(owner.text("units"), owner.text("calendar"))


def _packing(node: Node, dtype: DType, short: bool, is_time: bool) -> Packing | None:
    """None for numbers that are their own values. `dtype` is the stored one, with its true sign."""
    scale, offset = node.numbers("scale_factor")[:1], node.numbers("add_offset")[:1]
    packed = bool(scale.prod() != 1 or offset.sum() != 0)
    marked = (_markers(node, name) for name in ("_FillValue", "missing_value"))
    missing = [number for numbers in marked for number in _in_type(numbers, node, dtype)]
    low, high = _valid_range(node, dtype, packed)
    if dtype.kind != "f" and not (packed or short):
        ranged = low is not None or high is not None
        if not ranged and (not missing or (is_time and _lacks(node, dtype, missing))):
            return None
    # The guide gives bytes no default fill value, since all 256 may well be in use.
    if not node.has("_FillValue") and (dtype.itemsize > 1 or short):
        default = _DEFAULT_FILLS.get(node.handle.dtype.str[1:])
        missing += [] if default is None else _in_type(np.array([default]), node, dtype)
    factors = [factor.dtype for factor in (scale, offset) if len(factor) and packed]
    packing = Packing(
        np.result_type(np.float32, dtype, *factors).name,
        float(scale.prod()),
        float(offset.sum()),
        missing=tuple(dict.fromkeys(missing)),
        low=low,
        high=high,
    )
    return packing if packing.scales or packing.masks or short else None


def _lacks(node: Node, dtype: DType, numbers: list[Number]) -> bool:
    """Times stay exact integers unless one of them is really missing."""
    if np.prod(node.handle.shape, dtype=float) > _MOST_TIMES:
        return False
    return not np.isin(node.read().view(dtype), np.array(numbers, dtype)).any()


def _valid_range(node: Node, dtype: DType, packed: bool) -> list[Number | None]:
    """Floats beside packed integers are in the unpacked unit, against the rules, and go unused."""
    bounds = _markers(node, "valid_range")
    apart = (_markers(node, name) for name in ("valid_min", "valid_max"))
    given = bounds[:, None] if len(bounds) == 2 else apart
    return [
        None
        if packed and dtype.kind != "f" and bound.dtype.kind == "f"
        else next(iter(_in_type(bound[:1], node, dtype)), None)
        for bound in given
    ]


def _markers(node: Node, attribute: str) -> NDArray[Any]:
    """No stored number equals text such as "N/A", so that marks nothing."""
    try:
        return node.numbers(attribute)
    except Unservable:
        return np.empty(0)


def _in_type(numbers: NDArray[Any], node: Node, dtype: DType) -> list[Number]:
    """Those that an element can equal. Under `_Unsigned` they may be written with either sign."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return [number for number in numbers.astype(dtype).tolist() if number == number]
    whole = [int(n) for n in numbers.tolist() if np.isfinite(n) and n == int(n)]
    limits, stored = np.iinfo(dtype), np.iinfo(node.handle.dtype)
    return [
        (number - limits.min) % 2**limits.bits + limits.min
        for number in whole
        if min(limits.min, stored.min) <= number <= max(limits.max, stored.max)
    ]
