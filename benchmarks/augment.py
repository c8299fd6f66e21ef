"""The augmentations that h5feed and its peer both run. The daemon gets a copy beside its config."""

import math
from typing import Any

import cv2
import numpy as np

EDGE = 224
SHORTER_SIDE = 256


def random_resized_crop(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """ImageNet's usual training input: 8 to 100% of the area, scaled to a square, and a flip."""
    image = sample["x"]
    height, width = image.shape[:2]
    area = height * width * rng.uniform(0.08, 1)
    aspect = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
    rows = min(height, round(math.sqrt(area / aspect)))
    columns = min(width, round(math.sqrt(area * aspect)))
    square = cv2.resize(_random_box(image, rows, columns, rng), (EDGE, EDGE))
    return {"x": cv2.flip(square, 1) if rng.random() < 0.5 else square, "y": sample["y"]}


def resize_and_crop(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """The peer's `resize` and `crop`. It is spared the antialiasing that h5feed does."""
    scale = SHORTER_SIDE / min(sample["x"].shape[:2])
    image = cv2.resize(sample["x"], None, fx=scale, fy=scale)
    return {"x": _random_box(image, EDGE, EDGE, rng), "y": sample["y"]}


def _random_box(image: np.ndarray, rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    top = rng.integers(image.shape[0] - rows + 1)
    left = rng.integers(image.shape[1] - columns + 1)
    return image[top : top + rows, left : left + columns]
