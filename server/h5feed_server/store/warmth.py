"""Tells by measurement whether data is in the page cache.

A mapping is by far the quickest way to read warm data and the slowest way to read cold data, where
each page fault waits for storage by itself and reads far more than it needs.
"""

import contextlib
import resource
import time
from collections.abc import Iterator

from h5feed_server.store import overlap
from h5feed_server.usage import meter

_MOST_READS_NEEDED = 256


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
        self._reads_needed = 1

    def observe(self, waited: bool) -> None:
        if waited and self.warm:
            self._reads_needed = min(2 * self._reads_needed, _MOST_READS_NEEDED)
        self._reads_without_wait = 0 if waited else self._reads_without_wait + 1
        self.warm = self._reads_without_wait >= self._reads_needed

    @contextlib.contextmanager
    def watching(self, small_reads: bool = False) -> Iterator[None]:
        """Notes whether the reads within had to wait for storage, and for how long."""
        usage, waits, waited = meter.now, storage_waits(), meter.now.waiting
        idle = time.perf_counter() - time.process_time()
        yield
        # Waits for a URL have counted themselves.
        cold = storage_waits() > waits or usage.waiting > waited
        self.observe(cold)
        if cold and usage.waiting == waited:
            usage.waiting += max(time.perf_counter() - time.process_time() - idle, 0)
        if small_reads:
            usage.small_reads += usage.waiting - waited
