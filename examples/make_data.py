"""Writes patterns.h5, which the other examples learn from: ten 16x16 patterns under noise."""

import h5py
import numpy as np

rng = np.random.default_rng(0)
patterns = rng.normal(128, 12, (10, 16, 16))

with h5py.File("patterns.h5", "w") as file:
    for split, count in {"train": 2000, "test": 501}.items():
        labels = rng.integers(10, size=count)
        images = rng.normal(patterns[labels], 40).clip(0, 255)
        file[f"{split}/images"] = images.astype(np.uint8)
        file[f"{split}/labels"] = labels

    # The same under three channels of very different scale, for project.py.
    labels, scales = rng.integers(10, size=3001), np.array([0.01, 1, 100])[:, None, None]
    file["channels/x"] = (
        rng.normal(patterns[labels, None], 70, (3001, 3, 16, 16)) * scales
    ).astype("f4")
    file["channels/label"] = labels
