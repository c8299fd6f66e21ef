"""`spread`: several daemons give one daemon's stream, whatever becomes of some of them."""

import itertools
import os
import pickle
import signal
import threading

import h5py
import pytest

import h5feed
from h5feed._net.spread import Patience
from tests.client.trainers import Child, run_script
from tests.daemons import free_port, wait_for
from tests.faults.streams import LENGTH, NAMES, Streams, digest, endless, loader_of

PACED = """
import os, time

def paced(sample, rng):
    time.sleep(float(os.environ["SECONDS_A_SAMPLE"]))
    while os.path.exists(os.environ["STUCK_WHILE"]):
        time.sleep(0.01)
    return sample | {"daemon": os.getppid()}
"""


@pytest.fixture(scope="module")
def pair(serve_module, datasets):
    return [serve_module(datasets, workers=1) for _ in range(2)]


@pytest.fixture
def paced(serve, folder, tmp_path):
    """Starts a daemon of a given speed, whose batches say that they are its."""
    (folder / "pacing.py").write_text(PACED)
    table = {"paced": {"files": folder / "plain.h5", "transform": "pacing:paced"}}

    def start(seconds, stuck_while=""):
        env = os.environ | {"SECONDS_A_SAMPLE": str(seconds), "STUCK_WHILE": str(stuck_while)}
        return serve(table, workers=1, env=env)

    return start


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("h5feed._net.connection.Patience", lambda: Patience(0.6, 0.6))


def served(daemon):
    return sum(one["samples"] for one in daemon.status()["datasets"])


@pytest.mark.slow
def test_the_stream_is_that_of_one_daemon_and_all_take_part(pair, undisturbed):
    before = list(map(served, pair))
    lists = [[pair[0].ipc, pair[1].tcp], [pair[0].tcp, pair[1].ipc], [one.ipc for one in pair]]
    streams = Streams(undisturbed, lists, spread=True)
    streams.take(LENGTH - 45)
    streams.finish()
    assert not any(loader.stats["reconnects"] for _, loader in streams.loaders)
    shares = [served(daemon) - earlier for daemon, earlier in zip(pair, before, strict=True)]
    assert min(shares) > sum(shares) / 20
    wait_for(lambda: not any(daemon.status()["trainers"] for daemon in pair))
    wait_for(lambda: "h5feed-dialler" not in [one.name for one in threading.enumerate()])


@pytest.mark.slow
def test_bundles_breaks_pickles_and_forks_change_nothing(pair, values, monkeypatch):
    monkeypatch.setattr("h5feed._loader.pace.Pace._suits", lambda *_: True)
    with h5feed.connect("plain", [pair[0].ipc, pair[1].tcp], spread=True) as dataset:
        loader = h5feed.Loader(dataset.view(window=2), 3, meta=True)

        def check(loader):
            next(iter(loader))
            batches = list(loader)
            assert [one for batch in batches for one in batch["_index"]] == list(range(599))
            assert all((batch["x"][:, 0] == values[batch["_index"]]).all() for batch in batches)

        check(loader)
        with Child(lambda: check(loader)):
            check(loader)
        check(pickle.loads(pickle.dumps(loader)))
        assert (dataset[7]["x"] == values[7]).all()
        loader.dataset.close()


@pytest.mark.slow
def test_daemons_of_unequal_speed_each_get_what_they_can_do(paced):
    quick, slow = paced(0.002), paced(0.008)
    with h5feed.connect("paced", [slow.ipc, quick.tcp], spread=True) as dataset:
        batches = list(itertools.islice(endless(h5feed.Loader(dataset, 4)), 300))[100:]
    share = sum(batch["daemon"][0] == slow.process.pid for batch in batches) / len(batches)
    assert 0.08 < share < 0.4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.usefixtures("impatient")
@pytest.mark.slow
def test_a_daemon_that_is_lost_costs_only_time(serve, pair, datasets, undisturbed, number):
    frail, absent = serve(datasets, workers=1), f"tcp://127.0.0.1:{free_port()}"
    lists = [[absent, frail.ipc, pair[0].tcp], [frail.tcp, pair[1].ipc]]
    streams = Streams(undisturbed, lists, spread=True, timeout=1000)
    streams.take(10)
    frail.process.send_signal(number)
    streams.finish()
    assert any(loader.stats["reconnects"] for _, loader in streams.loaders)


@pytest.mark.slow
@pytest.mark.usefixtures("impatient")
def test_one_that_comes_back_is_used_again_and_one_that_sticks_is_left(paced, tmp_path, caplog):
    steady, frail = paced(0.001), paced(0.001, tmp_path / "stuck")
    with h5feed.connect("paced", [steady.ipc, frail.tcp], spread=True) as dataset:
        stream, expected = endless(h5feed.Loader(dataset, 4, meta=True)), itertools.count()

        def next_is_from(daemon):
            batch = next(stream)
            assert batch["_index"][0] == 4 * next(expected) % 600
            return batch["daemon"][0] == daemon.process.pid

        wait_for(lambda: next_is_from(frail))
        frail.kill()
        frail.start()
        wait_for(lambda: next_is_from(frail))
        (tmp_path / "stuck").touch()
        wait_for(lambda: next_is_from(steady) and "no batch for" in caplog.text)
        assert all(next_is_from(steady) for _ in range(50))
    assert f"going on without {frail.tcp}" in caplog.text


@pytest.mark.slow
def test_other_data_or_other_code_is_refused_by_name(serve, pair, datasets, values, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["x"] = values + 1
    noisy = datasets["noisy"] | {"transform": "faulty:crash"}
    odd = serve({"plain": {"files": tmp_path / "other.h5"}, "noisy": noisy}, workers=1)
    for name in NAMES:
        kind = h5feed.ConfigError if name == "hostile" else h5feed.DataError
        with pytest.raises(kind, match=f"at {odd.tcp}"):
            h5feed.connect(name, [pair[0].ipc, odd.tcp], spread=True)

    odd.kill()
    with h5feed.connect("plain", [pair[0].ipc, odd.tcp], spread=True) as dataset:
        stream = endless(loader_of(dataset))
        odd.start()
        with pytest.warns(UserWarning, match=f"left out: plain at {odd.tcp} is not") as seen:
            while not seen:
                batch = next(stream)
                assert (batch["x"] == values[batch["_index"]]).all()
    assert served(odd) == 0


@pytest.mark.slow
def test_the_timeout_holds_once_all_are_gone_and_the_stream_goes_on(serve, datasets, undisturbed):
    daemon, absent = serve(datasets, workers=1), f"tcp://127.0.0.1:{free_port()}"
    with h5feed.connect("plain", [daemon.ipc, absent], spread=True, timeout=2) as dataset:
        batches, taken = iter(loader_of(dataset)), []
        daemon.kill()
        with pytest.raises(h5feed.ServerUnavailable, match=f"feed.sock .* or at {absent}"):
            taken += batches
        daemon.start()
        taken += batches
    assert list(map(digest, taken)) == undisturbed["plain"][:38]


@pytest.mark.slow
def test_a_script_ends_cleanly_while_a_frozen_daemon_is_being_dialled(serve, pair, datasets):
    frozen = serve(datasets, workers=1)
    frozen.process.send_signal(signal.SIGSTOP)
    code = """
    import logging
    logging.disable()
    loader = h5feed.Loader(h5feed.connect("plain", sys.argv[1:], spread=True, timeout=1000), 16)
    print(len(list(loader)))
    """
    assert run_script(code, pair[0].ipc, frozen.ipc, frozen.tcp) == "38\n"
