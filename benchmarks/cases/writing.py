"""Writing files: `Writer` beside a raw write, `Results` beside that, and `pack` beside `h5repack`.

Sources are warm. Each contender's time ends when its file is on the disk.
"""

import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

import h5feed
from benchmarks import data, pagecache
from benchmarks.daemon import H5FEED
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio, timed
from benchmarks.usage import PeakMemory

FLAT = 1.1
_IMAGE = data.IMAGES.shape[1:]
_APPEND = """
import sys, numpy, h5feed
image = numpy.random.default_rng(0).integers(200, size=(256, 256, 3), dtype="u1")
with h5feed.Writer(sys.argv[2]) as writer:
    for label in range(int(sys.argv[1])):
        writer.append({"x": image, "y": label})
"""
_BATCH, _SCORES = 256, 512
_PREDICT = """
import sys, numpy, h5feed
dataset, scores = h5feed.open(sys.argv[1], workers=2), numpy.ones((256, int(sys.argv[2])), "f4")
with h5feed.Results(sys.argv[3], dataset) as results:
    for batch in h5feed.Loader(dataset, 256, shuffle=True, indices=results.missing, meta=True):
        results.write(batch, score=scores)
"""

Job = Callable[[Path], object]


def _seconds(bench: Bench, job: Job) -> float:
    def write(output: Path) -> None:
        job(output)
        with output.open("rb") as file:
            os.fsync(file.fileno())

    bench.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=bench.data) as folder:
        return timed(lambda: write(Path(folder, "out.h5")))


def _race(bench: Bench, jobs: dict[str, Job]) -> dict[str, float]:
    return bench.race({name: functools.partial(_seconds, bench, job) for name, job in jobs.items()})


def _command(*words: object) -> Job:
    command = list(map(str, words))
    return lambda output: subprocess.run([*command, output], check=True, stdout=subprocess.DEVNULL)


def _peak(bench: Bench, *words: object) -> float:
    """The peak memory, in MiB, of a command and its children."""
    with tempfile.TemporaryDirectory(dir=bench.data) as folder:
        command = [*map(str, words), str(Path(folder, "out.h5"))]
        with (
            subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
            PeakMemory(process.pid, interval=0.05) as peak,
        ):
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, command)
    return peak.bytes / 2**20


def _flat(small: float, large: float) -> Figure:
    note = f"{small:.0f} to {large:.0f} MiB"
    return ratio("peak memory at ten times the input", large, small, at_most=FLAT, note=note)


def _raw(images: Sequence[np.ndarray], path: Path) -> None:
    with path.open("wb", buffering=0) as file:
        for image in images:
            file.write(image.data)


def _writer(images: Sequence[np.ndarray], path: Path) -> None:
    with h5feed.Writer(path) as output:
        for label, image in enumerate(images):
            output.append({"x": image, "y": label})


def _resize_and_append(images: Sequence[np.ndarray], path: Path) -> None:
    with h5py.File(path, "w") as file:
        x = file.create_dataset(
            "x", (0, *_IMAGE), "u1", maxshape=(None, *_IMAGE), chunks=(1, *_IMAGE)
        )
        y = file.create_dataset("y", (0,), "i8", maxshape=(None,))
        for label, image in enumerate(images):
            x.resize(label + 1, axis=0)
            y.resize(label + 1, axis=0)
            x[label], y[label] = image, label


@case
def writer(bench: Bench) -> Iterator[Figure]:
    """Append 4,096 uncompressed images with their labels, one at a time"""
    count = bench.scaled(4096)
    distinct = list(data.values(0, (64, *_IMAGE), "u1"))
    images = [distinct[index % len(distinct)] for index in range(count)]
    ways = {
        "raw file write": _raw,
        "Writer": _writer,
        "h5py, resize and append": _resize_and_append,
    }
    jobs: dict[str, Job] = {name: functools.partial(way, images) for name, way in ways.items()}
    for job in jobs.values():  # Imports, and the first touch of the page cache's memory.
        _seconds(bench, job)
    seconds = _race(bench, jobs)
    for name, taken in seconds.items():
        yield Figure(name, count / taken, "samples/s")
    raw, ours, theirs = seconds.values()
    yield ratio("Writer over the raw write", raw, ours, at_least=0.8)
    yield ratio("Writer over h5py", theirs, ours)
    yield _flat(*(_peak(bench, sys.executable, "-c", _APPEND, n) for n in (count // 2, 5 * count)))


def _predict(dataset: h5feed.Dataset, batches: Sequence[np.ndarray], path: Path) -> None:
    scores = data.values(0, (_BATCH, _SCORES), "f4")
    with h5feed.Results(path, dataset) as output:
        for numbers in batches:
            output.write({"_index": numbers}, score=scores[: len(numbers)])


def _extend(count: int, length: int | None, path: Path) -> None:
    scores = data.values(0, (_BATCH, _SCORES), "f4")
    with h5feed.Writer(path, length=length) as output:
        for _ in range(count // _BATCH):
            output.extend({"score": scores})


@case
def results(bench: Bench) -> Iterator[Figure]:
    """Store 512 MiB of 2 KiB rows that come in shuffled batches of 256"""
    count = bench.scaled(1 << 18, _BATCH)
    source = bench.made(f"numbers-{count}.h5", functools.partial(_numbers, count))
    batches = list(np.random.default_rng(0).permutation(count).reshape(-1, _BATCH))

    def warm(job: Job) -> float:
        # A virtual machine gives free memory back to its host, and the next touch costs more than
        # any of these jobs. So each begins with as much as it may need for the page cache touched.
        np.ones((count * 5 // 2, _SCORES), "f4")
        return _seconds(bench, job)

    with h5feed.open(source, workers=2) as dataset:
        jobs: dict[str, Job] = {
            "Writer, in order": functools.partial(_extend, count, None),
            "Writer, in order and of known length": functools.partial(_extend, count, count),
            "Results": functools.partial(_predict, dataset, batches),
        }
        seconds = bench.race({name: functools.partial(warm, job) for name, job in jobs.items()})
    for name, taken in seconds.items():
        yield Figure(name, count / taken, "rows/s")
    *writers, ours = seconds.values()
    yield ratio("Results over the faster Writer", min(writers), ours, at_least=0.5)
    widths = (_SCORES // 10, _SCORES)
    yield _flat(*(_peak(bench, sys.executable, "-c", _PREDICT, source, n) for n in widths))


def _numbers(count: int, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["number"] = np.arange(count)


@case
def pack(bench: Bench) -> Iterator[Figure]:
    """Rewrite 3.1 GB in gzip chunks of (750, 1, 8, 8), uncompressed and with gzip 1"""
    if not shutil.which("h5repack"):
        raise Unavailable("h5repack is not on PATH; install HDF5's tools")
    stack = data.HOSTILE.at(bench)
    assert stack.chunks is not None
    source, height = stack.path(bench), stack.chunks[0]
    row = "x".join(map(str, (1, *stack.shape[1:])))
    layouts = {
        "uncompressed": ((), ("-f", "x:NONE", "-l", "x:CONTI")),
        "gzip": (
            ("--compression", "gzip", "--level", 1),
            ("-f", "x:SHUF", "-f", "x:GZIP=1", "-l", f"x:CHUNK={row}"),
        ),
    }
    # h5repack copies through a buffer of H5TOOLS_BUFSIZE MiB, and decodes a chunk again for each
    # piece of it. The settings are one block, rounded up, and the whole array.
    buffers = [math.ceil(rows * stack.sample_bytes / 2**20) for rows in (height, stack.rows + 1)]
    with pagecache.pinned(source):
        for name, (ours, theirs) in layouts.items():
            jobs = {"pack": _command(H5FEED, "pack", *ours, source)}
            for size in buffers:
                setting = f"H5TOOLS_BUFSIZE={size}"
                jobs[setting] = _command("env", setting, "h5repack", *theirs, source)
            seconds = _race(bench, jobs)
            packed = seconds.pop("pack")
            best = min(seconds, key=seconds.__getitem__)
            yield Figure(f"{name}: h5repack", seconds[best], "s", note=best)
            yield Figure(f"{name}: h5feed pack", packed, "s")
            yield ratio(f"{name}: pack's speed over h5repack's", seconds[best], packed, at_least=2)
    sizes = (stack.with_rows(blocks * height).path(bench) for blocks in (4, 40))
    yield _flat(*(_peak(bench, H5FEED, "pack", path) for path in sizes))
