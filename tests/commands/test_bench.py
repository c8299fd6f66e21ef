import itertools
import re
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.tools.bench.dataset import comparison
from h5feed_server.tools.bench.timing import EpochRates, Rate, loader_batches
from tests.daemons import run
from tests.docs.layouts import encoded, noise

RATE = r"[\d,.]+ samples/s, [\d.]+ \w+/s"


@pytest.fixture
def folder(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.create_dataset("x", data=np.zeros((200, 8)), compression="gzip")
        file["y"] = np.arange(200)
        file["classes"] = np.arange(3)
    return tmp_path


def bench_transform(folder, body, seconds):
    """From another folder, where neither the file nor the module is."""
    (folder / "step.py").write_text(f"import time\ndef step(sample, rng):\n    {body}\n")
    (folder / "feed.toml").write_text(
        '[datasets.train]\nfiles = "data.h5"\nfields = ["x"]\ntransform = "step:step"\n'
        '[datasets.test]\nfiles = "absent.h5"\n'
    )
    return run("bench", folder / "feed.toml", "--workers", 1, "--seconds", seconds, cwd="/")


@pytest.mark.slow
def test_a_bare_file_of_unequal_arrays_gets_four_rates_and_is_only_read(folder):
    before = (folder / "data.h5").read_bytes()
    done = run("bench", "data.h5", "--workers", 1, "--batch-size", 10, cwd=folder)

    assert done.returncode == 0, done.stderr
    assert '200 samples of "x", "y"' in done.stdout
    for side in ("h5feed", "h5py"):
        assert re.search(rf"{side} +{RATE} +{RATE}\n", done.stdout), done.stdout
    assert (folder / "data.h5").read_bytes() == before


@pytest.mark.slow
def test_images_to_decode_are_timed_without_h5py(folder):
    with h5feed.Writer(folder / "photos.h5") as writer:
        writer.extend({"image": [encoded(noise(n, (20, 30, 3), "u1")) for n in range(12)]})
    done = run("bench", "photos.h5", "--workers", 1, cwd=folder)

    assert done.returncode == 0, done.stderr
    assert re.search(rf"h5feed +{RATE} +{RATE}\n\nOnly h5feed .* the key decode", done.stdout)
    assert "ratio" not in done.stdout


@pytest.mark.slow
def test_a_sparse_batch_counts_its_samples_and_not_its_values(folder):
    with h5py.File(folder / "cells.h5ad", "w") as file:
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": [10, 3]})
        matrix.update(data=np.ones(30), indices=np.arange(30) % 3, indptr=np.arange(11) * 3)
    with h5feed.open(folder / "cells.h5ad", fields={"x": {"path": "X", "sparse": True}}) as cells:
        assert list(itertools.islice(loader_batches(cells, 4, 0), 5)) == [4, 4, 2, 4, 4]


@pytest.mark.slow
def test_a_batch_that_never_comes_does_not_hold_the_command(folder):
    done = bench_transform(folder, "time.sleep(600 * bool(sample['_index'])); return sample", 0.5)

    assert done.returncode == 0, done.stderr
    assert len(re.findall("nothing in time +not reached", done.stdout)) == 2
    assert 'this also times "test"' in done.stdout


@pytest.mark.slow
def test_a_failing_transform_ends_it_with_the_cause(folder):
    done = bench_transform(folder, "return {'x': 1 / (sample['_index'] == 0)}", 60)

    assert done.returncode == 1
    assert done.stderr.startswith("h5feed: ") and "ZeroDivisionError" in done.stderr


def test_an_unknown_dataset_gets_the_nearest_name(folder):
    (folder / "feed.toml").write_text('[datasets.train]\nfiles = "data.h5"\n')
    done = run("bench", folder / "feed.toml", "--dataset", "trian")

    assert done.returncode == 1 and 'did you mean "train"?' in done.stderr


def test_a_ratio_is_given_only_between_like_epochs():
    fed, plain = EpochRates(Rate(100, 50.0), Rate(900, 900.0)), EpochRates(Rate(4, 2.0), None)
    *_, ratios, note = comparison(fed, plain, 100, 0)

    assert ratios.split() == ["ratio", "25x", "-"]
    assert "h5py read 4 of the first epoch's 100 samples" in note


@pytest.mark.slow
def test_several_files_and_quoted_globs_are_one_dataset(folder):
    for name in ("part1.h5", "part2.h5"):
        shutil.copy(folder / "data.h5", folder / name)
    done = run("bench", "data.h5", "part*.h5", "--workers", 1, "--seconds", 0.1, cwd=folder)

    assert done.returncode == 0, done.stderr
    assert "600 samples" in done.stdout


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, -2), (signal.SIGTERM, 143)])
def test_a_signal_that_strikes_a_finaliser_still_ends_the_command(number, status):
    script = f"""
import signal, time, weakref
from h5feed_server.tools.commands.signals import exit_on_signals
signal.signal(signal.SIGINT, signal.default_int_handler)
with exit_on_signals():
    watched = set()
    watcher = weakref.ref(watched, lambda _: signal.raise_signal({int(number)}))
    del watched
    time.sleep(20)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.returncode == status
