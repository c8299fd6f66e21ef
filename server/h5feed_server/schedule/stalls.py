"""The servers that keep workers waiting, and how much their datasets may hold meanwhile.

A server is *stalled* from a long wait for it until a task has had an answer from it. One stalled
server gets half of the workers, and all of them together get no more than the pool can stand in
for. Where one stays stalled while others wait for memory, it is *set aside*: its clients give back
what they hold, and each then tries one batch at a time, without a lease or room in the cache.
"""

import logging
import math
from collections import Counter

from h5feed_protocol.text import printable

log = logging.getLogger("h5feed")

SET_ASIDE_AFTER = 3.0
"""Seconds for which a stalled server may keep memory from others, as long as an idle trainer."""
_FORGOTTEN_AFTER = 30.0
"""Seconds without a long wait. Its datasets may need nothing more from a server."""


class Stalls:
    """The scheduler's account of the servers. Local files have "" as theirs, which never stalls."""

    def __init__(self, workers: int) -> None:
        self.running = Counter[str]()
        """By server, the tasks that workers have."""
        self.set_aside: set[str] = set()
        self._workers = workers
        self._since: dict[str, float] = {}
        """When each server stalled, or was last set aside."""
        self._seen_at: dict[str, float] = {}
        """When each was last waited for. It outlasts a stall, so a slow server is logged once."""

    def __contains__(self, server: str) -> bool:
        return server in self._since

    def note(self, server: str, now: float) -> None:
        """For a server that a worker has been waiting for."""
        if now - self._seen_at.get(server, -math.inf) > _FORGOTTEN_AFTER:
            log.warning(
                "%s is slow to answer, or does not; until it does, its datasets get at most half "
                "of the workers, and give up memory that others need",
                printable(server),
            )
        self._since.setdefault(server, now)
        self._seen_at[server] = now

    def end(self, server: str) -> None:
        del self._since[server]
        self.set_aside.discard(server)

    def put_aside(self, server: str, now: float) -> None:
        self.set_aside.add(server)
        self._since[server] = now

    def has_its_share(self, server: str) -> bool:
        return server in self._since and (
            self.running[server] >= max(self._workers // 2, 1)
            or sum(self.running[stalled] for stalled in self._since) >= self._workers
        )

    def awaited(self) -> list[str]:
        """The stalled servers that workers have tasks for."""
        return sorted(server for server in self._since if self.running[server])

    def overdue(self, now: float) -> list[str]:
        return [server for server, since in self._since.items() if now - since > SET_ASIDE_AFTER]

    def forgotten(self, now: float) -> list[str]:
        return [server for server in self._since if now - self._seen_at[server] > _FORGOTTEN_AFTER]
