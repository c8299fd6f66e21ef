"""Chooses how many batches to bundle in one request, by how quickly the trainer takes them.

A bundle should not last a trainer long. So one with slow steps gets none, and holds no memory for
them. The batches are the same however they are bundled.
"""

_BUNDLE_LASTS = 0.04
"""The most seconds that a trainer should take to go through one bundle."""
_SMOOTHING = 0.25
"""The weight of the latest observation in the recent time per batch."""
# A larger bundle needs new slots, whose pages cost more than a short job saves. So there are few
# sizes, and each is taken up only after so many bundles' worth of batches.
_GROWTH, _EARNED_AFTER = 4, 64
# A trainer on a busy host gets its batches in bursts, which must not count as a quick pace. So
# the time per batch is also averaged over so many batches, with pauses capped at so many seconds.
_AVERAGED_OVER, _LONGEST_PAUSE = 256, 1.0


class Pace:
    """Measures a trainer's time per batch, and picks the bundle size. A prefetcher owns it."""

    def __init__(self) -> None:
        self._bundle, self._taken = 1, 0
        self._singles = 0
        """The coming requests that must have one batch each, since their bundle has failed."""
        self._recent = self._average = _BUNDLE_LASTS
        """Seconds from one batch to the next: of late, and over the longer term."""

    def observe(self, batches: int, seconds: float, allowed: int) -> None:
        """Notes that the trainer took so many batches, and picks a bundle of at most `allowed`."""
        self._taken += batches
        if batches:  # One pause is enough to end bundles, and quick steps bring them back.
            each = min(seconds / batches, _BUNDLE_LASTS / _SMOOTHING)
            self._recent += _SMOOTHING * (each - self._recent)
            excess = min(seconds, _LONGEST_PAUSE) - batches * self._average
            self._average += excess / min(self._taken, _AVERAGED_OVER)
        while allowed > 1 and not self._suits(allowed):
            allowed //= _GROWTH
        self._bundle = max(allowed, 1)

    def unbundle(self, batches: int) -> None:
        """Has the next batches asked for one by one."""
        self._singles = batches

    def next_bundle(self) -> int:
        """The number of batches for the next request."""
        if not self._singles:
            return self._bundle
        self._singles -= 1
        return 1

    def _suits(self, bundle: int) -> bool:
        # A larger bundle must fit with room to spare, or a pace near the bound would flip the size.
        most = _BUNDLE_LASTS / 2 if bundle > self._bundle else _BUNDLE_LASTS
        lasts = bundle * max(self._recent, self._average)
        return lasts <= most and bundle * _EARNED_AFTER <= self._taken
