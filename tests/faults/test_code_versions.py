"""A dataset keeps the transform's code that it was loaded with."""

import importlib
import os
import sys

import numpy as np
import pytest

import h5feed
from tests.daemons import has_ended, wait_for
from tests.data.files import epoch, write

TRANSFORM = """
import importlib, os
import eager_part

def stamp(sample, rng):
    late = [{0}, {0}]
    if sample["_index"]:  # The first sample is tried at the start, and imports neither.
        import lazy_part
        late = [lazy_part.VALUE, importlib.import_module("named" + "_part").VALUE]
    return {{"versions": [{0}, eager_part.VALUE, *late], "pid": os.getpid()}}
"""


def save(folder, version):
    folder.mkdir(exist_ok=True)
    (folder / "stamping.py").write_text(TRANSFORM.format(version))
    for name in ("eager", "lazy", "named"):
        (folder / f"{name}_part.py").write_text(f"VALUE = {version}")


def versions(dataset):
    return set(epoch(dataset, 4)["versions"].ravel().tolist())


@pytest.mark.slow
def test_under_serve_until_a_reload_and_a_restart_with_other_code_is_refused(serve, tmp_path):
    save(tmp_path, 1)
    datasets = {
        "a": {"files": write(tmp_path / "f.h5", x=range(40)), "transform": "stamping:stamp"}
    }
    daemon = serve(datasets, start=False, workers=1)
    save(daemon.folder, 1)
    with daemon.start().connect("a") as old:
        save(daemon.folder, 2)
        assert versions(old) == {1}
        [worker] = daemon.workers()
        worker.kill()
        wait_for(lambda: has_ended(worker))
        assert versions(old) == {1}
        daemon.reload()
        with daemon.connect("a") as new:
            assert [versions(one) for one in (new, old, new, old)] == [{2}, {1}, {2}, {1}]
        loader = h5feed.Loader(old, 4, shuffle=True, meta=True)
        first, state = next(iter(loader))["_index"].copy(), loader.state_dict()
        daemon.kill()
        daemon.start()
        with pytest.raises(h5feed.DataError, match="its transform's code"):
            versions(old)
    with daemon.connect("a") as new:
        loader = h5feed.Loader(new, 4, shuffle=True, meta=True)
        loader.load_state_dict(state)
        assert sorted(np.concatenate([first, *(one["_index"] for one in loader)])) == [*range(40)]


@pytest.mark.slow
@pytest.mark.parametrize("given", ["name", "function"])
def test_under_open_beside_a_dataset_with_newer_code(tmp_path, monkeypatch, given):
    path = write(tmp_path / "f.h5", x=range(40))
    save(tmp_path, 1)
    monkeypatch.syspath_prepend(tmp_path)
    transform = "stamping:stamp"
    if given == "function":
        transform = importlib.import_module("stamping").stamp
    try:
        with h5feed.open(path, transform=transform, workers=1) as old:
            save(tmp_path, 2)
            if given == "function":  # The workers have the modules as the trainer has them.
                monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "nothing cached"))
                importlib.reload(sys.modules["eager_part"])
                transform = importlib.reload(sys.modules["stamping"]).stamp
            with h5feed.open(path, transform=transform, workers=1) as new:
                assert [versions(one) for one in (old, new, old)] == [{1}, {2}, {1}]
                save(tmp_path, 3)
                os.kill(int(epoch(old, 40)["pid"][0]), 9)
                assert [versions(one) for one in (new, old)] == [{2}, {1}]
    finally:
        for name in ("stamping", "eager_part"):
            sys.modules.pop(name, None)
