"""Answers `Summarize`. A thread reads the client's stream itself, and merges the summaries.

An answer is saved under a key that covers all that it follows from. Clients that ask for the same
at the same time, as the ranks of a job do, wait for one pass.
"""

import concurrent.futures
import contextlib
import functools
import os
import pickle
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, Error, ProtocolError
from h5feed_protocol.messages import Batch, Failure, Read, Start, Summarize, Summarized
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import quoted, size
from h5feed_server.catalog.identity import digest
from h5feed_server.daemon.engine import Admitted, Engine
from h5feed_server.daemon.loading import DatasetLoader
from h5feed_server.daemon.loop import Loop
from h5feed_server.daemon.session import Session
from h5feed_server.daemon.versions import DatasetVersion
from h5feed_server.pipeline.file_reads import FileState, are_unchanged
from h5feed_server.pipeline.summary import differing_cells, read_length
from h5feed_server.plan.summaries import Summary, SummaryStart, answer_of, summary_start
from h5feed_server.store.cache_folder import CacheFolder

FORMAT = 1
"""Raise it whenever an answer, or what it means, changes."""

_LEAST_ROOM = 256 << 20
"""The ranges of a request may take so many bytes, or a quarter of `memory`."""
_READS_OF_A_WORKER = 2
_MOST_READS = 30
_LOOK_EVERY = 0.25
"""Seconds after which a thread that waits sees whether its client is still there."""


class _SavedAnswer(msgspec.Struct, array_like=True):
    """An answer, and the files that the transform has read for it."""

    answer: Summarized
    files: dict[bytes, FileState]


class _Abandoned(Error):
    """The client has gone."""


class Summarizer:
    """Serves the statistics of all datasets."""

    def __init__(self, loop: Loop, engine: Engine, loader: DatasetLoader) -> None:
        self.progress: dict[Session, str] = {}
        """In words, how far the pass that a client waits for has come."""
        self._loop, self._engine, self._loader = loop, engine, loader
        self._folder = engine.cache or CacheFolder.of_user()
        self._running: dict[str, tuple[Session, Future[Summarized]]] = {}
        self._lock = threading.Lock()

    def take(self, session: Session, request: Summarize) -> None:
        """Takes one page of a request, and after the last begins to answer."""
        version, pages = session.version, session.pages
        assert version
        starts, stops = request.starts, request.stops
        version.check_exposed([request.field])
        if len(starts) != len(stops) or not len(starts) or not (starts < stops).all():
            raise ProtocolError("a page of a request for statistics must have ranges of samples")
        if starts.min() < 0 or stops.max() > version.plan.catalog.samples:
            raise IndexError("a sample is outside the dataset")
        pages.append(request)
        room = max(self._engine.budget.total // 4, _LEAST_ROOM)
        if sum(2 * page.starts.nbytes for page in pages) > room:
            pages.clear()
            raise ConfigError(
                f"the list of this subset's samples takes more than {size(room)}; estimate the "
                "statistics with samples=, or raise memory"
            )
        if request.more:
            session.send(Summarized())
            return
        session.starting, session.pages = True, []
        job = functools.partial(self._answer, session, version, pages)
        self._loader.submit(job, functools.partial(self._finish, session))

    def _finish(self, session: Session, answer: Summarized | Error) -> None:
        self.progress.pop(session, None)
        if session.stream and not session.gone:
            self._engine.scheduler.cancel(session.stream)
        session.send(Failure.of(answer) if isinstance(answer, Error) else answer)

    def _answer(
        self, session: Session, version: DatasetVersion, pages: list[Summarize]
    ) -> Summarized:
        starts, stops = (
            np.concatenate(part) for part in zip(*((p.starts, p.stops) for p in pages), strict=True)
        )
        edges, catalog = np.append(0, np.cumsum(stops - starts)), version.plan.catalog
        plain = Start(version.opened.plan)
        start = summary_start(catalog, version.probed.infos, pages[0], plain, int(edges[-1]))
        key = digest([FORMAT, start.field, start.axes, starts, stops, _inputs_of(version)])
        while True:
            with self._lock:
                owner, future = self._running.setdefault(key, (session, Future()))
            if owner is session:
                break
            while not concurrent.futures.wait([future], _LOOK_EVERY).done:
                self.progress[session] = self.progress.get(owner, "")
                _check_present(session)
            with contextlib.suppress(_Abandoned):
                return future.result()
        try:
            summaries = self._summaries(session, version, start, starts, edges)
            future.set_result(self._saved_or_made(key, version, start, summaries))
        except Exception as error:
            future.set_exception(error)
        finally:
            del self._running[key]
        return future.result()

    def _saved_or_made(
        self,
        key: str,
        version: DatasetVersion,
        start: SummaryStart,
        summaries: Iterator[tuple[Summary | None, dict[str, FileState]]],
    ) -> Summarized:
        total, files = None, dict[str, FileState]()
        if version.plan.catalog.transform:
            # The first read notices much of what no list of files can, such as a changed database.
            total, files = next(summaries)
            key = digest([key, total and list(total.moments)])
        if (data := self._folder.load(key, "statistics")) is not None:
            saved = msgspec.msgpack.decode(data, type=_SavedAnswer)
            if are_unchanged({os.fsdecode(path): state for path, state in saved.files.items()}):
                return saved.answer
        for summary, read in summaries:
            files |= read
            if total and summary and summary.shape != total.shape:
                raise differing_cells(start, total.shape, summary.shape)
            total = total.joined(summary) if total and summary else total or summary
        if not total:
            raise ConfigError(f"every sample of {quoted(start.field)} is empty; name another field")
        saved = _SavedAnswer(answer_of(total), {os.fsencode(path): files[path] for path in files})
        self._folder.save(key, "statistics", msgspec.msgpack.encode(saved))
        return saved.answer

    def _summaries(
        self,
        session: Session,
        version: DatasetVersion,
        start: SummaryStart,
        starts: Indices,
        edges: Indices,
    ) -> Iterator[tuple[Summary | None, dict[str, FileState]]]:
        """Those of the reads, in order. `edges` counts the samples before each range."""
        admitted, answers = self._engine.admit(version, start), queue.SimpleQueue[Batch | Failure]()
        self._loop.post(functools.partial(self._start, session, version, admitted, answers))
        length, early, asked = read_length(admitted.spec, start), {}, 0
        reads = -(-start.samples // length)
        ahead = min(_READS_OF_A_WORKER * len(self._engine.pool), _MOST_READS)
        for done in range(reads):
            label = f"{version.opened.name}: statistics of {quoted(start.field)}"
            self.progress[session] = f"{label}: {100 * done // reads}%"
            while asked < min(done + ahead, reads):
                places = np.arange(
                    asked * length, min((asked := asked + 1) * length, start.samples)
                )
                ranges = edges.searchsorted(places, "right") - 1
                read = Read(asked, len(places), indices=starts[ranges] + places - edges[ranges])
                self._loop.post(functools.partial(self._read, session, read))
            while done + 1 not in early:
                _check_present(session)
                with contextlib.suppress(queue.Empty):
                    answer = answers.get(timeout=_LOOK_EVERY)
                    early[answer.id] = answer
            if isinstance(answer := early.pop(done + 1), Failure):
                raise answer.exception()
            yield pickle.loads(answer.layout)

    # These run in the dispatcher.

    def _start(
        self,
        session: Session,
        version: DatasetVersion,
        admitted: Admitted,
        answers: queue.SimpleQueue[Batch | Failure],
    ) -> None:
        def divert(answer: Batch | Failure) -> None:
            answers.put(answer)
            if isinstance(answer, Batch):
                self._loop.post(functools.partial(self._release, session, answer.slot))

        if not session.gone:
            session.divert = divert
            session.stream = self._engine.start(session, version, admitted)

    def _read(self, session: Session, read: Read) -> None:
        if session.stream:
            self._engine.scheduler.read(session.stream, read)

    def _release(self, session: Session, slot: int) -> None:
        if session.stream:
            self._engine.scheduler.release(session.stream, (slot,))


def _inputs_of(version: DatasetVersion) -> list[object]:
    """All that decides a dataset's samples."""
    catalog, code = version.plan.catalog, version.probed.code
    functions = [function and function.pickled for function in (catalog.prepare, catalog.transform)]
    libraries = [snapshot.libraries for snapshot in code.snapshots.values()]
    decoders = version.plan.records and version.plan.records.segments.digests.data
    files = [file.key for file in catalog.items.versions]
    return [
        version.opened.fingerprint,
        files,
        functions,
        libraries,
        code.inputs(),
        code.edition,
        decoders,
    ]


def _check_present(session: Session) -> None:
    if session.gone:
        raise _Abandoned
