"""Follows a user's `batch_sampler` in place of a stepper."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from h5feed._order.numbers import Numbers, checked_indices
from h5feed._order.order import Picks
from h5feed._order.stepper import Bundle, Cursor, Step
from h5feed_protocol import limits
from h5feed_protocol.errors import StateError


class SampledSteps:
    """Each pass has its own, since the user may reset the sampler."""

    rank = 0

    def __init__(self, sampler: Iterable[Any], samples: Numbers, random: bool) -> None:
        """Samples whose entries in `samples` are equal count as one."""
        self._sampler, self._samples, self._random, self._begun = sampler, samples, random, False

    def bundles(self, cursor: Cursor, _: Callable[[], int]) -> Iterator[Bundle]:
        """Replays the sampler up to the cursor. Its batches may differ, so none are bundled."""
        if self._begun and isinstance(self._sampler, Iterator):
            raise ValueError(
                "this pass was interrupted, and its batch_sampler is an iterator, which cannot be "
                "replayed; start another pass, or give a list"
            )
        self._begun = True
        position, found = 0, not cursor.position
        for picks, following in itertools.pairwise(itertools.chain(self._batches(), [None])):
            assert picks
            at, position = Cursor(cursor.epoch, position), position + len(picks.samples)
            if found := found or at == cursor:
                step = Step(at, following and Cursor(cursor.epoch, position), len(picks.samples))
                yield Bundle([step], picks, np.arange(at.position, position), {})
            elif position > cursor.position:
                break
        if not found:
            raise StateError(
                "the batch_sampler does not repeat the batches that the state has counted; give "
                "it the seed and epoch that it had"
            )

    def _batches(self) -> Iterator[Picks]:
        # A sample that is drawn again gets another crop and `rng`, so its draws are counted.
        drawn = np.zeros(self._samples.ranges()[1].max() if self._random else 0, np.uint32)
        for batch in self._sampler:
            indices, draws = checked_indices(batch, len(self._samples)), None
            if not 0 < len(indices) <= limits.MAX_BATCH:
                raise ValueError(
                    f"the batch_sampler gave {len(indices)} indices; a batch has 1 to "
                    f"{limits.MAX_BATCH}"
                )
            if self._random:
                draws = drawn[numbers := self._samples.at(indices)].astype(np.int64)
                if (within := Numbers(numbers).occurrences()) is not None:
                    draws += within
                np.add.at(drawn, numbers, np.uint32(1))
            yield Picks(indices, draws)
