"""A worker's open data files. Their number is capped."""

import threading
from collections import OrderedDict

from h5feed_server.store import local, remote
from h5feed_server.store.ranges import ByteSource
from h5feed_server.store.versions import FileVersion

_MOST_FILES = 4096


def open_version(version: FileVersion) -> ByteSource:
    return remote.open_version(version) if version.url else local.open_version(version)


class OpenFiles:
    """Keeps the most recently used files open. Any thread may ask it for one."""

    def __init__(self, most: int = _MOST_FILES) -> None:
        self.allowance = min(local.handle_allowance(), most)
        self._open: OrderedDict[FileVersion, ByteSource] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, version: FileVersion) -> ByteSource:
        with self._lock:
            if version in self._open:
                self._open.move_to_end(version)
                return self._open[version]
        # Opening may take a round trip, so other threads go on meanwhile.
        file = open_version(version)
        with self._lock:
            if len(self._open) >= self.allowance:
                self._open.popitem(last=False)
            return self._open.setdefault(version, file)

    def close(self) -> None:
        self._open.clear()
