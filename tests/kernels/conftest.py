import numpy as np
import pytest

from h5feed_server.kernels import library


@pytest.fixture(params=library.builds(), ids=lambda path: path.stem.removeprefix("kernels-"))
def each_build(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    monkeypatch.setattr(library, "_library", library.load(request.param))


@pytest.fixture
def rng():
    return np.random.default_rng(1)
