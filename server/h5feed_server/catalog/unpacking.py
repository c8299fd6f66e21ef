"""Works out the arithmetic that makes each array's stored numbers values of one meaning."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server import ints
from h5feed_server.catalog.columns import table_column
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.meanings import Meanings
from h5feed_server.catalog.values import Values
from h5feed_server.formats import times
from h5feed_server.formats.model import Kind, Packing
from h5feed_server.kernels import library
from h5feed_server.kernels.arithmetic import Unpacking
from h5feed_server.kernels.conversions import as_number, conversion
from h5feed_server.kernels.copies import Arithmetic, CopyPlan

_Step = tuple[Fraction, Fraction]
"""The scale and the offset that lead from one unit of time to another."""
_SAME: _Step = Fraction(1), Fraction(0)
_NOT_A_TIME = np.iinfo(np.int64).min


def with_unpacking(content: Content, meanings: Meanings, place: Callable[[int], str]) -> Content:
    """Adds the units of times and any arithmetic, with the type that this gives."""
    config, source, member = content.config, content.source, content.member
    if config.unpack and not source.holds_only("iuf"):
        raise ConfigError(f"{place(0)} is not an array of plain numbers; remove unpack")
    units, steps = _steps(content, meanings, place)
    packings = [meaning.packing for meaning in meanings.distinct]
    if not any(packings) and set(steps) == {_SAME}:
        return content._replace(units=units)
    if isinstance(member, tuple):
        raise ConfigError(f"units converts one column of {place(0)}; give it a field of its own")
    stored = [
        e.member(member)[0].base
        for e in source.encodings
        if member in (None, *(e.dtype.names or ()))
    ]
    whole = all(n.denominator == 1 and abs(n) < 2**63 for step in steps for n in step)
    if not any(packings) and whole and all(dtype.kind in "iu" for dtype in stored):
        dtype = np.dtype(np.int64)
        scales, offsets = ([int(step[part]) for step in steps] for part in (0, 1))
        unpacking = Unpacking.of(scales, offsets, times=True, missing=[[_NOT_A_TIME]] * len(steps))
    else:
        floats = [np.float32 if set(steps) == {_SAME} else np.float64]
        dtype = np.result_type(*floats, *stored, *(p.dtype for p in packings if p))
        channels = ints.largest(source.shape[1]) if len(source.shape) > 1 else 1
        unpacking = _in_floats(packings, steps, dtype == np.float32, channels)
    arrays = ints.broadcast(meanings.of_array, source.size)
    tables = {key: getattr(unpacking, key)[arrays] for key in ("scale", "offset", "limits")}
    dtype = np.dtype(config.dtype or dtype) if config.dtype != "str" else dtype
    if dtype.kind == "c":
        raise ConfigError(f"{place(0)} is unpacked to real numbers; give the field another dtype")
    return content._replace(unpacking=replace(unpacking, **tables), dtype=dtype, units=units)


def _steps(
    content: Content, meanings: Meanings, place: Callable[[int], str]
) -> tuple[str, list[_Step]]:
    """The units in which the field counts time, and the step to them from each meaning's."""
    member, found = content.member, {}
    for array, meaning in zip(meanings.first_arrays, meanings.distinct, strict=True):
        owner = table_column(meaning, member) if isinstance(member, str) else meaning
        if owner and meaning.kind is not Kind.ABSENT and not meaning.empty:
            found[array] = owner.units
    leader = next((array for array, units in found.items() if units), None)
    if leader is None:
        if content.config.units:
            raise ConfigError(f"{place(0)} has no units of time to convert; remove units")
        return "", [_SAME] * len(meanings.distinct)
    target, steps = content.config.units or found[leader], {}
    for array, units in found.items():
        try:
            if not units and " since " not in target:
                continue  # Not every duration is marked as one.
            steps[array] = times.conversion(units, target)
        except ValueError as error:
            other = "units is" if content.config.units else f"{place(leader)} counts"
            raise ConfigError(
                f"{place(array)} counts {quoted(units) if units else 'no unit of time'} but "
                f"{other} {quoted(target)}, and {error}; write the files alike, or set "
                "unpack = false for the stored numbers"
            ) from None
    return target, [steps.get(array, _SAME) for array in meanings.first_arrays]


def _in_floats(
    packings: Sequence[Packing | None], steps: Sequence[_Step], single: bool, channels: int
) -> Unpacking:
    given = [packing or Packing("") for packing in packings]
    by_channel = any(packing.gains for packing in given)
    return Unpacking.of(
        [
            p.scale * np.array(p.gains or 1.0) * float(s[0])
            for p, s in zip(given, steps, strict=True)
        ],
        [p.offset * float(s[0]) + float(s[1]) for p, s in zip(given, steps, strict=True)],
        single=single,
        axis=1 if by_channel else None,
        length=channels if by_channel else 1,
        valid=[
            (-np.inf if p.low is None else p.low, np.inf if p.high is None else p.high)
            for p in given
        ],
        missing=[
            (*p.missing, *[_NOT_A_TIME] * (s != _SAME)) for p, s in zip(given, steps, strict=True)
        ],
    )


def unpacked(values: Values, unpacking: Unpacking, index: Sequence[int | None]) -> NDArray[Any]:
    """`index` has the place along each axis of which only one was read."""
    stored, shape, axis = values.data, values.shape or (1,), unpacking.axis
    computed = unpacking.computed_in(stored.dtype)
    results = np.empty(len(stored), np.int64 if unpacking.times else computed)
    row = np.arange(len(values.first)) * unpacking.scale.shape[1]
    row += 0 if axis is None else index[axis] or 0
    along = [int(number == axis) for number in range(len(shape))]
    reads, writes = (ints.strides(shape, array.itemsize)[:-1] for array in (stored, results))
    plan = CopyPlan(
        values.first * stored.itemsize,
        values.first * results.itemsize,
        shape[-1] * stored.itemsize,
        shape[:-1],
        reads,
        writes,
        conversion(stored.dtype, computed) or as_number(computed),
        arithmetic=Arithmetic(results.dtype, unpacking, row=row, row_strides=along),
    )
    library.copy(plan, stored.view(np.uint8), results.view(np.uint8))
    return results
