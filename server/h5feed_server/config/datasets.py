"""Spells out the shorthands of a dataset's table, so that one schema checks all its forms."""

import contextlib
import glob
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.messages import ROLES
from h5feed_protocol.text import quoted
from h5feed_server.config.model import (
    BoundsConfig,
    DatasetConfig,
    DatasetDefinition,
    FieldConfig,
    FocusConfig,
    NormalizeConfig,
    Restriction,
    Transform,
)
from h5feed_server.config.schema import (
    InvalidKey,
    Keys,
    as_table,
    convert,
    refuse_unknown,
    without_lines,
)

MAX_NAME = 1024

_UNCHANGED = {"mean": 0, "std": 1}
_DEPENDENTS: dict[str, tuple[str, ...]] = {
    "window": ("window_pad", "window_across"),
    "crop": ("crops_per_sample", "crop_stride", "crop_focus"),
    **{str(role): (f"{role}_args",) for role in ROLES},
}
"""The keys that go when the one that they need is removed."""
_TARGET = re.compile(r"[\w.]+:[\w.]+")


def named_dataset(name: str, table: object, folder: Path, keys: Keys) -> DatasetDefinition:
    if not 0 < len(name) <= MAX_NAME:
        raise InvalidKey(keys, f"a dataset's name must have 1 to {MAX_NAME} characters")
    config = dataset_config(table, keys)
    functions = {
        role: _function(
            getattr(config, role), getattr(config, f"{role}_args"), folder, (*keys, role)
        )
        for role in ROLES
    }
    return DatasetDefinition(name, folder, config, **functions)


def _function(
    target: str | None, arguments: dict[str, Any], folder: Path, keys: Keys
) -> Transform | None:
    if not target:
        return None
    if not _TARGET.fullmatch(target):
        reason = f'{quoted(target)} is not of the form "module:function"'
        reason += ", which has no folder and no .py" if ".py:" in target else ""
        raise InvalidKey(keys, reason)
    return Transform(target, arguments, (str(folder),))


def dataset_config(table: object, keys: Keys) -> DatasetConfig:
    table = dict(as_table(table, keys))
    if table.get("fields") is not None:
        table["fields"] = _fields(table["fields"], (*keys, "fields"))
    if table.get("segments") is not None:
        table["segments"] = _bounds(table["segments"], (*keys, "segments"))
    return convert(_with_inner_tables(table, keys), DatasetConfig, keys)


def changed(config: DatasetConfig, keys: Mapping[str, Any]) -> DatasetConfig:
    """The config with other values for some keys. None removes one, and `fields` are tables."""
    with without_lines():
        table = msgspec.structs.asdict(config) | _with_inner_tables(keys, ())
        table = {key: value for key, value in table.items() if value is not None}
        return convert(table, DatasetConfig, ())


def with_removals(keys: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that are to change a table, and None for its own that then lack what they need."""
    removed = (key for key in _DEPENDENTS if key in keys and keys[key] is None)
    unneeded = [other for key in removed for other in _DEPENDENTS[key]]
    roles = {role for role in ROLES if keys.get(role, table.get(role))}
    unneeded += [] if roles & {"prepare", "transform"} else ["varying"]
    unneeded += [] if roles else ["expose"]
    return dict.fromkeys(unneeded) | dict(keys)


def _with_inner_tables(given: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """The same keys, with the tables of `where`, `normalize` and `crop_focus` checked."""
    table = dict(given)
    if table.get("where") is not None:
        table["where"] = _conditions(table["where"], (*keys, "where"))
    if table.get("normalize") is not None:
        table["normalize"] = {
            name: _normalization(entry, (*keys, "normalize", name))
            for name, entry in as_table(table["normalize"], (*keys, "normalize")).items()
        }
    if table.get("crop_focus") is not None:
        inner = (*keys, "crop_focus")
        table["crop_focus"] = convert(as_table(table["crop_focus"], inner), FocusConfig, inner)
    return table


def _fields(fields: object, keys: Keys) -> dict[str, FieldConfig]:
    if isinstance(fields, str):
        fields = [fields]
    if isinstance(fields, list | tuple):
        if not all(isinstance(path, str) for path in fields):
            raise InvalidKey(keys, "a list of fields holds HDF5 paths only; use a table of names")
        # A glob stays its own name until the catalog has found what it matches.
        named = {
            path if glob.has_magic(path) else posixpath.basename(path.rstrip("/")): path
            for path in fields
        }
        if len(named) < len(fields):
            raise InvalidKey(keys, 'two paths end alike; name them, as in { x = "a/v", y = "b/v" }')
        fields = named
    tables = {}
    for name, field in as_table(fields, keys).items():
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME):
            raise InvalidKey(keys, f"a field's name must be text of 1 to {MAX_NAME} characters")
        tables[name] = _field(field, (*keys, name))
    return tables


def _field(field: object, keys: Keys) -> FieldConfig:
    table: dict[str, Any] = (
        {"path": field} if isinstance(field, str) else dict(as_table(field, keys))
    )
    if isinstance(table.get("static"), str) and "path" not in table:
        table |= {"path": table["static"], "static": True}
    if table.get("ragged") is not None:
        table["ragged"] = _bounds(table["ragged"], (*keys, "ragged"))
    return convert(table, FieldConfig, keys)


def _bounds(table: object, keys: Keys) -> BoundsConfig:
    if not isinstance(table, dict):
        raise InvalidKey(keys, 'expected a table, as in { lengths = "PATH" } or { ends = "PATH" }')
    refuse_unknown(table, BoundsConfig.__struct_fields__, keys)
    arrays: dict[str, object] = {}
    for key, value in table.items():
        if key == "last":
            listed = value if isinstance(value, list | tuple) else [value]
            arrays[key] = [_field(array, (*keys, key)) for array in listed]
        elif value is not None:
            arrays[key] = _field(value, (*keys, key))
    return convert(arrays, BoundsConfig, keys)


def _conditions(table: object, keys: Keys) -> dict[str, object]:
    return {
        name: convert(value, Restriction, (*keys, name)) if isinstance(value, dict) else value
        for name, value in as_table(table, keys).items()
    }


def _normalization(table: object, keys: Keys) -> NormalizeConfig:
    if not isinstance(table, dict) or not table:
        raise InvalidKey(keys, "expected a table, as in { mean = 0.5, std = 0.25 }")
    refuse_unknown(table, ("mean", "std"), keys)
    given = [_numbers(table.get(key, usual), (*keys, key)) for key, usual in _UNCHANGED.items()]
    try:
        mean, std = np.broadcast_arrays(*given)
    except ValueError:
        shapes = " and ".join(str(array.shape) for array in given)
        raise InvalidKey(keys, f"mean and std have the shapes {shapes}; give them one") from None
    if (std < 0).any():
        raise InvalidKey((*keys, "std"), f"{std.min()} is no deviation; give 0 or more")
    return NormalizeConfig(mean.shape, mean.tobytes(), np.where(std == 0, 1, std).tobytes())


def _numbers(given: object, keys: Keys) -> NDArray[np.float64]:
    """A client sends an array as its shape and its bytes, since it may have millions of numbers."""
    array: NDArray[Any] = np.empty(0)
    with contextlib.suppress(TypeError, ValueError):
        match given:
            case {"shape": [*shape], "data": bytes(data)}:
                array = np.frombuffer(data, "<f8").reshape(shape)
            case _:
                array = np.array(given)
    if array.dtype.kind not in "iuf" or not array.size:
        raise InvalidKey(keys, "expected a number, or lists of numbers that are equally long")
    if len(odd := array[~np.isfinite(array)]):
        raise InvalidKey(keys, f"it holds {odd[0]}; give finite numbers")
    return array.astype("<f8")
