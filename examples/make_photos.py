"""Writes photos/, with a folder of JPEGs of differing sizes for each of four kinds of cloth."""

from pathlib import Path

import numpy as np
from PIL import Image

rng = np.random.default_rng(0)
WEAVES = {
    "checked": lambda rows, columns: rows * columns,
    "dotted": np.minimum,
    "pinstriped": lambda rows, columns: columns,
    "ribbed": lambda rows, columns: rows,
}

for split, count in {"train": 300, "test": 50}.items():
    for name, weave in WEAVES.items():
        folder = Path("photos", split, name)
        folder.mkdir(parents=True, exist_ok=True)
        for number in range(count):
            height, width = rng.integers(64, 128, size=2)
            waves = np.sin(np.indices((height, width)) / rng.uniform(2, 4) + rng.uniform(0, 7))
            pixels = rng.normal(128 + weave(*waves)[..., None] * rng.uniform(40, 120, 3), 20)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg")
