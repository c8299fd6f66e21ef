"""Chooses how many batches to bundle in one request, by how quickly the trainer takes them.

A bundle never lasts a trainer long, so one with slow steps holds no more memory for it, and the
daemon still hears from it often. The batches are the same however they are bundled.
"""

_BUNDLE_LASTS = 0.05
"""Seconds, at most."""
_SMOOTHING = 0.25
_GROWTH = 4
"""Each larger size of bundle needs new slots, so there are few sizes."""


class Pace:
    def __init__(self) -> None:
        self._bundle = 1
        self._seconds = _BUNDLE_LASTS
        """From one batch to the next."""
        self._singles = 0

    def observe(self, seconds: float, allowed: int) -> None:
        """A batch has lately lasted the trainer so long, and the daemon allows such a bundle."""
        self._seconds += _SMOOTHING * (min(seconds, _BUNDLE_LASTS) - self._seconds)
        bundle = 1
        while bundle < allowed and bundle * _GROWTH * self._seconds <= _BUNDLE_LASTS:
            bundle *= _GROWTH
        self._bundle = min(bundle, allowed)

    def unbundle(self, batches: int) -> None:
        """Has the next batches asked for one by one."""
        self._singles = batches

    def next_bundle(self) -> int:
        if not self._singles:
            return self._bundle
        self._singles -= 1
        return 1
