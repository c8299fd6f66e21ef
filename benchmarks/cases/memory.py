"""Data on which HDF5 itself allocates much: does the daemon stay near its `memory`?

The peak is sampled every 10 ms, and counted above that of a daemon that serves a tiny file. The
trainer does not touch its batches, so that all of their memory is counted as the daemon's.
"""

import functools
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import h5py

import h5feed
from benchmarks import storages
from benchmarks.daemon import Daemon, serve
from benchmarks.data import values
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.storages import BATCH_SIZE, Storage
from benchmarks.trainer import endless
from benchmarks.usage import PeakMemory

MIB = 1 << 20
MEMORY, BOUND = 64 * MIB, 1.5
ADVICE = re.compile(r"""memory\s*=\s*["']?([\d.]+) ?([KMGT])""")


def _one_chunk(file: h5py.File, rows: int) -> None:
    shape = (rows, 4096)
    array = file.create_dataset("x", shape, "f4", chunks=shape, compression=1)
    array.id.write_direct_chunk((0, 0), zlib.compress(values(0, shape, "f4"), 1))


ROWS = {
    "virtual": storages.VIRTUAL,
    "ragged": Storage("long-ragged", functools.partial(storages.ragged, mean=78_125), 1280),
    "one-chunk": Storage("one-chunk", _one_chunk, 16_000),
}


class _Peak(NamedTuple):
    """The daemon's highest memory over both orders, and what h5feed said about `memory`."""

    bytes: int
    advised: int  # The largest value that a warning or a refusal asked for, or 0.
    refusal: h5feed.ConfigError | None


def _read(daemon: Daemon, batch_size: int, shuffle: bool, seconds: float) -> None:
    with daemon.connect() as dataset:
        deadline = time.monotonic() + seconds
        for _ in endless(h5feed.Loader(dataset, batch_size, shuffle=shuffle)):
            if time.monotonic() > deadline:
                return


def _peak(bench: Bench, storage: Storage, memory: int, seconds: float) -> _Peak:
    bench.warm(storage.folder(bench))
    # A reader that decodes the huge chunk for every row would take minutes over a large batch.
    batch_size, refusal = 2 if storage is ROWS["one-chunk"] else BATCH_SIZE, None
    with (
        warnings.catch_warnings(record=True) as caught,
        serve(storage.config(bench), memory=memory) as daemon,
        PeakMemory(daemon.pid, interval=0.01) as peak,
    ):
        warnings.simplefilter("always")
        for shuffle in (False, True):
            try:
                _read(daemon, batch_size, shuffle, seconds)
            except h5feed.ConfigError as error:
                refusal = error
        said = [refusal, daemon.log.read_text(), *(warning.message for warning in caught)]
    advice = ADVICE.findall("\n".join(map(str, said)))
    sizes = [float(number) * 1024 ** (1 + "KMGT".index(unit)) for number, unit in advice]
    return _Peak(peak.bytes, round(max(sizes, default=0)), refusal)


@case
def peak_memory(bench: Bench) -> Iterator[Figure]:
    """Peak memory above idle, over `memory`: 1,000 sources, ragged 20 MB batches, a huge chunk"""
    names, seconds = bench.chosen(ROWS), bench.seconds(2)
    idle = _peak(bench, Storage("tiny", storages.plain, 1), MEMORY, seconds=0).bytes
    yield Figure("idle", idle / MIB, "MiB")
    for name in names:
        memory, note = MEMORY, f"memory = {MEMORY // MIB} MiB"
        peak = _peak(bench, ROWS[name], memory, seconds)
        # One chunk may forbid the bound. h5feed must then advise a value that keeps it.
        if name == "one-chunk" and peak.advised:
            note += ", with a refusal" if peak.refusal else ", with a warning"
            yield ratio(f"{name}, before the advice", peak.bytes - idle, memory, note=note)
            memory, note = peak.advised, f"memory = {peak.advised // MIB} MiB, as advised"
            peak = _peak(bench, ROWS[name], memory, seconds)
        if peak.refusal:
            raise peak.refusal
        yield ratio(name, peak.bytes - idle, memory, at_most=BOUND, note=note)
