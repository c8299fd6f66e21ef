"""AnnData files of sparse counts: 20,000 genes, and about 1,500 values for each cell.

A few thousand distinct cells repeat, so that a gzip file is made from chunks that are compressed
once. Each copy lies at its own place in the file and costs a full decode.
"""

import functools
import itertools
import zlib
from pathlib import Path

import h5py
import numpy as np

from benchmarks.harness import Bench
from benchmarks.trainer import Batch

GENES, PER_CELL, BATCH_SIZE = 20_000, 1500, 256
CELL_BYTES = PER_CELL * 8
_DISTINCT = 2048
_CHUNK = 48_000  # About what h5py picks for such a file. It divides the distinct cells' values.


def h5ad(bench: Bench, cells: int, gzip: bool) -> Path:
    name = f"{'gzip-' if gzip else ''}cells-{cells}.h5ad"
    return bench.warm(bench.made(name, functools.partial(_write, cells, gzip)))


def first_values(data: np.ndarray, indptr: np.ndarray) -> dict[str, np.ndarray]:
    """Gives the trainer one value of each sparse row to look at."""
    return {"x": data[indptr[:-1]]}


def looked_at(batch: Batch) -> Batch:
    """The same for a batch of h5feed's, where `x` has come as CSR."""
    return batch if "x" in batch else first_values(batch["x_data"], batch["x_indptr"])


def _encoding(kind: str, version: str = "0.1.0") -> dict[str, str]:
    return {"encoding-type": kind, "encoding-version": version}


def _write(cells: int, gzip: bool, path: Path) -> None:
    rng = np.random.default_rng(0)
    spread = rng.integers(PER_CELL // 2, size=_DISTINCT // 2)
    lengths = rng.permutation(PER_CELL + np.concatenate([spread, -spread]))
    genes = np.concatenate([np.sort(rng.choice(GENES, one, replace=False)) for one in lengths])
    distinct = {"data": rng.geometric(0.4, len(genes)).astype("f4"), "indices": genes.astype("i4")}
    indptr = np.concatenate([[0], np.resize(lengths, cells).cumsum()]).astype("i4")
    total = int(indptr[-1])
    with h5py.File(path, "w") as file:
        file.attrs.update(_encoding("anndata"))
        for name, count in {"obs": cells, "var": GENES}.items():
            frame = file.create_group(name)
            frame.attrs.update(_encoding("dataframe", "0.2.0"), _index="_index")
            frame.attrs["column-order"] = np.empty(0)
            names = np.arange(count).astype("S").astype(h5py.string_dtype())
            frame.create_dataset("_index", data=names).attrs.update(
                _encoding("string-array", "0.2.0")
            )
        matrix = file.create_group("X")
        matrix.attrs.update(_encoding("csr_matrix"))
        matrix.attrs["shape"] = cells, GENES
        matrix.create_dataset("indptr", data=indptr, compression=4 if gzip else None)
        for name, values in distinct.items():
            options = {"chunks": (_CHUNK,), "maxshape": (None,), "compression": 4 if gzip else None}
            array = matrix.create_dataset(name, (total,), values.dtype, **options)
            chunks = [one.tobytes() for one in values.reshape(-1, _CHUNK)]
            chunks = [zlib.compress(one, 4) for one in chunks] if gzip else chunks
            for start, chunk in zip(range(0, total, _CHUNK), itertools.cycle(chunks)):
                array.id.write_direct_chunk((start,), chunk)
