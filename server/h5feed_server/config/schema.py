"""Checks one table against its type in `model`, and words each fault by the key that has it."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted, suggestion
from h5feed_server.config.model import (
    DatasetConfig,
    FieldConfig,
    ServerConfig,
)
from h5feed_server.config.sizes import parse_size

T = TypeVar("T")
Keys = tuple[str, ...]

_LISTS = ("listen", "files", "items", "crop_stride", "crop_axes", "crop_scale", "varying", "expose")
_SIZES = ("memory", "cache_size", "shuffle_buffer")
_NUMBERS_AS_TEXT = ("socket_mode", "select", "rows")
_LOADER_KEYS = (
    *("batch_size", "shuffle", "seed", "drop_last", "meta", "indices", "weights", "batch_sampler"),
    *(
        "fixed_epoch",
        "rank",
        "world_size",
        "prefetch",
        "balance",
        "num_samples",
        "bucket_by",
        "max_size",
    ),
    *("map", "partitions", "on_error"),
)
_TABLES: dict[str, type[msgspec.Struct]] = {
    "[server]": ServerConfig,
    "a [datasets.NAME] table": DatasetConfig,
    'a field\'s table, as in fields.x = { path = "images", dtype = "float32" }': FieldConfig,
}


class InvalidKey(Exception):
    """A fault in one key of a config. It keeps the key's path, so that its line can be found."""

    def __init__(self, keys: Keys, reason: object) -> None:
        super().__init__(f"{printable('.'.join(keys))}: {reason}" if keys else str(reason))
        self.keys = keys


@contextlib.contextmanager
def without_lines() -> Iterator[None]:
    """Raises an `InvalidKey` as a ConfigError, for keys that come from no file."""
    try:
        yield
    except InvalidKey as error:
        raise ConfigError(str(error)) from None


def as_table(value: object, keys: Keys) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidKey(keys, f"expected a table of keys, but found {quoted(value)[:80]}")
    return value


def refuse_unknown(table: Mapping[str, Any], known: Sequence[str], keys: Keys) -> None:
    for key in table:
        if key not in known:
            homes = (home for home, kind in _TABLES.items() if key in kind.__struct_fields__)
            home = next(homes, None)
            advice = f"it belongs in {home}" if home else suggestion(str(key).lower(), known)
            if key in _LOADER_KEYS:
                advice = f"it belongs to the Loader, as in h5feed.Loader(dataset, {key}=…)"
            raise InvalidKey((*keys, str(key)), f"unknown key; {advice}")


def convert(table: Mapping[str, Any], kind: type[T], keys: Keys) -> T:
    refuse_unknown(table, kind.__struct_encode_fields__, keys)  # type: ignore[attr-defined]
    spelled = {}
    for key, value in table.items():
        if key == "crop" and type(value) is int:
            raise InvalidKey(
                (*keys, key),
                f"give an extent for each axis to cut, as in {[value] * 3} for a cube, "
                f"{[value] * 2} for a square or {[value]} for the last axis alone",
            )
        if key in _LISTS and isinstance(value, str | int):
            value = [value]
        elif key in _NUMBERS_AS_TEXT and type(value) is int:
            value = str(value)
        elif key in _SIZES and value is not None:
            try:
                value = parse_size(value)
            except ValueError as error:
                raise InvalidKey((*keys, key), error) from None
        spelled[key] = value
    try:
        return msgspec.convert(spelled, kind)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        if not key:
            raise InvalidKey(
                keys, reason.replace("Object missing required field", "add the key")
            ) from None
        reason = reason.replace(" | null", "").replace("Expected", "expected")
        if reason.startswith("Invalid enum value"):
            *others, last = map(quoted, _choices(get_type_hints(kind)[key]))
            reason = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
        reason = re.sub(r"matching regex.*", "without a NUL character", reason)
        raise InvalidKey(
            (*keys, key), f"{quoted(table[key])[:80]} is not valid: {reason}"
        ) from None


def _choices(hint: object) -> list[str]:
    """The words of every `Literal` within a type."""
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [word for part in get_args(hint) for word in _choices(part)]
