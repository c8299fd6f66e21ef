"""Takes values as users pass them: names as text or bytes, NumPy's numbers, paths and enums."""

import contextlib
import enum
import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def as_text(name: Any) -> Any:
    """Decodes bytes as the server decodes the names in a file. Other values stay as they are."""
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes | bytearray) else name


def checked_int(name: str, value: Any, low: int, high: int) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= (number := operator.index(value)) <= high:
            return number
    raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r:.80}")


def optional_int(name: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else checked_int(name, value, low, high)


def checked_name(argument: str, given: object) -> str:
    if not (isinstance(name := as_text(given), str) and 0 < len(name) <= 1024):
        raise ValueError(f"{argument} must be the name of a field, not {given!r:.80}")
    return name


def plain(value: Any, is_path: bool = False) -> Any:
    """The value as a config file would give it: text, numbers, lists and dicts."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike) or (is_path and isinstance(value, bytes)):
        return os.fsdecode(value)
    value = as_text(value)
    if isinstance(value, enum.Enum):
        return plain(value.value, is_path)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, Mapping):
        named = ((str(plain(key)), item) for key, item in value.items())
        return {key: plain(item, key == "files") for key, item in named}
    if isinstance(value, Iterable):
        return [plain(item, is_path) for item in value]
    raise TypeError(f"a {type(value).__name__} is neither text, a number, a list nor a dict")
