import contextlib
import gc
import itertools
import os
import shutil
import signal
import tempfile

import pytest

from tests.daemons import Daemon

# For the hundreds of processes that tests start.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Idle threads spin, and count against memory caps.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each would compile the server again.
# Importing netCDF4 would point this at plugins that are linked to its own copy of HDF5, with which
# h5py cannot write. The value is HDF5's default.
os.environ.setdefault("HDF5_PLUGIN_PATH", "/usr/local/hdf5/lib/plugin")

# A shell starts a background job with SIGINT ignored, and child processes inherit that. A handler
# is not inherited, so with one that does nothing, the commands under test still get Ctrl-C.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports leave is never garbage, and each collection would go through it again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `quick_cases(n)`, so many of a test's cases, evenly spread, are not marked slow."""
    for _, cases in itertools.groupby(items, lambda item: (item.path, item.originalname)):
        cases = list(cases)
        if mark := cases[0].get_closest_marker("quick_cases"):
            [count] = mark.args
            quick = {number * len(cases) // count for number in range(count)}
            for number in set(range(len(cases))) - quick:
                cases[number].add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def runtime_folder():
    """Keeps the tests away from the user's own daemon and cache. Socket paths must be short."""
    folder = tempfile.mkdtemp(prefix="h5t-", dir="/tmp")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("H5FEED_", "SLURM_MEM_")) or name in ("RANK", "WORLD_SIZE"):
                patch.delenv(name)
        patch.setenv("H5FEED_RUNTIME_DIR", folder)
        patch.setenv("XDG_CACHE_HOME", os.path.join(folder, "user-cache"))
        yield folder
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _daemons(folder):
    daemons = []

    def serve(datasets, *, start=True, **server):
        daemons.append(Daemon(tempfile.mkdtemp(dir=folder), datasets, **server))
        return daemons[-1].start() if start else daemons[-1]

    try:
        yield serve
    finally:
        for daemon in daemons:
            if daemon.process:
                daemon.kill()


@pytest.fixture
def serve(runtime_folder):
    """`serve({"name": {…dataset keys}}, …server keys)` gives a running `Daemon`."""
    with _daemons(runtime_folder) as serve:
        yield serve


@pytest.fixture(scope="module")
def serve_module(runtime_folder):
    """The same, for a daemon that a module's tests share."""
    with _daemons(runtime_folder) as serve:
        yield serve
