"""What it costs a job to shape its own data: views, subsets, balance, mixes and buckets."""

import contextlib
import functools
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import h5feed
from benchmarks import data, layouts
from benchmarks.daemon import NAME, Daemon, serve
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.processes import Start, together
from benchmarks.trainer import WARM_UP, epoch_rate, rate, warmed_up

RUN = 1.0
CROPS = (24, 32, 48, 64)


def _write_classes(rows: int, path: Path) -> None:
    """Ten classes, of which the commonest has ten times the samples of the rarest."""
    shares = np.arange(1, 11) / 55
    with h5py.File(path, "w") as file:
        file["kind"] = np.random.default_rng(0).choice(10, rows, p=shares)


@case
def subsets(bench: Bench) -> Iterator[Figure]:
    """A split, a `where`, a balance, a mix and a zip of images, beside the plain rate"""
    stack = data.IMAGES.warmed(bench)
    classes = bench.made(f"classes-{stack.rows}.h5", functools.partial(_write_classes, stack.rows))
    fields = {"x": "x", "y": "y", "kind": {"path": "kind", "files": classes}}
    with contextlib.ExitStack() as running:
        daemon = running.enter_context(serve(stack.config(bench) | {"fields": fields}))
        whole = running.enter_context(daemon.connect())
        images, table = whole.view(fields=["x"]), whole.view(fields=["y", "kind"])
        loader = functools.partial(h5feed.Loader, batch_size=stack.batch_size, shuffle=True)
        loaders = {
            "plain": loader(whole),
            "split": loader(whole.split([0.9, 0.1])[0]),
            "where": loader(whole.view(where={"kind": {"min": 3}})),
            "balance": loader(whole, balance="kind"),
            "mix": loader(h5feed.mix(whole.split([0.5, 0.5]))),
            "zip": loader(h5feed.zip([images, table])),
        }
        contenders = {}
        for name, made in loaders.items():
            stream = warmed_up(running.enter_context(made), bench.seconds(WARM_UP))
            contenders[name] = functools.partial(rate, stream, bench.seconds(RUN))
        rates = bench.race(contenders)
    yield Figure("plain", plain := rates.pop("plain"), "samples/s")
    for name, seen in rates.items():
        yield ratio(
            f"{name} over plain", seen, plain, at_least=0.8 if name in ("mix", "zip") else 0.9
        )


def _write_texts(rows: int, path: Path) -> None:
    lengths = np.random.default_rng(0).integers(1, 301, rows)
    with h5py.File(path, "w") as file:
        file["x"], file["ends"] = np.ones(lengths.sum(), "i4"), np.cumsum(lengths)


@case
def buckets(bench: Bench) -> Iterator[Figure]:
    """`bucket_by` in batches of 16, and `max_size`, on 50,000 lengths from 1 to 300"""
    rows = bench.scaled(50_000)
    path = bench.made(f"texts-{rows}.h5", functools.partial(_write_texts, rows))
    fields = {"x": {"path": "x", "ragged": {"ends": "ends"}, "pad_value": 0}}
    with serve({"files": path, "fields": fields}) as daemon:
        for name, key in {"shuffled": None, "bucket_by": "x"}.items():
            with daemon.shuffled(16, bucket_by=key) as loader:
                sizes = np.array([(batch["x"].sum(), batch["x"].size) for batch in loader])
            padding = 100 * (1 - sizes[:, 0].sum() / sizes[:, 1].sum())
            yield Figure(f"{name}: padding", padding, "%", at_most=10 if key else None)
        with daemon.shuffled(None, max_size={"x": 2000}) as loader:
            full = np.mean([batch["x"].sum() for batch in loader]) / 2000
    yield Figure("max_size of 2,000: batches are full to", 100 * full, "%", at_least=85)
    trend = abs(np.corrcoef(np.arange(len(sizes)), sizes[:, 0])[0, 1])
    bound, note = round(3 / math.sqrt(len(sizes)), 3), "the bound is three standard errors"
    yield Figure("correlation of a batch's length with its step", trend, at_most=bound, note=note)


_SPLIT = """
import re, sys, h5feed
windows = h5feed.connect(*sys.argv[1:])
training, _ = windows.split([0.9, 0.1], by="file")
loader = h5feed.Loader(training, 64, shuffle=True)
next(iter(loader)), loader.state_dict()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _write_recordings(rows: int, folder: Path) -> None:
    folder.mkdir()
    for number in range(100):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = np.zeros(rows, "u1")


@case
def large_choices(bench: Bench) -> Iterator[Figure]:
    """A split by file of 30 million windows, and a balance of 10 million samples"""
    rows = bench.scaled(300_000)
    folder = bench.made(f"recordings-{rows}", functools.partial(_write_recordings, rows))
    with serve({"files": folder / "*.h5", "window": 16}) as daemon:
        peak = subprocess.check_output([sys.executable, "-c", _SPLIT, NAME, daemon.address])
    yield Figure("split: the trainer's peak memory", int(peak) / 1024, "MiB", at_most=150)
    rows = bench.scaled(10_000_000)
    path = bench.warm(bench.made(f"classes-{rows}.h5", functools.partial(_write_classes, rows)))
    with serve({"files": path}) as daemon:

        def start() -> float:
            before = time.process_time() + daemon.cpu_seconds()
            with daemon.shuffled(64, balance="kind") as loader:
                next(iter(loader))
            return time.process_time() + daemon.cpu_seconds() - before

        seconds = bench.race({"start": start})["start"]
    yield Figure("balance: all CPU up to the first batch", seconds, "s", at_most=1.5)


@case
def crop_views(bench: Bench) -> Iterator[Figure]:
    """Four jobs at once, each with its own crop size, on 200 gzip volumes of 128³ floats"""
    count = bench.scaled(200)
    folder = bench.warm(layouts.volumes(bench, count, gzip=True))
    config = {"files": layouts.files(folder), "sample": "item", "fields": ["x"]}

    def job(daemon: Daemon, edge: int, start: Start) -> None:
        with daemon.connect() as whole, whole.view(crop=[edge] * 3, crops_per_sample=32) as view:
            loader = h5feed.Loader(view, 32, shuffle=True, seed=edge)
            start()
            epoch_rate(loader)

    with serve(config) as daemon:
        together([functools.partial(job, daemon, edge) for edge in CROPS])
        decoded = daemon.status()["storage"]["decoded_bytes"]
    yield ratio("bytes decoded over the data's", decoded, count * 128**3 * 4, at_most=1)


@case
def view_start(bench: Bench) -> Iterator[Figure]:
    """From `ds.view` to a dataset that is ready, on 200,000 items"""
    path = bench.warm(layouts.traces(bench, bench.scaled(200_000)))
    with serve(layouts.item_config(path)) as daemon, daemon.connect() as whole:
        edges = iter(range(2, 16))  # Each run asks for a view that the daemon does not have.
        seen = bench.race({"crop": lambda: timed(lambda: whole.view(crop=[next(edges)]).close())})
    yield Figure("a view with a crop", seen["crop"], "s", at_most=0.5)
