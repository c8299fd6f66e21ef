"""Keeps requests under way ahead of the trainer. It may guess wrong, and then starts again."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from h5feed._channel import Channel
from h5feed._ranks import Ranks
from h5feed._steps import Cursor, Step

Steps = Callable[[Cursor, Ranks], Iterator[Step]]


class Prefetcher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.waited = 0.0
        self._ranks: Ranks | None = None
        """Those that the steps are for. None says that the steps are not to be trusted."""
        self._steps: Iterator[Step] = iter(())
        self._ahead: deque[Step] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self.channel,)

    def forget(self) -> None:
        self._ranks = None

    def take(
        self, at: Cursor, ranks: Ranks, steps: Steps
    ) -> tuple[Step, dict[str, Any] | Exception] | None:
        """The step at a cursor with its batch or its error, or None where there is no step."""
        began = time.perf_counter()
        if not (self._ranks == ranks and self._ahead and self._ahead[0].at == at):
            self._ranks = None
            if self._ahead:
                self.channel.cancel()
            self._ahead.clear()
            self._steps = steps(at, ranks)
            self._top_up(ranks)
            if not self._ahead:
                return None
        result = self.channel.take()
        step = self._ahead.popleft()
        self._top_up(ranks)
        self.channel.flush()
        self.waited += time.perf_counter() - began
        return step, result

    def _top_up(self, ranks: Ranks) -> None:
        self._ranks = None  # An exception would end the generator.
        for step in itertools.islice(self._steps, max(self.channel.prefetch - len(self._ahead), 0)):
            self._ahead.append(step)
            self.channel.submit(step.order)
        self._ranks = ranks
