"""A long run in which something is killed every few seconds. `--scale` shortens it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import soaking
from benchmarks.harness import Bench, Figure, case

SECONDS, PAUSE, SEED = 20 * 60, 2.5, 0
FLAT = 1.15


@case
def soak(bench: Bench) -> Iterator[Figure]:
    """Eight trainers for 20 minutes, with a worker, trainer or daemon killed every few seconds"""
    seconds = SECONDS * bench.scale
    with tempfile.TemporaryDirectory(prefix="h5feed-") as folder:
        outcome = soaking.soak(Path(folder), seconds, min(PAUSE, seconds / 30), SEED)
    if outcome.faults:
        raise AssertionError("\n".join(outcome.faults))
    for victim, count in sorted(outcome.kills.items()):
        yield Figure(f"{victim}s killed", count)
    yield Figure("batches checked", sum(outcome.batches), note=f"{sum(outcome.epochs):,} epochs")
    yield Figure("wrong, missing or repeated samples, and hangs", len(outcome.faults), at_most=0)
    for name, curve in sorted(outcome.curves.items()):
        yield Figure(
            f"{name}: late over early", soaking.growth(curve), "x", None, FLAT, curve=curve
        )
