"""Serves the configs and transforms of docs/recipes.md, as they are written there."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import h5feed
from h5feed_server.config.load import load
from tests.docs.layouts import MAKERS

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text(encoding="utf-8")
RECIPES = dict(re.findall(r"^## (?!By )(.+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


TABLES = {
    name: table
    for config in blocks(PAGE, "toml")
    for name, table in tomllib.loads(config)["datasets"].items()
}

# Their samples are resized or random, so each has a test of its own.
INEXACT = {"photos", "photos_zoomed", "sounds", "blended"}
COLLATED = [name for name in TABLES if "batch_transform" in TABLES[name] and name not in INEXACT]
EXACT = [name for name in TABLES if name not in {*INEXACT, *COLLATED, "pairs"}]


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


@pytest.mark.parametrize("name", [name for name in EXACT if "crop" not in TABLES[name]])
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


@pytest.mark.parametrize("name", [name for name in EXACT if "crop" in TABLES[name]])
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


@pytest.mark.parametrize("name", COLLATED)
def test_a_batch_is_collated(served, name):
    daemon, expected = served
    with daemon.connect(name) as dataset:
        [batch] = h5feed.Loader(dataset, max_size={"x" if name == "graphs" else "tokens": 99})
    assert batch.keys() == expected[name].keys()
    assert all(is_same(batch[key], wanted) for key, wanted in expected[name].items())


def test_mixup_blends_samples_as_it_does_their_labels(served):
    with served[0].connect("blended") as dataset:
        [batch] = h5feed.Loader(dataset, len(dataset), shuffle=True)
    assert (batch["y"] != batch["other_y"]).all()
    labels = batch["share"] * batch["y"] + (1 - batch["share"]) * batch["other_y"]
    assert batch["x"] == pytest.approx(4 * labels)


def test_a_high_resolution_crop_lies_over_the_low_one(served):
    daemon, expected = served
    with daemon.connect("pairs") as dataset:
        samples = list(shuffled_samples(dataset))
    assert len(samples) == 16
    for sample in samples:
        whole = expected["pairs"][sample["_item"]]
        assert is_same(sample["low"], whole["low"][:, *box(sample["_origin"], (12, 12))])
        assert is_same(sample["high"], whole["high"][:, *box(4 * sample["_origin"], (48, 48))])


def test_a_photo_is_the_box_at_its_origin_in_the_resized_picture(served):
    daemon, expected = served
    with daemon.connect("photos") as dataset:
        samples = list(shuffled_samples(dataset))
    assert sorted(sample["label"] for sample in samples) == list(range(8))
    assert len({tuple(sample["_origin"]) for sample in samples}) > 4
    for sample in samples:
        whole = Image.fromarray(expected["photos"][sample["label"]]["image"])
        resized = whole.resize([256 * extent // min(whole.size) for extent in whole.size])
        wanted = np.asarray(resized, int)[box(sample["_origin"], (224, 224))]
        assert np.abs(sample["image"] - wanted).mean() < 1


def test_a_zoomed_photo_is_a_square_of_its_picture(served):
    daemon, expected = served
    with daemon.connect("photos_zoomed") as dataset:
        samples = list(shuffled_samples(dataset))
    assert sorted(sample["label"] for sample in samples) == list(range(8))
    for sample in samples:
        image, whole = sample["image"], expected["photos_zoomed"][sample["label"]]["image"]
        assert (image.shape, image.dtype) == ((224, 224, 3), np.uint8)
        assert image[..., 2].mean() == pytest.approx(whole[..., 2].mean(), abs=2)
        spans = image[-1, :, 0].mean() - image[0, :, 0].mean(), np.ptp(image[..., 1].mean(axis=0))
        height, width = np.multiply(spans, whole.shape[:2]) / 255
        assert height == pytest.approx(width, rel=0.1)


def test_a_spectrogram_shows_its_tone_under_new_noise_each_epoch(served):
    daemon, expected = served
    with daemon.connect("sounds") as dataset:
        loader = h5feed.Loader(dataset, len(dataset))
        [first], [second] = list(loader), list(loader)
    assert first["label"].tolist() == [wanted["label"] for wanted in expected["sounds"]]
    for one, other, wanted in zip(
        first["spectrogram"], second["spectrogram"], expected["sounds"], strict=True
    ):
        assert one.argmax(axis=1).tolist() == [wanted["label"]] * wanted["frames"]
        assert 0 < np.abs(one - other).max() < 0.1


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
