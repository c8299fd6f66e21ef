"""Slots and records are sized by the first sample, which may be nothing like the others."""

import pytest
from PIL import Image

import h5feed
from tests.data.files import write
from tests.data.pictures import saved, variable

pytestmark = [pytest.mark.slow, pytest.mark.timeout(50)]

SAMPLES, SIDE = 48, 1150
"""A sample of three such planes takes 4 MB."""

FUNCTIONS = f"""
import numpy as np

def grow(sample, rng=None):
    number = int(sample["n"])
    side = {SIDE} if number else 2
    return {{"x": np.full((side, side, 3), number, np.uint8)}}
"""
KINDS = {
    "transform": {"fields": {"n": "n"}, "transform": "growing:grow", "varying": ["x"]},
    "prepare": {"fields": {"n": "n"}, "prepare": "growing:grow", "varying": ["x"]},
    "images": {"fields": {"x": {"path": "png", "decode": "image"}}},
}


def side_of(number):
    return SIDE if number else 2


@pytest.fixture(scope="module")
def daemon(serve_module, tmp_path_factory):
    images = (Image.new("RGB", (side_of(n),) * 2, (n,) * 3) for n in range(SAMPLES))
    encoded = variable([saved(image, "PNG", compress_level=1) for image in images])
    path = write(tmp_path_factory.mktemp("uneven") / "f.h5", n=range(SAMPLES), png=encoded)
    datasets = {kind: {"files": path, **keys} for kind, keys in KINDS.items()}
    daemon = serve_module(datasets, start=False, memory="64M")
    (daemon.folder / "growing.py").write_text(FUNCTIONS)
    return daemon.start()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "transport"), [(1, "ipc"), (4, "tcp"), (12, "ipc")])
def test_a_tiny_first_sample_does_not_stall_the_large_ones(daemon, kind, size, transport):
    with (
        daemon.connect(kind, transport) as dataset,
        h5feed.Loader(dataset, size, shuffle=size == 4, meta=True) as loader,
    ):
        for _ in range(2):
            seen = []
            for batch in loader:
                for number, x in zip(batch["_index"].tolist(), batch["x"], strict=True):
                    assert x.shape == (side_of(number), side_of(number), 3)
                    assert x.min() == x.max() == number
                    seen.append(number)
            assert sorted(seen) == [*range(SAMPLES)]
