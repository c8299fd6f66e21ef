"""Trainers share a daemon and a tight budget. None skips a sample, and none waits for another."""

import itertools
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import h5feed
from h5feed import Loader
from h5feed._net.connection import daemon_status
from tests.client.data import HOSTILE, ROWS, labels, order, write_hostile, write_rows
from tests.client.trainers import Script, in_step, world
from tests.daemons import wait_for

SLOW = """
import time

def slow(sample, rng):
    time.sleep(0.005)
    return sample
"""

TRAINER = """
    dataset = h5feed.connect(sys.argv[1], sys.argv[2], timeout=2)
    batches = iter(loader := h5feed.Loader(dataset, 8, shuffle=True, prefetch=16))
    kept = [next(batches) for _ in range(6)]
    print("ready", flush=True)
    if sys.argv[3] == "wait":
        input()
    print(len(set(sum(map(labels, [*kept, *batches]), []))), loader.stats["reconnects"])
"""


@pytest.fixture(scope="module")
def tight(serve_module):
    """Has room for one shuffle window of "hostile", but not for two."""
    daemon = serve_module({}, start=False, memory="4MiB")
    (daemon.folder / "slow.py").write_text(SLOW)
    rows, hostile = write_rows(daemon.folder / "rows.h5"), daemon.folder / "hostile.h5"
    narrow = write_rows(daemon.folder / "narrow.h5", 400, 4)
    daemon.configure(
        {
            "rows": {"files": rows},
            "hostile": {"files": write_hostile(hostile, 4096), "shuffle_buffer": "2560KiB"},
            "wide": {"files": hostile, "shuffle_buffer": "5MiB"},
            "slow": {"files": narrow, "transform": "slow:slow"},
        }
    )
    return daemon.start()


def is_an_epoch(batches, length):
    return sorted(order(batches)) == list(range(length))


def together(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


@pytest.mark.slow
def test_jobs_join_and_leave_at_any_seed_and_speed(connect):
    hostile = connect("hostile")

    def job(seed, pause=0.0):
        seen = []
        time.sleep(20 * pause)
        with Loader(hostile, 16 + 8 * seed, shuffle=True, seed=seed) as loader:
            for batch in itertools.islice(loader, 5 if seed % 3 == 2 else None):
                seen += labels(batch)
                time.sleep(pause)
        return seen

    alone = [job(seed) for seed in range(6)]
    assert sorted(alone[0]) == list(range(HOSTILE))
    assert together(lambda seed: job(seed, seed % 4 / 400), 6) == alone


@pytest.mark.slow
def test_a_trainer_that_is_suspended_past_its_timeout_goes_on(tight):
    with (
        Script(TRAINER, "slow", tight.ipc, "go") as local,
        Script(TRAINER, "slow", tight.tcp, "go") as remote,
    ):
        for trainer in (local, remote):
            assert trainer.line() == "ready"
            trainer.send_signal(signal.SIGSTOP)
        time.sleep(2.5)
        for trainer in (local, remote):
            trainer.send_signal(signal.SIGCONT)
        assert local.output() == remote.output() == "400 0\n"


@pytest.mark.slow
def test_a_killed_trainers_memory_comes_back(tight, transport):
    def slots():
        return daemon_status(tight.ipc)["memory"]["slots"]

    with Script(TRAINER, "rows", tight.address(transport), "wait") as trainer:
        assert trainer.line() == "ready"
        assert slots() > 0
    wait_for(lambda: not slots() and not daemon_status(tight.ipc)["trainers"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*takes turns")
@pytest.mark.parametrize(("name", "length"), [("rows", ROWS), ("hostile", HOSTILE)])
def test_a_frozen_trainer_stalls_nobody(tight, name, length):
    with Script(TRAINER, name, tight.ipc, "wait") as frozen, tight.connect(name) as dataset:
        assert frozen.line() == "ready"
        frozen.send_signal(signal.SIGSTOP)
        size = 100 if name == "rows" else 32  # Either way, it needs what the other sits on.
        with Loader(dataset, size, shuffle=True, seed=1) as loader:
            assert is_an_epoch(loader, length)
        frozen.send_signal(signal.SIGCONT)
        output, _ = frozen.communicate("\n", timeout=100)
    assert output == f"{length} 0\n"


def test_a_trainer_that_keeps_more_than_the_budget_stalls_nobody(tight):
    with tight.connect("rows") as rows:
        hoarder = Loader(rows, 25)
        kept = [batch for _ in range(4) for batch in hoarder]
        assert is_an_epoch(Loader(rows, 100, shuffle=True), ROWS)
        assert order([*kept, *hoarder]) == 5 * list(range(ROWS))


def test_small_batches_do_not_queue_behind_huge_ones(tight):
    with tight.connect("slow") as slow:
        huge = Loader(slow, 40, prefetch=200)
        next(iter(huge))
        assert order(Loader(slow, 1, indices=range(40))) == list(range(40))
        trainers = daemon_status(tight.ipc)["trainers"]
    [served] = [one["samples"] // 40 for one in trainers if one["batch_size"] == 40]
    assert served < 40, "the jobs were served by arrival or batch by batch, and not by time"


def test_loaders_whose_windows_do_not_fit_together_take_turns(tight):
    both = threading.Barrier(2)

    def job(seed):
        with Loader(hostile, 8, shuffle=True, seed=seed) as loader:
            both.wait()
            return is_an_epoch(loader, HOSTILE)

    with tight.connect("hostile") as hostile, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert together(job, 2) == [True, True]
    assert 1 <= len(caught) <= 2, "each loader is told at most once"
    assert all("takes turns" in str(one.message) for one in caught)
    assert all("set memory" in str(one.message) for one in caught)


@pytest.mark.filterwarnings("ignore:.*takes turns")
def test_ranks_in_lockstep_share_their_turns(tight):
    with tight.connect("hostile") as hostile, world(hostile, 3, 4, shuffle=True) as loaders:
        assert is_an_epoch(in_step(loaders), HOSTILE)


@pytest.mark.filterwarnings("ignore:.*takes turns")
def test_one_trainer_alternates_between_loaders_that_take_turns(tight):
    with tight.connect("hostile") as hostile:
        loaders = [Loader(hostile, 8, shuffle=True, seed=seed) for seed in range(2)]
        seen = order(in_step(loaders, 8))
    assert len(seen) == 2 * 8 * 8


@pytest.mark.slow
def test_many_trainers_finish_where_not_even_a_batch_each_fits(tight):
    def job(seed):
        with tight.connect("rows", ["ipc", "tcp"][seed % 4 == 0]) as rows:
            loader = Loader(rows, 10, shuffle=True, seed=seed)
            everyone.wait()
            return is_an_epoch(loader, ROWS)

    everyone = threading.Barrier(32)
    assert all(together(job, 32))
    memory = daemon_status(tight.ipc)["memory"]
    assert memory["used"] <= memory["budget"]


@pytest.mark.parametrize(
    ("size", "shuffle", "message"), [(500, False, "a batch of 500"), (8, True, "shuffle window")]
)
def test_what_can_never_fit_is_refused_at_the_start(tight, size, shuffle, message):
    refusal = pytest.raises(h5feed.ConfigError, match=f"{message}.*4 MiB.*set memory")
    with tight.connect("wide") as wide, refusal:
        Loader(wide, size, shuffle=shuffle)
