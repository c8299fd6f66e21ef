"""The rules for what decode, prepare and a transform give: what varies, is padded and is cropped.

A value within nested dicts is named by its keys, joined with "/".
"""

from collections.abc import Iterable

from h5feed_protocol.messages import FieldInfo
from h5feed_server.catalog.model import Catalog


def follows_fields(catalog: Catalog) -> bool:
    """Whether a result varies and is padded like the field of its name, and not by `varying`."""
    config = catalog.config
    runs_code = catalog.transform or catalog.prepare
    return config.varying is None and not (runs_code and config.has_records)


def entry_in_varying(catalog: Catalog, name: str) -> str | None:
    """The entry that names this result, or else the innermost dict around it."""
    varying = catalog.config.varying or ()
    entries = [entry for entry in varying if f"{name}/".startswith(f"{entry}/")]
    return max(entries, key=len, default=None)


def pad_value(catalog: Catalog, name: str) -> float | None:
    varying, entry = catalog.config.varying, entry_in_varying(catalog, name)
    if entry is not None and isinstance(varying, dict):
        return varying[entry]
    if entry is None and not follows_fields(catalog):
        return None
    field = (catalog.config.fields or {}).get(name)
    return field.pad_value if field else None


def pad_values(catalog: Catalog, infos: Iterable[FieldInfo]) -> dict[str, float]:
    """By name, for those of these fields that are padded, and so come with their shapes."""
    names = {info.name: None for info in infos}
    values = {name: pad_value(catalog, name) for name in names if f"{name}_shape" in names}
    return {name: value for name, value in values.items() if value is not None}
