"""Functions of a known cost, for `prepare` and `transform`. The daemon gets a copy of this file."""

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
