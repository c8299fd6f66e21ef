"""Loads datasets in a thread of its own, so that trainers are served meanwhile.

HDF5 is opened only by the workers, where a damaged file can crash or hang nothing that matters.
"""

import concurrent.futures
import contextlib
import functools
import logging
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from h5feed_protocol.errors import DataError, Error
from h5feed_protocol.text import printable
from h5feed_server.config.model import Dataset
from h5feed_server.daemon.editions import Edition, Key, Probed, build_edition
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.loop import Loop
from h5feed_server.schedule.work import Chore
from h5feed_server.workers import tasks
from h5feed_server.workers.pool import Shared

T = TypeVar("T")

progress_log = logging.getLogger("h5feed.progress")

_PROMPT, _BETWEEN_LINES = 1.0, 5.0


class Loading:
    def __init__(self, loop: Loop, engine: Engine) -> None:
        self._loop, self._engine = loop, engine
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Not an executor, whose thread would hold up the exit while it waits for dead workers.
        threading.Thread(target=self._work, name="loading", daemon=True).start()

    def submit(self, job: Callable[[], T], then: Callable[[T | Error], None]) -> None:
        """Runs the job in the loading thread, and `then` in the dispatcher."""
        self._jobs.put(lambda: self._loop.post(functools.partial(then, attempt(job))))

    def load(self, key: Key, dataset: Dataset, known: Sequence[Edition]) -> Edition:
        """For a job to call. Gives one of the known editions, where that is still true."""
        try:
            for edition in known:
                if edition.key == key and edition.is_current(dataset):
                    return edition
            probe = functools.partial(self._probe, dataset.name)
            return build_edition(key, dataset, self._engine.budget, self._run, probe)
        except Error as error:
            prefix = f"{dataset.name}: "
            raise type(error)(prefix + str(error).removeprefix(prefix)) from None

    def _work(self) -> None:
        while True:
            self._jobs.get()()

    def _probe(self, name: str, shared: Shared) -> Probed:
        self._loop.post(lambda: self._engine.share(shared))
        future = self._chore(tasks.Probe(shared.number), f"{name}: the first sample")
        if future.exception():
            self._loop.post(lambda: self._engine.unshare(shared.number))
        probed: Probed = future.result()
        return probed

    def _run(
        self, label: str, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        futures = [self._chore(tasks.Call(function, arguments), label) for arguments in calls]
        try:
            wait = functools.partial(
                concurrent.futures.wait, futures, return_when="FIRST_EXCEPTION"
            )
            if wait(_PROMPT).not_done:
                with _progress(printable(label), len(futures)) as (show, interval):
                    while (waited := wait(interval)).not_done:
                        if any(future.exception() for future in waited.done):
                            break
                        show(len(waited.done))
            return [future.result() for future in futures]
        finally:
            self._loop.post(lambda: [future.cancel() for future in futures])

    def _chore(self, task: tasks.Call | tasks.Probe, subject: str) -> Future[Any]:
        chore = Chore(task, Future(), subject)
        self._loop.post(lambda: self._engine.scheduler.add_chore(chore))
        return chore.future


def attempt(job: Callable[[], T]) -> T | Error:
    try:
        return job()
    except Error as error:
        return error
    except Exception as error:
        logging.getLogger("h5feed").debug("loading failed", exc_info=True)
        return DataError(f"a dataset cannot be loaded: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _progress(label: str, total: int) -> Iterator[tuple[Callable[[int], object], float]]:
    """A way to show how many calls are done, and the seconds to leave between its uses."""
    if not sys.stderr.isatty():
        yield lambda done: progress_log.info("%s: %d%%", label, 100 * done // total), _BETWEEN_LINES
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(label), total=total)
        yield lambda done: bar.update(task, completed=done), 0.2
