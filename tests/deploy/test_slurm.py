"""The Slurm script with a real daemon, and stand-ins for srun, scontrol and torchrun."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from tests.daemons import H5FEED

SCRIPT = Path(__file__).resolve().parents[2] / "docker" / "train.sbatch"
STAND_INS = {
    "h5feed": f'echo $$ >> pids; exec {shlex.join(H5FEED)} "$@"',
    "scontrol": "echo first; echo second",
    "srun": 'while [ "$1" != bash ]; do shift; done; SLURM_NODEID=1 exec "$@"',
    "torchrun": f'echo "$@"; shift 10; exec {shlex.quote(sys.executable)} "$@"',
}
TRAINER = """
import h5feed, os, sys
print(os.environ["H5FEED_ADDRESS"], len(h5feed.connect("train")), sys.argv[1], sep="\\n")
sys.exit(3)
"""

SIGNALLED_TRAINER = """
import os, signal, time
shell = os.getppid()
os.kill(shell, signal.SIGTERM)
time.sleep(2)  # This stands for saving a checkpoint.
print("The shell", "waits." if os.getppid() == shell else "has ended.")
"""


@pytest.fixture
def sbatch(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(TRAINER)
    (tmp_path / "feed.toml").write_text('server.workers = 1\ndatasets.train.files = "train.h5"\n')
    job = {"JOB_ID": "12345", "JOB_NUM_NODES": "2", "JOB_NODELIST": "nodes", "CPUS_PER_TASK": "1"}
    job["TMPDIR"] = str(tmp_path / "local")
    env = {"PATH": f"{tmp_path}:{os.defpath}", **{f"SLURM_{k}": v for k, v in job.items()}}
    command = ["bash", SCRIPT, "feed.toml", "train.py", "two words"]
    return lambda: subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )


@pytest.mark.slow
def test_a_node_trains_from_its_daemon_and_ends_with_the_trainers_status(sbatch, tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["x"] = np.arange(10)
    done = sbatch()

    assert done.returncode == 3, done.stderr
    launch, address, samples, argument = done.stdout.splitlines()
    assert "--nnodes 2 --node-rank 1" in launch and "--master-addr first " in launch
    assert (samples, argument) == ("10", "two words")
    assert list(tmp_path.glob("local/*/*.index"))
    assert not Path(address.removeprefix("ipc://")).parent.exists()
    assert not any(map(psutil.pid_exists, map(int, (tmp_path / "pids").read_text().split())))


@pytest.mark.slow
def test_a_node_that_gets_sigterm_waits_for_its_trainers(sbatch, tmp_path):
    with h5py.File(tmp_path / "train.h5", "w") as file:
        file["x"] = np.arange(10)
    (tmp_path / "train.py").write_text(SIGNALLED_TRAINER)
    done = sbatch()

    assert (done.returncode, done.stdout.splitlines()[-1]) == (143, "The shell waits.")
    assert not any(map(psutil.pid_exists, map(int, (tmp_path / "pids").read_text().split())))


@pytest.mark.slow
def test_a_daemon_that_cannot_start_fails_the_job_before_training(sbatch):
    done = sbatch()

    assert (done.returncode, done.stdout) == (1, "")
    assert "train.h5" in done.stderr
