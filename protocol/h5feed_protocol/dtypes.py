"""NumPy types as plain data. No description can yield a type that holds pointers."""

import re
from typing import Any

import numpy as np

from h5feed_protocol.errors import ProtocolError

DType = np.dtype[Any]

_SIMPLE = re.compile(r"[<>|](?:[biufcSUV][0-9]{1,9}|[Mm]8(?:\[[0-9]{0,9}[A-Za-z]{1,2}\])?)")
_MAX_DEPTH = 32


def describe(dtype: DType) -> Any:
    """A string for a simple type, a pair for an array type, a map for a compound."""
    if dtype.subdtype is not None:
        return [describe(dtype.base), list(dtype.shape)]
    if dtype.names is None or dtype.fields is None:
        return dtype.str
    return {
        "names": list(dtype.names),
        "formats": [describe(dtype.fields[name][0]) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }


def rebuild(description: Any) -> DType:
    """The inverse of `describe`. Raises ProtocolError for what that could not have given."""
    try:
        return _rebuild(description, 0)
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise ProtocolError(f"a type description is malformed: {error}") from None


def _rebuild(description: Any, depth: int) -> DType:
    match description:
        case _ if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        case str() if _SIMPLE.fullmatch(description):
            return np.dtype(description)
        case [base, [*shape]]:
            return np.dtype((_rebuild(base, depth + 1), tuple(shape)))
        case {"names": [*names], "formats": [*formats], "offsets": [*offsets], "itemsize": int(n)}:
            members = [_rebuild(member, depth + 1) for member in formats]
            return np.dtype({"names": names, "formats": members, "offsets": offsets, "itemsize": n})
    raise ValueError("it names no plain type")
