"""Turns users' Python values into those that a config file would give."""

import enum
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from h5feed._names import as_text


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
