"""The config's tables. A value of these types is consistent in itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.addresses import Address
from h5feed_protocol.text import quoted
from h5feed_server.config.selection import parse_rows, parse_selection

MAX_WORKERS = 512
MAX_FIELDS = 4096
DEFAULT_SHUFFLE_BUFFER = 4 << 30
MAX_SIDE = 1 << 16

_Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Padding = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Axis = Annotated[int, msgspec.Meta(ge=-64, le=64)]
_Text = Annotated[str, msgspec.Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
_Patterns = Annotated[tuple[_Text, ...], msgspec.Meta(min_length=1)]
_Box = Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1, max_length=32)]

Color = Literal["rgb", "gray", "rgba", "raw"]
Label = bool | int | float | str
"""A value that a config compares with a field's."""
_Labels = Annotated[tuple[Label, ...], msgspec.Meta(min_length=1)]


class FieldConfig(msgspec.Struct, frozen=True):
    """A field's table, as the user wrote it."""

    path: _Text = "."
    attr: _Text | None = None
    static: bool = False
    column: _Text | _Patterns | None = None
    files: _Patterns | None = None
    axis: _Axis = 0
    select: str | None = None
    crop_axes: tuple[_Axis, ...] | None = None
    crop_scale: _Box | None = None
    dtype: _Text | None = None
    pad_value: bool | int | float | None = None
    sparse: bool = False
    ragged: "BoundsConfig | None" = None
    per_item: bool = False
    order: Literal["natural", "stored"] | None = None
    rows: _Text | None = None
    name: Literal["item", "parent", "file"] | None = None
    csv: _Text | None = None
    key: _Text | None = None
    on: Literal["item", "file"] = "item"
    categorical: bool | _Labels = False
    unpack: bool | None = None
    units: _Text | None = None
    default: Label | None = None
    decode: Literal["image"] | None = None
    color: Color = "rgb"
    resize: int | tuple[int, int] | None = None
    upright: bool = True
    bits: Annotated[int, msgspec.Meta(ge=8, le=16)] | None = None

    def __post_init__(self) -> None:
        if self.select is not None:
            parse_selection(self.select)
        if self.rows is not None:
            parse_rows(self.rows)
        as_text = self.dtype == "str"
        if self.dtype and not as_text and not _is_number(self.dtype):
            raise ValueError(
                f"dtype {quoted(self.dtype)} is not one of NumPy's number types; write for "
                'example "float32", "int64" or "bool"'
            )
        for key, (others, reason) in _EXCLUSIONS.items():
            if key in self.given and (clash := [other for other in others if other in self.given]):
                raise ValueError(f"{reason}; remove {clash[0]}")
        listed = self.categorical if isinstance(self.categorical, tuple) else ()
        sides = self.resize if isinstance(self.resize, tuple) else (self.resize,)
        _check(
            {
                "an attribute is never cropped; remove crop_axes": self.attr and self.crop_axes,
                "this field is served whole; remove crop_scale": (
                    self.crop_scale and (self.is_served_whole or self.crop_axes == ())
                ),
                f"resize counts pixels, from 1 to {MAX_SIDE}": any(
                    side is not None and not 1 <= side <= MAX_SIDE for side in sides
                ),
                "on belongs to a csv; name one, or remove it": not self.csv and "on" in self.given,
                'key finds each item\'s row in a csv, or in an array with a path from "/"; name '
                "one, or remove key": (
                    self.key and not self.csv and (self.path[0] != "/" or "{item}" in self.path)
                ),
                "a csv needs a column; name it as the header does": self.csv and not self.column,
                "on says what the key column is compared with; add key": (
                    "on" in self.given and not self.key
                ),
                "order says how rows pair with items, under per_item or in a csv without key; "
                "remove it": self.order and not (self.per_item or (self.csv and not self.key)),
                "a csv must be a local file; download it": self.csv and "://" in self.csv,
                'color, resize, upright and bits belong to images; add decode = "image", or '
                "remove them": (
                    not self.decode and {"color", "resize", "upright", "bits"} & self.given
                ),
                'color = "raw" keeps every bit of an image; remove bits': (
                    self.color == "raw" and self.bits
                ),
                "an array with per_item has rows for all items, so none can lack one; remove "
                "default, or find the rows by key": (
                    self.default is not None and self.per_item and not self.csv
                ),
                "categorical lists a category twice": len(set(listed)) < len(listed),
                "a list of columns is stacked as numbers; give each column a field of its own": (
                    isinstance(self.column, tuple) and (self.categorical or as_text)
                ),
            }
        )

    @property
    def is_served_whole(self) -> bool:
        """Whether no crop cuts it."""
        return bool(self.attr or self.csv or self.name or self.sparse) and not self.decode

    @property
    def given(self) -> set[str]:
        """The keys that ask for something. `unpack = false` goes with every other."""
        defaults = zip(self.__struct_fields__, self.__struct_defaults__, strict=True)
        keys = {key for key, default in defaults if getattr(self, key) != default}
        return keys if self.unpack else keys - {"unpack"}

    @property
    def column_names(self) -> tuple[str, ...]:
        """Those in `column`, whether it is one name or a list."""
        return (self.column,) if isinstance(self.column, str) else self.column or ()

    @property
    def has_rows(self) -> bool:
        return not (self.static or self.attr or self.per_item or self.name or self.key)


_OF_ARRAYS = (
    "path",
    "attr",
    "static",
    "files",
    "axis",
    "rows",
    "ragged",
    "sparse",
    "unpack",
    "units",
)
_EXCLUSIONS = {
    "name": (
        (*_OF_ARRAYS, "csv", "column", "per_item", "default"),
        "name gives a name, and reads no array",
    ),
    "default": (
        ("ragged", "decode"),
        "a default stands for plain values, and not for runs or images",
    ),
    "csv": (_OF_ARRAYS, "this field comes from a CSV file, and not from an array"),
    "decode": (
        ("dtype", "categorical", "unpack", "sparse", "csv", "name"),
        "decode takes the bytes as they are stored, and gives pixels",
    ),
    "key": (("per_item", "static", "rows", "attr"), "key already finds each item's row"),
    "attr": (
        ("rows", "ragged", "sparse", "unpack"),
        "an attribute is never cut or unpacked",
    ),
    "per_item": (("static", "rows"), "per_item gives each item one row of the array"),
    "static": (("rows",), "a static field is given whole, or as select cuts it"),
    "categorical": (("unpack", "sparse"), "a categorical field holds codes"),
    "sparse": (
        ("pad_value", "static"),
        "sparse = true delivers each sample's own rows, and dense rows come without it",
    ),
}
_KEYS_OF_BOUNDS = {"path", "attr", "column", "files", "axis", "select", "dtype"}
_KEYS_OF_BOUNDS |= {"csv", "key", "on"}


class BoundsConfig(msgspec.Struct, frozen=True):
    """The table of `segments` or of `ragged`: which array says where rows are cut."""

    lengths: FieldConfig | None = None
    ends: FieldConfig | None = None
    starts: FieldConfig | None = None
    last: tuple[FieldConfig, ...] = ()

    def __post_init__(self) -> None:
        if sum(bool(getattr(self, key)) for key in self.__struct_fields__) != 1 + self.is_paired:
            raise ValueError(
                'give one of lengths, ends, starts and last, as in { ends = "PATH" }, or starts '
                "together with ends or lengths"
            )
        if len({(array.csv, array.key, array.on) for array in self.arrays}) > 1:
            raise ValueError("give all bounds the same csv, key and on")
        for array in self.arrays:
            if others := sorted(array.given - _KEYS_OF_BOUNDS):
                raise ValueError(f"bounds are read from one array as it is; remove {others[0]}")
            if isinstance(array.column, tuple):
                raise ValueError("bounds are read from one column; name it without a list")

    @property
    def is_paired(self) -> bool:
        """Whether each segment has a start of its own, so that they may overlap and leave gaps."""
        return bool(self.starts and (self.ends or self.lengths))

    @property
    def arrays(self) -> tuple[FieldConfig, ...]:
        return tuple(filter(None, (self.lengths, self.ends, self.starts, *self.last)))


class Restriction(msgspec.Struct, frozen=True, rename={"excluded": "not"}):
    """A condition of `where` in a table: bounds, which are included, and values to leave out."""

    min: int | float | None = None
    max: int | float | None = None
    excluded: Label | _Labels | None = None

    def __post_init__(self) -> None:
        if self.min is None and self.max is None and self.excluded is None:
            raise ValueError("give min, max or not")


Condition = Label | _Labels | Restriction


class NormalizeConfig(msgspec.Struct, frozen=True):
    """A field's entry in `normalize`. Both are float64 arrays of one shape, and no `std` is 0."""

    shape: tuple[int, ...]
    mean: bytes
    std: bytes

    def arrays(self) -> list[NDArray[np.float64]]:
        return [np.frombuffer(data, "<f8").reshape(self.shape) for data in (self.mean, self.std)]


class FocusConfig(msgspec.Struct, frozen=True):
    """The table of `crop_focus`."""

    field: _Text
    share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0


def _check(rules: Mapping[str, object]) -> None:
    """Raises the first message whose rule is broken."""
    for message, broken in rules.items():
        if broken:
            raise ValueError(message)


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
    shuffle_buffer: int | None = None
    shuffle_plan: Literal["auto", "full", "blocks"] | None = None
    segments: BoundsConfig | None = None
    item_axis: _Axis | None = None
    window_across: bool = False
    items_from: _Text | None = None
    where: dict[str, Condition] | None = None
    crop_focus: FocusConfig | None = None
    prepare: _Text | None = None
    prepare_args: dict[str, Any] = msgspec.field(default_factory=dict)
    varying: tuple[_Text, ...] | dict[str, bool | int | float] | None = None
    expose: tuple[_Text, ...] = ()
    normalize: dict[str, NormalizeConfig] | None = None
    batch_transform: _Text | None = None
    batch_transform_args: dict[str, Any] = msgspec.field(default_factory=dict)
    missing: Literal["error", "skip"] = "error"

    def __post_init__(self) -> None:
        fields = (self.fields or {}).values()
        crop_axes = [field.crop_axes for field in fields if field.crop_axes]
        scales = [field.crop_scale for field in fields if field.crop_scale]
        by_item, cutter = self.sample == "item", self.segments and self.segments.arrays[0]
        rules = {
            "fields is empty; name some, or leave the key out": self.fields == {},
            f"there are more than {MAX_FIELDS} fields": len(fields) > MAX_FIELDS,
            'window and stride count rows, so they cannot go with sample = "item"; remove one': (
                by_item and (self.window or self.stride > 1)
            ),
            "window_pad needs a window": any(self.window_pad) and not self.window,
            "crops_per_sample, crop_stride, crop_axes and crop_scale need a crop": (
                not self.crop
                and (self.crops_per_sample > 1 or self.crop_stride or crop_axes or scales)
            ),
            "crop_scale is one number, or has as many as crop": any(
                len(scale) not in (1, len(self.crop or ())) for scale in scales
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
            "prepare_args needs a prepare": self.prepare_args and not self.prepare,
            "batch_transform_args needs a batch_transform": (
                self.batch_transform_args and not self.batch_transform
            ),
            "varying names results of prepare or transform; without either, remove it": (
                self.varying is not None and not (self.prepare or self.transform)
            ),
            "crop_focus looks at stored arrays, so it cannot go with decode or prepare; remove "
            "it, and cut the crop in a transform": self.crop_focus and self.has_records,
            "crop_stride counts its tiles ahead, which takes every image to have one resize = "
            "[height, width], a crop of two axes within that, and no prepare; set those, or "
            "remove crop_stride": self.crop_stride and self.has_records and not self.tiled_size,
            "without prepare or a transform, clients may name every field; remove expose": (
                self.expose and not self.runs_code
            ),
            "axis says where the rows are, but this field is given whole; remove it": any(
                field.axis and not self._counts_rows(field) for field in fields
            ),
            "segments and item_axis each say what an item is; remove one": (
                self.segments and self.item_axis is not None
            ),
            "the runs of a ragged field follow each other; give it one kind of bounds": any(
                field.ragged and field.ragged.is_paired for field in fields
            ),
            "segments with starts of their own are no one series; remove window_across": (
                self.window_across and self.segments and self.segments.is_paired
            ),
            "a field from the csv of segments gets each segment's own line; remove its key": (
                cutter and cutter.csv and any(f.key and f.csv == cutter.csv for f in fields)
            ),
            "window_across needs a window": self.window_across and not self.window,
            "crop_focus moves random crops; set crop, and no crop_stride": (
                self.crop_focus and (not self.crop or self.crop_stride)
            ),
            "crop_focus looks within one item, so it cannot go with window_across; remove one": (
                self.crop_focus and self.window_across
            ),
            'sparse = true gives equally many rows for each sample, and sample = "item" does not; '
            "remove sparse to get dense rows": (
                by_item
                and any(field.sparse and not (field.per_item or field.key) for field in fields)
            ),
        }
        _check(rules)

    @property
    def buffer_size(self) -> int:
        """`shuffle_buffer`, or its default."""
        return self.shuffle_buffer or DEFAULT_SHUFFLE_BUFFER

    @property
    def runs_code(self) -> bool:
        return bool(self.prepare or self.transform or self.batch_transform)

    @property
    def decodes(self) -> bool:
        return any(field.decode for field in (self.fields or {}).values())

    @property
    def has_records(self) -> bool:
        """Whether each sample is made whole and kept, and only then cropped."""
        return bool(self.prepare) or self.decodes

    @property
    def tiled_size(self) -> tuple[int, ...]:
        """The size of every decoded image, where that is known and holds a crop of two axes."""
        images = [field for field in (self.fields or {}).values() if field.decode]
        sizes = {field.resize for field in images if not field.crop_scale}
        size, crop = sizes.pop() if len(sizes) == 1 else None, self.crop or ()
        if self.prepare or not isinstance(size, tuple) or len(crop) != 2:
            return ()
        return size if size[0] >= crop[0] and size[1] >= crop[1] else ()

    def _counts_rows(self, field: FieldConfig) -> bool:
        if field.per_item or field.key or field.ragged or field.rows:
            return True
        return field.has_rows and (self.sample == "row" or self.segments is not None)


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
    prepare: Transform | None = None
    batch_transform: Transform | None = None


class ServerConfig(msgspec.Struct, frozen=True):
    """The server's table, as the user wrote it."""

    listen: tuple[str, ...] = ()
    socket_mode: str = "600"
    workers: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORKERS)] | None = None
    memory: int | None = None
    token_file: _Text | None = None
    encrypt: bool | None = None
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
    """Whether TCP is encrypted wherever it takes a token."""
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
