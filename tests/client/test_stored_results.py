"""`h5feed.Results`: rows from any rank and any run end up in one right file."""

import contextlib
import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from h5feed._writer import journal, roster
from tests.client.data import ROWS, values, write_rows
from tests.client.trainers import Child, Script
from tests.daemons import wait_for


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture
def labels(rows):
    with rows.view(fields=["y"]) as view:
        yield view


def stored(path):
    with h5py.File(path) as file:
        return {name: file[name][...] for name in file}


def predict(results, dataset, steps=None, **options):
    """Each sample's score tells its label."""
    with h5feed.Loader(dataset, 8, indices=results.missing, meta=True, **options) as loader:
        for batch, _ in zip(loader, range(steps or ROWS), strict=False):
            results.write(batch, score=values(batch["y"], 3))


def assert_whole(path, dataset):
    assert os.listdir(path.parent) == [path.name]
    np.testing.assert_array_equal(stored(path)["score"], values(dataset[:]["y"], 3), strict=True)


@pytest.mark.parametrize(
    "choose",
    [
        lambda ds: ds,
        lambda ds: ds.split([0.7, 0.3])[1],
        lambda ds: ds.subset(range(20, 90)).subset(np.r_[3:30, 40:60]),
        lambda ds: ds.subset([7, 99, 7, 0, 50, 7, *range(40, 10, -1)]),
        lambda ds: ds.view(where={"y": {"min": 33}}).subset(slice(None, None, -2)),
        lambda ds: h5feed.zip(
            [ds.subset([5, 3, 5, 4]), h5feed.zip({"b": ds.subset([1, 2, 1, 1])})]
        ),
    ],
)
def test_row_i_belongs_to_sample_i_over_several_runs(labels, path, choose, monkeypatch):
    monkeypatch.setattr(journal, "_RUN_SIZE", 500)
    monkeypatch.setattr(journal, "_BLOCK_SIZE", 90)
    dataset = choose(labels)
    with h5feed.Results(path, dataset) as results:
        assert results.missing.tolist() == list(range(len(dataset)))
        results.write([1], score=values(dataset[[1]]["y"], 3))
        assert 1 not in results.missing
    assert not path.exists()
    with h5feed.Results(path, dataset) as results:
        assert len(results.missing) == len(dataset) - 1
        predict(results, dataset, shuffle=True)
    assert_whole(path, dataset)


@pytest.mark.slow
def test_the_finished_file_zips_to_its_dataset_and_a_rerun_leaves_it(labels, path, caplog):
    for _ in range(2):
        with h5feed.Results(os.fsencode(path), labels) as results:
            predict(results, labels)
            results.write([0], score=values([77], 3))
        assert_whole(path, labels)
    assert caplog.text.count("complete already") == 1
    with pytest.raises(FileExistsError, match="delete it"), h5feed.Results(path, labels) as results:
        results.write({"_index": [0]}, score=values([77], 3))
    with h5feed.open(path, workers=1) as scores:
        both = h5feed.zip([labels, scores])[:]
    assert both.keys() == {"y", "score"} and (both["score"] == values(both["y"], 3)).all()


def test_repeats_and_padding_are_skipped(labels, path):
    with h5feed.Results(path, labels.subset([4, 5, 6])) as results:
        results.write({"_index": [4, 5, 4], "_valid": [True, False, True]}, n=[1, -1, -1])
        assert results.missing.tolist() == [1, 2]
        results.write({"_index": [6, 5, 4]}, n=[3, 2, -1])
    assert stored(path)["n"].tolist() == [1, 2, 3]


def test_every_kind_of_value_comes_back(labels, path, monkeypatch):
    monkeypatch.setattr(journal, "_BLOCK_SIZE", 40)
    arrays = {
        "batch": np.arange(ROWS) % 3 == 0,
        "deep/wide": np.arange(ROWS * 6).reshape(ROWS, 3, 2).astype(">f2").transpose(0, 2, 1),
        "fixed": np.arange(ROWS).astype("S2"),
        "text": np.array([["é" * (n % 7), str(n)] for n in range(ROWS)]),
        "blob": np.array([bytes(n % 5) + b"\xff" * (n % 2) for n in range(ROWS)], object),
    }
    for chosen in np.random.default_rng(0).permutation(ROWS).reshape(2, 5, -1):
        with h5feed.Results(path, labels) as results:
            for at in chosen:
                results.write(at, **(batch := {name: arrays[name][at] for name in arrays}))
                batch["deep/wide"][:] = 0  # The caller may reuse its memory.
    with h5py.File(path) as file:
        for name in ("batch", "deep/wide", "fixed"):
            np.testing.assert_array_equal(file[name][:], arrays[name], strict=True)
        assert file["text"].asstr()[:].tolist() == arrays["text"].tolist()
        assert list(map(bytes, file["blob"])) == arrays["blob"].tolist()


@pytest.mark.parametrize(
    ("batch", "arrays", "error", "message"),
    [
        ({"y": [1]}, {"n": [1]}, ValueError, "meta=True"),
        ({"_index": [60]}, {"n": [1]}, ValueError, "_index 60.*the same dataset"),
        ({"_index": [1], "_dataset": [0]}, {"n": [1]}, ValueError, "of a mix"),
        ([50], {"n": [1]}, IndexError, "outside"),
        ([1, 2], {"n": [1]}, ValueError, "one row for each"),
        ([1], {"n": 1}, ValueError, "a single value"),
        ([1], {}, ValueError, "name what to write"),
        ([1], {"m": [1]}, ValueError, "the first had.*delete .*partial"),
        ([1], {"n": [[1, 2]]}, ValueError, "shape"),
        ([1], {"n": [0.5]}, ValueError, "do not fit int64"),
        ([1], {"n": np.zeros(1, "i4,i4")}, ValueError, "its members"),
    ],
)
def test_a_refused_batch_changes_nothing(labels, path, batch, arrays, error, message):
    half = labels.subset(range(50))
    with h5feed.Results(path, half) as results:
        results.write([0], n=[0])
    with h5feed.Results(path, half) as results:
        with pytest.raises(error, match=message):
            results.write(batch, **arrays)
        results.write(results.missing, n=np.arange(1, 50))
    assert stored(path)["n"].tolist() == list(range(50))
    with pytest.raises(ValueError, match="closed"):
        results.write([0], n=[0])


def test_a_zip_whose_meta_is_ambiguous_is_refused(labels, path):
    pairs = h5feed.zip({"a": labels.subset([1, 1]), "b": labels.subset([2, 3])})
    with h5feed.Results(path, pairs) as results, pytest.raises(ValueError, match="partners"):
        results.write({"_index": [1, 1]}, n=[2, 3])


def test_results_of_another_dataset_are_refused_and_kept(connect, rows, path):
    def half(dataset, seed=0):
        return dataset.split([0.5, 0.5], seed=seed)[0]

    narrow = rows.view(fields={"x": {"select": "0:2"}, "y": {}})
    own = half(narrow)
    others = {
        "another subset": [half(narrow, 1), own.subset(slice(None, None, -1)), narrow],
        "another view": [
            half(rows),
            half(rows.view(fields={"x": {"select": "2:4"}, "y": {}})),
            h5feed.zip({"a": own, "b": own}),
            half(connect("noisy")),
        ],
        "other data": [narrow.view(where={"y": {"min": 50}})],
    }
    for steps, error in ((1, h5feed.StateError), (None, FileExistsError)):
        with h5feed.Results(path, half(narrow)) as results:
            predict(results, own, steps)
        for reason, datasets in others.items():
            for other in datasets:
                with pytest.raises(error, match=reason):
                    h5feed.Results(path, other)
    assert_whole(path, own)


@pytest.mark.slow
def test_a_dataset_is_known_by_its_keys_and_code_and_not_by_its_place(tmp_path, path):
    def scaled(factor):
        return lambda sample, rng, shift: {"y": sample["y"] * factor + shift}

    def opened(name="a.h5", transform=scaled(2), shift=0, **keys):  # noqa: B008
        keys = (
            {"fields": {"y": "y"}}
            | keys
            | {"transform": transform, "transform_args": {"shift": shift}}
        )
        return h5feed.open(tmp_path / name, workers=1, **keys)

    shutil.copy(write_rows(tmp_path / "a.h5", 10, 4), tmp_path / "moved.h5")
    write_rows(tmp_path / "b.h5", 10, 4, first=1)
    with opened() as dataset, h5feed.Results(path, dataset) as results:
        results.write([3], n=[3])
        results.close()
        for keys in (
            {"name": "b.h5"},
            {"shift": 1},
            {"transform": scaled(3)},
            {"fields": {"y": "x"}},
            {"fields": {"y": {"path": "y", "files": tmp_path / "b.h5"}}},
            {"normalize": {"y": {"mean": 1, "std": 2}}},
        ):
            with opened(**keys) as other, pytest.raises(h5feed.StateError):
                h5feed.Results(path, other)
        with opened("moved.h5", shuffle_buffer="1MiB") as same, h5feed.Results(path, same) as later:
            assert len(later.missing) == 9


def test_nothing_is_overwritten(labels, path):
    with pytest.raises(FileExistsError), h5feed.Results(path, labels) as results:
        predict(results, labels)
        path.write_text("precious")
    with pytest.raises(FileExistsError, match="never overwritten"):
        h5feed.Results(path, labels)
    assert path.read_text() == "precious"
    path.unlink()
    with h5feed.Results(path, labels) as results:
        assert not len(results.missing)
    assert_whole(path, labels)
    (notes := path.with_name("other.h5.partial") / "notes").parent.mkdir()
    notes.touch()
    with pytest.raises(h5feed.StateError, match="an unknown dataset"):
        h5feed.Results(path.with_name("other.h5"), labels)
    assert os.listdir(notes.parent) == ["notes"]


def test_a_file_system_without_links_will_do(labels, path, monkeypatch):
    def link(source, name, **options):
        if not options:
            raise OSError(errno.EPERM, "Operation not permitted")
        real(source, name, **options)

    real = os.link
    monkeypatch.setattr(os, "link", link)
    for steps in (3, None):
        with h5feed.Results(path, labels) as results:
            predict(results, labels, steps)
    assert_whole(path, labels)


def test_rows_survive_an_exception_a_fork_and_a_missing_close(labels, path, caplog):
    def in_the_child():
        with pytest.raises(ValueError, match="another process"):
            results.write([5], score=values([0], 3))
        results.close()

    with pytest.raises(KeyError), h5feed.Results(path, labels) as results:
        predict(results, labels, 1)
        with Child(in_the_child):
            pass
        raise KeyError
    predict(h5feed.Results(path, labels), labels, 2)
    assert "never closed" in caplog.text
    with h5feed.Results(path, labels) as results:
        assert results.missing.tolist() == list(range(24, ROWS))
    assert "lacks 76 rows, from sample 24 on" in caplog.text


@pytest.mark.slow
def test_a_journal_that_is_cut_or_damaged_gives_no_wrong_row(labels, path, monkeypatch):
    monkeypatch.setattr(journal, "_RUN_SIZE", 1)
    few, folder = labels.subset(range(6)), path.with_name("out.h5.partial")
    with pytest.raises(KeyError), h5feed.Results(path, few) as results:
        for at in ([4, 1], [0, 5], [3, 2]):
            results.write(at, score=values(at, 3))
        raise KeyError
    whole, outcomes = (folder / "0.rows").read_bytes(), set()
    kept = shutil.copytree(folder, f"{path.parent}-kept")
    for at in range(0, len(whole), 5):
        flipped = whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]
        for content in (whole[:at], whole[:at].ljust(len(whole), b"\0"), flipped):
            shutil.rmtree(folder, ignore_errors=True)
            (shutil.copytree(kept, folder) / "0.rows").write_bytes(content)
            try:
                with h5feed.Results(path, few) as results:
                    outcomes.add(len(missing := results.missing))
                    results.write(missing, score=values(missing, 3))
            except h5feed.DataError as error:
                outcomes.add(str(error).partition("partial/")[2][:6])
            else:
                assert_whole(path, few)
                path.unlink()
    assert outcomes >= {2, 4, 6, "0.rows"}


def test_ranks_agree_whenever_they_come(labels, path, caplog):
    def run(world_size, steps=None):
        """Rank after rank from the last, of which every other stays open while the next comes."""
        seen = []
        with contextlib.ExitStack() as stack:
            for rank in reversed(range(world_size)):
                ranks = {"rank": rank, "world_size": world_size}
                results = stack.enter_context(h5feed.Results(path, labels, **ranks))
                predict(results, labels, steps, **ranks)
                seen.append(results.missing.tolist())
                if not rank % 2:
                    results.close()
        assert seen == seen[:1] * world_size
        return seen[0]

    assert run(3, steps=1) == list(range(ROWS))
    assert caplog.text.count("lacks 76 rows") == 1
    assert run(3, steps=1) == list(range(24, ROWS))
    assert run(2, steps=2) == list(range(48, ROWS))
    assert run(3) == list(range(80, ROWS))
    assert_whole(path, labels)


def test_a_finisher_of_an_earlier_run_is_not_waited_for(labels, path, monkeypatch):
    with pytest.raises(KeyError), h5feed.Results(path, labels) as results:
        predict(results, labels)
        assert results._roster.claim_finishing()
        raise KeyError
    with h5feed.Results(path, labels):
        monkeypatch.setattr(roster.Roster, "_is_alive", lambda *_: True)
    assert_whole(path, labels)


def test_no_rank_fills_in_what_others_are_computing(labels, path):
    with h5feed.Results(path, labels, rank=0, world_size=2) as results:
        results.write([0], n=[0])
        with pytest.raises(ValueError, match="what the others write"):
            results.write(results.missing, n=np.full(ROWS, -1))
    with h5feed.Results(path, labels, world_size=1) as results:
        results.write(results.missing, n=np.full(ROWS - 1, -1))
    assert stored(path)["n"][:2].tolist() == [0, -1]


RANK = """
    from h5feed._writer import journal, roster
    address, path, pause, elsewhere = sys.argv[1:]
    journal._SAVES_EVERY, journal._RUN_SIZE, journal._BLOCK_SIZE = 0.02, 200_000, 100_000
    if elsewhere == "True":
        roster._host, roster._SILENCE, roster._HEARTBEAT = lambda: str(os.getpid()), 1.5, 0.05
    Results, rank = h5feed.Results, int(os.environ["RANK"])
    with h5feed.connect("hostile", address) as dataset:
        print("ready", flush=True)
        input()
        with Results(path, dataset) as results:
            print(results.missing.tolist(), flush=True)
            options = {"indices": results.missing, "meta": True, "shuffle": True, "rank": rank}
            for batch in h5feed.Loader(dataset, 7, **options):
                results.write(batch, x=batch["x"], name=list(map(str, batch["y"])))
                time.sleep(float(pause))
"""


@contextlib.contextmanager
def ranks(daemon, path, count, pause, elsewhere):
    """Processes that begin once they are sent a line. `elsewhere` makes each another host."""
    with contextlib.ExitStack() as stack:
        variables = [{"RANK": str(rank), "WORLD_SIZE": str(count)} for rank in range(count)]
        arguments = daemon.ipc, str(path), str(pause), str(elsewhere)
        scripts = [stack.enter_context(Script(RANK, *arguments, env=env)) for env in variables]
        assert [script.line() for script in scripts] == ["ready"] * count
        yield scripts


def begin(script):
    print(file=script.stdin, flush=True)


def saved_rows(path):
    journals = Path(f"{path}.partial").glob("*.rows")
    return {row for name in journals for run in journal.saved_runs(name) for row in run.rows}


def assert_all_of_hostile(path):
    file = stored(path)
    assert np.array_equal(file["x"], values(range(960), 1024))
    assert list(map(int, file["name"])) == list(range(960))


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_late_rank_joins_a_living_run_and_not_a_killed_one(daemon, path, elsewhere):
    with ranks(daemon, path, 3, 100, elsewhere) as (first, second, _):
        begin(first)
        wait_for(lambda: len(saved_rows(path)) == 7)  # Though it writes nothing more.
        begin(second)
        assert json.loads(first.line()) == json.loads(second.line()) == list(range(960))
        wait_for(lambda: len(saved_rows(path)) == 14)
    lacking = sorted(set(range(960)) - saved_rows(path))
    with ranks(daemon, path, 3, 0, elsewhere) as scripts:
        for script in reversed(scripts):  # The rank that the killed run lacked comes first.
            begin(script)
            assert json.loads(script.line()) == lacking
        assert [script.output() for script in scripts] == [""] * 3
    assert_all_of_hostile(path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_ranks_that_are_killed_at_any_moment_leave_no_wrong_row(daemon, path, seed):
    def has_moved_on(lacked):
        with contextlib.suppress(FileNotFoundError):
            return path.exists() or not lacked or 960 - len(saved_rows(path)) < lacked

    rng, elsewhere, kills = random.Random(seed), bool(seed % 2), 0
    while not path.exists():
        lacking = sorted(set(range(960)) - saved_rows(path))
        with ranks(daemon, path, count := rng.randint(1, 3), 0.005, elsewhere) as scripts:
            for script in rng.sample(scripts, count):
                time.sleep(rng.uniform(0, 0.03))
                begin(script)
            if rng.random() < 0.8:  # Otherwise the kill comes while they are joining.
                seen = [json.loads(script.line()) for script in scripts]
                assert all(one == lacking or (not one and path.exists()) for one in seen)
                wait_for(lambda: has_moved_on(len(lacking)))  # noqa: B023
            time.sleep(rng.uniform(0, 0.05 + 0.03 * kills))
            for script in scripts:
                script.send_signal(signal.SIGKILL)
                kills += script.wait() == -signal.SIGKILL
                assert "Error" not in script.stderr.read()
    assert kills > 1
    assert_all_of_hostile(path)
    with ranks(daemon, path, 1, 0, elsewhere) as (script,):
        begin(script)
        assert (script.line(), script.wait()) == ("[]", 0)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.slow
def test_a_kill_before_any_step_of_closing_loses_nothing(daemon, labels, path):
    code = """
        import itertools, signal
        Results, address, path = h5feed.Results, *sys.argv[1:]
        dataset = h5feed.connect("rows", address).view(fields=["y"])
        for last in itertools.count():
            if not (child := os.fork()):
                results, calls = Results(f"{path}/{last}/out.h5", dataset), itertools.count()
                results.write(range(100), score=np.arange(300, dtype="i4").reshape(100, 3))
                def kill(event, _):
                    changes = "open", "os.link", "os.rename", "os.remove", "os.rmdir"
                    if event in changes and next(calls) == last:
                        os.kill(os.getpid(), signal.SIGKILL)
                sys.addaudithook(kill)
                results.close()
                os._exit(0)
            if not os.waitpid(child, 0)[1]:
                print(last)
                break
        dataset.close()
    """
    folders = [path.parent / str(number) for number in range(99)]
    for folder in folders:
        folder.mkdir()
    with Script(code, daemon.ipc, str(path.parent)) as script:
        steps = int(script.line())
    assert 15 < steps < len(folders)
    for folder in folders[:steps]:
        with h5feed.Results(folder / path.name, labels) as results:
            assert not len(results.missing)
        assert_whole(folder / path.name, labels)


@pytest.fixture
def resize(tmp_path):
    """Puts a small disk at `tmp_path`, and gives a function that sets its size."""
    if subprocess.run(["mount", "-t", "tmpfs", "small", tmp_path], check=False).returncode:
        pytest.skip("only root can mount a tmpfs")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", tmp_path], check=True)
    subprocess.run(["umount", "-l", tmp_path], check=True)


@pytest.mark.parametrize("can_reserve", [True, False])
def test_a_full_disk_is_an_error_that_loses_nothing(rows, resize, path, can_reserve, monkeypatch):
    def run():
        with h5feed.Results(path, rows) as results:
            begun.append(len(results.missing))
            for row in results.missing:
                results.write([row], x=values([row], 4096))
                taken.add(row)

    if not can_reserve:
        monkeypatch.setattr(journal, "allocate", lambda *_: errno.EOPNOTSUPP)
        monkeypatch.setattr(journal, "_RUN_SIZE", 1)
    begun, taken = [], set()
    for size in ("1m", "2m"):  # The second holds all rows, but not the file beside them.
        resize(size)
        with pytest.raises(OSError, match=r"No space left.*make room.*out\.h5\.partial") as caught:
            run()
        assert caught.value.errno == errno.ENOSPC and not path.exists()
        # A disk that cannot reserve room loses the runs that were waiting for it.
        assert 50 < len(saved_rows(path)) >= len(taken) - (0 if can_reserve else 2)
    resize("4m")
    run()
    assert begun[-1] == 0 and np.array_equal(stored(path)["x"], values(range(ROWS), 4096))


def test_results_of_the_first_format_go_on(tmp_path):
    """The folder is what a run left on two ranks. If this fails, the code is wrong."""
    released = Path(__file__).parents[1] / "released"
    shutil.copytree(released / "scores.h5.partial", tmp_path / "scores.h5.partial")
    keys = {"fields": {"x": {"path": "x", "dtype": "float32"}}, "window": 2, "workers": 1}
    with (
        h5feed.open(released / "sixty_rows.h5", **keys) as windows,
        h5feed.Results(tmp_path / "scores.h5", windows.subset(range(9, 0, -1))) as results,
    ):
        assert results.missing.tolist() == [1, 4, 8]
        results.write([1, 4, 8], score=values([1, 4, 8], 3), name=["1", "4", "8"])
    file = stored(tmp_path / "scores.h5")
    assert np.array_equal(file["score"], values(range(9), 3))
    assert list(map(int, file["name"])) == list(range(9))


def test_a_later_format_is_refused(labels, path):
    h5feed.Results(path, labels).close()
    path.with_name("out.h5.partial").joinpath("dataset.json").write_text('{"format": 2}')
    with pytest.raises(h5feed.StateError, match="a later h5feed, in format 2"):
        h5feed.Results(path, labels)
