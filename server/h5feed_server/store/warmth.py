"""Tells by measurement whether data is in the page cache.

A mapping is by far the quickest way to read warm data and the slowest way to read cold data, where
each page fault waits for storage by itself and reads far more than it needs.
"""

import resource

from h5feed_server.store import overlap

_MOST_PATIENCE = 256


def storage_waits() -> int:
    """A count that grows whenever this process waits for storage.

    Only block devices report the blocks that they read. A mount shows as page faults that had to
    wait, or as calls that were slow.
    """
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_inblock + usage.ru_majflt + overlap.slow_calls


class Warmth:
    """Whether one worker takes one source to be in the page cache. It starts as cold.

    Each time that a warm source turns out cold, it takes twice as many reads without a wait to
    count as warm again.
    """

    def __init__(self) -> None:
        self.warm = False
        self._reads_without_wait = 0
        self._patience = 1

    def observe(self, waited: bool) -> None:
        if waited and self.warm:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._reads_without_wait = 0 if waited else self._reads_without_wait + 1
        self.warm = self._reads_without_wait >= self._patience
