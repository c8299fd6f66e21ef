"""Other packages' preprocessing runs unchanged as a transform."""

import io
import os

import albumentations
import cv2
import h5py
import numpy as np
import pytest
import torch
from fastmri.data.subsample import EquiSpacedMaskFunc
from fastmri.data.transforms import VarNetDataTransform
from PIL import Image

import h5feed
import h5feed.torch


def test_fastmri_s_varnet_transform_serves_files_of_different_shapes(tmp_path):
    stock = VarNetDataTransform(EquiSpacedMaskFunc([0.1], [4]))

    def varnet(sample, rng):
        attrs = {
            "max": sample["max"],
            "padding_left": 0,
            "padding_right": sample["kspace"].shape[-1],
            "recon_size": sample["target"].shape,
        }
        name, number = os.path.basename(sample["_file"]), sample["_row"]
        return stock(sample["kspace"], None, sample["target"], attrs, name, number)

    rng, expected = np.random.default_rng(0), []
    for name, shape in {"file1.h5": (3, 4, 32, 36), "file2.h5": (2, 6, 40, 30)}.items():
        kspace = (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype("c8")
        target = rng.random((shape[0], 16, 16), "f4")
        with h5py.File(tmp_path / name, "w") as file:
            file["kspace"], file["reconstruction_rss"] = kspace, target
            file.attrs["max"] = peak = float(target.max())
        for row in range(shape[0]):
            sample = {"kspace": kspace[row], "target": target[row], "max": peak}
            expected.append(varnet(sample | {"_file": name, "_row": row}, None))

    with h5feed.open(
        tmp_path / "*.h5",
        fields={"kspace": "kspace", "target": "reconstruction_rss", "max": {"attr": "max"}},
        transform=varnet,
        varying=["masked_kspace", "mask"],
        workers=1,
    ) as scans:
        batches = list(h5feed.torch.Loader(scans, 2))  # The second batch has both shapes.
        assert sum(len(batch["fname"]) for batch in batches) == len(expected)
        for index, wanted in enumerate(expected):
            for key, value in wanted._asdict().items():
                got = batches[index // 2][key][index % 2]
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(got, value, rtol=0, atol=0)
                else:
                    np.testing.assert_array_equal(np.asarray(got), value, err_msg=key)


@pytest.fixture
def photos(tmp_path):
    """Eight JPEGs that are large enough for OpenCV to spread its work over threads."""
    rng = np.random.default_rng(0)
    with h5feed.Writer(tmp_path / "photos.h5") as writer:
        for number in range(8):
            file = io.BytesIO()
            pixels = rng.integers(256, size=(400 + 8 * number, 600, 3), dtype="u1")
            Image.fromarray(pixels).save(file, "JPEG")
            writer.append({"image": file.getvalue()})
    return tmp_path / "photos.h5"


def test_albumentations_runs_on_one_thread_a_worker_and_repeats_with_the_seed(photos):
    pipeline = albumentations.Compose(
        [
            albumentations.GaussianBlur(p=1),
            albumentations.RandomResizedCrop((320, 320)),
            albumentations.HorizontalFlip(),
        ]
    )

    def augment(sample, rng):
        # Albumentations draws from generators of its own, which nothing else seeds.
        pipeline.set_random_seed(int(rng.integers(2**32)))
        return pipeline(image=sample["image"]) | {"threads": cv2.getNumThreads()}

    def epochs(workers):
        fields = {"image": {"path": "image", "decode": "image"}}
        with h5feed.open(photos, fields=fields, transform=augment, workers=workers) as dataset:
            loader = h5feed.Loader(dataset, 2)
            passes = [list(loader) for _ in range(2)]
            assert {n for one in passes for batch in one for n in batch["threads"].tolist()} == {1}
            return [np.concatenate([batch["image"] for batch in one]) for one in passes]

    first, second = epochs(workers=2)
    assert first.shape == (8, 320, 320, 3)
    assert not any(map(np.array_equal, first, second))
    np.testing.assert_array_equal(epochs(workers=1), [first, second])


def test_albumentations_draws_anew_for_each_sample_and_alike_in_each_run(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.full((128, 8, 8, 3), 128, "u1")

    def run(workers):
        pipeline = albumentations.Compose([albumentations.GaussNoise(p=1)])

        def augment(sample, rng):
            return {"x": pipeline(image=sample["x"])["image"]}

        with h5feed.open(tmp_path / "a.h5", transform=augment, workers=workers) as dataset:
            return [image.tobytes() for batch in h5feed.Loader(dataset, 8) for image in batch["x"]]

    images = run(2)
    assert len(set(images)) == 128
    assert run(1) == images
