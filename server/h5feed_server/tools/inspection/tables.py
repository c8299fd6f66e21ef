"""Writes a dataset's keys as TOML. Any name stays one string, with nothing in it unprintable."""

import re
from collections.abc import Mapping
from typing import Any

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted

_BARE = re.compile(r"[A-Za-z0-9_-]+")
_WIDTH = 100


def table_text(name: str, keys: Mapping[str, Any]) -> str:
    lines = [f"[datasets.{_key(name)}]"]
    for key, value in keys.items():
        if len(line := f"{key} = {_value(value)}") <= _WIDTH or isinstance(value, str):
            lines.append(line)
        elif isinstance(value, Mapping):
            lines += [f"{key}.{_key(inner)} = {_value(entry)}" for inner, entry in value.items()]
        else:
            lines += [f"{key} = [", *(f"    {_value(entry)}," for entry in value), "]"]
    return "\n".join(lines)


def is_writable(text: str) -> bool:
    """TOML has no way to write the bytes of a name that is not UTF-8."""
    return not re.search("[\ud800-\udfff]", text)


def _key(name: str) -> str:
    return name if _BARE.fullmatch(name) else _value(name)


def _value(value: object) -> str:
    match value:
        case str() if not is_writable(value):
            raise ConfigError(
                f"a config cannot name {quoted(value)}, which is not UTF-8; rename it"
            )
        case str():
            return '"' + "".join(map(_character, value)) + '"'
        case Mapping():
            return "{ " + ", ".join(f"{_key(k)} = {_value(v)}" for k, v in value.items()) + " }"
        case list():
            return "[" + ", ".join(map(_value, value)) + "]"
    return str(value).lower()


def _character(character: str) -> str:
    if character.isprintable():
        return f"\\{character}" if character in '"\\' else character
    code = ord(character)
    return f"\\u{code:04x}" if code < 1 << 16 else f"\\U{code:08x}"
