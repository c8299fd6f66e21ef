"""Chooses how many batches to bundle in one request, by how quickly the trainer takes them.

A bundle should not last a trainer long. So one with slow steps gets none, and holds no memory for
them. The batches are the same however they are bundled.
"""

_BUNDLE_LASTS = 0.04
"""Seconds, at most."""
_SMOOTHING = 0.25
# A larger bundle needs new slots, whose pages cost more than a short run saves. So there are few
# sizes, and each is taken up only after so many bundles' worth of batches.
_GROWTH, _EARNED_AFTER = 4, 64


class Pace:
    def __init__(self) -> None:
        self._bundle, self._taken, self._singles = 1, 0, 0
        self._seconds = _BUNDLE_LASTS
        """From one batch to the next."""

    def observe(self, batches: int, seconds: float, allowed: int) -> None:
        """The trainer has gone through these batches, and the daemon allows such a bundle."""
        self._taken += batches
        if batches:  # One pause is enough to end bundles, and a few quick steps bring them back.
            each = min(seconds / batches, _BUNDLE_LASTS / _SMOOTHING)
            self._seconds += _SMOOTHING * (each - self._seconds)
        while allowed > 1 and not self._suits(allowed):
            allowed //= _GROWTH
        self._bundle = max(allowed, 1)

    def unbundle(self, batches: int) -> None:
        """Has the next batches asked for one by one."""
        self._singles = batches

    def next_bundle(self) -> int:
        if not self._singles:
            return self._bundle
        self._singles -= 1
        return 1

    def _suits(self, bundle: int) -> bool:
        return bundle * self._seconds <= _BUNDLE_LASTS and bundle * _EARNED_AFTER <= self._taken
