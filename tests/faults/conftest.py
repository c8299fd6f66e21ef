import itertools
import tempfile

import h5py
import numpy as np
import pytest

from tests.daemons import Daemon, importing_from
from tests.faults.streams import LENGTH, NAMES, digest, endless, loader_of

TRANSFORMS = """
import ctypes, os, pathlib, resource, signal, time

def noise(sample, rng):
    return {"x": sample["x"] + rng.integers(9, size=sample["x"].shape, dtype="i2")}

def crash(sample, rng):
    if sample["_index"] == 5:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    return sample

def run_out_of_memory(sample, rng):
    if sample["_index"] == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return sample

def hang_once(sample, rng, mark):
    if sample["_index"] == 5 and not os.path.exists(mark):
        pathlib.Path(mark).touch()
        time.sleep(1000)
    return sample
"""


@pytest.fixture(scope="session")
def values():
    """Sixteen rows are large enough to be viewed in their slot, and not copied."""
    return np.random.default_rng(0).integers(100, size=(600, 48, 48), dtype="i2")


@pytest.fixture(scope="session")
def folder(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("faults")
    for name, layout in {"plain": {}, "hostile": {"chunks": (50, 8, 48), "compression": 1}}.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=values, **layout)
    (folder / "faulty.py").write_text(TRANSFORMS)
    return folder


@pytest.fixture(scope="module", autouse=True)
def transforms_on_the_path(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        yield


@pytest.fixture(scope="session")
def datasets(folder):
    hostile = {"files": folder / "hostile.h5", "shuffle_buffer": "1MiB"}
    noisy = hostile | {"transform": "faulty:noise"}
    return {"plain": {"files": folder / "plain.h5"}, "hostile": hostile, "noisy": noisy}


@pytest.fixture(scope="session")
def undisturbed(runtime_folder, folder, datasets, values):
    """By dataset, the digest of each batch."""
    env = importing_from(folder)
    daemon = Daemon(tempfile.mkdtemp(dir=runtime_folder), datasets, env=env, workers=1)
    digests = {name: [] for name in NAMES}
    try:
        daemon.start()
        for name in NAMES:
            with daemon.connect(name) as dataset, loader_of(dataset) as loader:
                for batch in itertools.islice(endless(loader), LENGTH):
                    assert name == "noisy" or np.array_equal(batch["x"], values[batch["_index"]])
                    digests[name].append(digest(batch))
    finally:
        daemon.kill()
    return digests
