"""Makes sure that a pass which is split among looked-up ranks is also taken by the others.

The ranks of a host meet at their server, so this needs no collective call. A rank that has the
server to itself cannot be checked.
"""

import time

import msgspec

from h5feed._dataset.parts import Served
from h5feed_protocol.messages import Pass, Shares

_ASKS_EVERY, _ASKS_WHILE_WAITING = 2.0, 0.02
_LEAST_WAIT = 5.0
"""Seconds. A trainer that has paused within its pass may be only just ahead of the others."""


class Attendance:
    """One rank's share of one pass."""

    def __init__(self, served: Served, request: Pass, world_size: int) -> None:
        self._served, self._request, self._world_size = served, request, world_size
        self._timeout = served.connector.target.timeout
        self._began = self._asked = time.monotonic()
        self._taken = served.ask(request, Shares).taken

    def check(self, is_last: bool) -> None:
        """Is called before each batch. The last one waits until another rank has begun."""
        called = time.monotonic()
        while not self._taken and (is_last or called - self._asked > _ASKS_EVERY):
            shares, now = self._ask("waiting"), time.monotonic()
            self._taken = shares.taken
            if shares.differing and not shares.taken:
                raise ValueError(self._other_order(*shares.differing))
            overdue = min(now - self._began, shares.idle) > self._timeout
            if shares.taken or not shares.others or not (is_last or overdue):
                self._asked = now
                break
            if overdue and now - called > min(_LEAST_WAIT, self._timeout):
                raise ValueError(self._alone())
            time.sleep(_ASKS_WHILE_WAITING)
        if is_last:
            self._ask("finished")

    def _ask(self, stage: str) -> Shares:
        return self._served.ask(msgspec.structs.replace(self._request, stage=stage), Shares)

    def _other_order(self, rank: int, seed: int, epoch: int) -> str:
        own = self._request
        return (
            f"rank {own.trainer.rank} shuffles with seed {own.seed} in epoch {own.epoch}, and rank "
            f"{rank} with seed {seed} in epoch {epoch}, so their shares would overlap and miss "
            "samples; pass the same seed on all ranks, and call set_epoch on each"
        )

    def _alone(self) -> str:
        return (
            f"rank {self._request.trainer.rank} takes one of {self._world_size} shares of this "
            f"pass, and within {self._timeout:g} s no other rank on this host has begun one of the "
            "same data, loader arguments and epoch; where a rank has data of its own or evaluates "
            "alone, pass rank=0, world_size=1, and where the others are only late, pass its rank="
        )
