"""Recipes give the samples of the packages that people read these layouts with, in their order."""

import re
import tomllib
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset
from the_well.data import WellDataset

import h5feed
from tests.docs.layouts import MAKERS

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")


def open_recipe(name, folder, **changes):
    [config] = [one for one in re.findall(r"(?s)```toml\n(.*?)```", PAGE) if f".{name}]" in one]
    keys = tomllib.loads(config)["datasets"][name] | changes
    return h5feed.open(folder / keys.pop("files"), workers=1, **keys)


def assert_same(ours, theirs):
    np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


@pytest.mark.parametrize("padded", [True, False])
def test_robomimic(tmp_path, padded):
    MAKERS["robomimic"](tmp_path)
    obs_utils.initialize_obs_modality_mapping_from_dict({"low_dim": ["robot0_eef_pos"]})
    split = "train" if padded else "valid"  # Without padding, it refuses the shortest episodes.
    theirs = SequenceDataset(
        str(tmp_path / "demos.hdf5"),
        obs_keys=["robot0_eef_pos"],
        dataset_keys=["actions"],
        frame_stack=2,
        seq_length=9,
        pad_frame_stack=padded,
        pad_seq_length=padded,
        get_pad_mask=True,
        filter_by_attribute=split,
        load_next_obs=False,
    )
    changes = {} if padded else {"items_from": "/mask/valid", "window_pad": [0, 0]}
    with open_recipe("demos", tmp_path, **changes) as ours:
        assert len(ours) == len(theirs) > 0
        for index in range(len(theirs)):
            sample, wanted = ours[index], theirs[index]
            assert_same(sample["action"], wanted["actions"].astype("f4"))
            assert_same(sample["position"], wanted["obs"]["robot0_eef_pos"][:2])
            if padded:
                assert_same(sample["window_mask"], wanted["obs"]["pad_mask"][:, 0])


def test_the_well(tmp_path):
    MAKERS["The Well"](tmp_path)
    theirs = WellDataset(str(tmp_path / "well/train"), n_steps_input=4, n_steps_output=1)
    with open_recipe("well", tmp_path) as ours:
        assert len(ours) == len(theirs) == 20
        for index in range(len(theirs)):
            sample, wanted = ours[index], theirs[index]
            steps = np.concatenate([sample["density"][..., None], sample["velocity"]], axis=-1)
            assert_same(steps[:4], wanted["input_fields"])
            assert_same(steps[4:], wanted["output_fields"])


def write_cells(path, seed, types, compression):
    """Some cells have no counts, and some no type."""
    rng = np.random.default_rng(seed)
    counts = rng.poisson(0.2, (30, 50)).astype("f4") * (np.arange(30) % 7 > 0)[:, None]
    labels = pd.Categorical.from_codes(np.arange(30) % (len(types) + 1) - 1, types)
    obs = pd.DataFrame({"cell_type": labels}, index=[f"{seed}-{n}" for n in range(30)])
    matrix = scipy.sparse.csr_matrix(counts)
    cells = anndata.AnnData(matrix, obs, layers={"doubled": 2 * matrix})
    cells.write_h5ad(path, compression=compression)
    return anndata.read_h5ad(path)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_anndata(tmp_path, compression):
    (tmp_path / "atlas").mkdir()
    parts = [
        write_cells(tmp_path / f"atlas/{seed}.h5ad", seed, types, compression)
        for seed, types in enumerate([["T", "B"], ["NK", "T", "Mono"]])
    ]
    theirs = anndata.concat(parts)
    labels = theirs.obs["cell_type"]
    with open_recipe("atlas", tmp_path) as ours:
        batch, categories = ours[list(range(len(ours)))], ours.fields["cell_type"].categories
        assert_same(batch["x"], theirs.X.toarray())
        named = [categories[code] if code >= 0 else None for code in batch["cell_type"]]
        assert named == [None if pd.isna(label) else label for label in labels]

    fields = {"x": {"path": "layers/doubled", "sparse": True}}
    with open_recipe("atlas", tmp_path, fields=fields) as ours:
        for batch in h5feed.Loader(ours, 16, shuffle=True, meta=True):
            wanted = theirs.layers["doubled"][batch["_index"]]
            for part in ("data", "indices", "indptr"):
                np.testing.assert_array_equal(batch[f"x_{part}"], getattr(wanted, part))
