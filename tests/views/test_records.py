"""Views and columns of datasets whose samples are decoded or prepared."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import h5feed

PREPARE = """
import pathlib


def prepare(sample):
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    return {"inner": {"big": sample["image"][..., 0].repeat(4, 0).repeat(4, 1)}}
"""


@pytest.fixture(scope="module")
def daemon(serve_module):
    fields = {"image": {"path": "png", "decode": "image"}, "label": "label"}
    images = {"files": "images.h5", "fields": fields}
    prepared = images | {"prepare": "preparing:prepare", "crop": [20, 20], "expose": "label"}
    exposed = prepared | {"expose": ["image", "label"]}
    daemon = serve_module(
        {"images": images, "prepared": prepared, "exposed": exposed}, start=False, workers=1
    )
    (daemon.folder / "preparing.py").write_text(PREPARE)
    with h5py.File(daemon.folder / "images.h5", "w") as file:
        file["label"], array = np.arange(7), file.create_dataset("png", 7, h5py.vlen_dtype("u1"))
        for row in range(6):
            Image.new("RGB", (8, 6 + row), (row, 0, 0)).save(encoded := io.BytesIO(), "png")
            array[row] = np.frombuffer(encoded.getvalue(), "u1")
        array[6] = np.zeros(9, "u1")  # Whatever decodes this row fails.
    return daemon.start()


@pytest.mark.slow
def test_a_column_of_labels_decodes_no_image(connect):
    images = connect("images")
    assert images.view(crop=[4, 4]).column("label").tolist() == list(range(7))
    good = images.view(where={"label": {"min": 1, "max": 2}})
    assert good.shapes("image").tolist() == [[7, 8, 3], [8, 8, 3]]
    cropped = good.view(crop=[4, 5])[:]["image"]
    assert cropped.shape == (2, 4, 5, 3) and cropped[:, 0, 0, 0].tolist() == [1, 2]


def test_views_share_what_was_prepared_and_columns_prepare_nothing(connect, daemon):
    prepared, calls = connect("prepared"), daemon.folder / "calls"
    prepared[:6]
    views = [prepared.view(crop=[n, n], where={"label": {"max": 5}}) for n in (3, 9)]
    twice = connect("exposed").view(crops_per_sample=2)
    before = calls.read_text()
    assert [view[:]["inner"]["big"].shape[1] for view in views] == [3, 9]
    assert prepared.column("label").tolist() == list(range(7))
    assert twice.subset([3, 4]).shapes("image").tolist() == [[7, 8, 3], [8, 8, 3]]
    assert twice.column("label").tolist() == [row // 2 for row in range(14)]
    assert calls.read_text() == before


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("images", {"where": {"image": 1}}, "holds images"),
        ("images", {"fields": {"image": {"select": "0"}}}, "encoded bytes"),
        ("prepared", {"fields": ["image"]}, "not among the exposed"),
        ("prepared", {"window": 2}, "may redact"),
        ("prepared", {"prepare": None}, "cannot set prepare"),
    ],
)
def test_encoded_bytes_and_hidden_inputs_stay_out_of_reach(connect, name, keys, message):
    with pytest.raises(h5feed.ConfigError, match=message):
        connect(name).view(**keys)
