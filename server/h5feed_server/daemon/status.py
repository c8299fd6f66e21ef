"""The daemon's figures, as `h5feed status --json` gives them. Their names are public.

Rates and shares are over the last few seconds. Counts are since the start.
"""

from typing import Literal

import msgspec


class Trainer(msgspec.Struct, frozen=True):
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


class Dataset(msgspec.Struct, frozen=True):
    name: str
    length: int
    plan: str
    error: str | None
    """Why it cannot be served."""
    batches: int
    samples: int
    bytes: int
    errors: int


class Memory(msgspec.Struct, frozen=True):
    budget: int
    used: int
    blocks: int
    slots: int


class Cache(msgspec.Struct, frozen=True):
    hits: int
    """A sample counts once for each array that is cached."""
    misses: int
    hit_rate: float | None


class Workers(msgspec.Struct, frozen=True):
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
    "disk",
    "decoding",
    "transform",
    "copying",
    "memory",
    "network",
    "dispatcher",
    "prefetch",
]


class Limit(msgspec.Struct, frozen=True):
    cause: Cause
    advice: str
    """A whole line, which names the cause and what to change."""


class Status(msgspec.Struct, frozen=True):
    pid: int
    time: float
    uptime: float
    ready: bool
    addresses: list[str]
    limit: Limit
    trainers: list[Trainer]
    datasets: list[Dataset]
    memory: Memory
    cache: Cache
    workers: Workers
