"""Image files are proposed as pixels that can be batched, however they are stored."""

import sys

import h5py
import numpy as np
import pytest
from PIL import Image

import h5feed
from h5feed_server.tools.commands.app import app
from tests.data.pictures import deep, exif, pillows, png, saved
from tests.docs.layouts import decoded, encoded, noise, write
from tests.inspection.test_samples import proposal

PICTURES = [noise(number, (20, 30, 3), "u1") for number in range(12)]
JPEGS = list(map(encoded, PICTURES))


def variable_rows(path, files, name="image"):
    with h5feed.Writer(path) as writer:
        writer.extend({name: files, "label": np.arange(len(files))})


def padded_rows(path, files):
    strings = np.array(files)
    write(path, {"image": strings.view("u1").reshape(len(files), -1), "label": range(len(files))})


def fixed_strings(path, files):
    write(path, {"image": np.array(files), "label": range(len(files))})


def opaque_items(path, files):
    write(path, {f"{number}/image": np.void(data) for number, data in enumerate(files)})


def array_items(path, files):
    write(path, {f"img_{n}": np.frombuffer(data, "u1") for n, data in enumerate(files)})


def episodes(path, files):
    with h5py.File(path, "w") as file:
        for number, steps in enumerate([files[:3], files[3:7], files[7:]]):
            file[f"demo_{number}/image"] = np.array(steps)
            file[f"demo_{number}/action"] = np.zeros((len(steps), 2))


STORES = [variable_rows, padded_rows, fixed_strings, opaque_items, array_items, episodes]
MASKS = [noise(number, (20, 30), "u1") % 5 for number in range(12)]
DEPTHS = [noise(number, (20, 30), "u2") * 300 for number in range(12)]
FLAT = [np.full((20 + number, 40 - number, 3), 20 * number, "u1") for number in range(12)]
# By the name of the field: the pictures, which are stored as PNG, and the samples expected.
CONTENTS = {
    "mask": (MASKS, np.expand_dims(MASKS, -1)),
    "depth": (DEPTHS, np.expand_dims(DEPTHS, -1)),
    "xray": (MASKS, np.expand_dims(MASKS, -1)),
    "sizes": (FLAT, [np.full((224, 224, 3), one[0, 0]) for one in FLAT]),
}
SIDEWAYS = [saved(Image.fromarray(picture), "JPEG", exif=exif(6)) for picture in PICTURES]
PALETTES = [saved(Image.fromarray(mask).convert("P"), "PNG") for mask in MASKS]
# By the name of the field: the files, and the samples expected.
FILES = {
    "photo": (SIDEWAYS, list(map(pillows, SIDEWAYS))),
    "flow": ([png(deep(3))] * 12, [deep(3)] * 12),
    "annotation": (PALETTES, np.expand_dims(MASKS, -1)),
}


@pytest.fixture(scope="module")
def served(serve_module, tmp_path_factory):
    """One daemon for all proposals, and the images that each should give."""
    tables, expected = {}, {}
    for store in STORES:
        folder = tmp_path_factory.mktemp("store")
        store(folder / "a.h5", JPEGS)
        [tables[store.__name__]] = proposal(folder)[0].values()
        expected[store.__name__] = list(map(decoded, JPEGS))
    for name, (pictures, expected[name]) in CONTENTS.items():
        folder = tmp_path_factory.mktemp("content")
        variable_rows(folder / "a.h5", [encoded(one, "PNG") for one in pictures], name)
        [tables[name]] = proposal(folder)[0].values()
    for name, (files, expected[name]) in FILES.items():
        folder = tmp_path_factory.mktemp("files")
        variable_rows(folder / "a.h5", files, name)
        [tables[name]] = proposal(folder)[0].values()
    return serve_module(tables), expected


@pytest.mark.parametrize("name", [*(store.__name__ for store in STORES), *CONTENTS, *FILES])
def test_the_proposal_gives_one_array_of_pixels(served, name):
    daemon, expected = served
    with daemon.connect(name) as dataset:
        [batch] = h5feed.Loader(dataset, 12)
    [images] = [values for field, values in batch.items() if field not in ("label", "action")]
    assert isinstance(images, np.ndarray)
    np.testing.assert_array_equal(images, np.array(expected[name]), strict=True)


def test_damaged_files_are_proposed_as_bytes(tmp_path):
    variable_rows(tmp_path / "a.h5", [data[:10] for data in JPEGS])
    tables, said = proposal(tmp_path)
    assert tables["a"]["fields"] == ["image", "label"]
    assert "seem damaged" in said


def test_without_pillow_the_bytes_are_proposed_with_the_remedy(tmp_path, monkeypatch):
    variable_rows(tmp_path / "a.h5", JPEGS)
    monkeypatch.setitem(sys.modules, "PIL", None)
    tables, said = proposal(tmp_path)
    assert tables["a"]["fields"] == ["image", "label"]
    assert "h5feed[images]" in said


def inspected(path, capsys):
    app(["inspect", str(path)], standalone_mode=False)
    return " ".join(capsys.readouterr().out.split())


def test_the_report_counts_the_decoding_and_the_pixels(tmp_path, capsys):
    variable_rows(tmp_path / "a.h5", JPEGS)
    report = inspected(tmp_path / "a.h5", capsys)
    assert "nothing to decode" not in report
    assert f"Its images take {64 * 20 * 30 * 3 / 1024} KiB" in report


def test_a_config_s_prepare_is_run_and_its_result_shown(tmp_path, capsys):
    variable_rows(tmp_path / "a.h5", JPEGS)
    (tmp_path / "rims.py").write_text("def top(sample):\n    return {'rim': sample['image'][0]}")
    (tmp_path / "feed.toml").write_text(
        '[datasets.a]\nfiles = "a.h5"\nprepare = "rims:top"\n'
        'fields.image = { path = "image", decode = "image" }'
    )
    assert "The prepare function gives rim (30, 3)" in inspected(tmp_path / "feed.toml", capsys)
