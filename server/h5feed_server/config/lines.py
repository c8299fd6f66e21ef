"""Finds the line on which a key is written, or that the parser stumbled over.

tomllib keeps no positions, and searching the text would be misled by comments and by equal keys in
other tables. So the parser itself is asked how much of the text it needs to see the key.
"""

import bisect
import contextlib
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from h5feed_protocol.text import printable

_STATEMENT = re.compile(r"^[ \t]*+(?:\[|[^#\n=]++=)", re.MULTILINE)
_ATTEMPTS = 64
"""Lines inside a multi-line value can look like statements. Up to this many are skipped."""

_SLIPS = {
    r"^\s*```": "remove the Markdown fence",
    r"[\u2018-\u201e]": "text needs straight quotes",
    r"[^\S \t]|[\u200b\ufeff]": "replace the unusual space by a plain one",
    r"\\": "a path with backslashes needs single quotes",
    r"=\s*(?:True|False)\b": "write true and false in lower case",
    r"=\s*[^\s\"'\[{]": "text needs straight quotes around it",
}


def syntax_advice(text: str, error: Exception) -> str:
    """The line that a parser's error speaks of, and the likely slip, to follow that error."""
    number = re.search(r"at line ([0-9]+)", str(error))
    if not number:
        return "; check that every quote and bracket is closed"
    line = text.split("\n")[int(number[1]) - 1]
    twice = re.search("twice|overwrite|mutate", str(error)) and "a key or table may stand only once"
    slip = twice or next((say for form, say in _SLIPS.items() if re.search(form, line)), None)
    return f" in `{printable(line[:120])}`; {slip or 'write key = value, or [datasets.NAME]'}"


def line_of(text: str, keys: Sequence[str]) -> int | None:
    """In valid TOML, the line of the nested key, or else of the nearest table around it."""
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
