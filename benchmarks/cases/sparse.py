"""Rows of a sparse matrix, beside scDataset and annbatch at their best settings."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import cells, usage
from benchmarks.budget import MIB, Budget
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio, timed
from benchmarks.peers import annbatch, scdataset
from benchmarks.trainer import WARM_UP, best, epoch_rate, rate, warmed_up

TRIAL, RUN, PEER_RUN = 1.2, 1.0, 2.0
LARGE = 150_000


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
                stream = map(cells.looked_at, warmed_up(loader, bench.seconds(WARM_UP)))
                ours[name] = functools.partial(rate, stream, bench.seconds(RUN)), target
            yield from _race(bench, row, path, ours)


def _large(bench: Bench) -> tuple[Path, Budget, dict[str, Any]]:
    """A gzip file that decodes to five times the budget, and the keys that shuffle it by blocks."""
    count = bench.scaled(LARGE)
    path = cells.h5ad(bench, count, gzip=True)
    # At a small scale, a fifth of the data would not hold the batches.
    mebibytes = max(count * cells.CELL_BYTES // 5 // MIB, 256)
    keys = {"files": path, "shuffle_plan": "blocks", "shuffle_buffer": f"{mebibytes // 4}MiB"}
    return path, Budget(mebibytes), keys


@case
def sparse_large(bench: Bench) -> Iterator[Figure]:
    """Dense batches from a gzip h5ad file that decodes to five times `memory`, by blocks"""
    path, budget, keys = _large(bench)
    with (
        budget.serve(keys | {"fields": {"x": "X"}}) as daemon,
        daemon.shuffled(cells.BATCH_SIZE) as loader,
    ):
        yield from _race(bench, "gzip", path, {"h5feed": (lambda: epoch_rate(loader), 2)})
    yield budget.figure()


@case
def sparse_annbatch(bench: Bench) -> Iterator[Figure]:
    """CSR batches from that file as it is, beside annbatch on its converted copy"""
    if not annbatch.installed():
        raise Unavailable("it needs annbatch[zarrs], and with that Python 3.12 or later")
    path, budget, keys = _large(bench)
    count, fields = bench.scaled(LARGE), {"fields": {"x": {"path": "X", "sparse": True}}}
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir=bench.data)))
        conversion = timed(lambda: annbatch.convert(path, folder / "copy.zarr"))
        set_up, stream = running.enter_context(
            best(annbatch.set_ups(folder / "copy.zarr"), bench.seconds(PEER_RUN))
        )

        def epochs(keys: dict[str, Any], **server: Any) -> Callable[[], float]:
            daemon = running.enter_context(budget.serve(keys | fields, **server))
            loader = running.enter_context(daemon.shuffled(cells.BATCH_SIZE))
            return lambda: epoch_rate(map(cells.looked_at, loader))

        contenders = {
            "annbatch": functools.partial(rate, stream, bench.seconds(PEER_RUN)),
            "by blocks": epochs(keys),
            "cache_dir": epochs(
                {"files": path, "shuffle_plan": "full"}, cache_dir=folder / "cache"
            ),
        }
        first = _alone(contenders["cache_dir"])
        rates = bench.race({n: functools.partial(_alone, run) for n, run in contenders.items()})
    peer = rates["annbatch"]
    yield Figure("annbatch: conversion", conversion, "s")
    yield Figure("annbatch", peer, "samples/s", note=set_up)
    with_conversion = count / (conversion + count / peer)
    yield Figure("annbatch: first epoch, with its conversion", with_conversion, "samples/s")
    yield Figure("h5feed, by blocks", rates["by blocks"], "samples/s")
    yield ratio("that over annbatch", rates["by blocks"], peer, at_least=0.7)
    yield Figure("h5feed, fully shuffled: filling a cache_dir", first, "samples/s")
    yield ratio("that over annbatch's first epoch", first, with_conversion)
    yield Figure("h5feed, fully shuffled: from the cache_dir", rates["cache_dir"], "samples/s")
    yield ratio("the last over annbatch", rates["cache_dir"], peer, at_least=3)
