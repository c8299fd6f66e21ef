"""The rules for what decode, prepare and a transform give: what varies, is padded and is cropped.

A value within nested dicts is named by its keys, joined with "/".
"""

from collections.abc import Iterable, Sequence

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import quoted
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.samples import WINDOW_MASK

_MOST_CHANNELS = 4


def follows_fields(catalog: Catalog) -> bool:
    """Whether a result varies and is padded like the field of its name, and not by `varying`."""
    config = catalog.config
    runs_code = catalog.transform or catalog.prepare
    return config.varying is None and not (runs_code and config.has_records)


def entry_in_varying(catalog: Catalog, name: str) -> str | None:
    """The entry that names this result, or else the innermost dict around it."""
    entries = [one for one in catalog.config.varying or () if f"{name}/".startswith(f"{one}/")]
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


def crop_axes(catalog: Catalog, name: str, shape: Sequence[int | None]) -> tuple[int, ...]:
    """The axes that `crop` cuts of one value of a record, or none where it stays whole."""
    crop, field = catalog.config.crop or (), (catalog.config.fields or {}).get(name)
    chosen, rank = field.crop_axes if field else None, len(shape)
    if not crop or chosen == () or (field and (field.attr or field.csv) and not field.decode):
        return ()
    if name == WINDOW_MASK and any(catalog.config.window_pad):
        return ()
    if chosen is None:
        # A prepare may have moved an image's channels to the front, or dropped them.
        has_channels = field and field.decode and rank > 2 and (shape[-1] or 0) <= _MOST_CHANNELS
        stop = rank - bool(has_channels)
        return tuple(range(stop - len(crop), stop)) if stop >= len(crop) else ()
    axes = tuple(axis % rank for axis in chosen if -rank <= axis < rank)
    if len(set(axes)) != len(chosen):
        raise ConfigError(
            f"crop_axes {list(chosen)} must name different axes among the {rank} that "
            f"{quoted(name)} has after decode and prepare"
        )
    return axes
