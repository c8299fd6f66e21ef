"""Is the shuffle good enough to learn from? One small model, trained on data sorted by class.

The file has 128 gzip blocks and each class fills eight of them in a row, so a narrow shuffle shows
the model one class at a time. Only the order differs between the arms. The learning rate decays to
zero, and the score is accuracy on fresh samples, as the median over a seed for each run.
"""

import functools
import itertools
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

import h5feed
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case
from benchmarks.trainer import endless

CLASSES = 16
CLUSTERS = 4
WIDTH = 32
BLOCKS = 128
BATCH_SIZE = 128
EPOCHS = 3
CHECKS = 30
NOISE = 0.5
"""About how far apart two seeds come out, in points of accuracy."""


def _samples(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class is a few overlapping Gaussian clusters, which no linear model separates."""
    centres = np.random.default_rng(0).normal(size=(CLASSES, CLUSTERS, WIDTH))
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) * CLASSES // rows
    points = centres[labels, rng.integers(CLUSTERS, size=rows)]
    return (points + 1.5 * rng.normal(size=points.shape)).astype("f4") / 2, labels


def _write(block: int, path: Path) -> None:
    points, labels = _samples(BLOCKS * block, seed=1)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=points, chunks=(block, WIDTH), compression=1)
        file["y"] = labels


def _train(loader: "h5feed.Loader", seed: int) -> list[float]:
    """Test accuracy in percent, at `CHECKS` even intervals."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    test_x, test_y = map(torch.from_numpy, _samples(8192, seed=2))
    model = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    steps = EPOCHS * len(loader)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    checks = {steps * check // CHECKS for check in range(1, CHECKS + 1)}
    accuracy = []
    for step, batch in enumerate(itertools.islice(endless(loader), steps), start=1):
        x, y = torch.from_numpy(batch["x"]), torch.from_numpy(batch["y"])
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()
        if step in checks:
            accuracy.append(100 * (model(test_x).argmax(1) == test_y).float().mean().item())
    return accuracy


def _arm(
    bench: Bench,
    name: str,
    config: dict[str, object],
    shuffle: bool,
    partitions: int | None = None,
    **server: object,
) -> Figure:
    with serve(config, **server) as daemon, daemon.connect() as dataset, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The narrow arms earn h5feed's warning on purpose.
        options = {"shuffle": shuffle, "partitions": partitions}
        runs = [
            _train(h5feed.Loader(dataset, BATCH_SIZE, seed=seed, **options), seed)
            for seed in range(bench.runs)
        ]
    medians = [statistics.median(check) for check in zip(*runs, strict=True)]
    curve = [(EPOCHS * check / len(medians), value) for check, value in enumerate(medians, start=1)]
    finals = [run[-1] for run in runs]
    note = f"from {min(finals):.1f} to {max(finals):.1f}"
    return Figure(name, medians[-1], "%", note=note, curve=curve)


@case
def mixing(bench: Bench) -> Iterator[Figure]:
    """Test accuracy after three epochs on class-sorted data, by width of the shuffle"""
    block = max(32, bench.scaled(384))
    path = bench.made(f"sorted-{BLOCKS * block}.h5", functools.partial(_write, block))
    config = {"files": path, "fields": ["x", "y"]}
    block_bytes = block * (WIDTH * 4 + 8)
    arms = bench.chosen(["full", "64", "32", "8", "2", "cached", "partitions", "none"])

    def buffer(blocks: int) -> dict[str, object]:
        return config | {"shuffle_buffer": f"{blocks * block_bytes // 1024 + 1}KiB"}

    if "full" in arms or "cached" in arms:
        yield (full := _arm(bench, "full permutation", config, shuffle=True))
    plans = {"full permutation": config}
    seen = {"full permutation": full} if "full" in arms else {}
    for blocks in map(int, filter(str.isdigit, arms)):
        plans[name := f"buffer of {blocks} blocks in {BLOCKS}"] = buffer(blocks)
        seen[name] = _arm(bench, name, plans[name], shuffle=True)
        # A narrower buffer than this is never the default.
        bounded = blocks == 64 and "full" in arms
        yield replace(seen[name], at_least=round(full.value - NOISE, 1) if bounded else None)
    for name in ("full permutation", f"buffer of 8 blocks in {BLOCKS}"):
        if "partitions" in arms and name in seen:
            parted = _arm(bench, f"{name}, 4 partitions", plans[name], shuffle=True, partitions=4)
            yield replace(parted, at_least=round(seen[name].value - NOISE, 1))
    if "cached" in arms:
        # The buffer is the narrowest above, and memory holds only half of the data.
        with tempfile.TemporaryDirectory(dir=bench.data) as cache:
            server = {"memory": max(BLOCKS * block_bytes // 2, 2 << 20), "cache_dir": cache}
            keys = buffer(2) | {"shuffle_plan": "full"}
            cached = _arm(bench, '"full" with a cache_dir', keys, shuffle=True, **server)
        yield replace(cached, at_least=round(full.value - NOISE, 1))
    if "none" in arms:
        yield _arm(bench, "no shuffle", config, shuffle=False)
