"""Serves NaN in place of a field's default, so that `statistics` counts only stored values."""

import math

import numpy as np
from msgspec.structs import replace

from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.config.model import DatasetConfig


def filled_fields(catalog: Catalog) -> tuple[str, ...]:
    """The value of `Opened.filled`. What a function has made of a default cannot be told."""
    fields = () if catalog.prepare or catalog.transform else catalog.fields
    return tuple(field.name for field in fields if _is_filled(catalog.config, field))


def unfilled(config: DatasetConfig, base: Catalog, name: str) -> DatasetConfig:
    """`config` is that of a view of `base`, and names all its fields."""
    tables = dict(config.fields or {})
    for field in base.fields:
        if field.name == name and _is_filled(config, field):
            table = tables[name]
            dtype = table.dtype if np.dtype(table.dtype or field.dtype).kind == "f" else "float64"
            tables[name] = replace(table, default=math.nan, dtype=dtype, sparse=False)
    return replace(config, fields=tables)


def _is_filled(config: DatasetConfig, field: ResolvedField) -> bool:
    table = (config.fields or {}).get(field.name)
    is_numbers = field.dtype.kind in "iuf" and not (field.text or field.categories)
    return bool(table and table.default is not None and is_numbers)
