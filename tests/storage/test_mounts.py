"""Shared file systems need no setting, and long waits for them are explained."""

import shutil

import h5py
import numpy as np
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess
from tests.storage.mounts import Mount
from tests.storage.servers import HttpServer

X = counting(2000, 4096)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mounted")
    write(folder / "large.h5", x=X)
    lzf = {"data": X[:60], "compression": "lzf"}
    write(folder / "small.h5", plain=X[:60], gzip=gzip(X[:60], 4, 512), lzf=lzf)
    return folder


@pytest.mark.parametrize("oddity", ["direct_io", "drifting"])
def test_a_mount_that_refuses_mappings_or_renumbers_its_files_is_read(folder, oddity):
    with Mount(folder, **{oddity: True}) as mount, InProcess(mount.path / "small.h5") as dataset:
        for rows in np.random.default_rng(0).permutation(60).reshape(10, 6):
            mount.drift()
            for values in dataset.batch(rows, cached=slice(0)).values():
                assert np.array_equal(values, X[rows])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_a_file_that_is_larger_than_the_address_space_is_read(serve, tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("x", (1 << 19, 4096), "i4", fill_time="never")[-100:] = X[:100]
    prefix = ["prlimit", f"--as={4 << 30}"]
    daemon = serve({"a": {"files": tmp_path / "f.h5"}}, prefix=prefix, memory="64MiB", workers=1)
    with daemon.connect("a") as dataset:
        for _ in range(3):  # Only data that has proved warm is mapped.
            batch = epoch(dataset, 10, indices=range(len(dataset) - 100, len(dataset)))
            assert np.array_equal(batch["x"], X[:100])


@pytest.mark.slow
def test_one_worker_keeps_many_reads_in_flight_and_status_advises_blocks(serve, folder):
    with Mount(folder, latency=0.02, direct_io=True) as mount:
        daemon = serve({"a": {"files": mount.path / "large.h5"}}, workers=1)
        mount.reset()
        with daemon.connect("a") as dataset:
            loader = h5feed.Loader(dataset, 64, shuffle=True, meta=True)
            for _ in range(10):
                for batch in loader:
                    assert np.array_equal(batch["x"], X[batch["_index"]])
                if '"blocks"' in (advice := daemon_status(daemon.ipc)["limit"]["advice"]):
                    break
        daemon.kill()
        assert 'shuffle_plan = "blocks"' in advice
        assert mount.counts().most_in_flight >= 8


@pytest.mark.slow
def test_a_slow_listing_a_long_scan_and_a_long_first_window_show_progress(folder, caplog):
    with HttpServer(folder, bandwidth=5 << 20, process=True) as server:
        # The first request asks for the file's version, and the scan makes the third.
        server.inject("stall", seconds=5)
        server.inject("stall", every=2, seconds=7)
        with h5feed.open(server.url("large.h5"), workers=1, memory="256MiB") as dataset:
            assert "large: looking at the files" in caplog.text
            assert "large: finding fields: 0%" in caplog.text
            caplog.clear()
            next(iter(h5feed.Loader(dataset, 64, shuffle=True)))
            assert "reading a shuffle window" in caplog.text
