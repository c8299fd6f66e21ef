"""Work on each sample: decoding JPEGs, `prepare`, and what a transform costs beyond its own code.

The JPEG peer is the best DataLoader, with the same augmentation and the fastest decoder.
"""

import contextlib
import functools
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import data, preprocess, usage
from benchmarks.daemon import Daemon, serve
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio, timed
from benchmarks.peers import dataloader
from benchmarks.photos import photos
from benchmarks.processes import Start, together
from benchmarks.trainer import WARM_UP, best, endless, epoch_labels, rate, warmed_up

PHOTOS, BATCH = 4000, 64
TRIAL = 0.8
RUN = 3.0
JOBS, EPOCHS = 4, 3
SIGNALS = data.Stack("signals", (2048, 4096), "f4", 64)
SMALL_ROWS = data.TABLE.with_rows(200_000)
MIB = 1 << 20


class _JpegSetUp(NamedTuple):
    """One way to serve the photographs, and its targets as multiples of the peer's rate."""

    keys: Mapping[str, Any]
    memory: int
    at_least: float
    at_first: float | None = None


def _require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise Unavailable(f"it needs {', '.join(missing)}; pip install -e '.[benchmarks]'")


def _race_on_photos(
    bench: Bench, augmentation: str, set_ups: Mapping[str, _JpegSetUp]
) -> Iterator[Figure]:
    _require("cv2", "PIL", "simplejpeg")
    from benchmarks import augment
    from benchmarks.peers.jpeg import Photos

    count, seconds = bench.scaled(PHOTOS), bench.seconds(RUN)
    path = bench.warm(photos(bench, count))
    reader = Photos(path, getattr(augment, augmentation))
    first: dict[str, float] = {}
    daemons: dict[str, Daemon] = {}
    with contextlib.ExitStack() as running:
        trials = dataloader.set_ups(reader, BATCH)
        winner, stream = running.enter_context(best(trials, bench.seconds(TRIAL)))
        streams = {"DataLoader": stream}
        for name in bench.chosen(set_ups):
            keys, memory, *_ = set_ups[name]
            daemons[name] = running.enter_context(
                serve({"files": path, **keys}, code=Path(augment.__file__), memory=memory)
            )
            loader = running.enter_context(daemons[name].shuffled(BATCH))
            first[name] = count / timed(functools.partial(epoch_labels, loader, count))
            streams[name] = endless(loader)
            if (shape := next(streams[name])["x"].shape[1:]) != reader[0]["x"].shape:
                raise AssertionError(f"{name} gives images of {shape}, unlike the DataLoader")
            usage.await_idle(daemons[name].pid)
        rates = bench.race({n: functools.partial(rate, s, seconds) for n, s in streams.items()})
        kept = {name: daemon.status()["memory"]["blocks"] for name, daemon in daemons.items()}
    peer = rates["DataLoader"]
    yield Figure("DataLoader", peer, "samples/s", note=f"{reader.decoder}, {winner}")
    for name in daemons:
        _, memory, at_least, at_first = set_ups[name]
        yield Figure(f"{name}: first epoch", first[name], "samples/s")
        yield ratio(f"{name}: that over DataLoader", first[name], peer, at_least=at_first)
        yield Figure(f"{name}: later epochs", rates[name], "samples/s")
        yield ratio(f"{name}: those over DataLoader", rates[name], peer, at_least=at_least)
        note = f"memory = {memory // MIB:,} MiB; the file has {path.stat().st_size // MIB:,} MiB"
        yield Figure(f"{name}: images in the cache", kept[name] / MIB, "MiB", note=note)


@case
def jpeg(bench: Bench) -> Iterator[Figure]:
    """4,000 JPEGs, with a random resized crop to 224 and a flip as the transform"""
    fields = {"x": {"path": "x", "decode": "image"}, "y": "y"}
    keys = {"fields": fields, "transform": "augment:random_resized_crop"}
    set_ups = {
        "no-room": _JpegSetUp(keys, 128 * MIB, 1),
        "kept": _JpegSetUp(keys, 4096 * MIB, 4, 0.8),
    }
    return _race_on_photos(bench, "random_resized_crop", set_ups)


@case
def jpeg_resized(bench: Bench) -> Iterator[Figure]:
    """The same JPEGs with `resize = 256` and `crop = [224, 224]`, and no transform"""
    fields = {"x": {"path": "x", "decode": "image", "resize": 256}, "y": "y"}
    set_up = _JpegSetUp({"fields": fields, "crop": [224, 224]}, 4096 * MIB, 12)
    return _race_on_photos(bench, "resize_and_crop", {"kept": set_up})


@case
def prepare(bench: Bench) -> Iterator[Figure]:
    """A `prepare` of 2 ms on 2,048 signals: four jobs of three epochs, and one job of one"""
    stack = SIGNALS.warmed(bench)
    keys = {"prepare": "preprocess:spectrum", "prepare_args": {"seconds": 0.002}}

    def job(daemon: Daemon, seed: int, epochs: int, start: Start) -> None:
        with daemon.shuffled(stack.batch_size, seed=seed) as loader:
            start()
            for _ in range(epochs):
                epoch_labels(loader, stack.rows)

    def cpu_seconds(jobs: int, epochs: int) -> float:
        with serve(stack.config(bench) | keys, code=Path(preprocess.__file__)) as daemon:
            before = daemon.cpu_seconds()
            together([functools.partial(job, daemon, seed, epochs) for seed in range(jobs)])
            return daemon.cpu_seconds() - before

    seen = bench.race({"one": lambda: cpu_seconds(1, 1), "all": lambda: cpu_seconds(JOBS, EPOCHS)})
    yield Figure("daemon's CPU for one epoch of one job", seen["one"], "s")
    yield ratio("its CPU for four jobs of three, over that", seen["all"], seen["one"], at_most=1.5)


@case
def small_records(bench: Bench) -> Iterator[Figure]:
    """A first epoch that prepares 200,000 rows of 128 bytes, with a `cache_dir` and without"""
    stack = SMALL_ROWS.warmed(bench)
    config = stack.config(bench) | {"prepare": "preprocess:unchanged"}

    def cpu_seconds(**server: Any) -> float:
        with (
            serve(config, code=Path(preprocess.__file__), **server) as daemon,
            daemon.shuffled(256) as loader,
        ):
            before = daemon.cpu_seconds()
            epoch_labels(loader, stack.rows)
            return daemon.cpu_seconds() - before

    def with_cache() -> float:
        with tempfile.TemporaryDirectory(dir=bench.data) as cache:
            return cpu_seconds(cache_dir=cache)

    seen = bench.race({"without": cpu_seconds, "with": with_cache})
    yield Figure("daemon's CPU a sample, without", seen["without"] / stack.rows * 1e6, "µs")
    yield ratio("with a cache_dir, over that", seen["with"], seen["without"], at_most=1.5)


@case
def identity_transform(bench: Bench) -> Iterator[Figure]:
    """Images with a transform that returns its sample, and without one"""
    stack = data.IMAGES.warmed(bench)
    configs = {"without": {}, "with": {"transform": "preprocess:identity"}}
    with contextlib.ExitStack() as running:
        contenders = {}
        for name, keys in configs.items():
            config = stack.config(bench) | keys
            daemon = running.enter_context(serve(config, code=Path(preprocess.__file__)))
            loader = running.enter_context(daemon.shuffled(stack.batch_size))
            stream = warmed_up(loader, bench.seconds(WARM_UP))
            contenders[name] = functools.partial(rate, stream, bench.seconds(RUN))
        rates = bench.race(contenders)
    yield Figure("without a transform", rates["without"], "samples/s")
    yield Figure("with the identity", rates["with"], "samples/s")
    yield ratio("the second over the first", rates["with"], rates["without"], at_least=0.45)
