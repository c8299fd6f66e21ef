"""Logs what clients do wrong, at a rate that they cannot choose."""

import logging
import math
import time

from h5feed_protocol.text import printable

log = logging.getLogger("h5feed")

_PERIOD, _PER_PERIOD, _LONGEST = 60.0, 10, 500


class LimitedLog:
    """Passes on a few lines a minute, and drops the rest."""

    def __init__(self) -> None:
        self._since, self._count = -math.inf, 0

    def log(self, text: str) -> None:
        if time.monotonic() - self._since > _PERIOD:
            self._since, self._count = time.monotonic(), 0
        self._count += 1
        if self._count <= _PER_PERIOD:
            more = "; no more of these for up to a minute" if self._count == _PER_PERIOD else ""
            log.warning("%s%s", printable(text[:_LONGEST]), more)
