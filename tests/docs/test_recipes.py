"""Serves the configs and transforms of docs/recipes.md, as they are written there."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import h5feed
from h5feed_server.config.load import load
from tests.docs.layouts import MAKERS

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


TABLES = {
    name: table
    for config in blocks(PAGE, "toml")
    for name, table in tomllib.loads(config)["datasets"].items()
}


@pytest.fixture(scope="module")
def served(serve_module):
    """One daemon for all recipes, and what each of its datasets should give."""
    daemon, expected = serve_module(TABLES, start=False), {}
    for maker in MAKERS.values():
        expected |= maker(daemon.folder)
    for code in blocks(PAGE, "python"):
        if module := re.match(r"# (\w+\.py)\n", code):
            (daemon.folder / module[1]).write_text(code)
    return daemon.start(), expected


def shuffled_samples(dataset):
    for batch in h5feed.Loader(dataset, 7, shuffle=True, meta=True):
        for at in range(len(batch["_index"])):
            yield {name: values[at] for name, values in batch.items()}


def is_same(value, expected):
    if isinstance(expected, tuple):
        return any(is_same(value, one) for one in expected)
    return np.array_equal(value, expected) and np.asarray(value).dtype == np.asarray(expected).dtype


def box(origin, shape):
    return tuple(slice(start, start + extent) for start, extent in zip(origin, shape, strict=True))


def test_every_recipe_is_tested_and_linked():
    assert RECIPES.keys() == MAKERS.keys()
    assert len(TABLES) == PAGE.count("[datasets."), "two recipes name a dataset alike"
    anchors = {heading.lower().replace(".", "").replace(" ", "-") for heading in RECIPES}
    assert set(re.findall(r"\]\(#(.+?)\)", PAGE)) == anchors


@pytest.mark.parametrize("heading", RECIPES)
def test_a_recipe_is_a_whole_config(heading, tmp_path):
    [config] = blocks(RECIPES[heading], "toml")
    (tmp_path / "feed.toml").write_text(config)
    assert load([tmp_path / "feed.toml"]).datasets.keys() <= TABLES.keys()


@pytest.mark.parametrize("name", [name for name in TABLES if "crop" not in TABLES[name]])
def test_an_epoch_gives_every_sample_of_the_file_once(served, name):
    daemon, expected = served
    with daemon.connect(name) as dataset:
        samples = list(shuffled_samples(dataset))
    assert sorted(sample["_index"] for sample in samples) == list(range(len(expected[name])))
    for sample in samples:
        wanted = expected[name][sample["_index"]]
        if (shape := sample.pop("kspace_shape", None)) is not None:
            padded, sample["kspace"] = sample["kspace"], sample["kspace"][box([0] * 3, shape)]
            assert np.count_nonzero(padded) == np.count_nonzero(sample["kspace"])
        assert {key for key in sample if not key.startswith("_")} == wanted.keys()
        assert all(is_same(sample[key], wanted[key]) for key in wanted), sample["_index"]


@pytest.mark.parametrize("name", [name for name in TABLES if "crop" in TABLES[name]])
def test_a_crop_is_the_box_at_its_origin(served, name):
    (daemon, expected), table = served, TABLES[name]
    with daemon.connect(name) as dataset:
        samples = list(shuffled_samples(dataset))
    covered = [np.zeros(next(iter(item.values())).shape, bool) for item in expected[name]]
    for sample in samples:
        place = box(sample["_origin"], table["crop"])
        covered[sample["_item"]][place] = True
        for key, whole in expected[name][sample["_item"]].items():
            assert is_same(sample[key], whole[place])
    if "crop_stride" in table:
        assert all(volume.all() for volume in covered)
    else:
        assert len(samples) == len(covered) * table["crops_per_sample"]
        assert len({tuple(sample["_origin"]) for sample in samples}) > len(samples) / 3


def test_features_come_in_the_order_asked(served, monkeypatch):
    daemon, expected = served
    monkeypatch.setenv("H5FEED_ADDRESS", daemon.ipc)
    names = {"h5feed": h5feed}
    exec(blocks(RECIPES["Features by index"], "python")[0], names)
    names["features"].close()
    wanted = np.stack([expected["features"][index]["features"] for index in (9, 2, 2)])
    assert is_same(names["batch"]["features"], wanted)


def test_a_batch_of_sorted_rows_mixes_the_classes(served):
    with served[0].connect("radio") as dataset:
        batch = next(iter(h5feed.Loader(dataset, 48, shuffle=True)))
    assert len(set(batch["modulation"].argmax(1))) >= 16
