"""A dataset's fields as users see them. On the wire a batch is flat, and users get nested dicts."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import quoted, suggestion

Paths = dict[str, tuple[str, ...]]

META_KEYS = "_index", "_item", "_row", "_origin", "_valid"
"""What the server adds to a batch under `meta=True`. A mix adds "_dataset" as well."""


class _FieldPair(NamedTuple):
    """The two entries that a `Field` unpacks to."""

    shape: tuple[int | None, ...]
    """None on the axes that vary."""
    dtype: np.dtype[Any]
    """`object` for variable-length strings."""


class Field(_FieldPair):
    """What one sample holds of a field, as `Dataset.fields` gives it: a shape and a type."""

    categories: list[Any] | None = None
    """What the codes of a categorical field stand for."""
    columns: list[str] | None = None
    """The names along its labelled axis, such as genes."""
    units: str | None = None
    """What its times count."""
    width: int | None = None
    """For the three arrays of a sparse field, the number of the matrix's columns."""


def field_of(info: FieldInfo) -> Field:
    field = Field(info.shape, dtype_of(info))
    field.categories = None if info.categories is None else list(info.categories)
    field.columns = list(info.columns) if info.columns else None
    field.units, field.width = info.units or None, info.width
    return field


def dtype_of(info: FieldInfo) -> np.dtype[Any]:
    return np.dtype(object) if info.dtype is None else dtypes.rebuild(info.dtype)


def empty_column(info: FieldInfo) -> Any:
    if info.width is not None:  # A matrix without rows still has one row pointer.
        return np.zeros(int(info.name.endswith("_indptr")), dtype_of(info))
    return [] if info.listed else np.empty((0, *(n or 0 for n in info.shape)), dtype_of(info))


def matrices_of(infos: Iterable[FieldInfo]) -> list[list[str]]:
    """For each sparse field, the names of its data, its indices and its row pointers."""
    names = [info.name for info in infos if info.width is not None]
    return [names[at : at + 3] for at in range(0, len(names), 3)]


def unknown_field(name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"there is no field {quoted(name)}; {suggestion(str(name), known)}")


def paths_of(infos: Iterable[FieldInfo]) -> Paths:
    """For each field that lies within nested dicts, the keys that lead to it."""
    return {info.name: info.path for info in infos if info.path}


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `nested`: each value under its name in `Dataset.fields`."""
    flat: dict[str, Any] = {}
    for key, value in batch.items():
        if isinstance(value, dict):
            flat |= {f"{key}/{name}": inner for name, inner in flattened(value).items()}
        else:
            flat[key] = value
    return flat
