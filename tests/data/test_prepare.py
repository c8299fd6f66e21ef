"""`prepare` runs once for each sample, and its results are never served for other code or data."""

import os
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import h5feed
from h5feed_protocol import limits
from tests.daemons import run, wait_for
from tests.data.files import counting, epoch, gzip, write
from tests.data.oracle import assert_same

ROWS = 60
VALUES = counting(ROWS, 4)
MODULE = """
import os, signal, time
import numpy as np
from factor import FACTOR

def scale(sample, log, plus=0, width=1):
    with open(log, "a") as file:
        file.write(f"{sample['x'][0] // 4}\\n")
    return {"x": np.tile(sample["x"] * FACTOR + plus, width)}

def crash(sample):
    if sample["x"][0] == 20:
        os.kill(os.getpid(), signal.SIGSEGV)
    return sample

def hang_once(sample, mark):
    if sample["x"][0] == 20 and not os.path.exists(mark):
        open(mark, "w").close()
        time.sleep(1000)
    return sample
"""


class Calls:
    """Counts how often `scale` has run for each row. Loading a dataset runs it on row 0."""

    def __init__(self, folder):
        self.path = folder / "calls"

    def keys(self, **arguments):
        return {"prepare": "steps:scale", "prepare_args": {"log": str(self.path), **arguments}}

    def take(self):
        rows = Counter(map(int, self.path.read_text().split())) if self.path.exists() else Counter()
        self.path.unlink(missing_ok=True)
        del rows[0]
        return rows


ONCE = Counter(range(1, ROWS))
AT_A_LOAD = 5
"""A load makes its first sample, and a few kept results again."""


def write_code(folder, factor=2):
    (folder / "steps.py").write_text(MODULE)
    (folder / "factor.py").write_text(f"FACTOR = {factor}")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    write_code(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    return Calls(tmp_path)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "rows.h5", x=VALUES)


def started(serve, datasets, **server):
    daemon = serve(datasets, start=False, **server)
    write_code(daemon.folder)
    return daemon.start()


def is_right(batch, factor=2):
    return np.array_equal(batch["x"][:, :4], VALUES[batch["_index"]] * factor)


@pytest.mark.parametrize("stored", [VALUES, gzip(VALUES, 20, 4)], ids=["plain", "in blocks"])
def test_jobs_seeds_and_epochs_share_each_result(opened, calls, tmp_path, stored):
    path = write(tmp_path / "rows.h5", x=stored)
    dataset = opened(path, shuffle_buffer=1024, **calls.keys())

    def job(seed):
        loader = h5feed.Loader(dataset, 7, shuffle=True, seed=seed // 2, meta=True)
        return all(is_right(batch) for _ in range(3) for batch in loader)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(job, range(4)))
    assert calls.take() == ONCE


def test_another_crop_transform_or_where_and_a_new_shard_reuse_the_results(opened, calls, tmp_path):
    files = [
        write(tmp_path / f"{at}.h5", x=VALUES[at : at + 30], odd=counting(30) % 2) for at in (0, 30)
    ]
    assert is_right(epoch(opened(files[1], **calls.keys()), 8) | {"_index": np.arange(30, 60)})
    calls.take()
    odd = opened(files, where={"odd": 1}, **calls.keys())
    assert_same(odd[:]["x"], VALUES[1::2] * 2)
    made = calls.take()
    assert made >= Counter(range(1, 30, 2)) and made.total() <= 15 + AT_A_LOAD
    negated = opened(files[1], crop=[2], transform=lambda one, _: {"x": -one["x"]}, **calls.keys())
    batch = epoch(negated, 8)
    assert batch["x"][:, 0].tolist() == (-2 * (VALUES[30:, 0] + batch["_origin"][:, 0])).tolist()
    assert calls.take().total() <= AT_A_LOAD


def test_other_code_arguments_or_inputs_are_never_served_old_results(opened, calls, path):
    assert_same(opened(path, **calls.keys())[:]["x"], VALUES * 2)
    assert_same(opened(path, **calls.keys(plus=1))[:]["x"], VALUES * 2 + 1)
    fields = {"x": {"path": "x", "select": "1:"}}
    assert_same(opened(path, fields=fields, **calls.keys())[:]["x"], VALUES[:, 1:] * 2)
    write_code(path.parent, factor=30)
    assert_same(opened(path, **calls.keys())[:]["x"], VALUES * 30)
    for offset in (1, 2):
        shifted = opened(path, prepare=lambda one, offset=offset: {"x": one["x"] + offset})
        assert_same(shifted[:]["x"], VALUES + offset)


def test_a_changed_file_is_noticed_though_its_results_are_kept(opened, calls, path):
    dataset = opened(path, **calls.keys())
    assert is_right(epoch(dataset, 16))
    os.replace(write(path.with_name("new.h5"), x=VALUES + 4), path)
    with pytest.raises(h5feed.DataError, match="while it was served"):
        dataset[5]
    assert_same(opened(path, **calls.keys())[:]["x"], (VALUES + 4) * 2)


def test_a_transform_gets_what_prepare_returned_and_prepare_no_underscore_keys(opened, path):
    def prepare(sample):
        x = sample["x"]
        inner = {"part": x[: x[0] // 4], "scalar": x[1], "pair": (1.5, "é"), "none": None}
        return {"keys": sorted(sample), "inner": inner}

    def transform(sample, _):
        inner = sample["inner"]
        inner["part"] += 1
        assert (sample["keys"], inner["pair"], inner["none"]) == (["x"], (1.5, "é"), None)
        assert type(inner["scalar"]) is np.int32
        return {"part": inner["part"]}

    dataset = opened(path, prepare=prepare, transform=transform, varying=["part"])
    for _ in range(2):
        assert [one.tolist() for one in dataset[[2, 0, 2]]["part"]] == [[9, 10], [], [9, 10]]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("1 / 0", r"raised:\nTraceback(.|\n)*in misbehave(.|\n)*ZeroDivisionError"),
        ("None", "returned a NoneType; it must return a dict"),
        ("{'x': x[:2]}", r'returned "x" in the shape \(2,\).*name it in varying$'),
        ("{'x': {'y': object()}}", 'returned "x/y" in a form that cannot be kept'),
    ],
)
def test_a_bad_result_names_its_sample_and_the_next_batch_goes_on(opened, path, result, cause):
    def misbehave(sample):
        return eval(result, dict(sample)) if sample["x"][0] == 24 else sample

    batches = iter(h5feed.Loader(opened(path, prepare=misbehave), 5))
    assert_same(next(batches)["x"], VALUES[:5])
    with pytest.raises(h5feed.DataError, match=rf"sample 6, .*rows\.h5.*prepare {cause}"):
        next(batches)
    assert_same(next(batches)["x"], VALUES[10:15])


def test_a_prepare_that_takes_an_rng_is_named_at_the_start(opened, path):
    with pytest.raises(h5feed.ConfigError, match=r"must take \(sample\) and then any prepare_args"):
        opened(path, prepare=lambda sample, rng: sample)


@pytest.mark.slow
def test_results_that_do_not_fit_are_kept_in_part_and_that_part_stays(serve, calls, path):
    daemon = started(serve, {"rows": {"files": path, **calls.keys(width=4096)}}, memory="3MiB")
    with daemon.connect("rows") as dataset:
        made = []
        for seed in range(5):
            for index in np.random.default_rng(seed).permutation(ROWS):
                assert_same(dataset[index]["x"][:4], VALUES[index] * 2)
            made.append(calls.take())
    assert made[0] == ONCE
    assert 0 < len(made[4]) < ROWS * 2 // 3
    assert made[4] <= made[3] <= made[2] <= made[1] <= ONCE


@pytest.mark.slow
def test_a_restart_prepares_nothing_again_and_damage_costs_only_time(serve, calls, path, tmp_path):
    cache = tmp_path / "cache"
    daemon = started(serve, {"rows": {"files": path, **calls.keys()}}, cache_dir=cache, workers=1)

    def prepared_in_a_run():
        with daemon.connect("rows") as dataset:
            assert is_right(epoch(dataset, 8, shuffle=True))
        daemon.stop()
        return calls.take()

    assert prepared_in_a_run() == ONCE
    daemon.start()
    assert calls.take().total() <= AT_A_LOAD
    [file] = cache.glob("*/*.entries")
    data = bytearray(file.read_bytes())
    data[data.index((VALUES[9] * 2).tobytes())] ^= 1
    file.write_bytes(data)
    assert prepared_in_a_run() == Counter([9])


@pytest.mark.slow
def test_results_beyond_memory_come_from_cache_dir_until_the_code_changes(serve, calls, path):
    cache = path.with_name("cache")
    datasets = {"rows": {"files": path, **calls.keys(width=4096)}}
    daemon = started(serve, datasets, memory="2MiB", cache_dir=cache)
    with daemon.connect("rows") as dataset:
        assert all(is_right(epoch(dataset, 1, shuffle=True, seed=seed)) for seed in range(3))
        assert calls.take() == ONCE
        assert "rows.h5" in run("cache", "list", "--cache-dir", cache).stdout
        [file] = cache.glob("*/*.entries")
        os.truncate(file, file.stat().st_size // 2)
        assert is_right(epoch(dataset, 1))
        file.unlink()
        assert is_right(epoch(dataset, 1))
    write_code(daemon.folder, factor=30)
    daemon.reload()
    with daemon.connect("rows") as dataset:
        assert is_right(epoch(dataset, 1), factor=30)


@pytest.mark.slow
def test_shuffle_windows_of_inputs_beyond_memory_evict_no_result(serve, calls, tmp_path):
    wide = np.zeros((ROWS, 1 << 16), "<i4")
    wide[:, :4] = VALUES
    path = write(tmp_path / "wide.h5", x=gzip(wide[:, :4], 5, 4), wide=gzip(wide, 5, 1 << 16))
    table = {"files": path, "shuffle_buffer": "3MiB", **calls.keys(width=1024)}
    daemon = started(serve, {"rows": table}, memory="10MiB")
    with daemon.connect("rows") as dataset:
        with pytest.warns(UserWarning, match="only a poor shuffle"):
            loader = h5feed.Loader(dataset, 20, shuffle=True, meta=True, prefetch=2)
        wait_for(lambda: all(map(is_right, loader)) and not calls.take())
        # These epochs announce more shuffle windows than a client may have ahead.
        assert all(is_right(batch) for _ in range(limits.MAX_LEASES // 4) for batch in loader)
    assert not calls.take()


@pytest.mark.slow
def test_the_results_of_a_dataset_that_nobody_reads_make_way(serve, calls, path):
    datasets = {
        name: {"files": path, **calls.keys(width=4096, plus=plus)}
        for plus, name in enumerate(["old", "new"])
    }
    daemon = started(serve, datasets, memory="6MiB")
    for name in ("old", "new", "new", "new"):
        calls.take()
        with daemon.connect(name) as dataset:
            epoch(dataset, 1, prefetch=1)
    assert not calls.take()


@pytest.mark.slow
def test_a_prepare_that_crashes_or_hangs_is_handled_as_a_transform_is(serve, path, tmp_path):
    hangs = {"prepare": "steps:hang_once", "prepare_args": {"mark": tmp_path / "mark"}}
    datasets = {"crash": {"files": path, "prepare": "steps:crash"}, "hang": {"files": path} | hangs}
    daemon = started(serve, datasets, task_timeout=2)
    with daemon.connect("crash") as dataset, daemon.connect("crash") as other:
        with ThreadPoolExecutor() as threads:
            for reading in [threads.submit(one.__getitem__, slice(8)) for one in (dataset, other)]:
                with pytest.raises(h5feed.DataError, match=r"sample 5, .*Segmentation fault"):
                    reading.result()
        assert_same(dataset[[4, 6, 7]]["x"], VALUES[[4, 6, 7]])
    with daemon.connect("hang") as dataset:
        assert_same(dataset[:8]["x"], VALUES[:8])
    assert "gave no answer for 2 s" in daemon.log
