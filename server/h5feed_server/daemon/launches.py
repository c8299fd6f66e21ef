"""Notes which ranks of each launch take part in which passes, so that one alone can be told.

A rank's pass is *taken* if another has begun more passes of the same samples and order than this
one has finished. So a pass that is dropped after a peek leaves no trace that could mislead.
"""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from h5feed_protocol.messages import Pass, Shares
from h5feed_server.daemon.session import Session

_MOST_PASSES, _MOST_RANKS = 256, 4096
_WAITS_FOR = 5.0
"""Seconds after its last question for which a rank counts as waiting for others."""

_Key = tuple[str, int, int]


@dataclass(slots=True)
class _PassCounts:
    """By rank, the passes of one key."""

    begun: Counter[int] = field(default_factory=Counter)
    finished: Counter[int] = field(default_factory=Counter)
    waiting: dict[int, float] = field(default_factory=dict)
    """When each rank that is alone last asked for others."""

    def is_taken(self, rank: int) -> bool:
        return any(n > self.finished[rank] for other, n in self.begun.items() if other != rank)


@dataclass(slots=True)
class _Launch:
    """It is forgotten with its last session."""

    sessions: set[Session] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)
    passes: dict[_Key, _PassCounts] = field(default_factory=dict)


class Launches:
    """Those that have a session. It lives in the dispatcher's thread."""

    def __init__(self) -> None:
        self._launches: dict[str, _Launch] = {}

    def join(self, session: Session) -> None:
        if trainer := session.trainer:
            launch = self._launches.setdefault(trainer.launch, _Launch())
            launch.sessions.add(session)
            if trainer.rank is not None and len(launch.ranks) < _MOST_RANKS:
                launch.ranks.add(trainer.rank)

    def leave(self, session: Session) -> None:
        if session.trainer:
            sessions = self._launches[session.trainer.launch].sessions
            sessions.remove(session)
            if not sessions:
                del self._launches[session.trainer.launch]

    def note(self, session: Session, request: Pass) -> Shares:
        if session.trainer != request.trainer:  # Its rank may have been unknown at first.
            self.leave(session)
            session.trainer = request.trainer
            self.join(session)
        launch = self._launches[request.trainer.launch]
        rank, now = request.trainer.rank, time.monotonic()
        if rank is None or rank not in launch.ranks:
            return Shares(taken=True)
        key = request.samples, request.seed, request.epoch
        launch.passes[key] = counts = launch.passes.pop(key, None) or _PassCounts()
        if len(launch.passes) > _MOST_PASSES:
            del launch.passes[next(iter(launch.passes))]
        # A daemon that has been restarted hears of a pass first in its middle.
        counts.begun[rank] += request.stage == "begun" or not counts.begun[rank]
        taken = counts.is_taken(rank)
        counts.finished[rank] += request.stage == "finished"
        counts.waiting.pop(rank, None)
        if taken or request.stage != "waiting":
            return Shares(taken)
        counts.waiting[rank] = now
        alone = [
            (other, other_key)
            for other_key, others in launch.passes.items()
            for other, asked in others.waiting.items()
            if other != rank and now - asked < _WAITS_FOR and not others.is_taken(other)
        ]
        differing = ((other, *own[1:]) for other, own in alone if own[0] == request.samples)
        return Shares(
            False,
            len(launch.ranks) > 1,
            _idle(launch, {rank, *dict(alone)}, now),
            next(differing, None),
        )


def _idle(launch: _Launch, left_out: set[int], now: float) -> float:
    """Seconds since any other rank last read, or since it was last waiting for a batch."""
    streams = (
        session.stream
        for session in launch.sessions
        if session.stream and session.rank not in left_out
    )
    return min((0 if own.under_way else now - own.active_at for own in streams), default=math.inf)
