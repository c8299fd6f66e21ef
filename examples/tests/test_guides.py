"""Follows the manual's two guides from top to bottom. Both need PyTorch."""

import re
import shlex
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from tests.daemons import H5FEED, run

DOCS = Path(__file__).parents[2] / "docs"


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The globals of a reader's script, which runs in an empty folder."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    yield names
    for value in names.values():
        if isinstance(value, h5feed.Dataset):
            value.close()


def test_the_whole_project_works_as_written(names):
    daemon, steps = None, []
    try:
        for language, text in blocks_of("getting-started.md"):
            if language == "python":
                exec(text, names)
                if "optimizer" in names:
                    steps.append(names["optimizer"].state_dict()["state"][0]["step"].item())
            elif language == "toml":
                Path("feed.toml").write_text(text)
            elif text.startswith("$ h5feed serve"):
                daemon = subprocess.Popen([*H5FEED, *shlex.split(text)[2:]])
            elif text.startswith("$ h5feed"):
                assert run(*shlex.split(text)[2:]).returncode == 0
        assert names["train"][:]["x"].std((0, 2, 3)) == pytest.approx([1] * 3, abs=1e-3)
    finally:
        if daemon:
            daemon.terminate()
    assert daemon.wait(20) == 0
    # The checkpoint is from within the second epoch, and no step is lost or taken twice.
    assert (steps[0], steps[-1]) == (2 * 29, 3 * 29)
    assert len(names["scored"]) == 200 and names["right"] > 180 and len(names["wrong"]) < 20


def test_a_daemons_augmented_copy_splits_as_the_plain_dataset_does(names):
    blocks = blocks_of("getting-started.md")
    exec(next(text for language, text in blocks if language == "python"), names)
    config = next(text for language, text in blocks if language == "toml")
    copy = config.replace("patterns", "augmented") + 'transform = "module:augment"\nexpose = ["y"]'
    Path("feed.toml").write_text(config + copy)
    Path("module.py").write_text('def augment(sample, rng):\n    return sample | {"x": 0}')
    with subprocess.Popen([*H5FEED, "serve", "feed.toml"]) as daemon:
        try:
            with h5feed.connect("patterns") as plain, h5feed.connect("augmented") as augmented:
                names["train"], names["unused"] = augmented.split([0.9, 0.1], stratify="y")
                names["spare"], names["val"] = plain.split([0.9, 0.1], stratify="y")
            [train], [val] = (h5feed.Loader(names[n], 2000, meta=True) for n in ("train", "val"))
            assert sorted([*train["_index"], *val["_index"]]) == list(range(2000))
            assert val["x"].any() and not train["x"].any()
        finally:
            daemon.terminate()


def test_the_port_gives_what_the_hand_written_dataset_does(names):
    images = np.random.default_rng(0).integers(256, size=(40, 34, 33), dtype="uint8")
    with h5py.File("scans.h5", "w") as file:
        for number, image in enumerate(images):
            file[f"scan_{number}/image"] = image
            file[f"scan_{number}"].attrs["label"] = number
    loaders = []
    for _, code in blocks_of("porting.md"):
        exec(code, names)
        loaders.append(names["loader"])
    assert [names["scans"][index]["y"] for index in range(40)] == list(range(40))
    assert [loaders[0].dataset[index]["y"] for index in range(40)] == list(range(40))
    for loader in loaders:
        seen = {}
        for batch in loader:
            assert batch["x"].numpy().dtype == np.float32
            for x, y in zip(batch["x"].numpy(), batch["y"].tolist(), strict=True):
                crops = np.lib.stride_tricks.sliding_window_view((images[y] - 120.0) / 60, (32, 32))
                close = np.isclose([crops, crops[..., ::-1]], x, atol=1e-5).all((-1, -2))
                [seen[y]] = np.flatnonzero(close)
        assert sorted(seen) == list(range(40)) and len(set(seen.values())) > 6
