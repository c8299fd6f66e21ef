"""Loom files, against loompy."""

import numpy as np
import pandas as pd
import pytest

from h5feed import Error
from tests.formats.served import field, info, same, served

loompy = pytest.importorskip("loompy")
pytestmark = pytest.mark.slow
GENES = [f"g{number}" for number in range(70)]


def write(folder, seed, genes=GENES, cells=90):
    rng = np.random.default_rng(seed)
    matrix = rng.integers(0, 9, (len(genes), cells + seed)).astype("f4")
    columns = {"cluster": rng.integers(0, 4, cells + seed), "umap": rng.random((cells + seed, 2))}
    path = folder / f"{seed}.loom"
    loompy.create(
        str(path), {"": matrix, "spliced": 2 * matrix}, {"Gene": rng.permutation(genes)}, columns
    )
    return path


def read(files, layer=""):
    frames = []
    for path in files:
        with loompy.connect(path, "r") as file:
            frames.append(pd.DataFrame(file.layers[layer][:, :].T, file.ca.cluster, file.ra.Gene))
    return pd.concat(frames)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loom")
    return [write(folder, seed) for seed in (1, 2)]


@pytest.mark.parametrize(("path", "layer"), [("matrix", ""), ("layers/spliced", "spliced")])
def test_the_genes_of_each_cell_are_aligned(files, path, layer):
    wanted = read(files, layer)
    got = served(files, fields={"x": {"path": path, "axis": 1}, "y": "col_attrs/cluster"})
    same(got["x"], wanted.to_numpy())
    same(got["y"], wanted.index.to_numpy())
    assert list(info(files, path, axis=1).columns) == list(wanted.columns)
    same(field(files, path, axis=1, column=["g9", "g3"]), wanted[["g9", "g3"]].to_numpy())


def test_other_genes_are_refused(files, tmp_path):
    with pytest.raises(Error, match=r"(?s)3\.loom.*column.*default"):
        field([*files, write(tmp_path, 3, [*GENES[1:], "new"])], "matrix", axis=1)
