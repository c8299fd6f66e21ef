"""The daemon's figures, as `h5feed status --json` gives them. Their names are public.

Rates and shares are over the last few seconds. Counts are since the start.
"""

from typing import Literal

import msgspec


class TrainerStatus(msgspec.Struct, frozen=True):
    """One client that reads."""

    name: str
    dataset: str
    transport: Literal["ipc", "tcp"]
    batch_size: int | None
    rank: int
    epoch: int
    samples: int
    rate: float
    """Samples a second."""
    waiting: float
    """The share of its time that it waits for batches."""


class DatasetStatus(msgspec.Struct, frozen=True):
    """One dataset of the config, and what has been served of it."""

    name: str
    length: int
    plan: str
    error: str | None
    """Why it cannot be served."""
    batches: int
    samples: int
    bytes: int
    errors: int
    state: Literal["loading", "served", "failed"]
    reload_error: str | None
    """Why the latest reload failed, where the dataset is served as it was before."""


class MemoryStatus(msgspec.Struct, frozen=True):
    """The bytes of the budget, and how they are used."""

    budget: int
    used: int
    blocks: int
    slots: int


class CacheStatus(msgspec.Struct, frozen=True):
    """How often what a batch needed was there already."""

    hits: int
    """In samples. One that has found only some of its entries counts in part."""
    misses: int
    hit_rate: float | None
    disk_hits: int
    """Blocks and records that were missing from memory, and were found in `cache_dir`."""
    disk_misses: int
    disk_damaged: int
    """Those that failed their checksums when they were read, and were made again."""


class StorageStatus(msgspec.Struct, frozen=True):
    """What has been fetched from URLs, and decoded from compressed chunks."""

    fetched_bytes: int
    requests: int
    rate: float
    """Bytes a second."""
    decoded_bytes: int


class WorkerStatus(msgspec.Struct, frozen=True):
    """The workers, and what they spend their time on."""

    count: int
    pids: list[int]
    restarts: int
    busy_seconds: float
    busy: float
    """A share of their time. The next three are parts of it."""
    disk: float
    decoding: float
    transform: float


Cause = Literal[
    "idle",
    "errors",
    "trainers",
    "server",
    "disk",
    "decoding",
    "transform",
    "copying",
    "memory",
    "network",
    "dispatcher",
    "prefetch",
]


class RateLimit(msgspec.Struct, frozen=True):
    """What limits the rate at present."""

    cause: Cause
    advice: str
    """A whole line, which names the cause and what to change."""


class DaemonStatus(msgspec.Struct, frozen=True):
    """All figures of a daemon at one moment."""

    pid: int
    time: float
    uptime: float
    ready: bool
    addresses: list[str]
    limit: RateLimit
    trainers: list[TrainerStatus]
    datasets: list[DatasetStatus]
    memory: MemoryStatus
    cache: CacheStatus
    workers: WorkerStatus
    storage: StorageStatus
