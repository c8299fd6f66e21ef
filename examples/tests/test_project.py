"""project.py, run unchanged: once unbroken, and once killed in training and in prediction."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from tests.daemons import free_port

EXAMPLES = Path(__file__).parents[1]
KILLER = """
import itertools, os, signal, time
import h5feed

plain_iter = h5feed.Loader.__iter__
counts = {"training": itertools.count(), "prediction": itertools.count()}

def watched_iter(loader):
    for batch in plain_iter(loader):
        phase = "prediction" if "_index" in batch else "training"
        if os.environ["KILL_AT"] == f"{phase} {next(counts[phase])}":
            time.sleep(3 if os.environ["RANK"] == "1" else 60)  # The last seconds may be lost.
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(1, f"<{phase}>".encode())
        yield batch

h5feed.Loader.__iter__ = watched_iter
"""


def run(folder, kill_at=""):
    """The output, and the batches that both ranks took in training and in prediction."""
    env = {name: value for name, value in os.environ.items() if name != "H5FEED_LAUNCH"}
    paths = filter(None, [str(folder.parent / "killer"), env.get("PYTHONPATH")])
    env |= {"PYTHONPATH": os.pathsep.join(paths), "KILL_AT": kill_at}
    options = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [Path(sys.executable).with_name("torchrun"), *options.split(), "project.py"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert "SIGKILL" in done.stderr if kill_at else not done.returncode, done.stderr
    return done.stdout, [done.stdout.count(f"<{phase}>") for phase in ("training", "prediction")]


@pytest.mark.timeout(600)
def test_a_project_that_is_killed_twice_ends_as_an_unbroken_one(tmp_path):
    (tmp_path / "killer").mkdir()
    (tmp_path / "killer/sitecustomize.py").write_text(KILLER)
    whole = shutil.copytree(EXAMPLES, tmp_path / "whole", ignore=lambda *_: ["tests"])
    subprocess.run([sys.executable, "make_data.py"], cwd=whole, check=True)
    broken = shutil.copytree(whole, tmp_path / "broken")

    output, batches = run(whole)
    assert batches == [2 * 3 * 43, 2 * 5]
    assert int(re.search(r"(\d+) of 30\d validation", output)[1]) > 200

    assert run(broken, "training 68")[1] == [2 * 68, 0]
    # The last checkpoint was 20 steps into the second epoch.
    assert run(broken, "prediction 2")[1] == [2 * (3 * 43 - 63), 2 * 2]
    assert not (broken / "predictions.h5").exists()
    assert run(broken)[1] == [0, 2 * 3]
    assert run(broken)[1] == [0, 0]

    weights = [torch.load(one / "checkpoints/project.pt")["model"] for one in (whole, broken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert (whole / "predictions.h5").read_bytes() == (broken / "predictions.h5").read_bytes()
    assert [path.name for path in broken.glob("predictions*")] == ["predictions.h5"]
    with h5py.File(broken / "predictions.h5") as file:
        assert len(np.unique(file["score"], axis=0)) == len(file["score"])
