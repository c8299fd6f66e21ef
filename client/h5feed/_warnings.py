"""Shows warnings at the user's line of code, and not at h5feed's."""

import sys
import warnings

from h5feed_protocol.text import printable


def warn(text: str) -> None:
    """Attributes the warning to the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and (frame.f_globals.get("__package__") or "").split(".")[0] == "h5feed":
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(text), stacklevel=level)
