"""Casts between number types. Rounding is allowed, and any other change of a value is an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType

WIDEN = "give the field a dtype that holds all its values"
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class OutOfRange(ValueError):
    """A value that the wanted type cannot hold."""


def misfits(values: NDArray[Any], dtype: DType) -> NDArray[np.bool_]:
    """For each value, whether a cast would wrap it around, or make it infinite or a number."""
    with np.errstate(all="ignore"):
        result: NDArray[np.bool_]
        if dtype.kind in "fc":
            result = np.isfinite(values) & ~np.isfinite(values.astype(dtype))
        elif dtype.kind == "b":
            result = values != values
        elif values.dtype.kind == "f":
            # Unlike the largest integer, the one after it is a power of two, which floats hold.
            limits, whole = np.iinfo(dtype), np.trunc(values, dtype=np.result_type(values, "f8"))
            result = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
        else:
            result = (values < np.iinfo(dtype).min) | (values > np.iinfo(dtype).max)
    return result


def can_hold(value: float, dtype: DType) -> bool:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value)
    if dtype.kind in "fc":
        return not misfits(np.array([value], np.float64), dtype).any()
    return dtype.kind == "b" and value in (0, 1)


def cast(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    _check(values, dtype)
    return values.astype(dtype, copy=False)


def as_compared(values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The values as they are served. Those that do not fit stay, so that `where` can drop them."""
    wrong = misfits(values, dtype) if _may_not_fit(values.dtype, dtype) else np.False_
    if not wrong.any():
        return values.astype(dtype, copy=False)
    return np.where(wrong, values, np.where(wrong, 0, values).astype(dtype))


def parsed(texts: Sequence[str], dtype: DType) -> NDArray[Any]:
    """Raises ValueError for text that is no number of this type."""
    try:
        if dtype.kind == "b":  # To NumPy, "False" and "0" are true.
            return np.array([_TRUTHS[text.strip().lower()] for text in texts], bool)
        if dtype.kind in "iu":
            return np.array(list(map(int, texts)), dtype)
    except (KeyError, OverflowError):
        raise OutOfRange(f"not a value of {dtype}") from None
    return cast(np.array(list(map(float if dtype.kind == "f" else complex, texts))), dtype)


def _may_not_fit(old: DType, new: DType) -> bool:
    return old != new and old.kind in "iufc" and not np.can_cast(old, new)


def _check(values: NDArray[Any], dtype: DType) -> None:
    if _may_not_fit(values.dtype, dtype) and (wrong := misfits(values, dtype)).any():
        raise OutOfRange(f"it has the value {values[wrong].flat[0]}, which {dtype} cannot hold")
