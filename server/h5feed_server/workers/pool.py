"""The dispatcher's side of the workers: who has what to do, and what happens when one dies.

Work that was sent to a worker is handed back only after that worker has been reaped, so nothing
can still be writing to its destination.
"""

import contextlib
import logging
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import Error
from h5feed_protocol.text import printable
from h5feed_server import memory
from h5feed_server.config.limits import process_limits
from h5feed_server.store import notes, retries
from h5feed_server.workers import tasks
from h5feed_server.workers.process import Process, spawn
from h5feed_server.workers.tasks import Death

log = logging.getLogger("h5feed")

_STOPPED_FOR, _FROZEN = 2.0, "was frozen"
_BOOT_WITHIN = 120.0
_BOOT_TRIES = 10
_END_WITHIN = 2.0
_SAME_KILL = 2.0
"""Seconds within which workers that are ended from outside count as ended together."""
_SHORT, _LONG, _DEEPEST = 0.002, 0.03, 24
"""Seconds of queued work below which a worker may be given several more tasks, or just one."""
LONG_TASK = _LONG
"""An estimate that keeps any other task from being queued behind a task."""
_OVERLAPPED = 4


class SharedObject(NamedTuple):
    """Something that a worker is told of before the first task that needs it."""

    number: int
    description: tasks.Description
    descriptor: int | None = None


class Assignment(NamedTuple):
    """A task that a worker has been given, and whom to tell how it ends."""

    work: Any
    seconds: float
    """An estimate of its time."""
    done: Callable[[Any, tasks.Done], None]
    lost: Callable[[Any, Death | None], None]
    """Gets the worker's death if this task may have caused it, and otherwise None."""
    overlaps: bool = False
    """Whether the worker can fetch for further tasks meanwhile, so that it should have some."""


class _WorkerHandle:
    """What the dispatcher knows of one worker process."""

    def __init__(self, process: Process) -> None:
        self.child, self.pipe = process
        self.born = time.monotonic()
        self.booted = self.ready = False
        self.known: set[int] = set()
        self.assigned: deque[Assignment] = deque()
        self.load = 0.0
        """The estimated seconds of its assigned tasks."""
        self.silent = 0.0
        self.stopped: float | None = None
        """For how many seconds a signal has kept it stopped."""
        self.progress: Bytes | None = None
        """Shared memory, in which it notes the sample that it is transforming."""
        self.verdict = ""
        """Why the dispatcher has killed it."""
        self.backlog = False


class Pool:
    """The worker processes. It keeps their number constant."""

    def __init__(
        self, started: Iterable[Process], selector: selectors.BaseSelector, task_timeout: float
    ) -> None:
        self._selector, self._task_timeout = selector, task_timeout
        self._workers: list[_WorkerHandle] = []
        self._unflushed: set[_WorkerHandle] = set()
        self._failed_boots = 0
        self._last_kill = -math.inf
        self._short_since: float | None = None
        self.restarts = 0
        for process in started:
            self._adopt(process)
        self._size = len(self._workers)

    def __len__(self) -> int:
        return self._size

    def pids(self) -> list[int]:
        return [worker.child.pid for worker in self._workers]

    def longest_task(self) -> float:
        """For how many seconds the oldest unfinished task has run."""
        return (
            max(worker.silent if worker.assigned else 0.0 for worker in self._workers)
            if self._workers
            else 0.0
        )

    def available(self) -> _WorkerHandle | None:
        """The least busy worker, if it should get another task now.

        A task in reserve hides the dispatcher's latency. More would delay whoever comes next.
        """
        best = None
        for worker in self._workers:
            if worker.ready and not worker.assigned:
                return worker
            if worker.ready and (best is None or worker.load < best.load):
                best = worker
        if (
            best
            and len(best.assigned) < (_DEEPEST if best.load < _SHORT else 2)
            and best.load < _LONG
        ):
            return best
        for worker in self._workers:
            if worker.ready and len(worker.assigned) < _OVERLAPPED and worker.assigned[-1].overlaps:
                return worker
        return None

    def send(
        self,
        worker: _WorkerHandle,
        task: tasks.Task,
        needs: Iterable[SharedObject],
        assignment: Assignment,
    ) -> None:
        if worker.progress is None:
            descriptor = memory.create("h5feed-progress", 8)
            try:
                progress = memory.view(descriptor, 8)
                self._send(worker, tasks.Learn(0, tasks.SharedProgress()), descriptor)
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
        worker.assigned.append(assignment)
        worker.load += assignment.seconds
        self._send(worker, task)

    def forget(self, shared: SharedObject) -> None:
        for worker in self._workers:
            if shared.number in worker.known and worker.ready:
                worker.known.remove(shared.number)
                self._send(worker, tasks.Forget(shared.number))

    def flush(self) -> None:
        """Nothing that `send` and `forget` have said goes out before this."""
        while self._unflushed:
            worker = self._unflushed.pop()
            self._watch(worker, backlog=not worker.pipe.flush())

    def tick(self, seconds: float) -> None:
        """Kills workers that are frozen or silent. `seconds` has passed while the daemon ran."""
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

    def _fill_up(self) -> None:
        """A shortage of descriptors or memory may pass, so this is tried again at each tick."""
        try:
            while len(self._workers) < self._size:
                self._adopt(spawn())
            self._short_since = None
        except OSError as error:
            if self._short_since is None:
                self._short_since = time.monotonic()
                log.warning("a worker cannot be replaced at present: %s", error.strerror)
            if not self._workers and time.monotonic() - self._short_since > _BOOT_WITHIN:
                raise Error(f"no worker can start: {error.strerror}; raise the limits") from None

    def _adopt(self, process: Process) -> None:
        worker = _WorkerHandle(process)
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

    def _hang_up(self, worker: _WorkerHandle) -> None:
        worker.ready = False
        self._unflushed.discard(worker)
        if worker.pipe.socket.fileno() >= 0:
            self._selector.unregister(worker.pipe.socket)
            worker.pipe.close()

    def _hear(self, worker: _WorkerHandle, messages: list[object]) -> None:
        for message in messages:
            worker.silent = 0.0
            if isinstance(message, tasks.Done):
                assignment = worker.assigned.popleft()
                worker.load = worker.load - assignment.seconds if worker.assigned else 0.0
                assignment.done(assignment.work, message)
            elif isinstance(message, tasks.Ready):
                worker.booted, worker.ready, self._failed_boots = True, not worker.verdict, 0
            else:
                raise Error(f"a worker cannot start: {printable(message)}; {_boot_advice()}")

    def _kill(self, worker: _WorkerHandle, verdict: str) -> None:
        worker.verdict, worker.ready = verdict, False
        if worker.child.returncode is None:
            os.kill(worker.child.pid, signal.SIGKILL)

    def _replace(self, worker: _WorkerHandle) -> None:
        while worker.pipe.socket.fileno() >= 0 and (messages := self._receive(worker)):
            self._hear(worker, messages)
        self._hang_up(worker)
        self._workers.remove(worker)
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
        noted = 0 if worker.progress is None else int.from_bytes(worker.progress, sys.byteorder)
        crashed = code not in (-signal.SIGKILL, -signal.SIGTERM)
        death = (
            Death(how, noted - 1 if noted else None, crashed) if self._blames_task(worker) else None
        )
        self._fill_up()
        for position, assignment in reversed(list(enumerate(worker.assigned))):
            assignment.lost(assignment.work, None if position else death)

    def _blames_task(self, worker: _WorkerHandle) -> bool:
        """Where all workers are killed at once, one task passes from each to the next.

        That counts as one death. Deaths of later workers count again, so a deadly task still ends.
        """
        killed = worker.child.returncode in (-signal.SIGKILL, -signal.SIGTERM)
        if not (killed and worker.verdict in ("", _FROZEN) and worker.assigned):
            return True
        now = time.monotonic()
        if worker.born < self._last_kill and now - self._last_kill < _SAME_KILL:
            return False
        self._last_kill = now
        return True


def _boot_advice() -> str:
    limits = " and ".join(map(str, process_limits()))
    return f"raise the limits: {limits}" if limits else "check the installation and the free memory"
