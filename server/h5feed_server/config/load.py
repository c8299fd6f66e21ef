"""Turns a config file, bare files, flags or the arguments of `h5feed.open` into a config."""

import bisect
import contextlib
import glob
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import ROLES, Definition, View
from h5feed_protocol.text import listing, printable, quoted, suggestion
from h5feed_protocol.urls import is_url, shown
from h5feed_server.config.datasets import dataset_config, named_dataset, with_removals
from h5feed_server.config.model import (
    Config,
    DatasetConfig,
    DatasetDefinition,
    Server,
    ServerConfig,
    Transform,
)
from h5feed_server.config.schema import InvalidKey, as_table, refuse_unknown, without_lines
from h5feed_server.config.server import resolved_server

MAX_CONFIG = 16 << 20
_PRIVATE_KEYS = "workers", "memory", "cache_dir", "cache_size", "task_timeout"
_STATEMENT = re.compile(r"^[ \t]*+(?:\[|[^#\n=]++=)", re.MULTILINE)
_ATTEMPTS = 64
"""Lines inside a multi-line value can look like statements. Up to this many are skipped."""

_COMMON_MISTAKES = {
    r"^\s*```": "remove the Markdown fence",
    r"[\u2018-\u201e]": "text needs straight quotes",
    r"[^\S \t]|[\u200b\ufeff]": "replace the unusual space by a plain one",
    r"\\": "a path with backslashes needs single quotes",
    r"=\s*(?:True|False)\b": "write true and false in lower case",
    r"=\s*[^\s\"'\[{]": "text needs straight quotes around it",
}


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
    with _tables_of(path) as (table, named):
        server = resolved_server(table, path.parent, flags or {}, serving)
        datasets = {
            name: named_dataset(name, table, path.parent, ("datasets", name))
            for name, table in named.items()
        }
    return Config(server, datasets)


@contextlib.contextmanager
def _tables_of(path: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """A config's server table, and its datasets' by name. A fault in the block gets its line."""
    text = _text(path)
    try:
        tables = tomllib.loads(text)
        refuse_unknown(tables, ("server", "datasets"), ())
        named = as_table(tables.get("datasets", {}), ("datasets",))
        if not named:
            raise InvalidKey(
                (), 'there is no dataset; add a [datasets.NAME] table with files = "…"'
            )
        yield as_table(tables.get("server", {}), ("server",)), named
    except InvalidKey as error:
        line = line_of(text, error.keys)
        raise ConfigError(f"{printable(path)}{f', line {line}' if line else ''}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{printable(path)} is not valid TOML: {printable(error)}{syntax_advice(text, error)}"
        ) from None


def private_settings(path: Path, flags: Mapping[str, Any]) -> Server:
    """What a private server takes of a config: its resources, and no way for others to reach it."""
    with _tables_of(path) as (table, _):
        refuse_unknown(table, ServerConfig.__struct_fields__, ("server",))
        taken = {key: table[key] for key in _PRIVATE_KEYS if key in table}
        return resolved_server(taken, path.parent, flags, serving=True)


def server_settings(flags: Mapping[str, Any], *, serving: bool = True) -> Server:
    """The settings that flags alone give. `serving` is as for `load`."""
    with without_lines():
        return resolved_server({}, Path.cwd(), flags, serving)


def defined(definition: Definition) -> DatasetDefinition:
    """The dataset that a call of `h5feed.open` describes."""
    for key in ServerConfig.__struct_fields__:
        if key in definition.keys:
            raise ConfigError(
                f"{key} is a setting of a daemon, and of those open takes only workers, memory, "
                "cache_dir and cache_size; leave it out, "
                "or run `h5feed serve` and use h5feed.connect"
            )
    dataset = _of_config(definition) if definition.config else _of_files(definition)
    return with_functions(dataset, definition)


def with_functions(dataset: DatasetDefinition, sent: Definition | View) -> DatasetDefinition:
    """Gives a dataset the functions that its table names: those that were sent, or else its own."""
    functions: dict[str, Any] = {}
    for role in ROLES:
        if not (target := getattr(dataset.config, role)):
            functions[role] = None
        elif role in sent.functions:
            functions[role] = Transform(target, {}, sent.search_path, sent.functions[role])
    return msgspec.structs.replace(dataset, **functions)


def _of_files(definition: Definition) -> DatasetDefinition:
    with without_lines():
        config = dataset_config(definition.keys, ())
    first = Path(definition.folder, shown(config.files[0]))
    if is_config(first):
        raise ConfigError(
            f"{printable(first)} is a config; give open its local path alone, and not in a list"
        )
    return DatasetDefinition(_name_of(first), Path(definition.folder), config)


def _of_config(definition: Definition) -> DatasetDefinition:
    path, name = Path(definition.config), definition.name
    with _tables_of(path) as (_, named):
        if name is None and len(named) > 1:
            raise ConfigError(
                f"{printable(path)} has the datasets {listing(named)}; choose one, as in "
                f"dataset={quoted(next(iter(named)))}"
            )
        name = next(iter(named)) if name is None else name
        if name not in named:
            raise ConfigError(
                f"{printable(path)} has no dataset {quoted(name)}; {suggestion(name, named)}"
            )
        # The table is checked by itself first, since only its own faults have a line.
        dataset = named_dataset(name, named[name], path.parent, ("datasets", name))
    overrides = with_removals(definition.keys, named[name])
    # A function's arguments go with it.
    table = named[name] | {f"{key}_args": None for key in overrides} | overrides
    with without_lines():
        config = dataset_config({key: table[key] for key in table if table[key] is not None}, ())
    if "files" in overrides:  # As in any call of open, these start from the current folder.
        files = tuple(_from_folder(definition.folder, pattern) for pattern in config.files)
        config = msgspec.structs.replace(config, files=files)
    functions = {
        key: msgspec.structs.replace(function, arguments=getattr(config, f"{key}_args"))
        if getattr(config, key)
        else None
        for key, function in msgspec.structs.asdict(dataset).items()
        if isinstance(function, Transform)
    }
    return msgspec.structs.replace(dataset, config=config, **functions)


def _from_folder(folder: str, pattern: str) -> str:
    if is_url(pattern):
        return pattern
    path = os.path.join(folder, pattern := os.path.expanduser(pattern))
    is_literal = os.path.lexists(path) or not glob.has_magic(pattern)
    return path if is_literal else os.path.join(glob.escape(folder), pattern)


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


def syntax_advice(text: str, error: Exception) -> str:
    """The line that a parser's error speaks of, and the likely mistake, to follow that error."""
    number = re.search(r"at line ([0-9]+)", str(error))
    if not number:
        return "; check that every quote and bracket is closed"
    line = text.split("\n")[int(number[1]) - 1]
    twice = re.search("twice|overwrite|mutate", str(error)) and "a key or table may stand only once"
    mistakes = (advice for form, advice in _COMMON_MISTAKES.items() if re.search(form, line))
    mistake = twice or next(mistakes, None)
    return f" in `{printable(line[:120])}`; {mistake or 'write key = value, or [datasets.NAME]'}"


def line_of(text: str, keys: Sequence[str]) -> int | None:
    """In valid TOML, the line of the nested key, or else of the nearest table around it.

    tomllib keeps no positions, and searching the text would be misled by comments and by equal keys
    in other tables. So the parser itself is asked how much of the text it needs to see the key.
    """
    depth = _depth(tomllib.loads(text), keys)
    if not depth:
        return None
    starts = [found.start() for found in _STATEMENT.finditer(text)] + [len(text)]

    def is_written(statement: int) -> bool:
        for stop in starts[statement + 1 : statement + 1 + _ATTEMPTS]:
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return _depth(tomllib.loads(text[:stop]), keys) == depth
        return True

    first = bisect.bisect_left(range(len(starts) - 1), True, key=is_written)
    return text.count("\n", 0, starts[first]) + 1


def _depth(value: Any, keys: Sequence[str]) -> int:
    """How many of the keys can be followed."""
    if keys and isinstance(value, dict) and keys[0] in value:
        return 1 + _depth(value[keys[0]], keys[1:])
    return 0
