"""What the daemons of these tests serve, and their token."""

import numpy as np

TOKEN = "correct-horse-battery-staple"
VALUES = np.random.default_rng(0).integers(2**31, size=(100, 1024), dtype="i4")


def reads_right(dataset):
    return np.array_equal(dataset[:20]["x"], VALUES[:20])
