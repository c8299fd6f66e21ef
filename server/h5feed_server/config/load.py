"""Turns a config file, bare files, flags or the arguments of `h5feed.open` into a config.

Shorthands are spelled out first, so that one schema checks them all.
"""

import glob
import logging
import os
import posixpath
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from h5feed_protocol import addresses
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Definition
from h5feed_protocol.text import printable, quoted, size, suggestion
from h5feed_server.config import host, limits
from h5feed_server.config.lines import line_of, syntax_advice
from h5feed_server.config.model import (
    MAX_WORKERS,
    BoundsConfig,
    Config,
    DatasetConfig,
    DatasetDefinition,
    FieldConfig,
    FocusConfig,
    Interval,
    Server,
    ServerConfig,
    Transform,
)
from h5feed_server.config.sizes import parse_size
from h5feed_server.store.versions import is_url, shown

T = TypeVar("T")
Keys = tuple[str, ...]

MAX_CONFIG = 16 << 20
MAX_NAME = 1024

log = logging.getLogger("h5feed.config")
log.setLevel(logging.WARNING)  # A private server, which logs only errors, must show these too.

_LEAST_DEFAULT_MEMORY = 1 << 20
_TARGET = re.compile(r"[\w.]+:[\w.]+")
_LISTS = ("listen", "files", "items", "crop_stride", "crop_axes", "varying", "expose")
_SIZES = ("memory", "cache_size", "shuffle_buffer")
_CHOICES = {
    "sample": '"row" or "item"',
    "shuffle_plan": '"auto", "full" or "blocks"',
    "name": '"item", "parent" or "file"',
    "decode": '"image"',
    "color": '"rgb", "gray", "rgba" or "raw"',
    "on": '"item" or "file"',
}
_NUMBERS_AS_TEXT = ("socket_mode", "select", "rows")
_LOADER_KEYS = (
    *("batch_size", "shuffle", "seed", "drop_last", "meta", "indices", "weights", "batch_sampler"),
    *("fixed_epoch", "rank", "world_size", "prefetch", "balance", "num_samples", "bucket_by"),
    *("map", "partitions"),
)
_TABLES: dict[str, type[msgspec.Struct]] = {
    "[server]": ServerConfig,
    "a [datasets.NAME] table": DatasetConfig,
    'a field\'s table, as in fields.x = { path = "images", dtype = "float32" }': FieldConfig,
}


class _InvalidKey(Exception):
    """A fault in one key of a config. It keeps the key's path, so that its line can be found."""

    def __init__(self, keys: Keys, reason: object) -> None:
        super().__init__(f"{printable('.'.join(keys))}: {reason}" if keys else str(reason))
        self.keys = keys


def is_config(location: str | Path) -> bool:
    return not is_url(str(location)) and Path(location).suffix.lower() == ".toml"


def located(location: str | Path) -> str:
    """A command's argument as an absolute path, or as the URL that it is."""
    text = str(location)
    return text if is_url(text) else str(Path(os.path.expanduser(text)).absolute())


def load(
    locations: Sequence[str | Path], flags: Mapping[str, Any] | None = None, *, serving: bool = True
) -> Config:
    """The config in one TOML file, or one that makes a dataset of each HDF5 file.

    `serving` is false where no server runs with these settings, so the host's limits do not apply.
    """
    paths = list(map(located, locations))
    if not any(map(is_config, paths)):
        return Config(server_settings(flags or {}, serving=serving), _bare(paths))
    if len(paths) > 1:
        raise ConfigError("give one config file, or else only HDF5 files")
    path = Path(paths[0])
    text = _text(path)
    try:
        tables = tomllib.loads(text)
        _refuse_unknown(tables, ("server", "datasets"), ())
        named = _table(tables.get("datasets", {}), ("datasets",))
        if not named:
            raise _InvalidKey(
                (), 'there is no dataset; add a [datasets.NAME] table with files = "…"'
            )
        server = _server(tables.get("server", {}), path.parent, flags or {}, serving)
        datasets = {
            name: _dataset(name, table, path.parent, ("datasets", name))
            for name, table in named.items()
        }
    except _InvalidKey as error:
        line = line_of(text, error.keys)
        raise ConfigError(f"{printable(path)}{f', line {line}' if line else ''}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{printable(path)} is not valid TOML: {printable(error)}{syntax_advice(text, error)}"
        ) from None
    return Config(server, datasets)


def server_settings(flags: Mapping[str, Any], *, serving: bool = True) -> Server:
    """The settings that flags alone give. `serving` is as for `load`."""
    try:
        return _server({}, Path.cwd(), flags, serving)
    except _InvalidKey as error:
        raise ConfigError(str(error)) from None


def defined(definition: Definition) -> DatasetDefinition:
    """The dataset that a call of `h5feed.open` describes."""
    for key in ServerConfig.__struct_fields__:
        if key in definition.keys:
            raise ConfigError(
                f"{key} is a setting of a daemon, and of those open takes only workers, memory, "
                "cache_dir and cache_size; leave it out, "
                "or run `h5feed serve` and use h5feed.connect"
            )
    try:
        config = _dataset_config(definition.keys, ())
    except _InvalidKey as error:
        raise ConfigError(str(error)) from None
    first = Path(definition.folder, shown(config.files[0]))
    if is_config(first):
        raise ConfigError(
            f"{printable(first)} is a config, and open takes HDF5 files; run `h5feed serve` on it, "
            'and get each of its datasets with h5feed.connect("NAME")'
        )
    transform, prepare = (
        Transform(target, {}, definition.search_path, pickled) if target else None
        for target, pickled in [
            (config.transform, definition.pickled),
            (config.prepare, definition.pickled_prepare),
        ]
    )
    return DatasetDefinition(_name_of(first), Path(definition.folder), config, transform, prepare)


def changed(config: DatasetConfig, keys: Mapping[str, Any]) -> DatasetConfig:
    """The config with other values for some keys. None removes one, and `fields` are tables."""
    table = msgspec.structs.asdict(config) | dict(keys)
    try:
        if keys.get("where") is not None:
            table["where"] = _conditions(keys["where"], ("where",))
        if keys.get("crop_focus") is not None:
            own = ("crop_focus",)
            table["crop_focus"] = _convert(_table(keys["crop_focus"], own), FocusConfig, own)
        return _convert({k: one for k, one in table.items() if one is not None}, DatasetConfig, ())
    except _InvalidKey as error:
        raise ConfigError(str(error)) from None


def _name_of(path: Path) -> str:
    """A file's stem. For a glob, what its names begin with, or else its folder."""
    if not glob.has_magic(path.stem):
        return path.stem
    starts = (re.split(r"[*?[]", part)[0].strip("-_. /") for part in reversed(path.parts))
    return next(filter(None, starts), "data")


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_CONFIG:
            raise ConfigError(f"{printable(path)} is larger than 16 MiB, so it is no config")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(
            f"cannot read the config {printable(path)}: {error.strerror}; check the path"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{printable(path)}, line {line}: the text is not UTF-8; save the file as UTF-8"
        ) from None


def _bare(locations: Sequence[str]) -> dict[str, DatasetDefinition]:
    datasets: dict[str, DatasetDefinition] = {}
    for location in locations:
        path = Path(shown(location))
        if path.stem in datasets:
            raise ConfigError(
                f"two files would both be the dataset {quoted(path.stem)}; name them in a config"
            )
        folder = Path.cwd() if is_url(location) else path.parent
        datasets[path.stem] = DatasetDefinition(path.stem, folder, DatasetConfig((location,)))
    return datasets


def _server(table: object, folder: Path, flags: Mapping[str, Any], serving: bool) -> Server:
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    _convert(given, ServerConfig, ())
    config = _convert({**_table(table, ("server",)), **given}, ServerConfig, ("server",))

    def resolved(key: str, resolve: Callable[[Path], T]) -> T:
        try:
            return resolve(Path.cwd() if key in given else folder)
        except ValueError as error:
            raise _InvalidKey((key,) if key in given else ("server", key), error) from None

    listen = resolved("listen", lambda base: [addresses.parse(a, base) for a in config.listen])
    token_file = resolved(
        "token_file", lambda base: base / os.path.expanduser(config.token_file or "")
    )
    cache_dir = None
    if named := config.cache_dir or os.environ.get("H5FEED_CACHE_DIR", "").strip():
        base = folder if config.cache_dir and "cache_dir" not in given else Path.cwd()
        cache_dir = resolved("cache_dir", lambda _: _local_folder(base, named))
    memory = config.memory or _default_memory()
    if serving:
        resolved("memory", lambda _: _check_memory(memory))
    return Server(
        listen=tuple(dict.fromkeys(listen)) or (addresses.default(),),
        socket_mode=resolved("socket_mode", lambda _: _mode(config.socket_mode)),
        workers=config.workers or min(host.usable_cores(), MAX_WORKERS),
        memory=memory,
        token_file=token_file if config.token_file else None,
        encrypt=config.encrypt,
        insecure=config.insecure,
        metrics=resolved("metrics", lambda _: _host_and_port(config.metrics)),
        max_clients=config.max_clients,
        task_timeout=config.task_timeout,
        cache_dir=cache_dir,
        cache_size=config.cache_size,
    )


def _local_folder(base: Path, name: str) -> Path:
    if is_url(name):
        raise ValueError("it must be a folder on a local disk, and not a URL")
    return base / os.path.expanduser(name)


def _default_memory() -> int:
    allowed = (limit.default_memory for limit in limits.process_limits())
    return max(min([host.usable_memory() // 2, *allowed]), _LEAST_DEFAULT_MEMORY)


def _check_memory(memory: int) -> None:
    """An allowance gets only a warning, since memory is taken as needed and the data may fit."""
    limits.check_memory(memory)
    if (allowance := host.memory_allowance()) and memory > allowance.size:
        log.warning(
            "memory is %s, but %s is %s, so the job may be slowed or killed once the cache "
            "fills; lower memory, leave it out to get half of that limit, or raise the limit",
            size(memory),
            allowance.name,
            size(allowance.size),
        )


def _mode(text: str) -> int:
    # The owner's digit also catches TOML's 0o660, which arrives as 432: writable by everyone.
    if not re.fullmatch(r"0?[67][0-7]{2}", text):
        raise ValueError(
            f'{quoted(text)} is not a mode that lets the owner in; write "600", "660" or "666", '
            "with the quotes"
        )
    return int(text, 8)


def _host_and_port(text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    name, _, port = text.rpartition(":")
    if not (name and port.isdecimal() and int(port) < 65536):
        raise ValueError(f'{quoted(text)} is not host:port; write for example "127.0.0.1:9555"')
    return name.strip("[]"), int(port)


def _dataset(name: str, table: object, folder: Path, keys: Keys) -> DatasetDefinition:
    if not 0 < len(name) <= MAX_NAME:
        raise _InvalidKey(keys, f"a dataset's name must have 1 to {MAX_NAME} characters")
    config = _dataset_config(table, keys)
    transform = _function(config.transform, config.transform_args, folder, (*keys, "transform"))
    prepare = _function(config.prepare, config.prepare_args, folder, (*keys, "prepare"))
    return DatasetDefinition(name, folder, config, transform, prepare)


def _function(
    target: str | None, arguments: dict[str, Any], folder: Path, keys: Keys
) -> Transform | None:
    if not target:
        return None
    if not _TARGET.fullmatch(target):
        reason = f'{quoted(target)} is not of the form "module:function"'
        reason += ", which has no folder and no .py" if ".py:" in target else ""
        raise _InvalidKey(keys, reason)
    return Transform(target, arguments, (str(folder),))


def _dataset_config(table: object, keys: Keys) -> DatasetConfig:
    table = dict(_table(table, keys))
    if table.get("fields") is not None:
        table["fields"] = _fields(table["fields"], (*keys, "fields"))
    if table.get("segments") is not None:
        table["segments"] = _bounds(table["segments"], (*keys, "segments"))
    if table.get("where") is not None:
        table["where"] = _conditions(table["where"], (*keys, "where"))
    if table.get("crop_focus") is not None:
        own = (*keys, "crop_focus")
        table["crop_focus"] = _convert(_table(table["crop_focus"], own), FocusConfig, own)
    return _convert(table, DatasetConfig, keys)


def _fields(fields: object, keys: Keys) -> dict[str, FieldConfig]:
    if isinstance(fields, str):
        fields = [fields]
    if isinstance(fields, list | tuple):
        if not all(isinstance(path, str) for path in fields):
            raise _InvalidKey(keys, "a list of fields holds HDF5 paths only; use a table of names")
        # A glob stays its own name until the catalog has found what it matches.
        named = {
            path if glob.has_magic(path) else posixpath.basename(path.rstrip("/")): path
            for path in fields
        }
        if len(named) < len(fields):
            raise _InvalidKey(
                keys, 'two paths end alike; name them, as in { x = "a/v", y = "b/v" }'
            )
        fields = named
    tables = {}
    for name, field in _table(fields, keys).items():
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME):
            raise _InvalidKey(keys, f"a field's name must be text of 1 to {MAX_NAME} characters")
        tables[name] = _field(field, (*keys, name))
    return tables


def _field(field: object, keys: Keys) -> FieldConfig:
    table: dict[str, Any] = {"path": field} if isinstance(field, str) else dict(_table(field, keys))
    if isinstance(table.get("static"), str) and "path" not in table:
        table |= {"path": table["static"], "static": True}
    if table.get("ragged") is not None:
        table["ragged"] = _bounds(table["ragged"], (*keys, "ragged"))
    return _convert(table, FieldConfig, keys)


def _bounds(table: object, keys: Keys) -> BoundsConfig:
    if not isinstance(table, dict):
        raise _InvalidKey(keys, 'expected a table, as in { lengths = "PATH" } or { ends = "PATH" }')
    _refuse_unknown(table, BoundsConfig.__struct_fields__, keys)
    arrays: dict[str, object] = {}
    for key, value in table.items():
        if key == "last":
            listed = value if isinstance(value, list | tuple) else [value]
            arrays[key] = [_field(one, (*keys, key)) for one in listed]
        elif value is not None:
            arrays[key] = _field(value, (*keys, key))
    return _convert(arrays, BoundsConfig, keys)


def _conditions(table: object, keys: Keys) -> dict[str, object]:
    return {
        name: _convert(one, Interval, (*keys, name)) if isinstance(one, dict) else one
        for name, one in _table(table, keys).items()
    }


def _table(value: object, keys: Keys) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _InvalidKey(keys, f"expected a table of keys, but found {quoted(value)[:80]}")
    return value


def _refuse_unknown(table: Mapping[str, Any], known: Sequence[str], keys: Keys) -> None:
    for key in table:
        if key not in known:
            homes = (home for home, kind in _TABLES.items() if key in kind.__struct_fields__)
            home = next(homes, None)
            advice = f"it belongs in {home}" if home else suggestion(str(key).lower(), known)
            if key in _LOADER_KEYS:
                advice = f"it belongs to the Loader, as in h5feed.Loader(dataset, {key}=…)"
            raise _InvalidKey((*keys, str(key)), f"unknown key; {advice}")


def _convert(table: Mapping[str, Any], kind: type[T], keys: Keys) -> T:
    _refuse_unknown(table, kind.__struct_fields__, keys)  # type: ignore[attr-defined]
    spelled = {}
    for key, value in table.items():
        if key == "crop" and type(value) is int:
            raise _InvalidKey(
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
                raise _InvalidKey((*keys, key), error) from None
        spelled[key] = value
    try:
        return msgspec.convert(spelled, kind)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        if not key:
            raise _InvalidKey(
                keys, reason.replace("Object missing required field", "add the key")
            ) from None
        reason = reason.replace(" | null", "").replace("Expected", "expected")
        reason = re.sub(r"Invalid enum value.*", f"expected {_CHOICES.get(key)}", reason)
        reason = re.sub(r"matching regex.*", "without a NUL character", reason)
        raise _InvalidKey(
            (*keys, key), f"{quoted(table[key])[:80]} is not valid: {reason}"
        ) from None
