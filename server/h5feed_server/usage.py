"""What a worker has spent and moved, from which `h5feed status` tells what limits the rate."""

import msgspec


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
    disk_hits: int = 0
    """Blocks that were found whole in `cache_dir`."""
    disk_misses: int = 0
    decoded: int = 0
    """The bytes that came out of compressed chunks."""

    def add(self, other: "Usage") -> None:
        self.busy += other.busy
        self.waiting += other.waiting
        self.decoding += other.decoding
        self.transform += other.transform
        self.small_reads += other.small_reads
        self.fetched += other.fetched
        self.requests += other.requests
        self.disk_hits += other.disk_hits
        self.disk_misses += other.disk_misses
        self.decoded += other.decoded


class UsageMeter:
    """Collects this process's usage until it is next reported."""

    def __init__(self) -> None:
        self.now = Usage()

    def take(self) -> Usage:
        taken, self.now = self.now, Usage()
        return taken


meter = UsageMeter()
