"""The Compose arrangement, with namespaces in place of a container engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.daemons import H5FEED, wait_for
from tests.namespaces import as_pid_1

DOCKER = Path(__file__).resolve().parents[2] / "docker"
TRAINER = """
import h5feed, runpy, sys

runpy.run_path(sys.argv[1])
batch = h5feed.connect("train")[range(64)]["x"]
for line in open("/proc/self/maps"):
    start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
    if start <= batch.ctypes.data < end:
        print(line.split(maxsplit=5)[-1].strip(), batch.sum())
"""


def container(setup=":"):
    """A command prefix. Only the file system's other folders stay shared with the host."""
    script = f'ip link set lo up; mount -t tmpfs -o size=4k tiny /dev/shm; {setup}; exec "$@"'
    namespaces = ["--ipc", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    return ["unshare", "--map-root-user", *namespaces, "sh", "-ec", script, "sh"]


def instruction(pattern):
    """The arguments of a Dockerfile instruction."""
    return json.loads(re.search(rf"{pattern} (\[.*\])", (DOCKER / "Dockerfile").read_text())[1])


def entry_point():
    """What the image runs before `h5feed`, and the arguments that it gives that."""
    words = instruction("ENTRYPOINT")
    return words[: words.index("h5feed")], words[words.index("h5feed") + 1 :]


def test_the_image_keeps_a_sigterm_that_comes_before_python_runs(tmp_path):
    signalled = "import os, sys; os.kill(os.getpid(), 15); os.execv(sys.argv[1], sys.argv[1:])"
    prefix = [*as_pid_1(), *entry_point()[0], sys.executable, "-c", signalled]
    # If the signal were lost, the missing config would give status 1.
    done = subprocess.run([*prefix, *H5FEED, "serve", tmp_path / "absent.toml"], timeout=100)
    assert done.returncode == 0


@pytest.mark.slow
def test_a_trainer_gets_shared_memory_through_nothing_but_the_socket_folder(serve, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*container(), "true"]).returncode:
        pytest.skip("this needs unshare, ip and the right to make namespaces")
    data = tmp_path / "data"
    data.mkdir()
    with h5py.File(data / "train.h5", "w") as file:
        file["x"] = np.ones((100, 64, 1024), np.uint8)
    daemon = serve({"train": {"files": data / "train.h5"}}, workers=1, start=False)
    volume = f"mount -t tmpfs run /run; mkdir /run/h5feed; mount --bind {daemon.folder} /run/h5feed"
    launcher, arguments = entry_point()
    with (daemon.folder / "log").open("w") as log:
        command = [*container(volume), *launcher, *H5FEED, *arguments, daemon.config]
        daemon.process = subprocess.Popen(command, stderr=log)
    [first] = wait_for(lambda: "h5feed.connect(" in daemon.log and daemon.workers())

    _, *check = instruction(r"HEALTHCHECK .*\n +CMD")
    inside = ["nsenter", f"--target={first.pid}", "--user", "--net", "--preserve-credentials"]
    assert subprocess.run([*inside, sys.executable, *check]).returncode == 0

    without_data = f"{volume}; mount -o remount,bind,ro /run/h5feed; mount -t tmpfs none {data}"
    done = subprocess.run(
        [*container(without_data), sys.executable, "-c", TRAINER, DOCKER / "train.py"],
        env=os.environ | {"H5FEED_ADDRESS": "ipc:///run/h5feed/feed.sock"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert re.fullmatch(rf"Read 100 samples .*\n/memfd:.* {64 * 64 * 1024}\n", done.stdout), done
