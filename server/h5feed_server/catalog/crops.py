"""The rules of `crop`: which axes it cuts, and where. Boxes and records both follow them."""

from collections.abc import Sequence

from h5feed_protocol.columns import CSR_PARTS
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.samples import WINDOW_MASK
from h5feed_server.config.model import FieldConfig
from h5feed_server.ints import Ints

_MOST_CHANNELS = 4


def origin_of(draw: Ints, room: Ints) -> Ints:
    """Where a random crop begins, on an axis that is longer than the crop by `room`."""
    return draw % (room + 1)


def cropped_axes(
    crop: Sequence[int], field: FieldConfig | None, rank: int, subject: str, channels: bool = False
) -> tuple[int, ...]:
    """Among the axes of a sample's array. By default they are the last, before any `channels`."""
    chosen = field.crop_axes if field else None
    if not crop or chosen == () or (field and field.is_served_whole):
        return ()
    if chosen is None:
        stop = rank - channels
        return tuple(range(stop - len(crop), stop)) if stop >= len(crop) else ()
    axes = tuple(axis % rank for axis in chosen if -rank <= axis < rank)
    if len(set(axes)) != len(chosen):
        raise ConfigError(
            f"crop_axes {list(chosen)} must name different axes among the {rank} of {subject}"
        )
    return axes


def scales_of(crop: Sequence[int], field: FieldConfig | None) -> tuple[int, ...]:
    """For each axis of the crop, how many times finer the field is than the crop's grid."""
    scales = (field and field.crop_scale) or (1,)
    return scales * (len(crop) // len(scales))


def axes_of_result(catalog: Catalog, name: str, shape: Sequence[int | None]) -> tuple[int, ...]:
    """Those of one value of a record."""
    config, (stem, _, part) = catalog.config, name.rpartition("_")
    field, matrix = (config.fields or {}).get(name), (config.fields or {}).get(stem)
    if (name == WINDOW_MASK and any(config.window_pad)) or (
        matrix and matrix.sparse and part in CSR_PARTS
    ):
        return ()
    # A prepare may have moved an image's channels to the front, or dropped them.
    channels = field and field.decode and len(shape) > 2 and (shape[-1] or 0) <= _MOST_CHANNELS
    subject = f"{quoted(name)} after decode and prepare"
    return cropped_axes(config.crop or (), field, len(shape), subject, bool(channels))
