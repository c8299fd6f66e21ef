"""A long run in which something is killed every few seconds. `--scale` shortens it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import soaking
from benchmarks.harness import Bench, Figure, case

SECONDS, PAUSE, SEED = 20 * 60, 2.5, 0
FLAT = 1.15


def _soak(seconds: float, **options: bool) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="h5feed-") as folder:
        outcome = soaking.soak(Path(folder), seconds, min(PAUSE, seconds / 30), SEED, **options)
    if outcome.faults:
        raise AssertionError("\n".join(outcome.faults))
    for victim, count in sorted(outcome.kills.items()):
        yield Figure(f"{victim}s killed", count)
    for damage, count in sorted(outcome.damages.items()):
        yield Figure(f"cache folder: {damage}", count)
    if outcome.damages:
        yield Figure("entries found damaged right after a flip", outcome.damaged_entries)
    for fault, count in sorted(outcome.spoiled.items()):
        yield Figure(f"HTTP requests that met {fault}", count)
    yield Figure("batches checked", sum(outcome.batches), note=f"{sum(outcome.epochs):,} epochs")
    yield Figure("wrong, missing or repeated samples, and hangs", len(outcome.faults), at_most=0)
    for name, curve in sorted(outcome.curves.items()):
        yield Figure(
            f"{name}: late over early", soaking.growth(curve), "x", None, FLAT, curve=curve
        )


@case
def soak(bench: Bench) -> Iterator[Figure]:
    """Eight trainers for 20 minutes, while processes are killed and storage fails"""
    rows = bench.chosen(["cache", "urls"])
    return _soak(SECONDS * bench.scale, cache="cache" in rows, urls="urls" in rows)
