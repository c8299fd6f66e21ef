import os

import h5py
import numpy as np
import pytest

import h5feed
from tests.conftest import runtime_folder, serve, serve_module  # noqa: F401

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    # Nothing leaves the machine, not even the names that torch.distributed looks up for its log.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "RES_OPTIONS": "attempts:0",
}


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """50 samples that hold their own index. `wide` is large enough to stay in its slot."""
    path = tmp_path_factory.mktemp("data") / "numbered.h5"
    index = np.arange(50)
    with h5py.File(path, "w") as file:
        file["index"] = index
        file["x"] = index[:, None].astype("f4")
        file["y"] = 2 * index[:, None].astype("f4")
        file["wide"] = np.repeat(index[:, None].astype("f4"), 2**16, axis=1)
    with h5feed.open(path, workers=1) as dataset:
        yield dataset


@pytest.fixture(scope="session")
def order(numbered):
    """`order(epoch)` is what a plain shuffled Loader gives in that epoch."""

    def order(epoch):
        loader = h5feed.Loader(numbered, 50, shuffle=True, fields=["index"], fixed_epoch=epoch)
        return next(iter(loader))["index"].tolist()

    return order
