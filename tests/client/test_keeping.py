"""A batch stays right for as long as anything refers to it."""

import itertools
import os
import subprocess
import weakref

import numpy as np
import psutil
import pytest

from h5feed import Loader
from h5feed._net.slots import mapping_of
from tests.client.data import ROWS, labels, order, values
from tests.client.trainers import Child, run_script
from tests.daemons import wait_for


def churn(loader):
    """Has the daemon rewrite every slot that it may."""
    for _ in range(2):
        assert sorted(order(loader)) == list(range(ROWS))


def slots_of(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return {line.split()[4] for line in maps if "h5feed-slot" in line}


def test_batches_that_are_dropped_arrive_without_a_copy(rows):
    loader = Loader(rows, 4)
    assert all(mapping_of(batch["x"]) for _ in range(3) for batch in loader)


def test_whole_epochs_can_be_kept(connect, transport):
    loader = Loader(connect("rows", transport), 4)
    assert order([*loader, *loader, *loader]) == 3 * list(range(ROWS))


def test_any_kind_of_view_keeps_its_batch(connect, transport):
    loader = Loader(connect("rows", transport), 4, shuffle=True)
    views = [
        lambda x: x[1:, ::2][0],
        lambda x: x.T.view("u4"),
        memoryview,
        np.from_dlpack,
        lambda x: np.lib.stride_tricks.as_strided(x, (2,), (4,)),
    ]
    kept = [
        (view(batch["x"]), view(values(batch["y"], 4096)))
        for view, batch in zip(views, loader, strict=False)
    ]
    churn(loader)
    assert all(np.array_equal(*pair) for pair in kept)


def test_kept_labels_do_not_keep_the_images(rows):
    kept = [(batch["y"], bool(mapping_of(batch["x"]))) for batch in Loader(rows, 4)]
    assert np.concatenate([y for y, _ in kept]).tolist() == list(range(ROWS))
    assert all(shared for _, shared in kept)


def test_batches_outlive_their_loader_and_dataset(daemon, rows):
    before = slots_of(os.getpid())
    with daemon.connect("rows") as dataset:
        kept = [dataset[:4], *itertools.islice(Loader(dataset, 4), 1, 5)]
    own = slots_of(os.getpid()) - before
    assert own
    for process in (psutil.Process(daemon.process.pid), *daemon.workers()):
        wait_for(lambda: not own & slots_of(process.pid))  # noqa: B023
    churn(Loader(rows, 4, shuffle=True))
    assert order(kept) == list(range(20))
    del kept
    assert not own & slots_of(os.getpid())


def test_a_childs_batches_stay_right_while_its_parent_goes_on(rows, tmp_path):
    loader = Loader(rows, 4, shuffle=True)
    kept = list(itertools.islice(loader, 3))
    expected = order(kept)

    def child():
        wait_for((tmp_path / "churned").exists)
        assert order(kept) == expected

    with Child(child):
        kept.clear()
        churn(loader)
        (tmp_path / "churned").touch()


def test_writes_after_a_fork_stay_in_the_process_that_made_them(connect, transport, tmp_path):
    loader = Loader(connect("rows", transport), 4)
    x, expected = next(iter(loader))["x"], values(range(4), 4096)
    x[0] = expected[0] = -1

    def child():
        x[1] = expected[1] = -2
        wait_for((tmp_path / "written").exists)
        assert np.array_equal(x, expected)

    with Child(child):
        x[2] = expected[2] = -3
        (tmp_path / "written").touch()
    assert np.array_equal(x, expected)
    with Child(lambda: x.fill(-4)):  # A second fork keeps what was written since the first.
        churn(loader)
    assert np.array_equal(x, expected)


def test_a_slot_that_was_written_to_after_a_fork_shows_in_no_later_batch(rows):
    loader = Loader(rows, 4, prefetch=1)
    batch = next(iter(loader))
    with Child(int):
        batch["x"][...] = -1
    del batch
    churn(loader)


def test_a_batch_that_outlived_its_dataset_is_a_childs_own_too(daemon):
    with daemon.connect("rows") as dataset:
        batch = dataset[:4]
    assert mapping_of(batch["x"])
    with Child(lambda: batch["x"].fill(-1)):
        pass
    assert labels(batch) == [0, 1, 2, 3]


def test_a_fork_copies_no_batch_and_first_drops_its_pin(rows):
    def mapped():
        start = f"{np.frombuffer(mapping, np.uint8).ctypes.data:x}-"
        with open("/proc/self/smaps") as file:
            entry = file.read().partition(f"\n{start}")[2]
        return entry.split()[1], int(entry.partition("Anonymous:")[2].split()[0])

    batch, when_unpinned = rows[:16], []
    mapping = mapping_of(batch["x"])
    mapping.pin = set()
    weakref.finalize(mapping.pin, lambda: when_unpinned.append(mapped()))
    with Child(int):
        assert labels(batch) == list(range(16))
    assert when_unpinned == [("rw-s", 0)]
    assert mapped() == ("rw-p", 0)


def test_a_child_releases_nothing_and_reads_for_itself(connect, transport):
    rows = connect("rows", transport)
    batches = iter(loader := Loader(rows, 4))
    kept = [next(batches) for _ in range(3)]

    def child():
        kept.clear()
        assert order(batches) == list(range(12, ROWS))
        rows.close()

    with Child(child):
        pass
    assert order(batches) == list(range(12, ROWS))
    churn(loader)
    assert order(kept) == list(range(12))
    assert loader.stats["reconnects"] == 0


def test_a_child_that_runs_its_exit_handlers_harms_nobody(daemon):
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        loader = h5feed.Loader(h5feed.connect("rows", sys.argv[1]), 4)
        first = next(batches := iter(loader))
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        print(sum(map(labels, [first, *batches]), []), loader.stats["reconnects"])
    """
    assert run_script(code, daemon.ipc) == f"{list(range(ROWS))} 0\n"


def test_many_forks_use_up_no_slots(rows):
    for batch in itertools.islice(Loader(rows, 4, prefetch=1), 15):
        with Child(int):
            assert mapping_of(batch["x"])
        labels(batch)


def test_a_program_that_the_trainer_runs_inherits_no_slot(rows):
    def inherited():
        command = ["ls", "-l", "/proc/self/fd"]
        return subprocess.check_output(command, close_fds=False, text=True).count("h5feed-slot")

    before, kept = inherited(), rows[:4]
    assert mapping_of(kept["x"]) and inherited() == before


@pytest.mark.slow
def test_batches_of_many_loaders_are_kept_with_few_descriptors(daemon):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        rows = h5feed.connect("rows", sys.argv[1])
        kept = [batch for _ in range(25) for batch in h5feed.Loader(rows, 4, indices=range(40))]
        with open(os.devnull):
            print(sum(map(labels, kept), []) == 25 * list(range(40)))
    """
    assert run_script(code, daemon.ipc) == "True\n"
