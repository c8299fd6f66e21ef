"""annbatch with zarrs, on the shuffled Zarr copy that it makes of an h5ad file.

It reads runs of consecutive cells of that copy, and mixes the cells of the runs that it holds.
"""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.cells import BATCH_SIZE, first_values
from benchmarks.trainer import SetUp, Stream, endless


def installed() -> bool:
    return all(map(importlib.util.find_spec, ["annbatch", "zarrs"]))


def _collection(copy: Path) -> Any:
    import annbatch
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return annbatch.DatasetCollection(copy)


def convert(path: Path, copy: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        _collection(copy).add_adatas([path])


@contextlib.contextmanager
def _stream(copy: Path, run: int, runs: int) -> Iterator[Stream]:
    import annbatch
    import anndata

    loader = annbatch.Loader(
        batch_size=BATCH_SIZE, chunk_size=run, preload_nchunks=runs, shuffle=True
    ).use_collection(
        _collection(copy),
        load_adata=lambda group: anndata.AnnData(X=anndata.io.sparse_dataset(group["X"])),
    )
    yield (first_values(batch["X"].data, batch["X"].indptr) for batch in endless(loader))


def set_ups(copy: Path) -> dict[str, SetUp]:
    """Each mixes at least 64 runs, which is the least that h5feed does by default."""
    return {
        f"{runs} runs of {run} cells": functools.partial(_stream, copy, run, runs)
        for run, runs in [(32, 64), (32, 256), (128, 64), (256, 64), (512, 64)]
    }
