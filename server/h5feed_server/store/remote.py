"""A file behind a URL, read in pages that are fetched ahead by many requests at once."""

import functools
import gc
import itertools
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from h5feed_protocol.permutation import Indices
from h5feed_server.store import retries, services
from h5feed_server.store.overlap import IN_FLIGHT
from h5feed_server.store.versions import FileVersion
from h5feed_server.usage import meter

PAGE = 8 << 10
AHEAD = 16 << 20
"""The bytes that a caller may announce at a time, and be sure to find them still there."""

_PAGES_PER_REQUEST = (4 << 20) // PAGE
_KEPT = 4 * AHEAD
_COLLECT_EVERY = 0.1
"""Seconds between two looks at whether garbage needs collecting."""


class _Request(NamedTuple):
    """Consecutive pages of one file, which have arrived or are on their way."""

    file: "RemoteFile"
    pages: range
    data: Future[bytes]


_lock = threading.Lock()
_requests: OrderedDict[int, _Request] = OrderedDict()
"""Those of all files of this process by their ids, with the least recently used first."""
_kept_pages = 0


class RemoteFile:
    """One version of a URL. Its bytes are those of that version, or reading raises DataError."""

    def __init__(self, version: FileVersion) -> None:
        _collect_garbage_apart()
        self.version = version
        self._by_page: dict[int, _Request] = {}

    def announce(self, starts: Indices, stops: Indices) -> None:
        self.prefetch(zip(starts.tolist(), stops.tolist(), strict=True))

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> list[Future[bytes]]:
        """Requests the pages of these ranges that are not there yet, and gives the new requests."""
        size, wanted = self.version.size, set[int]()
        for start, stop in ranges:
            wanted.update(range(start // PAGE, -(-min(stop, size) // PAGE)))
        with _lock:
            runs: list[list[int]] = []
            for page in sorted(wanted.difference(self._by_page)):
                if runs and runs[-1][1] == page and page - runs[-1][0] < _PAGES_PER_REQUEST:
                    runs[-1][1] += 1
                else:
                    runs.append([page, page + 1])
            return [self._request(range(*run)).data for run in runs]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        stop, announced = offset + len(buffer), offset
        if stop > self.version.size:
            raise OSError("the file ends too early")
        while offset < stop:
            if announced < min(offset + AHEAD // 2, stop):
                announced = min(offset + AHEAD, stop)
                self.prefetch([(offset, announced)])
            start, data = self._arrived(offset // PAGE)
            part = memoryview(data)[offset - start : stop - start]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)

    def read(self, offset: int, size: int) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def mapping(self, keep: bool) -> None:
        return None

    def _arrived(self, page: int) -> tuple[int, bytes]:
        """Waits for the request that holds a page, and gives its offset and its bytes."""
        with _lock:
            request = self._by_page.get(page) or self._request(range(page, page + 1))
            _requests.move_to_end(id(request))
        # Other threads only fetch ahead, and nobody waits for them.
        waits, began = threading.current_thread() is threading.main_thread(), time.monotonic_ns()
        try:
            if waits:
                meter.progress[meter.WAITING_SINCE] = began
            return request.pages.start * PAGE, request.data.result()
        except BaseException:
            with _lock:
                _forget(request)  # The next read asks again.
            raise
        finally:
            if waits:
                meter.progress[meter.WAITING_SINCE] = 0
                meter.now.waiting += (time.monotonic_ns() - began) / 1e9

    def _request(self, pages: range) -> _Request:
        global _kept_pages
        stop = min(pages.stop * PAGE, self.version.size)
        threads = _threads(retries.host_of(self.version.name))
        data = threads.submit(services.fetch, self.version, pages.start * PAGE, stop)
        request = _Request(self, pages, data)
        self._by_page.update(dict.fromkeys(pages, request))
        _requests[id(request)] = request
        _kept_pages += len(pages)
        while _kept_pages * PAGE > _KEPT:
            _forget(next(iter(_requests.values())))
        return request


def _forget(request: _Request) -> None:
    global _kept_pages
    if _requests.pop(id(request), None):
        _kept_pages -= len(request.pages)
        for page in request.pages:
            del request.file._by_page[page]


@functools.lru_cache(maxsize=4096)
def open_version(version: FileVersion) -> RemoteFile:
    """All readers of a version in one process share its pages."""
    return RemoteFile(version)


@functools.cache
def _threads(host: str) -> ThreadPoolExecutor:
    """Each host has its own, so that one which does not answer holds up no other."""
    return ThreadPoolExecutor(IN_FLIGHT, "h5feed-fetch")


@functools.cache
def _collect_garbage_apart() -> None:
    """Moves this process's garbage collection to a thread that nobody waits for.

    h5py holds its lock while it waits for a fetch, and freeing one of its objects takes that lock.
    Python collects in whichever thread happens to allocate, so a fetch could wait for h5py forever.
    """

    def collect() -> None:
        for number in itertools.count(1):
            time.sleep(_COLLECT_EVERY)
            while gc.get_count()[0] < gc.get_threshold()[0]:
                time.sleep(_COLLECT_EVERY)
            gc.collect((number % 10 == 0) + (number % 100 == 0))

    if gc.isenabled():
        threading.Thread(target=collect, name="h5feed-collect", daemon=True).start()
        gc.disable()
        os.register_at_fork(after_in_child=gc.enable)
