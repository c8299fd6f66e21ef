"""What a format's conventions cost, beside the same files where they ask for nothing."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

import h5feed
from benchmarks import cells
from benchmarks.daemon import environment, serve
from benchmarks.data import values
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.trainer import rate, warmed_up

RUN = 1.0
DENSE_GENES, MAP = 2000, (181, 360)
PLAIN, APPLIED = "plain", "applied"

Configs = Mapping[str, Mapping[str, Any]]


def _write_h5ad(path: Path, genes: np.ndarray, rows: int, sparse: bool = False) -> None:
    with h5py.File(path, "w") as file:
        file.create_group("obs")
        file["var/_index"] = genes.astype("S")
        file["var"].attrs["_index"] = "_index"
        if not sparse:
            file["X"] = values(0, (rows, len(genes)), "f4")
            return
        file["X/data"], file["X/indices"] = np.ones(rows, "f4"), np.zeros(rows, "i4")
        file["X/indptr"] = np.arange(rows + 1, dtype="i4")
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (rows, len(genes))})


def _genes(bench: Bench, sparse: bool, as_csr: bool = False) -> tuple[Configs, int]:
    """A first file of one cell sets the order of the genes, so all other cells are aligned."""
    genes, count = np.arange(cells.GENES if sparse else DENSE_GENES), bench.scaled(60_000)
    if sparse:
        path = cells.h5ad(bench, count, gzip=False)
    else:
        write = functools.partial(_write_h5ad, genes=genes, rows=count)
        path = bench.warm(bench.made(f"dense-cells-{count}.h5ad", write))
    configs = {}
    for name, order in {PLAIN: genes, APPLIED: np.random.default_rng(0).permutation(genes)}.items():
        write = functools.partial(_write_h5ad, genes=order, rows=1, sparse=sparse)
        first = bench.made(f"first-cell-{name}-{len(genes)}.h5ad", write)
        configs[name] = {"files": [first, path], "fields": {"x": {"path": "X", "sparse": as_csr}}}
    return configs, cells.BATCH_SIZE


def _packed(bench: Bench, dtype: str) -> tuple[Configs, int]:
    """The plain side casts the stored numbers, so that both fill batches of one size."""
    count, number = bench.scaled(2000), np.dtype(dtype).type

    def write(path: Path) -> None:
        with h5py.File(path, "w") as file:
            file.attrs["Conventions"] = "CF-1.8"
            array = file.create_dataset("t", data=values(0, (count, *MAP), "i2"))
            array.attrs.update(scale_factor=number(0.01), add_offset=number(250))
            array.attrs["_FillValue"] = np.int16(7)

    path = bench.warm(bench.made(f"packed-{dtype}-{count}.nc", write))
    tables = {PLAIN: {"unpack": False, "dtype": dtype}, APPLIED: {}, "as stored": {"unpack": False}}
    fields = {name: {"x": {"path": "t", **table}} for name, table in tables.items()}
    return {name: {"files": path, "fields": fields[name]} for name in fields}, 32


@case
def formats(bench: Bench) -> Iterator[Figure]:
    """Aligning genes and unpacking `int16` maps, beside the same files without that work"""
    rows = {
        "dense-genes": functools.partial(_genes, sparse=False),
        "sparse-genes": functools.partial(_genes, sparse=True),
        "csr-genes": functools.partial(_genes, sparse=True, as_csr=True),
        "to-float32": functools.partial(_packed, dtype="float32"),
        "to-float64": functools.partial(_packed, dtype="float64"),
    }
    for row in bench.chosen(rows):
        configs, batch_size = rows[row](bench)
        with contextlib.ExitStack() as running:
            contenders, last = {}, {}
            for name, config in configs.items():
                daemon = running.enter_context(serve(config, memory="2GiB"))
                sample = running.enter_context(daemon.connect())[-1]
                last[name] = b"".join(array.tobytes() for array in sample.values())
                loader = running.enter_context(daemon.shuffled(batch_size))
                stream = map(cells.looked_at, warmed_up(loader, bench.seconds(RUN)))
                contenders[name] = functools.partial(rate, stream, bench.seconds(RUN))
            if last[PLAIN] == last[APPLIED]:
                raise AssertionError(f"{row}: nothing was applied")
            rates = bench.race(contenders)
        yield from (Figure(f"{row}: {name}", one, "samples/s") for name, one in rates.items())
        yield ratio(f"{row}: applied over plain", rates[APPLIED], rates[PLAIN], at_least=0.7)


@case
def opening(bench: Bench) -> Iterator[Figure]:
    """Opening 500 plain files of four arrays on a running server, with no saved index"""
    count = bench.scaled(500)

    def write(folder: Path) -> None:
        folder.mkdir()
        for number in range(count):
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file.update({name: values(number, (16, 8), "f4") for name in "abcd"})

    def with_h5py() -> None:
        for path in original.iterdir():
            with h5py.File(path) as file:
                [(array.shape, array.dtype, array.id.get_offset()) for array in file.values()]

    def with_h5feed() -> float:
        copy = Path(shutil.copytree(original, bench.data / "opened"))  # No index knows a new copy.
        try:
            return timed(lambda: h5feed.open(copy / "*.h5", fields=list("abcd"), workers=2).close())
        finally:
            shutil.rmtree(copy)

    original = bench.warm(bench.made(f"plain-files-{count}", write))
    with (
        tempfile.TemporaryDirectory(dir=bench.data) as cache,
        mock.patch.dict(os.environ, environment(Path(cache)), clear=True),
        h5feed.open(original / "0.h5", workers=2),
    ):
        seconds = bench.race({"h5feed": with_h5feed, "h5py": lambda: timed(with_h5py)})
    yield from (Figure(f"{name}: a file", one / count * 1e3, "ms") for name, one in seconds.items())
    yield ratio("h5feed's time over h5py's", seconds["h5feed"], seconds["h5py"])
