"""How figures and users' names appear in messages."""

import difflib
from collections.abc import Iterable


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
    """The text with control characters escaped, so that a name cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(name: object) -> str:
    return f'"{printable(name)}"'


def listing(names: Iterable[object], most: int = 12) -> str:
    """The first names, quoted, and how many more there are."""
    every = list(names)
    shown = ", ".join(map(quoted, every[:most])) or "none"
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    """What to tell a user who asked for an unknown name: the nearest one, or else the choice."""
    choice = list(known)
    nearest = difflib.get_close_matches(name[:200], choice[:5000], n=1)
    return f"did you mean {quoted(nearest[0])}?" if nearest else f"choose from {listing(choice)}"
