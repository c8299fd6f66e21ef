"""Items, crops, windows and many files, warm and shuffled, beside the best DataLoader.

Both sides are timed in later epochs, with their handles open and their caches full.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benchmarks import data, layouts, pagecache, usage
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import dataloader, readers
from benchmarks.trainer import WARM_UP, best, epoch_labels, epoch_rate, rate, warmed_up

TRIAL = 0.4
RUN = 0.8


def _race(
    bench: Bench,
    reader: readers.Reader,
    batch_size: int,
    configs: Mapping[str, Mapping[str, Any]],
    at_least: float,
) -> Iterator[Figure]:
    with contextlib.ExitStack() as running:
        set_ups = dataloader.set_ups(reader, batch_size)
        set_up, stream = running.enter_context(best(set_ups, bench.seconds(TRIAL)))
        streams = {"DataLoader": stream}
        for name, config in configs.items():
            daemon = running.enter_context(serve(config))
            loader = running.enter_context(daemon.shuffled(batch_size))
            if len(loader) != math.ceil(len(reader) / batch_size):
                raise AssertionError(f"{name} and the DataLoader do not have the same job")
            streams[name] = warmed_up(loader, bench.seconds(WARM_UP))
            usage.await_idle(daemon.pid)  # It decodes the chunks that no crop has touched yet.
        seconds = bench.seconds(RUN)
        rates = bench.race({n: functools.partial(rate, s, seconds) for n, s in streams.items()})
    yield Figure("DataLoader", rates["DataLoader"], "samples/s", note=set_up)
    yield from (Figure(name, rates[name], "samples/s") for name in configs)
    yield ratio("h5feed over DataLoader", rates["h5feed"], rates["DataLoader"], at_least=at_least)


@case
def image_items(bench: Bench) -> Iterator[Figure]:
    """20,000 images, one dataset each, in batches of 32"""
    stack = data.MANY_IMAGES.warmed(bench)
    path = bench.warm(layouts.image_items(bench, stack.rows))
    configs = {
        "h5feed": layouts.item_config(path),
        "h5feed, stacked file": stack.config(bench) | {"fields": ["x"]},
    }
    figures = list(_race(bench, readers.Items(path, layouts.GROUP), stack.batch_size, configs, 4))
    yield from figures
    items, stacked = (figure.value for figure in figures if figure.name in configs)
    yield ratio("h5feed over its rate on the stacked file", items, stacked, at_least=0.8)


def _crops(bench: Bench, gzip: bool) -> Iterator[Figure]:
    folder = bench.warm(layouts.volumes(bench, bench.scaled(200), gzip))
    edge, per_volume = 32, 32
    config = {"files": layouts.files(folder), "sample": "item", "fields": ["x"]}
    config |= {"crop": [edge] * 3, "crops_per_sample": per_volume}
    reader = readers.Crops(pagecache.files_under(folder), edge, per_volume)
    return _race(bench, reader, 32, {"h5feed": config}, at_least=4 if gzip else 3)


@case
def crops(bench: Bench) -> Iterator[Figure]:
    """Crops of 32³ from 200 contiguous volumes of 128³ floats, in batches of 32"""
    return _crops(bench, gzip=False)


@case
def gzip_crops(bench: Bench) -> Iterator[Figure]:
    """The same crops from gzip chunks of 32³, which both sides have decoded and cached"""
    return _crops(bench, gzip=True)


@case
def windows(bench: Bench) -> Iterator[Figure]:
    """Windows of 10 rows over 1,000 episodes with 4 fields, in batches of 256"""
    path = bench.warm(layouts.episodes(bench, bench.scaled(1000)))
    config = {"files": path, "items": f"/{layouts.GROUP}/*", "window": 10}
    reader = readers.Windows(path, layouts.GROUP, config["window"])
    return _race(bench, reader, 256, {"h5feed": config}, at_least=10)


@case
def many_files(bench: Bench) -> Iterator[Figure]:
    """10,000 files of 4 rows with 256 descriptors allowed, over four epochs"""
    count = bench.scaled(10_000)
    folder = bench.warm(layouts.shards(bench, count))
    reader = readers.Shards(pagecache.files_under(folder), layouts.ROWS_PER_SHARD)
    config = {"files": layouts.files(folder)}
    with (
        best(dataloader.set_ups(reader, 64), bench.seconds(TRIAL)) as (set_up, stream),
        serve(config, prefix=["prlimit", "--nofile=256"]) as daemon,
        daemon.shuffled(64) as loader,
    ):
        epoch_labels(loader, len(reader))
        first = daemon.memory_bytes()
        contenders = {
            "DataLoader": lambda: rate(stream, bench.seconds(RUN)),
            "h5feed": lambda: epoch_rate(loader),
        }
        rates = replace(bench, runs=3).race(contenders)
        last = daemon.memory_bytes()
    yield Figure("DataLoader", rates["DataLoader"], "samples/s", note=set_up)
    yield Figure("h5feed", rates["h5feed"], "samples/s")
    yield ratio("h5feed over DataLoader", rates["h5feed"], rates["DataLoader"])
    yield Figure("memory after the first epoch", first / 2**20, "MiB")
    yield ratio("memory after the fourth, over that", last, first, at_most=1.05)
