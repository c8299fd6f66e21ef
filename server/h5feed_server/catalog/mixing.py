"""What a mix needs of a dataset, so that a column, a category and a unit of time mean one thing.

Its client sends an alignment as one of a view's changes. That may reorder, renumber and convert
what is served, and never reaches anything else.
"""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server.catalog.identity import digest
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.config.model import DatasetConfig, FieldConfig, Label

ALIGNED_KEYS = "column", "categorical", "units"
"""The keys by which an alignment makes other values of a field's arrays."""


class FieldAlignment(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How one field is to agree with that of another dataset."""

    order: str = ""
    """The numbers of its columns in their new order, with blanks between them."""
    categorical: tuple[Label, ...] = ()
    units: str = ""
    dtype: Literal["int64", "float64"] | None = None
    """Widens its times."""


def meanings_of(catalog: Catalog) -> dict[str, str]:
    """The value of `Opened.meanings`. Digests give away nothing of a field that code hides."""
    meanings = {
        field.name: (field.columns, field.categories, field.units, [d for _, d in field.dimensions])
        for field in catalog.fields
    }
    return {digest([name]): digest([ascii(told)]) for name, told in meanings.items() if any(told)}


def with_alignment(config: DatasetConfig, base: Catalog, given: Any) -> DatasetConfig:
    """`config` is that of a view of `base`, and names all its fields."""
    try:
        wanted = msgspec.convert(given, dict[str, FieldAlignment])
    except msgspec.ValidationError as error:
        raise ConfigError(f"align is not valid: {error}") from None
    tables, served = dict(config.fields or {}), {field.name: field for field in base.fields}
    if config.runs_code or base.config.runs_code or wanted.keys() - tables.keys():
        raise ConfigError("align takes the fields of a dataset that runs no code")
    for name, alignment in wanted.items():
        try:
            if name in (config.normalize or ()):
                raise ValueError("normalize relies on it as it is")
            keys = _keys(tables[name], served[name], alignment)
            tables[name] = FieldConfig(**msgspec.structs.asdict(tables[name]) | keys)
        except ValueError as error:
            raise ConfigError(
                f"{quoted(name)} differs in its columns, categories or units, and {error}; give "
                "the field the same column, categorical or units in all datasets"
            ) from None
    return replace(config, fields=tables)


def _keys(table: FieldConfig, field: ResolvedField, wanted: FieldAlignment) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if wanted.order:
        names = table.column if isinstance(table.column, tuple) else field.columns or ()
        order = wanted.order.split(maxsplit=len(names))
        if table.select is not None:
            raise ValueError("select picks from it by position")
        if sorted(order) != sorted(map(str, range(len(names)))):
            raise ValueError("the order does not have each column once")
        keys["column"] = tuple(names[int(number)] for number in order)
    if wanted.categorical:
        own, listed = set(field.categories or ()), set(wanted.categorical)
        # A longer list would give codes to the labels that a fixed one hides.
        if not own or own - listed or (isinstance(table.categorical, tuple) and listed - own):
            raise ValueError("its list of categories is fixed")
        keys["categorical"] = wanted.categorical
    for key, value in {"units": wanted.units, "dtype": wanted.dtype}.items():
        if value and (not field.units or table.dtype not in (None, "float64")):
            raise ValueError('its dtype may not hold all times, as "float64" would')
        keys |= {key: value} if value else {}
    return keys
