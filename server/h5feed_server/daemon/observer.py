"""Works out the status from running totals, and from that what limits the rate."""

import os
import time
from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from h5feed_protocol.order import Plan
from h5feed_protocol.text import listing
from h5feed_server.daemon import status
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.registry import DatasetRegistry, NamedDataset
from h5feed_server.daemon.session import Session
from h5feed_server.usage import Usage

_SPAN, _FAILURE_SHOWN_FOR = 4.0, 10.0
_WAITING, _BUSY = 0.05, 0.6
_ADVICE: dict[status.Cause, str] = {
    "idle": "No trainer is reading.",
    "trainers": "The trainers limit the rate: batches are ready before they are asked for.",
    "disk": "Storage limits the rate: give the daemon a cache_dir on a local disk, or use faster "
    "storage or more RAM for the page cache.",
    "decoding": "Decoding limits the rate: add workers, raise memory or set a cache_dir so that "
    "what was decoded stays, or rewrite the data with `h5feed pack`.",
    "transform": "The transform limits the rate: add workers, move what is the same in every epoch "
    "to prepare, or move work to the GPU.",
    "copying": "Copying limits the rate: add workers, or read less with fields, select or dtype.",
    "memory": "The memory budget limits the rate: raise memory, or lower shuffle_buffer.",
    "network": "The network limits the rate: run a daemon on the trainer's host, send less with "
    "select or dtype, or raise prefetch.",
    "dispatcher": "The dispatcher limits the rate: use larger batches, or a second daemon.",
    "prefetch": "Trainers wait though the workers have time: raise prefetch or the batch size, "
    "use a Loader in place of ds[...], or free cores that other programs take.",
}

_SMALL_READS = (
    'Small random reads limit the rate: set shuffle_plan = "blocks", so that storage sees only '
    "large ones."
)


_STALLED = (
    "Workers wait for {}, which is slow to answer or does not: check that server and the network. "
    "Other datasets go on."
)


class _Totals(NamedTuple):
    """The running totals at one moment."""

    clock: float
    cpu: float
    usage: Usage
    sessions: dict[int, tuple[int, float]]
    """By stream: its samples, and the seconds that its trainer has waited."""


class Observer:
    """Keeps the totals of the last few seconds, from which it works out rates."""

    def __init__(self, engine: Engine, registry: DatasetRegistry, addresses: list[str]) -> None:
        self._engine, self._registry, self._addresses = engine, registry, addresses
        self._history = deque([self._totals(())])
        self._began = self._history[0].clock

    def observe(self, sessions: Collection[Session]) -> status.DaemonStatus:
        engine, now = self._engine, self._totals(sessions)
        while len(self._history) > 1 and now.clock - self._history[1].clock >= _SPAN:
            self._history.popleft()
        then = self._history[0]
        span = max(now.clock - then.clock, 1e-9)
        trainers = [self._trainer(session, now) for session in sessions if session.stream]
        if now.clock - self._history[-1].clock >= _SPAN / 8:
            self._history.append(now)
        busy, disk, decoding, transform = (
            min((getattr(now.usage, use) - getattr(then.usage, use)) / span / len(engine.pool), 1.0)
            for use in ("busy", "waiting", "decoding", "transform")
        )
        pool, arena, usage = engine.pool, engine.scheduler.extents.arena, now.usage
        workers = status.WorkerStatus(
            len(pool), pool.pids(), pool.restarts, usage.busy, busy, disk, decoding, transform
        )
        hits, misses = usage.hits - then.usage.hits, usage.misses - then.usage.misses
        blocks, slots = arena.backed, engine.scheduler.slots.bytes
        cause = self._cause(trainers, workers, (now.cpu - then.cpu) / span)
        limit, (failed_at, failure) = status.RateLimit(cause, _ADVICE[cause]), engine.last_failure
        small_reads = usage.small_reads - then.usage.small_reads
        if cause == "disk" and small_reads > (usage.waiting - then.usage.waiting) / 2:
            limit = status.RateLimit(cause, _SMALL_READS)
        if stalled := engine.scheduler.stalls.awaited():
            limit = status.RateLimit("server", _STALLED.format(listing(stalled, 3)))
        if now.clock - failed_at < _FAILURE_SHOWN_FOR:
            limit = status.RateLimit("errors", f"Batches fail: {' '.join(failure.split())[:400]}")
        return status.DaemonStatus(
            pid=os.getpid(),
            time=time.time(),
            uptime=now.clock - self._began,
            ready=self._registry.ready,
            addresses=self._addresses,
            limit=limit,
            trainers=trainers,
            datasets=[self._dataset(*named) for named in self._registry.named.items()],
            memory=status.MemoryStatus(engine.budget.total, blocks + slots, blocks, slots),
            cache=status.CacheStatus(
                round(usage.hits),
                round(usage.misses),
                hits / (hits + misses) if hits + misses else None,
                usage.disk_hits,
                usage.disk_misses,
                usage.disk_damaged,
            ),
            workers=workers,
            storage=status.StorageStatus(
                usage.fetched,
                usage.requests,
                (usage.fetched - then.usage.fetched) / span,
                usage.decoded,
            ),
        )

    def _totals(self, sessions: Collection[Session]) -> _Totals:
        return _Totals(
            time.monotonic(),
            time.thread_time(),
            self._engine.usage,
            {
                session.stream.number: (session.samples, session.waited)
                for session in sessions
                if session.stream
            },
        )

    def _trainer(self, session: Session, now: _Totals) -> status.TrainerStatus:
        stream = session.stream
        assert stream
        since, (samples, waited) = session.started, (0, 0.0)
        if stream.number in (then := self._history[0]).sessions:
            since, (samples, waited) = then.clock, then.sessions[stream.number]
        span, start = max(now.clock - since, 1e-3), stream.spec.start
        return status.TrainerStatus(
            name=start.trainer,
            dataset=stream.spec.catalog.name,
            transport="tcp" if session.router.remote else "ipc",
            batch_size=start.batch_size,
            rank=session.rank,
            epoch=session.epochs[0] if start.batch_size and session.epochs else 0,
            samples=session.samples,
            rate=(session.samples - samples) / span,
            waiting=min((session.waited - waited) / span, 1.0),
        )

    def _dataset(self, name: str, named: NamedDataset) -> status.DatasetStatus:
        counts = [self._engine.served[name, k] for k in ("batches", "samples", "bytes", "errors")]
        batches, samples, size, errors = counts
        error = str(named.error) if named.error else None
        plan = named.version.opened.plan if named.version else None
        return status.DatasetStatus(
            name=name,
            length=plan.samples if plan else 0,
            plan=plan_in_words(plan) if plan else "",
            error=None if plan or named.loadings else error,
            batches=batches,
            samples=samples,
            bytes=size,
            errors=errors,
            state="served" if plan else "loading" if named.loadings else "failed",
            reload_error=error if plan else None,
        )

    def _cause(
        self, trainers: list[status.TrainerStatus], workers: status.WorkerStatus, dispatcher: float
    ) -> status.Cause:
        waiting = [trainer for trainer in trainers if trainer.waiting >= _WAITING]
        if not waiting:
            return "trainers" if any(trainer.rate for trainer in trainers) else "idle"
        scheduler = self._engine.scheduler
        if scheduler.leases.waiting or scheduler.slots.starved:
            return "memory"
        fractions: dict[status.Cause, float] = {
            "disk": workers.disk,
            "decoding": workers.decoding,
            "transform": workers.transform,
        }
        fractions["copying"] = workers.busy - sum(fractions.values())
        largest = max(fractions, key=fractions.__getitem__)
        # Reading and decoding come in spells, so they count against the time spent waiting.
        spell = (
            max(trainer.waiting for trainer in waiting) if largest in ("disk", "decoding") else 1
        )
        if workers.busy >= _BUSY * spell:
            return largest
        # A task is accounted for when it ends. Only two kinds of work go on for seconds.
        if self._engine.pool.longest_task() >= 1:
            streams = scheduler.streams.values()
            return "transform" if any(stream.spec.by_sample for stream in streams) else "disk"
        if all(trainer.transport == "tcp" for trainer in waiting):
            return "network"
        return "dispatcher" if dispatcher >= _BUSY else "prefetch"


def plan_in_words(plan: Plan) -> str:
    groups = len(plan.sizes())
    if groups <= plan.window:
        return "a full shuffle" + (", decoded once into the cache" if plan.groups else "")
    return f"a shuffle across {plan.window} of {groups} blocks at a time"
