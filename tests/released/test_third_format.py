"""States of format 3 go on as they did, and know their file in every later release.

The files beside this one are a record. Add to them, and never write them anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import h5feed

HERE = Path(__file__).parent
CASES = {
    "cycles": lambda ds: (ds, {"shuffle": True, "num_samples": 25}),
    "max_size": lambda ds: (ds, {"shuffle": True, "max_size": {"n": 12}, "bucket_by": "n"}),
    "divided draws": lambda ds: (ds, {"balance": "n", "partitions": 2}),
    "mixed weights": lambda ds: (h5feed.mix([ds, ds]), {"weights": np.arange(120) % 7}),
    "divided mix": lambda ds: (h5feed.mix([ds, ds], [2, 1]), {"partitions": 2}),
    "zip": lambda ds: (h5feed.zip({"a": ds, "b": ds.subset(range(59, -1, -1))}), {"shuffle": True}),
    "strata": lambda ds: (ds.split([0.7, 0.3], stratify="n")[0], {"shuffle": True}),
    "fold": lambda ds: (ds.folds(3, seed=2)[1][0], {}),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """HDF5 ignores the bytes that are added, which make the file large enough to be probed."""
    path = shutil.copy(HERE / "sixty_rows.h5", tmp_path_factory.mktemp("third") / "copy.h5")
    with open(path, "ab") as file:
        file.write(np.arange(3 << 20, dtype="<i4").tobytes())
    with h5feed.open(path, crop=[2], fields={"x": "x", "n": "n"}) as dataset:
        yield dataset


def following(loader):
    """The rest of an epoch and the next one, as each batch's samples and the sum of its crops."""
    batches = [*loader, *loader]
    return [[*b["_index"].tolist(), int(b.get("b", b)["x"].sum())] for b in batches]


@pytest.mark.parametrize("name", CASES)
def test_a_state_goes_on_as_it_did(dataset, name):
    recorded = json.loads((HERE / "third_format.json").read_text())[name]
    data, options = CASES[name](dataset)
    with h5feed.Loader(data, 6, meta=True, **options) as loader:
        loader.load_state_dict(recorded["state"])
        assert following(loader) == recorded["following"]
