"""Finding a field's statistics and scaling it, beside the ways that a user would write."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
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


def _numpy_statistics(path: Path, rows: int, most: int | None = None) -> np.ndarray:
    """Mean, deviation and extremes by channel. It neither skips NaN nor finds quantiles."""
    with h5py.File(path) as file:
        array = file["x"]
        count, channels = most or len(array), array.shape[-1]
        buffer, shift = np.empty((rows, *array.shape[1:]), array.dtype), array[0, 0]
        total, squares = np.zeros((2, channels))
        least, largest = shift.copy(), shift.copy()
        for start in range(0, count, rows):
            block = buffer[: min(rows, count - start)]
            array.read_direct(block, np.s_[start : start + len(block)])
            values = block.reshape(-1, channels)
            np.minimum(least, values.min(0), out=least)
            np.maximum(largest, values.max(0), out=largest)
            values -= shift
            total += values.sum(0)
            squares += np.einsum("ij,ij->j", values, values)
        count *= array.shape[1]
    mean = total / count
    return np.array([shift + mean, np.sqrt(squares / count - mean**2), least, largest])


@case
def statistics(bench: Bench) -> Iterator[Figure]:
    """`statistics` of features by channel, beside a NumPy loop on h5py"""
    stack = data.FEATURES.warmed(bench)
    path, trial = stack.path(bench), min(stack.rows, 512)
    rows = min((1, 2, 4, 16, 64), key=lambda n: timed(lambda: _numpy_statistics(path, n, trial)))

    def job(user_cache: Path) -> float:
        with (
            serve(stack.config(bench), user_cache=user_cache) as daemon,
            daemon.connect() as dataset,
        ):
            found: list[Any] = []
            seconds = timed(lambda: found.append(dataset.statistics("x", per_axis=1)))
        [seen] = found
        np.testing.assert_allclose(
            np.vstack([seen.mean, seen.std, seen.min, seen.max]), wanted, 1e-4, 1e-5
        )
        return seconds

    def run() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            first, second = job(Path(folder)), job(Path(folder))
        return {
            "first": first,
            "second": second,
            "peer": timed(lambda: _numpy_statistics(path, rows)),
        }

    wanted = _numpy_statistics(path, rows)
    seconds = bench.medians(run)
    note = f"{rows} rows at a time"
    yield Figure("h5feed", stack.rows / seconds["first"], "samples/s")
    yield Figure("NumPy loop", stack.rows / seconds["peer"], "samples/s", note=note)
    yield ratio("h5feed over NumPy loop", seconds["peer"], seconds["first"], at_least=3)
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
