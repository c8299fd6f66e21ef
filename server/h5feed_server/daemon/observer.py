"""Works out the status from running totals, and from that what limits the rate."""

import os
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from h5feed_protocol.order import Plan
from h5feed_server.daemon import status
from h5feed_server.daemon.editions import Edition
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.session import Session
from h5feed_server.daemon.shelf import Outcome, Shelf

_SPAN, _FAILURE_SHOWN_FOR = 4.0, 10.0
_WAITING, _BUSY = 0.05, 0.6
_ADVICE: dict[status.Cause, str] = {
    "idle": "No trainer is reading.",
    "trainers": "The trainers limit the rate: batches are ready before they are asked for.",
    "disk": "The disk limits the rate: use faster storage, more RAM for the page cache, or, on "
    "a network file system, more workers.",
    "decoding": "Decoding limits the rate: add workers, raise memory so that decoded blocks "
    "stay, or rewrite the data with `h5feed pack`.",
    "transform": "The transform limits the rate: add workers, or move work from it to the GPU.",
    "copying": "Copying limits the rate: add workers, or read less with fields, select or dtype.",
    "memory": "The memory budget limits the rate: raise memory, or lower shuffle_buffer.",
    "network": "The network limits the rate: run a daemon on the trainer's host, send less with "
    "select or dtype, or raise prefetch.",
    "dispatcher": "The dispatcher limits the rate: use larger batches, or a second daemon.",
    "prefetch": "Too few batches are asked for at a time: raise the loader's prefetch or batch "
    "size, or use a Loader in place of direct access.",
}


class _Totals(NamedTuple):
    clock: float
    cpu: float
    seconds: tuple[float, ...]
    hits: float
    misses: float
    sessions: dict[int, tuple[int, float]]
    """By stream: its samples, and the seconds that its trainer has waited."""


class Observer:
    def __init__(self, engine: Engine, shelf: Shelf, addresses: list[str]) -> None:
        self._engine, self._shelf, self._addresses = engine, shelf, addresses
        self._history = deque([self._totals(())])
        self._began = self._history[0].clock

    def observe(self, sessions: Collection[Session]) -> status.Status:
        engine, now = self._engine, self._totals(sessions)
        while len(self._history) > 1 and now.clock - self._history[1].clock >= _SPAN:
            self._history.popleft()
        then = self._history[0]
        span = max(now.clock - then.clock, 1e-9)
        trainers = [self._trainer(session, now) for session in sessions if session.stream]
        if now.clock - self._history[-1].clock >= _SPAN / 8:
            self._history.append(now)
        busy, disk, decoding, transform = (
            min((new - old) / span / len(engine.pool), 1.0)
            for new, old in zip(now.seconds, then.seconds, strict=True)
        )
        pool, frames = engine.pool, engine.scheduler.cache.frames
        workers = status.Workers(
            len(pool), pool.pids(), pool.restarts, now.seconds[0], busy, disk, decoding, transform
        )
        hits, misses = now.hits - then.hits, now.misses - then.misses
        blocks, slots = frames.used + frames.spare, engine.scheduler.slots.bytes
        cause = self._cause(trainers, workers, (now.cpu - then.cpu) / span)
        limit, (failed_at, failure) = status.Limit(cause, _ADVICE[cause]), engine.last_failure
        if now.clock - failed_at < _FAILURE_SHOWN_FOR:
            limit = status.Limit("errors", f"Batches fail: {' '.join(failure.split())[:400]}")
        return status.Status(
            pid=os.getpid(),
            time=time.time(),
            uptime=now.clock - self._began,
            ready=self._shelf.ready,
            addresses=self._addresses,
            limit=limit,
            trainers=trainers,
            datasets=[self._dataset(*named) for named in self._shelf.named.items()],
            memory=status.Memory(engine.budget + engine.reserved, blocks + slots, blocks, slots),
            cache=status.Cache(
                int(now.hits), int(now.misses), hits / (hits + misses) if hits + misses else None
            ),
            workers=workers,
        )

    def _totals(self, sessions: Collection[Session]) -> _Totals:
        cache = self._engine.scheduler.cache
        return _Totals(
            time.monotonic(),
            time.thread_time(),
            tuple(self._engine.seconds),
            cache.hits,
            cache.misses,
            {one.stream.number: (one.samples, one.waited) for one in sessions if one.stream},
        )

    def _trainer(self, session: Session, now: _Totals) -> status.Trainer:
        stream = session.stream
        assert stream
        since, (samples, waited) = session.started, (0, 0.0)
        if stream.number in (then := self._history[0]).sessions:
            since, (samples, waited) = then.clock, then.sessions[stream.number]
        span, start = max(now.clock - since, 1e-3), stream.recipe.start
        return status.Trainer(
            name=start.trainer,
            dataset=stream.recipe.catalog.name,
            transport="tcp" if session.router.remote else "ipc",
            batch_size=start.batch_size,
            rank=session.rank,
            epoch=session.epochs[0] if start.batch_size and session.epochs else 0,
            samples=session.samples,
            rate=(session.samples - samples) / span,
            waiting=min((session.waited - waited) / span, 1.0),
        )

    def _dataset(self, name: str, outcome: Outcome) -> status.Dataset:
        counts = (self._engine.served[name, k] for k in ("batches", "samples", "bytes", "errors"))
        if isinstance(outcome, Edition):
            plan = outcome.opened.plan
            return status.Dataset(name, plan.samples, plan_in_words(plan), None, *counts)
        return status.Dataset(name, 0, "", str(outcome), *counts)

    def _cause(
        self, trainers: list[status.Trainer], workers: status.Workers, dispatcher: float
    ) -> status.Cause:
        waiting = [trainer for trainer in trainers if trainer.waiting >= _WAITING]
        if not waiting:
            return "trainers" if any(trainer.rate for trainer in trainers) else "idle"
        scheduler = self._engine.scheduler
        if scheduler.leases.queue or scheduler.slots.starved:
            return "memory"
        shares: dict[status.Cause, float] = {
            "disk": workers.disk,
            "decoding": workers.decoding,
            "transform": workers.transform,
        }
        shares["copying"] = workers.busy - sum(shares.values())
        largest = max(shares, key=shares.__getitem__)
        # Reading and decoding come in spells, so they count against the time spent waiting.
        spell = max(one.waiting for one in waiting) if largest in ("disk", "decoding") else 1
        if workers.busy >= _BUSY * spell:
            return largest
        # A task is accounted for when it ends. Only two kinds of work go on for seconds.
        if self._engine.pool.longest_task() >= 1:
            streams = scheduler.streams.values()
            return "transform" if any(s.recipe.catalog.transform for s in streams) else "disk"
        if all(trainer.transport == "tcp" for trainer in waiting):
            return "network"
        return "dispatcher" if dispatcher >= _BUSY else "prefetch"


def plan_in_words(plan: Plan) -> str:
    groups = len(plan.sizes())
    if groups <= plan.window:
        return "a full shuffle" + (", decoded once into the cache" if plan.groups else "")
    return f"a shuffle across {plan.window} of {groups} blocks at a time"
