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
# A trainer on a busy host gets its batches in bursts, which are not to pass for a quick pace.
_REMEMBERED, _LONGEST_PAUSE = 256, 1.0


class Pace:
    def __init__(self) -> None:
        self._bundle, self._taken, self._singles = 1, 0, 0
        self._lately = self._usually = _BUNDLE_LASTS
        """Seconds from one batch to the next."""

    def observe(self, batches: int, seconds: float, allowed: int) -> None:
        """The trainer has gone through these batches, and the daemon allows such a bundle."""
        self._taken += batches
        if batches:  # One pause is enough to end bundles, and quick steps bring them back.
            each = min(seconds / batches, _BUNDLE_LASTS / _SMOOTHING)
            self._lately += _SMOOTHING * (each - self._lately)
            excess = min(seconds, _LONGEST_PAUSE) - batches * self._usually
            self._usually += excess / min(self._taken, _REMEMBERED)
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
        # A larger one must suit with room to spare, or a pace near the bound would go to and fro.
        most = _BUNDLE_LASTS / 2 if bundle > self._bundle else _BUNDLE_LASTS
        lasts = bundle * max(self._lately, self._usually)
        return lasts <= most and bundle * _EARNED_AFTER <= self._taken
