"""Requests go out in bursts, and never beyond what a daemon accepts."""

import time

import h5py
import numpy as np

from h5feed import Loader, _prefetch
from h5feed._dialling import daemon_status
from tests.client.data import write_rows
from tests.daemons import wait_for


def served(daemon):
    return daemon_status(daemon.ipc)["datasets"][0]["batches"]


def test_a_batch_sampler_of_huge_batches_loses_none(serve, tmp_path):
    with h5py.File(tmp_path / "bytes.h5", "w") as file:
        file["x"] = np.arange(200, dtype="u1")
    daemon = serve({"bytes": {"files": tmp_path / "bytes.h5"}}, workers=1)
    sampler = (np.full(100_000, number) for number in range(200))
    with daemon.connect("bytes", "tcp") as dataset:
        batches = Loader(dataset, batch_sampler=sampler)
        assert [int(batch["x"][-1]) for batch in batches] == list(range(200))


def test_a_slow_trainer_asks_again_before_it_would_seem_idle(serve, tmp_path):
    daemon = serve({"rows": {"files": write_rows(tmp_path / "rows.h5")}}, workers=1)
    with daemon.connect("rows") as dataset:
        batches = iter(Loader(dataset, prefetch=32))
        next(batches)
        wait_for(lambda: served(daemon) >= 32)
        before = served(daemon)
        time.sleep(_prefetch._LONGEST_SILENCE)
        next(batches)
        wait_for(lambda: served(daemon) > before)


def test_slots_come_back_before_the_trainer_has_to_wait_for_them(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(_prefetch, "_LONGEST_SILENCE", np.inf)
    path = write_rows(tmp_path / "rows.h5", 640)
    daemon = serve({"rows": {"files": path}}, workers=1, memory="1100KiB")  # Four slots.
    with daemon.connect("rows") as dataset:
        batches = iter(Loader(dataset, 16, prefetch=32))
        for taken in range(1, 12):
            next(batches)
            wait_for(lambda taken=taken: served(daemon) > taken)
