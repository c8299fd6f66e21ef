"""How figures and users' names appear in messages."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_USER_IN_URL = re.compile(r"(?<=://)(?!(?<=az://)[a-z0-9$-]+@[^/\s@]+/)[^/\s]*@")
"""In "az://container@account/", what stands before the "@" is no user."""
_QUERY_IN_URL = re.compile(r"(https?:/[^\s?]*|://[^\s?]*(?=\?[\w-]+=))\?[^\s\"'`]+", re.IGNORECASE)


def size(count: float) -> str:
    """A number of bytes, to three or four figures."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: object) -> str:
    """The text with control characters escaped, so that a name cannot drive a terminal.

    URLs in it lose their passwords and queries, which may be secrets.
    """
    plain = _QUERY_IN_URL.sub(r"\1", _USER_IN_URL.sub("", str(text)))
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in plain)


def quoted(name: object) -> str:
    return f'"{printable(name)}"'


def abridged(entries: Sequence[T], most: int) -> Sequence[T]:
    """The first entries, or all where only one would be left: "and 1 more" takes as much room."""
    return entries if len(entries) <= most + 1 else entries[:most]


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first names, quoted, and how many more there are."""
    every = list(names)
    shown = abridged(every, most)
    text = ", ".join(map(quoted, shown)) or "none"
    return text if len(shown) == len(every) else f"{text} and {len(every) - len(shown)} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    """What to tell a user who asked for an unknown name: the nearest one, or else the choice."""
    choice = list(known)
    nearest = difflib.get_close_matches(name[:200], choice[:5000], n=1)
    return f"did you mean {quoted(nearest[0])}?" if nearest else f"choose from {listing(choice)}"
