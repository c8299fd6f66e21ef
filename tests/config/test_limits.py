"""`memory` under real resource limits, and under Slurm's variables."""

import os
import re
import resource
import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.daemons import run

LIMITS = {
    "ulimit -v": {resource.RLIMIT_AS: 2_000_000 << 10},
    "ulimit -f": {resource.RLIMIT_FSIZE: 1 << 30},
}
TRAINER = """
import sys, h5feed

with h5feed.open(sys.argv[1], workers=1, memory=sys.argv[2] or None) as dataset:
    print(sum(int(batch["x"].sum()) for batch in h5feed.Loader(dataset, 50, shuffle=True)))
"""
SHAPE = 1000, 40_000
TOTAL = f"{SHAPE[0] * SHAPE[1]}\n"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("limits") / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=np.ones(SHAPE, "u1"), chunks=(10, SHAPE[1]), compression=1)
    return path


def under(limits):
    def apply():
        for kind, limit in limits.items():
            resource.setrlimit(kind, (limit, limit))

    return apply


def train(data, limits, memory="", **variables):
    return subprocess.run(
        [sys.executable, "-c", TRAINER, data, memory],
        preexec_fn=under(limits),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITS)
def test_the_default_fits_the_limit(data, name):
    done = train(data, LIMITS[name])
    assert (done.stdout, done.stderr) == (TOTAL, "")


@pytest.mark.slow
@pytest.mark.parametrize("name", LIMITS)
def test_too_much_memory_names_the_limit_and_both_remedies_work(data, name):
    message = train(data, LIMITS[name], "2GiB").stderr.splitlines()[-1]
    assert "ConfigError" in message and name in message and "installation" not in message
    advised = re.search(r'memory = "(\w+)" or less, or raise the limit to (\d+) MiB', message)
    assert train(data, LIMITS[name], advised[1]).stdout == TOTAL
    assert train(data, dict.fromkeys(LIMITS[name], int(advised[2]) << 20), "2GiB").stdout == TOTAL


def test_serve_names_the_line_and_the_limit(data, tmp_path):
    config = tmp_path / "feed.toml"
    config.write_text(f"[server]\nmemory = '2GiB'\n[datasets.a]\nfiles = '{data}'\n")
    done = run("serve", config, preexec_fn=under(LIMITS["ulimit -f"]))
    assert done.returncode == 1
    assert re.fullmatch(r"h5feed: .*line 2: server.memory: .*ulimit -f.*\n", done.stderr)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("mebibytes", [50, 300])
def test_a_limit_that_leaves_no_room_at_all_is_named(data, mebibytes):
    done = run("serve", data, preexec_fn=under({resource.RLIMIT_AS: mebibytes << 20}))
    assert done.returncode == 1
    assert re.fullmatch(r"h5feed: .*ulimit -v.*raise.*\n", done.stderr)


@pytest.mark.slow
def test_pack_fits_its_own_server_to_the_limit(data, tmp_path):
    limit = under({resource.RLIMIT_FSIZE: 100 << 20})
    done = run("pack", data, tmp_path / "out.h5", "--memory", "2GiB", preexec_fn=limit)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_memory_above_slurms_limit_works_with_a_warning(data):
    done = train(data, {}, "2GiB", SLURM_MEM_PER_NODE="500")
    assert done.stdout == TOTAL
    assert done.stderr.count("memory is 2 GiB, but Slurm's SLURM_MEM_PER_NODE is 500 MiB") == 1


@pytest.mark.slow
def test_a_daemon_takes_half_of_slurms_limit_by_default(serve, data, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    daemon = serve({"a": {"files": data}}, workers=1, start=False)
    del daemon.server["memory"]
    daemon.configure({"a": {"files": data}})
    assert "up to 250 MiB of memory" in daemon.start().log
    assert "SLURM" not in daemon.log
