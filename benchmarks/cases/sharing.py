"""Several trainers on one daemon, each a process with its own seed, on warm data.

A training step is a sleep, as a step on an accelerator leaves the CPU free.
"""

import functools
import importlib.util
import statistics
import time
from collections.abc import Iterator, Sequence

import h5py
import numpy as np

from benchmarks import data
from benchmarks.budget import Budget
from benchmarks.daemon import Daemon, serve
from benchmarks.epochs import epochs_at_once
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import dataloader, tensorsocket
from benchmarks.peers.readers import Rows
from benchmarks.processes import Start, together
from benchmarks.trainer import SetUp, Stream, best, endless, look, rate

JOBS = 4
STEP = 0.02


def _total_rate(set_up: SetUp, seconds: float) -> float:
    import torch

    def job(start: Start) -> float:
        torch.set_num_threads(1)  # The jobs fill the cores, and OpenMP does not survive a fork.
        with set_up() as stream:
            next(stream)
            start()
            return rate(stream, seconds)

    return sum(together([job] * JOBS))


@case
def four_jobs(bench: Bench) -> Iterator[Figure]:
    """Four jobs that each take one epoch of gzip-rows from a new daemon"""
    stack = data.GZIP_ROWS.warmed(bench)
    set_ups = dataloader.set_ups(Rows(stack.path(bench), stack.fields), stack.batch_size)
    # The trial runs four at once too, since workers that help one job may not help four.
    set_up = max(set_ups, key=lambda name: _total_rate(set_ups[name], bench.seconds(0.5)))

    def cpu_and_seconds(jobs: int) -> tuple[float, float]:
        with serve(stack.config(bench)) as daemon:
            before = daemon.cpu_seconds()
            seconds = max(epoch.seconds for epoch in epochs_at_once(daemon, stack, jobs))
            return daemon.cpu_seconds() - before, seconds

    def run() -> dict[str, float]:
        (one, _), (four, seconds) = cpu_and_seconds(1), cpu_and_seconds(JOBS)
        peer = _total_rate(set_ups[set_up], bench.seconds(1))
        return {"one": one, "four": four, "h5feed": JOBS * stack.rows / seconds, "peer": peer}

    seen = bench.medians(run)
    yield Figure("daemon's CPU for one job", seen["one"], "s")
    yield ratio("its CPU for four, over that", seen["four"], seen["one"], at_most=1.4)
    yield Figure("four DataLoaders in total", seen["peer"], "samples/s", note=set_up)
    yield Figure("h5feed in total", seen["h5feed"], "samples/s")
    yield ratio("h5feed over the DataLoaders", seen["h5feed"], seen["peer"], at_least=6)


@case
def slow_job(bench: Bench) -> Iterator[Figure]:
    """Four jobs on gzip-rows with steps of 20 ms, and then with one of them at 200 ms"""
    stack = data.GZIP_ROWS.warmed(bench)
    seconds = bench.seconds(1.5)

    def job(daemon: Daemon, seed: int, step: float, start: Start) -> float:
        with daemon.shuffled(stack.batch_size, seed=seed) as loader:
            start()
            return rate(endless(loader), seconds, step)

    def shared(steps: Sequence[float]) -> list[float]:
        with serve(stack.config(bench)) as daemon:
            return together([functools.partial(job, daemon, *each) for each in enumerate(steps)])

    systems = {"h5feed": shared}
    if importlib.util.find_spec("tensorsocket"):
        reader = Rows(stack.path(bench), stack.fields)
        systems["TensorSocket"] = lambda steps: tensorsocket.rates(
            reader, stack.batch_size, steps, seconds
        )
    else:
        print("  TensorSocket is not installed")

    seen = bench.medians(
        lambda: {
            f"{name}, {pace}": statistics.mean(rates([STEP] * (JOBS - 1) + [last])[:-1])
            for name, rates in systems.items()
            for pace, last in {"all alike": STEP, "one slow": 10 * STEP}.items()
        }
    )
    for name in systems:
        alike, slow = seen[f"{name}, all alike"], seen[f"{name}, one slow"]
        yield Figure(f"{name}: a job's rate when all are alike", alike, "samples/s")
        target = 0.9 if name == "h5feed" else None
        yield ratio(f"{name}: share kept beside the slow job", slow, alike, at_least=target)


def _percent_waiting(stream: Stream, steps: int) -> float:
    waited, start = 0.0, time.perf_counter()
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(stream)
        waited += time.perf_counter() - asked
        look(batch)
        time.sleep(STEP)
    return 100 * waited / (time.perf_counter() - start)


@case
def waiting(bench: Bench) -> Iterator[Figure]:
    """Time spent in `next()` with a step of 20 ms on images; each run crosses an epoch's end"""
    stack = data.IMAGES.warmed(bench)
    set_ups = dataloader.set_ups(Rows(stack.path(bench), stack.fields), stack.batch_size)
    with (
        best(set_ups, bench.seconds(0.4), STEP) as (set_up, peer),
        serve(stack.config(bench)) as daemon,
        daemon.shuffled(stack.batch_size) as loader,
    ):
        stream = endless(loader)
        next(stream)
        seen = bench.race(
            {
                "DataLoader": lambda: _percent_waiting(peer, len(loader)),
                "h5feed": lambda: _percent_waiting(stream, len(loader)),
            }
        )
    yield Figure("DataLoader", seen["DataLoader"], "%", note=set_up)
    yield Figure("h5feed", seen["h5feed"], "%", at_most=0.5)


def _checksums(samples: np.ndarray) -> np.ndarray:
    return samples.reshape(len(samples), -1).view("u8").sum(axis=1)


@case
def many_trainers(bench: Bench) -> Iterator[Figure]:
    """64 trainers that each take and check one epoch of gzip-rows, under 2 GiB, one run"""
    stack = data.GZIP_ROWS.warmed(bench)
    with h5py.File(stack.path(bench)) as file:
        expected = _checksums(file["x"][()])

    def job(daemon: Daemon, seed: int, start: Start) -> tuple[float, bool]:
        right = np.zeros(stack.rows, int)
        with daemon.shuffled(stack.batch_size, seed=seed) as loader:
            start()
            began, samples = time.perf_counter(), 0
            for batch in loader:
                right[batch["y"]] += _checksums(batch["x"]) == expected[batch["y"]]
                samples += len(batch["y"])
            seconds = time.perf_counter() - began
        return samples / seconds, samples == stack.rows and bool((right == 1).all())

    budget = Budget(2048)
    with budget.serve(stack.config(bench)) as daemon:
        jobs = [functools.partial(job, daemon, seed) for seed in range(64)]
        rates, exact = zip(*together(jobs), strict=True)
    yield Figure("trainers whose every sample matched h5py", sum(exact), at_least=len(jobs))
    yield Figure("mean rate", statistics.mean(rates), "samples/s")
    yield ratio("slowest over the mean", min(rates), statistics.mean(rates), at_least=0.5)
    yield budget.figure()
