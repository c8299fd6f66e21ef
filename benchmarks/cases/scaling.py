"""Finding a field's statistics and scaling it, beside the ways that a user would write."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import data, preprocess
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.trainer import WARM_UP, endless, rate

RUN = 1.0
CHANNELS = {"mean": [124.0, 116.0, 104.0], "std": [58.0, 57.0, 57.0]}


def _numpy_statistics(path: Path, dtype: str, rows: int, most: int | None = None) -> np.ndarray:
    """Mean, deviation and extremes by channel. It neither skips NaN nor finds quantiles."""
    with h5py.File(path) as file:
        array = file["x"]
        count, channels = most or len(array), array.shape[-1]
        buffer, shift = np.empty((rows, *array.shape[1:]), array.dtype), array[0, 0].astype(dtype)
        distances = np.empty((rows * array.shape[1], channels), dtype)
        total, squares = np.zeros((2, channels))
        least, largest = array[0, 0], array[0, 0]
        for start in range(0, count, rows):
            block = buffer[: min(rows, count - start)]
            array.read_direct(block, np.s_[start : start + len(block)])
            values = block.reshape(-1, channels)
            np.minimum(least, values.min(0), out=least)
            np.maximum(largest, values.max(0), out=largest)
            values = np.subtract(values, shift, out=distances[: len(values)])
            total += values.sum(0)
            squares += np.einsum("ij,ij->j", values, values)
        count *= array.shape[1]
    mean = total / count
    return np.array([shift + mean, np.sqrt(squares / count - mean**2), least, largest])


@case
def statistics(bench: Bench) -> Iterator[Figure]:
    """`statistics` of features by channel, beside a NumPy loop on h5py"""
    stack = data.FEATURES.warmed(bench)
    peers: dict[str, Callable[[], np.ndarray]] = {}
    for dtype in ("float64", "float32"):
        loop = functools.partial(_numpy_statistics, stack.path(bench), dtype)
        trials = {n: timed(functools.partial(loop, n, min(stack.rows, 512))) for n in (1, 2, 4, 16)}
        peers[dtype] = functools.partial(loop, min(trials, key=trials.__getitem__))
    wanted = peers["float64"]()

    def job(user_cache: Path) -> float:
        with (
            serve(stack.config(bench), user_cache=user_cache) as daemon,
            daemon.connect() as dataset,
        ):
            start = time.perf_counter()
            seen = dataset.statistics("x", per_axis=1)
            seconds = time.perf_counter() - start
        np.testing.assert_allclose(
            np.vstack([seen.mean, seen.std, seen.min, seen.max]), wanted, 1e-9, 1e-9
        )
        return seconds

    def run() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            jobs = {"first": job(Path(folder)), "second": job(Path(folder))}
        return jobs | {dtype: timed(peer) for dtype, peer in peers.items()}

    seconds = bench.medians(run)
    yield Figure("h5feed", stack.rows / seconds["first"], "samples/s")
    # h5feed sums in float64. The other loop shows what giving up those digits would gain.
    yield ratio("over NumPy in float64", seconds["float64"], seconds["first"], at_least=3)
    yield ratio("over NumPy in float32", seconds["float32"], seconds["first"])
    yield Figure("in a second job", seconds["second"], "s", at_most=0.1)


def _rates(bench: Bench, stack: data.Stack, keys: Mapping[str, dict[str, Any]]) -> dict[str, float]:
    with contextlib.ExitStack() as running:
        contenders = {}
        for name, own in keys.items():
            code = Path(preprocess.__file__)
            daemon = running.enter_context(serve(stack.config(bench) | own, code=code))
            loader = running.enter_context(daemon.shuffled(stack.batch_size))
            stream = endless(loader)
            rate(stream, bench.seconds(WARM_UP))  # A whole pass of the slower one would take long.
            contenders[name] = functools.partial(rate, stream, bench.seconds(RUN))
        return bench.race(contenders)


@case
def normalize(bench: Bench) -> Iterator[Figure]:
    """`normalize` of uint8 images, beside the same as a transform"""
    transform = {"transform": "preprocess:normalized", "transform_args": CHANNELS}
    keys = {"normalize": {"normalize": {"x": CHANNELS}}, "transform": transform}
    rates = _rates(bench, data.IMAGES.warmed(bench), keys)
    yield from (Figure(name, seen, "samples/s") for name, seen in rates.items())
    yield ratio("normalize over transform", rates["normalize"], rates["transform"], at_least=4)


@case
def batch_transform(bench: Bench) -> Iterator[Figure]:
    """A `batch_transform` that scales the table, beside the same as a `transform`"""
    keys = {key: {key: "preprocess:scaled"} for key in ("batch_transform", "transform")}
    rates = _rates(bench, data.TABLE.warmed(bench), keys)
    yield from (Figure(name, seen, "samples/s") for name, seen in rates.items())
    yield ratio("batch_transform over transform", *rates.values(), at_least=30)
