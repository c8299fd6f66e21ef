"""Rows of a sparse matrix, beside scDataset's dense batches at its best setting."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from benchmarks import cells, usage
from benchmarks.budget import MIB, Budget
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import scdataset
from benchmarks.trainer import WARM_UP, Stream, best, epoch_rate, rate, warmed_up

TRIAL, RUN, PEER_RUN = 1.2, 1.0, 2.0


def _first_values(batches: Stream) -> Stream:
    """Gives the trainer one value of each sparse row to look at."""
    return ({"x": batch["x_data"][batch["x_indptr"][:-1]]} for batch in batches)


def _race(
    bench: Bench, row: str, path: Path, ours: Mapping[str, tuple[Callable[[], float], float]]
) -> Iterator[Figure]:
    """`ours` has, by name, what measures a rate and the multiple of the peer's that it must be."""
    contenders = {name: measure for name, (measure, _) in ours.items()}
    with contextlib.ExitStack() as running:
        if scdataset.installed():
            set_up, stream = running.enter_context(
                best(scdataset.set_ups(path), bench.seconds(TRIAL))
            )
            contenders["scDataset"] = functools.partial(rate, stream, bench.seconds(PEER_RUN))
        else:
            print("  scdataset or anndata is not installed")
        rates = bench.race({n: functools.partial(_alone, one) for n, one in contenders.items()})
    yield from (Figure(f"{row}: {name}", rates[name], "samples/s") for name in ours)
    if peer := rates.get("scDataset"):
        yield Figure(f"{row}: scDataset", peer, "samples/s", note=set_up)
        for name, (_, target) in ours.items():
            yield ratio(f"{row}: {name} over scDataset", rates[name], peer, at_least=target)


def _alone(measure: Callable[[], float]) -> float:
    """Measures once the last contender has filled its queue, which takes scDataset a while."""
    usage.await_idle(os.getpid(), limit=2)
    return measure()


@case
def sparse(bench: Bench) -> Iterator[Figure]:
    """60,000 cells of 20,000 genes in batches of 256, fully shuffled, after the first epoch"""
    for row in bench.chosen(["plain", "gzip"]):
        path = cells.h5ad(bench, bench.scaled(60_000), gzip=row == "gzip")
        with contextlib.ExitStack() as running:
            ours = {}
            for name, as_csr, target in (("h5feed", False, 3), ("h5feed, sparse", True, 15)):
                config = {"files": path, "fields": {"x": {"path": "X", "sparse": as_csr}}}
                daemon = running.enter_context(serve(config, memory="2GiB"))
                loader = running.enter_context(daemon.shuffled(cells.BATCH_SIZE))
                stream = warmed_up(loader, bench.seconds(WARM_UP))
                stream = _first_values(stream) if as_csr else stream
                ours[name] = functools.partial(rate, stream, bench.seconds(RUN)), target
            yield from _race(bench, row, path, ours)


@case
def sparse_large(bench: Bench) -> Iterator[Figure]:
    """Dense batches from a gzip h5ad file that decodes to five times `memory`, by blocks"""
    count = bench.scaled(150_000)
    path = cells.h5ad(bench, count, gzip=True)
    # At a small scale, a fifth of the data would not hold the batches.
    mebibytes = max(count * cells.CELL_BYTES // 5 // MIB, 256)
    budget = Budget(mebibytes)
    config = {"files": path, "fields": {"x": "X"}, "shuffle_plan": "blocks"}
    config["shuffle_buffer"] = f"{mebibytes // 4}MiB"
    with budget.serve(config) as daemon, daemon.shuffled(cells.BATCH_SIZE) as loader:
        yield from _race(bench, "gzip", path, {"h5feed": (lambda: epoch_rate(loader), 2)})
    yield budget.figure()
