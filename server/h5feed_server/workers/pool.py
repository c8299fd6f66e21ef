"""The dispatcher's side of the workers: who has what to do, and what happens when one dies.

Work that was sent to a worker is handed back only after that worker has been reaped, so nothing
can still be writing to its destination.
"""

import contextlib
import logging
import math
import operator
import os
import selectors
import signal
import subprocess
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from h5feed_protocol.errors import Error
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable
from h5feed_server import memory
from h5feed_server.cache.extents import Grant, RoomWanted
from h5feed_server.config.limits import process_limits
from h5feed_server.store import notes, retries
from h5feed_server.usage import meter
from h5feed_server.workers import tasks
from h5feed_server.workers.process import Process, spawn
from h5feed_server.workers.tasks import Death, SharedObject

log = logging.getLogger("h5feed")
_load_of = operator.attrgetter("load")

_STOPPED_FOR = 2.0
_FROZEN, _RETIRED, _IN_THE_WAY = "was frozen", "retired", "held up other datasets for a server"
_KILLED = -signal.SIGKILL, -signal.SIGTERM
_BOOT_WITHIN = 120.0
_BOOT_TRIES = 10
_END_WITHIN = 2.0
_SAME_KILL = 2.0
"""Seconds within which workers that are ended from outside count as ended together."""
LONG_TASK = 0.03
"""Seconds of queued work from which a worker gets no further task."""
_SHORT, _DEEPEST = 0.002, 24
"""Below so many seconds of queued work, a worker may have so many tasks. Otherwise it has two."""
_STALLED_AFTER = 1.0
"""Seconds of one wait for a server, after which a worker counts as lost to other datasets."""
_NEEDED_FOR = 10.0
"""Seconds for which a worker that stood in for a stalled one is kept."""


class Assignment(NamedTuple):
    """A task that a worker has been given, and whom to tell how it ends."""

    work: Any
    seconds: float
    """An estimate of its time."""
    server: str = ""
    """The one that it may have to wait for."""


class Supervisor(Protocol):
    """Hears from the pool. A seat is a worker's place in the arena's table of pins."""

    def done(self, work: Any, done: tasks.Done, seat: int) -> None: ...

    def lost(self, work: Any, death: Death | None) -> None:
        """Gets the worker's death if this task may have caused it, and otherwise None."""

    def vacated(self, seat: int) -> None:
        """For a worker that has been reaped."""

    def grant(self, work: Any, wanted: RoomWanted | int) -> Grant | bool | None: ...


class _WorkerHandle:
    """What the dispatcher knows of one worker process."""

    def __init__(self, process: Process, seat: int) -> None:
        (self.child, self.pipe), self.seat = process, seat
        self.born = time.monotonic()
        self.booted = self.ready = False
        self.known: set[int] = set()
        self.assigned: deque[Assignment] = deque()
        self.load = math.inf
        """The estimated seconds of its assigned tasks, or infinity unless it is ready."""
        self.silent = 0.0
        self.stopped: float | None = None
        """For how many seconds a signal has kept it stopped."""
        self.progress: Indices | None = None
        """Its `meter.progress`."""
        self.verdict = ""
        """Why the dispatcher has killed it."""
        self.backlog = False

    @property
    def was_killed_from_outside(self) -> bool:
        """One that was frozen from outside counts too."""
        return self.child.returncode in _KILLED and self.verdict in ("", _FROZEN)

    @property
    def server(self) -> str:
        """The one that its present task may have to wait for."""
        return self.assigned[0].server if self.assigned else ""

    @property
    def waited(self) -> float:
        """The seconds of its present wait for a server, or 0."""
        since = 0 if self.progress is None else int(self.progress[meter.WAITING_SINCE])
        return (time.monotonic_ns() - since) / 1e9 if since and self.ready else 0.0


class Pool:
    """The worker processes. It keeps their number, and adds some while servers stall most."""

    def __init__(
        self, started: Sequence[Process], selector: selectors.BaseSelector, task_timeout: float
    ) -> None:
        self.supervisor: Supervisor
        self._selector, self._task_timeout = selector, task_timeout
        self._size = self._wanted = len(started)
        self._wanted_until = 0.0
        self._idle: dict[_WorkerHandle, None] = {}
        self._workers: list[_WorkerHandle] = []
        self._unflushed: set[_WorkerHandle] = set()
        self._failed_boots = 0
        self._last_kill = -math.inf
        self._short_since: float | None = None
        self.restarts = 0
        for process in started:
            self._adopt(process)

    def __len__(self) -> int:
        return self._size

    @property
    def seats(self) -> int:
        """The most workers that there ever are."""
        return 2 * self._size

    def stalled_servers(self) -> set[str]:
        return {worker.server for worker in self._stalled()} - {""}

    def end_waits(self, server: str) -> None:
        """A wait may be deep within HDF5, so only the worker's end can cut it short."""
        for worker in self._workers:
            if worker.server == server and worker.waited:
                self._kill(worker, _IN_THE_WAY)

    def pids(self) -> list[int]:
        return [worker.child.pid for worker in self._workers]

    def longest_task(self) -> float:
        """For how many seconds the oldest unfinished task has run."""
        return max((worker.silent for worker in self._workers if worker.assigned), default=0.0)

    def available(self) -> _WorkerHandle | None:
        """The least busy worker, if it should get another task now.

        A task in reserve hides the dispatcher's latency. More would delay whoever comes next.
        """
        if self._idle:
            return next(reversed(self._idle))  # Its caches are the warmest.
        best = min(self._workers, key=_load_of, default=None)
        if (
            best
            and best.load < LONG_TASK
            and len(best.assigned) < (_DEEPEST if best.load < _SHORT else 2)
        ):
            return best
        return None

    def send(
        self,
        worker: _WorkerHandle,
        task: tasks.Task,
        needs: Iterable[SharedObject],
        assignment: Assignment,
    ) -> None:
        if worker.progress is None:
            descriptor = memory.create("h5feed-progress", meter.progress.nbytes)
            try:
                progress = memory.view(descriptor, meter.progress.nbytes).view(np.int64)
                self._send(worker, tasks.Learn(0, tasks.SharedProgress(worker.seat)), descriptor)
                self._send(worker, tasks.Learn(0, tasks.SharedNotes()), notes.descriptor)
                worker.progress = progress
            finally:
                os.close(descriptor)
        for shared in needs:
            if shared.number not in worker.known:
                self._send(
                    worker, tasks.Learn(shared.number, shared.description), shared.descriptor
                )
                worker.known.add(shared.number)
        self._idle.pop(worker, None)
        worker.assigned.append(assignment)
        worker.load += assignment.seconds
        self._send(worker, task)

    def forget(self, number: int) -> None:
        for worker in self._workers:
            if number in worker.known and worker.ready:
                worker.known.remove(number)
                self._send(worker, tasks.Forget(number))

    def flush(self) -> None:
        """Nothing that `send` and `forget` have said goes out before this."""
        while self._unflushed:
            worker = self._unflushed.pop()
            self._watch(worker, backlog=not worker.pipe.flush())

    def tick(self, seconds: float) -> None:
        """Kills workers that are frozen or silent. `seconds` has passed while the daemon ran."""
        self._stand_in()
        self._fill_up()
        silence = 0.0 if retries.is_waiting() else seconds  # A service's pause is no hang.
        for worker in list(self._workers):
            worker.silent = worker.silent + silence if worker.assigned or not worker.ready else 0.0
            pid, status = os.waitpid(worker.child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
                worker.child.returncode = os.waitstatus_to_exitcode(status)
                self._replace(worker)
                continue
            if pid:
                worker.stopped = 0.0 if os.WIFSTOPPED(status) else None
            elif worker.stopped is not None:
                worker.stopped += seconds
            limit = self._task_timeout if worker.ready else _BOOT_WITHIN
            if (worker.stopped or 0.0) >= _STOPPED_FOR:
                self._kill(worker, _FROZEN)
            elif worker.silent > limit:
                self._kill(worker, f"gave no answer for {limit:g} s")

    def close(self) -> None:
        """Kills all workers, which hold nothing that must be saved."""
        for worker in self._workers:
            self._kill(worker, "")
        deadline = time.monotonic() + _END_WITHIN  # One may be stuck on a dead file system.
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.child.wait(max(deadline - time.monotonic(), 0))
            worker.pipe.close()

    def _stalled(self) -> list[_WorkerHandle]:
        return [worker for worker in self._workers if worker.waited > _STALLED_AFTER]

    def _stand_in(self) -> None:
        """Keeps half as many workers free for other datasets as there should be in all."""
        stalled, now = self._stalled(), time.monotonic()
        wanted = self._size + min(max(len(stalled) - self._size // 2, 0), self._size)
        if wanted >= self._wanted or now > self._wanted_until:
            self._wanted, self._wanted_until = wanted, now + _NEEDED_FOR
        if self._idle and sum(not worker.verdict for worker in self._workers) > self._wanted:
            self._kill(next(iter(self._idle)), _RETIRED)
        for worker in stalled:
            if len({assignment.server for assignment in worker.assigned}) > 1:
                self._kill(worker, _IN_THE_WAY)
        # No seats are left to stand in for more. The server that has the most gives one up.
        stalled = [worker for worker in stalled if worker.ready and worker.server]
        while len(stalled) > self._size:
            counts = Counter(worker.server for worker in stalled)
            stalled.sort(key=lambda worker: (counts[worker.server], -worker.waited))
            self._kill(stalled.pop(), _IN_THE_WAY)

    def _fill_up(self) -> None:
        """A shortage of descriptors or memory may pass, so this is tried again at each tick."""
        try:
            while len(self._workers) < self._wanted:
                self._adopt(spawn())
            self._short_since = None
        except OSError as error:
            if self._short_since is None:
                self._short_since = time.monotonic()
                log.warning("a worker cannot be replaced at present: %s", error.strerror)
            if not self._workers and time.monotonic() - self._short_since > _BOOT_WITHIN:
                raise Error(f"no worker can start: {error.strerror}; raise the limits") from None

    def _adopt(self, process: Process) -> None:
        taken = {worker.seat for worker in self._workers}
        worker = _WorkerHandle(process, min(set(range(self.seats)) - taken))
        self._workers.append(worker)
        self._selector.register(
            worker.pipe.socket, selectors.EVENT_READ, lambda: self._serve(worker)
        )

    def _send(self, worker: _WorkerHandle, message: object, descriptor: int | None = None) -> None:
        worker.pipe.put(message, descriptor)
        self._unflushed.add(worker)

    def _watch(self, worker: _WorkerHandle, backlog: bool) -> None:
        if backlog != worker.backlog and worker.ready:
            worker.backlog = backlog
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if backlog else 0)
            self._selector.modify(worker.pipe.socket, events, lambda: self._serve(worker))

    def _serve(self, worker: _WorkerHandle) -> None:
        if worker.backlog:
            self._watch(worker, backlog=not worker.pipe.flush())
        self._hear(worker, self._receive(worker))
        if worker.pipe.socket.fileno() < 0:
            # A worker that is stuck in the kernel is left to `tick`.
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.child.wait(0.05)
                self._replace(worker)

    def _receive(self, worker: _WorkerHandle) -> list[object]:
        try:
            return worker.pipe.receive()
        except EOFError:
            self._hang_up(worker)
            return []

    def _withdraw(self, worker: _WorkerHandle) -> None:
        worker.ready, worker.load = False, math.inf
        self._idle.pop(worker, None)

    def _hang_up(self, worker: _WorkerHandle) -> None:
        self._withdraw(worker)
        self._unflushed.discard(worker)
        if worker.pipe.socket.fileno() >= 0:
            self._selector.unregister(worker.pipe.socket)
            worker.pipe.close()

    def _hear(self, worker: _WorkerHandle, messages: list[object]) -> None:
        for message in messages:
            worker.silent = 0.0
            if isinstance(message, tasks.Done):
                assignment = worker.assigned.popleft()
                worker.load -= assignment.seconds
                self.supervisor.done(assignment.work, message, worker.seat)
            elif isinstance(message, tasks.MemoryRequest):
                if worker.ready:
                    granted = self.supervisor.grant(worker.assigned[0].work, message.wanted)
                    self._send(worker, tasks.MemoryReply(granted))
            elif isinstance(message, tasks.Ready):
                worker.booted, worker.ready, self._failed_boots = True, not worker.verdict, 0
            else:
                raise Error(f"a worker cannot start: {printable(message)}; {_boot_advice()}")
        if worker.ready and not worker.assigned:
            worker.load, self._idle[worker] = 0.0, None

    def _kill(self, worker: _WorkerHandle, verdict: str) -> None:
        worker.verdict = verdict
        self._withdraw(worker)
        if worker.child.returncode is None:
            os.kill(worker.child.pid, signal.SIGKILL)

    def _replace(self, worker: _WorkerHandle) -> None:
        while worker.pipe.socket.fileno() >= 0 and (messages := self._receive(worker)):
            self._hear(worker, messages)
        self._hang_up(worker)
        self._workers.remove(worker)
        self.supervisor.vacated(worker.seat)
        if worker.verdict == _RETIRED:
            return
        code = worker.child.returncode
        how = worker.verdict or (
            f"exited with status {code}"
            if code >= 0
            else f"died of signal {-code} ({signal.strsignal(-code)})"
        )
        if not worker.booted:
            self._failed_boots += 1
            if code >= 0 or self._failed_boots >= _BOOT_TRIES + len(self):
                raise Error(
                    f"a worker cannot start: it {how}; see its output, and {_boot_advice()}"
                )
        log.warning("worker %d %s, and is replaced", worker.child.pid, how)
        self.restarts += 1
        noted = 0 if worker.progress is None else int(worker.progress[meter.SAMPLE])
        death = None
        if self._blames_task(worker):
            death = Death(how, noted - 1 if noted else None, crashed=code not in _KILLED)
            if worker.was_killed_from_outside:
                self._last_kill = time.monotonic()
        self._fill_up()
        for position, assignment in reversed(list(enumerate(worker.assigned))):
            self.supervisor.lost(assignment.work, None if position else death)

    def _blames_task(self, worker: _WorkerHandle) -> bool:
        """Where all workers are killed at once, one task passes from each to the next.

        That counts as one death. Deaths of later workers count again, so a deadly task still ends.
        """
        if not worker.assigned or worker.verdict == _IN_THE_WAY:
            return False
        together = worker.born < self._last_kill > time.monotonic() - _SAME_KILL
        return not (worker.was_killed_from_outside and together)


def _boot_advice() -> str:
    limits = " and ".join(map(str, process_limits()))
    return f"raise the limits: {limits}" if limits else "check the installation and the free memory"
