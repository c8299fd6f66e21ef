"""The config's tables. A value of these types is consistent in itself."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from h5feed_protocol.addresses import Address
from h5feed_protocol.text import quoted
from h5feed_server.config.selection import parse_selection

MAX_WORKERS = 512
MAX_FIELDS = 4096

_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Padding = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Axis = Annotated[int, msgspec.Meta(ge=-64, le=64)]
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_Patterns = Annotated[tuple[_Text, ...], msgspec.Meta(min_length=1)]
_Box = Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1, max_length=32)]


class FieldConfig(msgspec.Struct, frozen=True):
    """A field's table, as the user wrote it."""

    path: _Text = "."
    attr: _Text | None = None
    static: bool = False
    column: _Text | None = None
    files: _Patterns | None = None
    axis: _Axis = 0
    select: str | None = None
    crop_axes: tuple[_Axis, ...] | None = None
    dtype: _Text | None = None
    pad_value: bool | int | float | None = None

    def __post_init__(self) -> None:
        if self.select is not None:
            parse_selection(self.select)
        if self.attr and self.crop_axes:
            raise ValueError("an attribute is never cropped; remove crop_axes")
        if self.dtype and not (self.attr and self.dtype == "str") and not _is_number(self.dtype):
            raise ValueError(
                f"dtype {quoted(self.dtype)} is not one of NumPy's number types; write for "
                'example "float32", "int64" or "bool"'
            )

    @property
    def has_rows(self) -> bool:
        return not (self.static or self.attr)


def _is_number(name: str) -> bool:
    try:
        return np.dtype(name).kind in "biufc"
    except (TypeError, ValueError, SyntaxError):
        return False


class DatasetConfig(msgspec.Struct, frozen=True):
    """A dataset's table, as the user wrote it."""

    files: _Patterns
    items: _Patterns = ("/",)
    sample: Literal["row", "item"] = "row"
    fields: dict[str, FieldConfig] | None = None
    window: _Positive | None = None
    stride: _Positive = 1
    window_pad: tuple[_Padding, _Padding] = (0, 0)
    crop: _Box | None = None
    crops_per_sample: _Positive = 1
    crop_stride: _Box | None = None
    transform: _Text | None = None
    transform_args: dict[str, Any] = msgspec.field(default_factory=dict)
    shuffle_buffer: int = 4 << 30
    shuffle_plan: Literal["auto", "full", "blocks"] = "auto"

    def __post_init__(self) -> None:
        fields = (self.fields or {}).values()
        crop_axes = [field.crop_axes for field in fields if field.crop_axes]
        by_item = self.sample == "item"
        rules = {
            "fields is empty; name some, or leave the key out": self.fields == {},
            f"there are more than {MAX_FIELDS} fields": len(fields) > MAX_FIELDS,
            'window and stride count rows, so they cannot go with sample = "item"; remove one': (
                by_item and (self.window or self.stride > 1)
            ),
            "window_pad needs a window": any(self.window_pad) and not self.window,
            "crops_per_sample, crop_stride and crop_axes need a crop": (
                not self.crop and (self.crops_per_sample > 1 or self.crop_stride or crop_axes)
            ),
            "crop_stride makes a grid and crops_per_sample draws at random; remove one": (
                self.crop_stride and self.crops_per_sample > 1
            ),
            "crop_stride and crop_axes must have as many entries as crop": any(
                len(entries) != len(self.crop or ())
                for entries in filter(None, [self.crop_stride, *crop_axes])
            ),
            "a crop_stride above the crop would leave gaps between the tiles; lower it": any(
                step > extent
                for step, extent in zip(self.crop_stride or (), self.crop or (), strict=False)
            ),
            "transform_args needs a transform": self.transform_args and not self.transform,
            "axis says where the rows are, but this field is given whole; remove it": any(
                field.axis and (by_item or not field.has_rows) for field in fields
            ),
        }
        for message, broken in rules.items():
            if broken:
                raise ValueError(message)


class Transform(msgspec.Struct, frozen=True):
    """A function for the workers to run, which only they ever import or unpickle."""

    target: str
    arguments: dict[str, Any]
    search_path: tuple[str, ...]
    pickled: bytes = b""
    """From `h5feed.open`: the function or its name, and its arguments."""


class DatasetDefinition(msgspec.Struct, frozen=True):
    """A dataset's table, with the context that gives it meaning."""

    name: str
    folder: Path
    config: DatasetConfig
    transform: Transform | None = None


class ServerConfig(msgspec.Struct, frozen=True):
    """The server's table, as the user wrote it."""

    listen: tuple[str, ...] = ()
    socket_mode: str = "600"
    workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)] | None = None
    memory: int | None = None
    token_file: _Text | None = None
    encrypt: bool = False
    insecure: bool = False
    metrics: _Text | None = None
    max_clients: Annotated[int, msgspec.Meta(ge=1, le=65536)] = 1024
    task_timeout: Annotated[float, msgspec.Meta(ge=1, le=10**6)] = 600
    cache_dir: _Text | None = None
    cache_size: int | None = None


class Server(msgspec.Struct, frozen=True):
    """The server's table with every default, path and address resolved."""

    listen: tuple[Address, ...]
    socket_mode: int
    workers: int
    memory: int
    token_file: Path | None
    encrypt: bool
    insecure: bool
    metrics: tuple[str, int] | None
    max_clients: int
    task_timeout: float
    cache_dir: Path | None = None
    cache_size: int | None = None


class Config(msgspec.Struct, frozen=True):
    """A whole config: the server's settings, and the datasets by name."""

    server: Server
    datasets: dict[str, DatasetDefinition]
