"""A worker's open data files. Their number is capped."""

import functools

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
        # A file closes when its last reference goes, so one that is being read outlives its place.
        self.get = functools.lru_cache(self.allowance)(open_version)

    def close(self) -> None:
        self.get.cache_clear()
