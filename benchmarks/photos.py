"""JPEG files like ImageNet's, as variable-length rows: about 500 by 375 pixels and 55 KB each.

The pictures are noise whose spectrum falls as a photograph's does, so they take about as long to
decode. Each row holds its own copy of a file, so readers gain nothing from the repeats.
"""

import io
import itertools
from pathlib import Path

import numpy as np

import h5feed
from benchmarks.harness import Bench

_DISTINCT = 101
_SIZES = [(375, 500), (375, 500), (333, 500), (500, 375), (400, 500)]


def _jpeg(seed: int) -> bytes:
    from PIL import Image

    height, width = _SIZES[seed % len(_SIZES)]
    rng = np.random.default_rng(seed)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectra = np.fft.rfft2(rng.normal(size=(4, height, width))) / (frequency + 0.002) ** 1.2
    planes = np.fft.irfft2(spectra, (height, width))
    brightness, *tints = planes / planes.std()
    pixels = 128 + 50 * brightness[..., None] + 15 * np.stack(tints, axis=-1)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype("u1")).save(file, "JPEG", quality=72)
    return file.getvalue()


def photos(bench: Bench, count: int) -> Path:
    """A file with the JPEGs in `x`, and each row's number in `y`."""

    def make(path: Path) -> None:
        files = itertools.cycle(map(_jpeg, range(_DISTINCT)))
        with h5feed.Writer(path, length=count) as writer:
            for number in range(count):
                writer.append({"x": next(files), "y": number})

    return bench.made(f"photos-{count}.h5", make)
