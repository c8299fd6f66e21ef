"""Loads each dataset in a thread of its own, so that neither trainers nor other datasets wait.

HDF5 is opened only by the workers, where a damaged file can crash or hang nothing that matters.
"""

import concurrent.futures
import contextlib
import functools
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from h5feed_protocol.errors import ConfigError, DataError, Error
from h5feed_protocol.messages import View
from h5feed_protocol.text import printable
from h5feed_protocol.urls import is_url
from h5feed_server.catalog.build import build_with_basis
from h5feed_server.catalog.finder import FileLists, files_of
from h5feed_server.catalog.identity import with_probes
from h5feed_server.catalog.view import ViewBuilder
from h5feed_server.config.model import DatasetDefinition
from h5feed_server.daemon.engine import Engine
from h5feed_server.daemon.loop import Loop
from h5feed_server.daemon.versions import DatasetVersion, Key, Resources, new_version
from h5feed_server.index.indexer import Indexer, IndexStorage
from h5feed_server.pipeline.batches import DatasetCode, Probed
from h5feed_server.schedule.fair_queue import ClientQueue
from h5feed_server.schedule.streams import CatalogWork
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.retries import host_of
from h5feed_server.workers import tasks
from h5feed_server.workers.tasks import SharedObject

T = TypeVar("T")

log = logging.getLogger("h5feed")

_PROMPT, _BETWEEN_LINES = 1.0, 5.0
_MOST_THREADS = 64
_WORTH_SAVING = 1.0
"""Without a `cache_dir`, indexes are saved only where scanning took so many seconds."""

_terminal = threading.Lock()
"""Held by the one thread that shows a progress bar."""


class DatasetLoader:
    """Runs jobs in threads, and has the workers do their scanning."""

    def __init__(self, loop: Loop, engine: Engine, private: bool) -> None:
        self.progress: dict[Key, str] = {}
        """In words, how far each long scan has come."""
        self._loop, self._engine, self._private = loop, engine, private
        self._resources = Resources(engine.budget, len(engine.pool), engine.cache, engine.ids)
        self._waiting: deque[Callable[[], None]] = deque()
        self._threads = 0
        self._scanning: set[Hashable] = set()
        self._scan_ended = threading.Condition()

    def submit(
        self, job: Callable[[], T], then: Callable[[T | Error], None], brief: bool = False
    ) -> None:
        """Runs the job in a thread, and `then` in the dispatcher. A brief job never queues."""

        def finish(result: T | Error) -> None:
            self._threads -= 1
            self._start_waiting()
            then(result)

        def run() -> None:
            self._loop.post(functools.partial(finish, _attempt(job)))

        self._waiting.insert(0 if brief else len(self._waiting), run)
        self._start_waiting(max(self._threads + brief, _MOST_THREADS))

    def load(
        self, key: Key, definition: DatasetDefinition, known: Sequence[DatasetVersion]
    ) -> DatasetVersion:
        """For a job to call. Gives one of the known versions, where that is still current."""
        urls = filter(is_url, definition.config.files)
        engine, name = self._engine, definition.name
        queue = ClientQueue[Any](next(map(host_of, urls), ""))
        storage = (
            IndexStorage(engine.cache)
            if engine.cache
            else IndexStorage(CacheFolder.of_user(), _WORTH_SAVING)
        )
        try:
            files = self._files_of(key, definition)
            for version in known:
                if version.is_current(definition, files) and self._prepares_alike(version, queue):
                    return version
            with self._alone_with(definition, files):
                indexer = Indexer(functools.partial(self._run, key, name, queue), storage)
                probe = functools.partial(self._probe, name, queue, DatasetCode())
                catalog, basis = build_with_basis(definition, indexer, files)
                version = new_version(
                    key, definition, files, with_probes(catalog), self._resources, probe, basis
                )
        except Error as error:
            raise _named(error, name) from None
        if self._private:  # Such a server logs no warnings, so its clients get them.
            warnings = *engine.warnings, *version.opened.warnings
            version.opened = msgspec.structs.replace(version.opened, warnings=warnings)
        return self._as_exposed(version)

    def load_view(
        self, base: DatasetVersion, request: View, known: Sequence[DatasetVersion]
    ) -> DatasetVersion:
        """As `load`. The client of a private server may name every field, and send functions."""
        assert base.basis
        if request.functions and not self._private:
            raise ConfigError("a daemon runs no client's code; use h5feed.open")
        for view in known:
            if view.probed.code.of(request.functions).is_current():
                return view
        engine, definition, name = self._engine, base.definition, base.definition.name
        builder = ViewBuilder(definition, base.plan.catalog, base.basis, engine.budget.total)
        queue = ClientQueue[Any](base.plan.server)
        try:
            catalog = builder.build(request, self._private)
            code = base.probed.code.of(catalog.functions.keys() - request.functions.keys())
            probe = functools.partial(self._probe, name, queue, code)
            view = new_version(base.key, definition, base.files, catalog, self._resources, probe)
        except Error as error:
            raise _named(error, name) from None
        new = tuple(
            warning for warning in view.opened.warnings if warning not in base.opened.warnings
        )
        view.opened = msgspec.structs.replace(view.opened, warnings=new)
        return self._as_exposed(view)

    def _as_exposed(self, version: DatasetVersion) -> DatasetVersion:
        """A `batch_transform` may redact, so a daemon shows only the inputs that it exposes."""
        config = version.plan.catalog.config
        hidden = {field.name for field in version.plan.catalog.fields}.difference(config.expose)
        if config.batch_transform and hidden and not self._private:
            shown = () if config.transform or config.prepare else config.expose
            infos = [info for info in version.opened.fields if info.name in shown]
            version.opened = msgspec.structs.replace(version.opened, fields=infos)
        return version

    def _prepares_alike(self, version: DatasetVersion, queue: ClientQueue[Any]) -> bool:
        """Whether `prepare`, as it is now, would make the results that a version keeps."""
        if not version.definition.prepare:
            return True
        probed: Probed = self._probing(
            version.definition.name, queue, DatasetCode(), version.shared
        ).result()
        return probed.code.edition == version.probed.code.edition

    def _files_of(self, key: Key, definition: DatasetDefinition) -> FileLists:
        """On a slow mount or behind URLs, this alone can take minutes."""
        self.progress[key] = f"{definition.name}: looking at the files"
        try:
            return files_of(definition)
        finally:
            del self.progress[key]

    def _start_waiting(self, most: int = _MOST_THREADS) -> None:
        while self._waiting and self._threads < most:
            # These are no executor's threads, which would hold up the exit.
            thread = threading.Thread(target=self._waiting[0], name="loading", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                if not self._threads:
                    raise Error("no thread can start; raise `ulimit -u` and `ulimit -v`") from None
                return
            self._waiting.popleft()
            self._threads += 1

    @contextlib.contextmanager
    def _alone_with(self, definition: DatasetDefinition, files: FileLists) -> Iterator[None]:
        """Waits for any dataset that scans the same arrays, to use the indexes that it saves."""
        config = definition.config
        paths = {field.path for field in config.fields.values()} if config.fields else {""}
        wanted = {(file, config.items, path) for file in files[config.files] for path in paths}
        with self._scan_ended:
            self._scan_ended.wait_for(lambda: self._scanning.isdisjoint(wanted))
            self._scanning |= wanted
        try:
            yield
        finally:
            with self._scan_ended:
                self._scanning -= wanted
                self._scan_ended.notify_all()

    def _probe(
        self,
        name: str,
        queue: ClientQueue[Any],
        code: DatasetCode,
        shared: SharedObject,
    ) -> Probed:
        self._loop.post(lambda: self._engine.share(shared))
        future = self._probing(name, queue, code, shared)
        if future.exception():
            self._loop.post(lambda: self._engine.unshare(shared.number))
        probed: Probed = future.result()
        return probed

    def _probing(
        self, name: str, queue: ClientQueue[Any], code: DatasetCode, shared: SharedObject
    ) -> Future[Any]:
        task, needs = tasks.ProbeTask(shared.number, code), (self._engine.arena, shared)
        return self._submit(CatalogWork(task, queue, Future(), f"{name}: the first sample", needs))

    def _run(
        self,
        key: Key,
        name: str,
        queue: ClientQueue[Any],
        activity: str,
        function: Callable[..., Any],
        calls: Sequence[tuple[Any, ...]],
    ) -> list[Any]:
        label = f"{name}: {activity}"
        works = (
            CatalogWork(tasks.CatalogTask(function, call), queue, Future(), label) for call in calls
        )
        futures = list(map(self._submit, works))
        wait = functools.partial(concurrent.futures.wait, futures, return_when="FIRST_EXCEPTION")
        try:
            waited = wait(_PROMPT)
            with contextlib.ExitStack() as stack:
                show, interval = None, _PROMPT
                while waited.not_done and not any(future.exception() for future in waited.done):
                    self.progress[key] = f"{label}: {100 * len(waited.done) // len(futures)}%"
                    if show:
                        show(len(waited.done))
                    elif not self._private:
                        show, interval = stack.enter_context(
                            _display(printable(label), len(futures))
                        )
                    waited = wait(interval)
            return [future.result() for future in futures]
        finally:
            self.progress.pop(key, None)
            self._loop.post(lambda: [future.cancel() for future in futures])

    def _submit(self, work: CatalogWork) -> Future[Any]:
        self._loop.post(lambda: self._engine.scheduler.add_catalog_work(work))
        return work.future


def _named(error: Error, name: str) -> Error:
    return type(error)(f"{name}: {str(error).removeprefix(f'{name}: ')}")


def _attempt(job: Callable[[], T]) -> T | Error:
    try:
        return job()
    except Error as error:
        return error
    except Exception as error:
        log.debug("loading failed", exc_info=True)
        return DataError(f"a dataset cannot be loaded: {type(error).__name__}: {error}")


@contextlib.contextmanager
def _display(label: str, total: int) -> Iterator[tuple[Callable[[int], object], float]]:
    """A way to show how many calls are done, and the seconds to leave between its uses."""
    if not (sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield lambda done: log.info("%s: %d%%", label, 100 * done // total), _BETWEEN_LINES
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    try:
        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda done: bar.update(task, completed=done), 0.2
    finally:
        _terminal.release()
