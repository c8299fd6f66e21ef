import contextlib
import os
import re
import signal
import subprocess

import h5py
import numpy as np
import psutil
import pytest

import h5feed
from h5feed_server.tools.bench import demo
from h5feed_server.tools.bench.timing import EpochRates, Rate
from tests.daemons import H5FEED, has_ended, run, wait_for


@pytest.mark.slow
def test_the_demo_times_three_readers_and_leaves_no_file(tmp_path):
    settings = {"TMPDIR": str(tmp_path), "H5FEED_CACHE_DIR": str(tmp_path), "WORLD_SIZE": "4"}
    done = run("demo", env=os.environ | settings)

    assert (done.returncode, done.stderr) == (0, "")
    seconds = dict(re.findall(r"^  (h5\w+(?:, [a-z ]+?)?) +([\d.]+) s", done.stdout, re.MULTILINE))
    assert list(seconds) == ["h5py, default settings", "h5py, all chunks cached", "h5feed"]
    assert float(seconds["h5feed"]) < float(seconds["h5py, default settings"])
    assert not os.listdir(tmp_path)


def test_its_chunks_are_those_that_h5py_chooses(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", (demo._SAMPLES, *demo._SHAPE), "f4", compression="gzip")
        assert array.chunks == demo._CHUNKS
        assert array.nbytes <= demo._WHOLE_CACHE


def test_an_epoch_that_was_cut_short_is_marked_as_an_estimate():
    row = demo._row("h5py", EpochRates(Rate(1024, 128.0), None))
    assert " ".join(row.split()) == "h5py 32 s (estimated from 25% of it)"


@pytest.mark.slow
def test_ctrl_c_leaves_no_file_and_no_process(tmp_path):
    command = subprocess.Popen(
        [*H5FEED, "demo"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )

    def started():
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(command.pid).children(recursive=True)
            return (
                sum("h5feed_server.tools.bench.timing" in one.cmdline() for one in family) == 2
                and family
            )

    family = wait_for(started, 100)
    os.killpg(command.pid, signal.SIGINT)

    assert command.communicate(timeout=30) == (None, b"")
    assert command.returncode == 130
    assert not os.listdir(tmp_path)
    wait_for(lambda: all(map(has_ended, family)))


def test_its_check_notices_one_wrong_value(tmp_path):
    labels = np.arange(2048)
    for name in ("served.h5", "other.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            file["x"] = labels
        labels[1000] = 0
    with h5feed.open(tmp_path / "served.h5") as dataset, pytest.raises(h5feed.DataError) as caught:
        demo._check(dataset, tmp_path / "other.h5")
    assert "differs from h5py" in str(caught.value)
