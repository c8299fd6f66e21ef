"""A daemon outlives a shortage of descriptors."""

import contextlib
import socket

import psutil
import pytest

import h5feed
from tests.client.data import ROWS, labels, write_rows
from tests.daemons import wait_for

LIMIT = 128


@pytest.mark.slow
@pytest.mark.parametrize("spare", [0, 1])
def test_it_goes_on_and_replaces_its_worker_once_descriptors_are_free(serve, tmp_path, spare):
    datasets = {"rows": {"files": write_rows(tmp_path / "rows.h5")}}
    daemon = serve(datasets, prefix=["prlimit", f"--nofile={LIMIT}"])
    process, port = psutil.Process(daemon.process.pid), int(daemon.tcp.rpartition(":")[2])
    with daemon.connect("rows") as dataset:
        loader = h5feed.Loader(dataset, 10)
        with contextlib.ExitStack() as idle:
            while (before := process.num_fds()) < LIMIT - spare:
                idle.enter_context(socket.create_connection(("127.0.0.1", port)))
                wait_for(lambda before=before: process.num_fds() > before)
            with pytest.raises(h5feed.Error, match="Too many open files; raise its limits"):
                next(iter(loader))
            daemon.workers()[0].kill()
            wait_for(lambda: "cannot be replaced at present" in daemon.log)
        wait_for(lambda: len(daemon.workers()) == 2)
        assert [y for batch in loader for y in labels(batch)] == list(range(ROWS))
