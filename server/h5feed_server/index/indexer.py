"""Answers a dataset's questions about its files: from saved indexes, or else by a scan.

The work that needs HDF5 is cut into calls that can run in any process.
"""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_server.index import saved
from h5feed_server.index.items import FoundItems, ItemsQuery, MembersQuery
from h5feed_server.index.model import ArrayPath, ScanResult, is_per_file
from h5feed_server.index.queries import Query, answer_queries
from h5feed_server.index.saved import FileIndex
from h5feed_server.index.scan import ScanRequest, scan
from h5feed_server.names import Names, decode, encode
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.store.versions import FileVersion

Answer = TypeVar("Answer")
Runner = Callable[[str, Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]
"""Given a label for its progress, calls a function with each tuple of arguments."""

_ROOT = Names.of(["/"])
_CALLS = 256
_FILE_WEIGHT = 8
"""Opening a file takes as long as describing so many items."""
_LEAST_WEIGHT = 512
_LEAST_QUERIED = 256


def run_here(_: str, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    return list(itertools.starmap(function, calls))


class IndexStorage(NamedTuple):
    """Where indexes are saved, and how many seconds of scanning make that worth it."""

    folder: CacheFolder
    worth_seconds: float = 0.0


class ArrayQuestion(NamedTuple):
    """Asks for the arrays at one path in the given items of a file."""

    file: FileVersion
    items: Names
    path: ArrayPath


class UnreadableFiles(Exception):
    """Raised under `Indexer.tolerating`, with all the files that one scan has failed on."""

    def __init__(self, reasons: dict[FileVersion, str]) -> None:
        self.reasons = reasons


class Indexer:
    """Holds the indexes of one dataset's files, and scans for what they lack."""

    def __init__(
        self, run: Runner = run_here, storage: IndexStorage | None = None, index_chunks: bool = True
    ) -> None:
        """Without `index_chunks` the answers describe the files, but cannot serve to read them."""
        self._run, self._index_chunks = run, index_chunks
        self._storage = storage if index_chunks else None
        self._indexes: dict[FileVersion, FileIndex] = {}
        self._unsaved: set[FileVersion] = set()
        self._seconds = 0.0
        self._readable = self._tolerant = False
        with contextlib.suppress(OSError):
            if self._storage:
                self._storage.folder.check()
                self._readable = True

    @contextlib.contextmanager
    def tolerating(self) -> Iterator[None]:
        """Within it, a scan goes on past a file that it fails on."""
        self._tolerant = True
        try:
            yield
        finally:
            self._tolerant = False

    def items(self, files: Sequence[FileVersion], patterns: Sequence[str]) -> list[FoundItems]:
        """For each file, the paths that the patterns match."""
        if tuple(patterns) == ("/",):
            return [FoundItems(_ROOT, np.empty(0, np.int64))] * len(files)
        query = ItemsQuery(tuple(patterns))
        answers = self.answers([(file, _ROOT, query) for file in files], "items")
        return [
            FoundItems(
                Names(np.frombuffer(data, np.uint8), np.frombuffer(edges, np.int64)),
                np.frombuffer(stored, np.int64),
            )
            for [(data, edges, stored)] in answers
        ]

    def members(self, file: FileVersion, item: str) -> dict[str, tuple[int, ...] | None]:
        """The shapes of the arrays directly in an item, or under "." that of the item itself."""
        [[shapes]] = self.answers([(file, Names.of([item]), MembersQuery())], "fields")
        return {decode(name): shape for name, shape in shapes.items()}

    def arrays(self, questions: Sequence[ArrayQuestion]) -> list[list[ScanResult]]:
        """For each question, the tables that together answer it."""
        digests: dict[int, str] = {}
        answers: dict[tuple[FileVersion, str], list[ScanResult]] = {}
        requests: dict[tuple[FileVersion, str], ScanRequest] = {}
        new: dict[tuple[FileVersion, str], list[str]] = {}
        keys = []
        for file, items, path in questions:
            items = _ROOT if path.per_file else items
            if id(items) not in digests:
                digests[id(items)] = _digest(items)
            text = f"{tuple(path)!a} {digests[id(items)]}"
            keys.append(key := (file, text))
            if key in answers:
                continue
            answers[key] = list(map(ScanResult, self._index(file).arrays.get(text, ())))
            if not answers[key]:
                group = file, digests[id(items)]
                paths = (*requests[group].paths, path) if group in requests else (path,)
                requests[group] = ScanRequest(file, items, paths)
                new.setdefault(group, []).append(text)
        calls = list(_split_into_calls(list(requests.values())))
        arguments = [([request for _, request in call], self._index_chunks) for call in calls]
        scanned = itertools.chain(*self._scan("reading the layout", scan, arguments))
        groups = list(requests)
        for (number, request), results in zip(itertools.chain(*calls), scanned, strict=True):
            for text, result in zip(new[groups[number]], results, strict=True):
                answers[request.file, text].append(result)
        for (file, _), texts in new.items():
            for text in texts:
                # Where a link leads depends on other files and on the environment.
                if not any(result.links for result in answers[file, text]):
                    tables = [result.table for result in answers[file, text]]
                    self._changing(file).arrays[text] = tables
        return [answers[key] for key in keys]

    def answers(
        self, questions: Sequence[tuple[FileVersion, Names, Query[Answer]]], listed: str = ""
    ) -> list[list[Answer]]:
        """For each query about some items of a file, the answers for runs of those items.

        `listed` names what the queries look for, where they go through the members of groups.
        """
        keys, new = [], {}
        for file, items, query in questions:
            items = _ROOT if is_per_file(query.path) else items
            keys.append(key := (file, f"{query!a} {_digest(items)}"))
            if key[1] not in self._index(file).facts:
                new[key] = items, query
        total = sum(len(items) for items, _ in new.values())
        size = max(-(-total // _CALLS), _LEAST_QUERIED)
        runs = [
            (key, (key[0], items.cut(start, start + size), query))
            for key, (items, query) in new.items()
            for start in range(0, len(items), size)
        ]
        # A few queries about one file open it once. Others are spread over the workers.
        together = total <= size and len({file for file, _ in new}) == 1
        each = max(len(runs) if together else -(-len(runs) // _CALLS), 1)
        asked = [run for _, run in runs]
        calls = [(asked[at : at + each], bool(listed)) for at in range(0, len(asked), each)]
        label = f"finding {listed}" if listed else "reading values"
        results = itertools.chain(*self._scan(label, answer_queries, calls))
        packed: dict[tuple[FileVersion, str], list[bytes]] = {key: [] for key in new}
        linked = set()
        for (key, _), result in zip(runs, results, strict=True):
            packed[key].append(result.data)
            linked |= {key} if result.linked else set()
        for file, text in packed.keys() - linked:
            self._changing(file).facts[text] = packed[file, text]
        return [
            [
                msgspec.msgpack.decode(data, type=query.answer_type)
                for data in packed.get((file, text)) or self._index(file).facts[text]
            ]
            for (file, text), (_, _, query) in zip(keys, questions, strict=True)
        ]

    def save(self) -> None:
        """Call it once the files are known not to have changed during the scan."""
        if self._storage and self._seconds >= self._storage.worth_seconds:
            while self._unsaved and saved.save(
                self._storage.folder, self._indexes[self._unsaved.pop()]
            ):
                pass

    def without_layouts(self) -> "Indexer":
        """An indexer that knows only the answers about values, and saves nothing."""
        other = self.without_answers()
        for file, index in self._indexes.items():
            # The names of the items are large, and a catalog has them already.
            known = index.facts.items()
            if facts := {q: runs for q, runs in known if not q.startswith(ItemsQuery.__name__)}:
                other._indexes[file] = FileIndex(index.key, index.name, facts=facts)
        return other

    def without_answers(self) -> "Indexer":
        """An indexer that scans as this one does, but knows and saves nothing."""
        return Indexer(self._run)

    def _index(self, file: FileVersion) -> FileIndex:
        if file not in self._indexes:
            key = saved.index_key(file)
            index = (
                saved.load(self._storage.folder, key) if self._storage and self._readable else None
            )
            self._indexes[file] = index or FileIndex(key, encode(file.name))
        return self._indexes[file]

    def _changing(self, file: FileVersion) -> FileIndex:
        self._unsaved.add(file)
        return self._index(file)

    def _scan(
        self, label: str, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]
    ) -> list[Any]:
        began = time.monotonic()
        if self._tolerant:
            function, calls = _noting_failures, [(function, *call) for call in calls]
        results = self._run(label, function, calls) if calls else []
        self._seconds += time.monotonic() - began
        if self._tolerant and (
            failed := [result for result in results if isinstance(result, dict)]
        ):
            raise UnreadableFiles({file: why for some in failed for file, why in some.items()})
        return results


def _noting_failures(
    function: Callable[..., list[Any]], parts: Sequence[Any], *others: Any
) -> list[Any] | dict[FileVersion, str]:
    """What a scan gives for its parts, each of which begins with a file, or else why not."""
    results, reasons = [], {}
    for file, alike in itertools.groupby(parts, lambda part: part[0]):
        try:
            results += function(list(alike), *others)
        except (ConfigError, DataError) as error:
            if file.url and isinstance(error, DataError):
                raise  # Its server may have failed, and may well answer later.
            reasons[file] = str(error)
    return reasons or results


def _digest(items: Names) -> str:
    return hashlib.sha256(items.edges.tobytes() + items.data.tobytes()).hexdigest()


def _split_into_calls(requests: list[ScanRequest]) -> Iterator[list[tuple[int, ScanRequest]]]:
    """The requests, split into calls of about equal work, each with its request's number.

    Calls grow with the dataset. Each reads its groups' names anew, so calls of a fixed size would
    take quadratic time over one huge group.
    """
    total = sum((len(request.items) + _FILE_WEIGHT) * len(request.paths) for request in requests)
    limit = max(-(-total // _CALLS), _LEAST_WEIGHT)
    call: list[tuple[int, ScanRequest]] = []
    weight = 0
    for number, request in enumerate(requests):
        step = -(-limit // len(request.paths))
        for start in range(0, len(request.items), step):
            items = request.items.cut(start, start + step)
            call.append((number, request._replace(items=items)))
            # A file behind a URL spends its time on round trips, which other workers can overlap.
            weight += (
                limit if request.file.url else (len(items) + _FILE_WEIGHT) * len(request.paths)
            )
            if weight >= limit:
                yield call
                call, weight = [], 0
    if call:
        yield call
