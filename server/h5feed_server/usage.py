"""What a worker has spent and moved, from which `h5feed status` tells what limits the rate."""

import operator

import msgspec
import numpy as np
from msgspec.structs import astuple


class Usage(msgspec.Struct, array_like=True):
    """Running totals. A worker reports those of each task, and the dispatcher adds them up."""

    busy: float = 0.0
    """Seconds. The next three are parts of it."""
    waiting: float = 0.0
    """For storage."""
    decoding: float = 0.0
    transform: float = 0.0
    small_reads: float = 0.0
    """The part of `waiting` that went into reading samples of a few KiB one by one."""
    fetched: int = 0
    """Bytes from URLs."""
    requests: int = 0
    hits: float = 0.0
    """Samples whose entries were in the cache when they were first looked for."""
    misses: float = 0.0
    disk_hits: int = 0
    """Entries that were found in `cache_dir`."""
    disk_misses: int = 0
    disk_damaged: int = 0
    """Entries that have failed their checksums."""
    decoded: int = 0
    """The bytes that came out of compressed chunks."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))


class UsageMeter:
    """Collects this process's usage until it is next reported."""

    SAMPLE, WAITING_SINCE = range(2)

    def __init__(self) -> None:
        self.now = Usage()
        self.progress = np.zeros(2, np.int64)
        """What the dispatcher can see at any time, and after a death. `SAMPLE` is one more than the
        sample that is in a decoder or a user's function. `WAITING_SINCE` is when a wait for a
        server began, in nanoseconds. Each is 0 otherwise.
        """

    def take(self) -> Usage:
        taken, self.now = self.now, Usage()
        return taken


meter = UsageMeter()
