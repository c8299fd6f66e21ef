"""Makes encoded images, and says what Pillow reads from them."""

import io

import h5py
import numpy as np
from PIL import Image

SIZES = [(20, 30), (33, 21), (24, 24), (40, 26), (22, 45), (25, 31)]


def encoded(height, width, seed=0, kind="JPEG", channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return saved(Image.fromarray(pixels.squeeze()), kind)


def saved(image, kind):
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def pillows(data, mode="RGB", size=None):
    image = Image.open(io.BytesIO(data)).convert(mode)
    return np.atleast_3d(image.resize(size, Image.Resampling.BILINEAR) if size else image)


def variable(images):
    """The arguments of `create_dataset` for a row of variable length for each image."""
    rows = np.empty(len(images), h5py.vlen_dtype(np.uint8))
    for at, data in enumerate(images):
        rows[at] = np.frombuffer(data, np.uint8)
    return {"data": rows}


def padded(images):
    longest = max(map(len, images))
    return np.array([np.frombuffer(data.ljust(longest, b"\0"), np.uint8) for data in images])
