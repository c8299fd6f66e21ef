"""Functions of a known cost, for `prepare` and `transform`. The daemon gets a copy of this file."""

import functools
import time
from typing import Any

import numpy as np


def identity(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample


def unchanged(sample: dict[str, Any]) -> dict[str, Any]:
    return sample


def sleeping(sample: dict[str, Any], rng: np.random.Generator, seconds: float) -> dict[str, Any]:
    """Takes time and no CPU, so that a small machine can stand in for several hosts."""
    time.sleep(seconds)
    return sample


def spectrum(sample: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Repeats an FFT for so much CPU time, so that it costs the same on every machine."""
    end = time.thread_time() + seconds
    while True:
        magnitudes = np.abs(np.fft.rfft(sample["x"]))
        if time.thread_time() >= end:
            return {"x": magnitudes, "y": sample["y"]}


def normalized(
    sample: dict[str, Any], rng: np.random.Generator, mean: list[float], std: list[float]
) -> dict[str, Any]:
    """For images with their channels last. NumPy is far quicker on whole rows than on pixels."""
    image = sample["x"]
    rows = image.reshape(len(image), -1).astype(np.float32)
    rows -= _tiled(tuple(mean), image.shape[1])
    rows /= _tiled(tuple(std), image.shape[1])
    return {"x": rows.reshape(image.shape), "y": sample["y"]}


@functools.cache
def _tiled(numbers: tuple[float, ...], times: int) -> np.ndarray:
    return np.tile(np.array(numbers, np.float32), times)


def scaled(values: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    """For a sample or for a batch."""
    values["x"] *= 0.5
    return {"x": values["x"], "y": values["y"]}
