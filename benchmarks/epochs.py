"""Time one checked, shuffled epoch for each of several trainers that start together."""

import functools
import statistics
import time
from typing import NamedTuple

from benchmarks.daemon import Daemon
from benchmarks.data import Stack
from benchmarks.processes import Start, together
from benchmarks.trainer import epoch_labels


class Epoch(NamedTuple):
    """What one trainer saw of its epoch."""

    seconds: float
    blocks: float  # How many the median batch draws on.


def _epoch(daemon: Daemon, stack: Stack, seed: int, start: Start) -> Epoch:
    with daemon.shuffled(stack.batch_size, seed=seed) as loader:
        start()
        began = time.perf_counter()
        labels = epoch_labels(loader, stack.rows)
        seconds = time.perf_counter() - began
    height = stack.chunks[0] if stack.chunks else 1
    return Epoch(seconds, statistics.median(len(set(rows // height)) for rows in labels))


def epochs_at_once(daemon: Daemon, stack: Stack, trainers: int, first_seed: int = 0) -> list[Epoch]:
    seeds = range(first_seed, first_seed + trainers)
    return together([functools.partial(_epoch, daemon, stack, seed) for seed in seeds])
