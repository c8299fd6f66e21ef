"""What the keys for other layouts cost, beside the same data in a layout that needs none."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks import layouts
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.trainer import Stream, endless, epoch_rate, rate

RUN = 1.0

Keys = Mapping[str, Any]


def _segments(bench: Bench) -> tuple[Keys, Keys, int]:
    count = bench.scaled(1000)
    plain = {"files": layouts.episodes(bench, count), "items": f"/{layouts.GROUP}/*"}
    joined = {"files": layouts.joined_episodes(bench, count), "segments": {"ends": "ends"}}
    both = {"window": 10, "fields": list(layouts.EPISODE_FIELDS)}
    return plain | both, joined | both, 256


def _masks(bench: Bench) -> tuple[Keys, Keys, int]:
    both = {"files": layouts.masked_images(bench, bench.scaled(5000)), "sample": "item"}
    plain = {"items": f"/{layouts.GROUP}/*", "fields": ["x", "mask"]}
    beside = {"items": "/images/*", "fields": {"x": ".", "mask": "/masks/{item}"}}
    return plain | both, beside | both, 64


def _columns(bench: Bench) -> tuple[Keys, Keys, int]:
    path = layouts.tracks(bench, bench.scaled(100_000))
    listed = {"path": "tracks", "column": list(layouts.TRACK.names[:19]), "dtype": "float32"}
    return (
        {"files": path, "fields": {"x": "tracks"}},
        {"files": path, "fields": {"x": listed}},
        1024,
    )


def _as_numbers(batches: Stream) -> Stream:
    """The trainer cannot add up compounds, so it looks at their first column."""
    for batch in batches:
        x = np.asarray(batch["x"])
        yield {"x": x[x.dtype.names[0]][:, :1]} if x.dtype.names else batch


@case
def locators(bench: Bench) -> Iterator[Figure]:
    """Windows over segments, masks by `{item}` and a list of 19 columns, beside plain layouts"""
    rows = {
        "segments": (_segments, "plain items"),
        "masks": (_masks, "plain items"),
        "columns": (_columns, "whole compounds"),
    }
    for row in bench.chosen(rows):
        make, plain = rows[row]
        *configs, batch_size = make(bench)
        with contextlib.ExitStack() as running:
            contenders, lengths = {}, set()
            for name, config in zip((plain, "with the key"), configs, strict=True):
                bench.warm(config["files"])
                daemon = running.enter_context(serve(config))
                loader = running.enter_context(daemon.shuffled(batch_size))
                lengths.add(len(loader))
                epoch_rate(_as_numbers(iter(loader)))
                stream = _as_numbers(endless(loader))
                contenders[name] = functools.partial(rate, stream, bench.seconds(RUN))
            if len(lengths) > 1:
                raise AssertionError(f"{row} and {plain} do not have the same job")
            rates = bench.race(contenders)
        yield from (Figure(f"{row}: {name}", one, "samples/s") for name, one in rates.items())
        yield ratio(f"{row} over {plain}", rates["with the key"], rates[plain], at_least=0.7)
