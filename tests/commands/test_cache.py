"""`h5feed cache`: after `fill` an epoch needs nothing more, and `clear` takes only its own."""

import os
import re
import signal
import subprocess

import h5py
import numpy as np
import pytest

import h5feed
from h5feed._net.connection import daemon_status
from tests.daemons import H5FEED, run, wait_for
from tests.docs.layouts import encoded, noise, write
from tests.storage.servers import HttpServer

TOKEN = "s3cr3t"
OWN = f"h5feed-{os.geteuid()}"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def filled(tmp_path, datasets, *flags, server="cache_dir = 'cache'"):
    (tmp_path / "feed.toml").write_text(f"[server]\nworkers = 1\n{server}\n{datasets}")
    return run("cache", "fill", "feed.toml", *flags)


@pytest.mark.slow
def test_after_a_fill_any_crop_comes_without_a_fetch_and_list_names_the_url(tmp_path, serve):
    x, y = noise(0, (24, 4, 128, 128)), noise(1, 24, "i8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(4, 1, 32, 32), compression="lzf")
        file["y"] = y
    with HttpServer(tmp_path, token=TOKEN, process=True) as http:
        done = filled(
            tmp_path,
            f"[datasets.a]\nfiles = '{http.url('a.h5')}'\ncrop = [8, 8]\ntransform = 'absent:f'\n"
            "fields = { x = { path = 'x', select = '::-2' }, y = 'y' }",
        )
        assert (done.returncode, done.stderr) == (0, "")
        assert "3 MiB of blocks" in done.stdout  # That is half of x, which is what select leaves.

        fields = {"x": {"path": "x", "select": "::-2"}, "y": "y"}
        keys = {"files": http.url("a.h5"), "crop": [8, 8], "fields": fields}
        daemon = serve({"a": keys}, workers=1, cache_dir=str(tmp_path / "cache"))
        with h5feed.connect("a", daemon.ipc) as ds:
            for batch in h5feed.Loader(ds, 8, shuffle=True, seed=5, meta=True):
                assert (batch["y"] == y[batch["_index"]]).all()
                for got, at, (i, j) in zip(
                    batch["x"], batch["_index"], batch["_origin"], strict=True
                ):
                    assert (got == x[at, ::-2, i : i + 8, j : j + 8]).all()
        status = daemon_status(daemon.ipc)
    assert (status["storage"]["fetched_bytes"], status["cache"]["disk_misses"]) == (0, 0)

    listed = run("cache", "list", "--cache-dir", "cache").stdout
    assert re.search(rf"MiB +\d+ KiB .* {http.address}/a.h5\n", listed)
    assert not any(TOKEN.encode() in one.read_bytes() for one in tmp_path.glob("cache/*/*"))


@pytest.mark.slow
def test_variable_length_values_of_a_url_are_kept_too(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = file.create_dataset("jpeg", (100,), h5py.vlen_dtype("u1"))
        for number in range(100):
            values[number] = np.full(20_000 + number, number, "u1")
    with HttpServer(tmp_path, process=True) as http:
        done = filled(tmp_path, f"[datasets.a]\nfiles = '{http.url('a.h5')}'")
        assert (done.returncode, "variable-length" in done.stdout) == (0, True), done.stderr
        with h5feed.open(http.url("a.h5"), workers=1, cache_dir="cache") as ds:
            http.inject(403, times=None)
            lengths = [len(one) for batch in h5feed.Loader(ds, 32) for one in batch["jpeg"]]
    assert lengths == list(range(20_000, 20_100))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compression", "size"), [(1, "10MiB"), pytest.param(None, "1KiB", marks=pytest.mark.slow)]
)
def test_a_cache_that_is_too_small_is_told_with_a_size_that_is_enough(tmp_path, compression, size):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", (700, 8192), "f4", chunks=(600, 1024), compression=compression)
        x[::99] = 1
    done = filled(tmp_path, "[datasets.a]\nfiles = 'a.h5'", "--cache-size", size)
    assert (done.returncode, done.stdout) == (1, "")
    enough = re.search(r'only a part of a .* cache_size = "(\w+)"', done.stderr)[1]
    done = run("cache", "fill", "feed.toml", "--cache-size", enough)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_each_dataset_is_filled_or_fails_by_itself(tmp_path):
    write(tmp_path / "plain.h5", {"x": noise(0, (40, 6))})
    damaged = write(tmp_path / "damaged.h5", {"x": noise(0, (40, 6))}, compression="gzip")
    with h5py.File(damaged, "a") as file:
        file["x"].id.write_direct_chunk((0, 0), b"not gzip")
    tables = [f"datasets.{one}.files = '{one}.h5'" for one in ("absent", "damaged", "plain")]
    (tmp_path / "feed.toml").write_text("\n".join(["server.workers = 1", *tables]))
    assert "set cache_dir" in run("cache", "fill", "feed.toml").stderr

    done = run("cache", "fill", "feed.toml", env=os.environ | {"H5FEED_CACHE_DIR": "cache"})
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert done.stdout == "plain: the cache has its indexes; its data is read in place.\n"
    assert re.search(r"absent: cannot open.*\ndamaged: .*cannot be read", done.stderr)


@pytest.mark.slow
def test_clear_covers_the_users_indexes_and_leaves_what_others_wrote(tmp_path):
    write(tmp_path / "a.h5", {"x": noise(0, (40, 6))}, compression="gzip")
    assert filled(tmp_path, "[datasets.a]\nfiles = 'a.h5'").returncode == 0
    [index] = tmp_path.glob("cache/*/*.index")
    (tmp_path / "home" / OWN).mkdir(parents=True)
    (tmp_path / "home" / OWN / index.name).write_bytes(index.read_bytes())
    index.write_bytes(b"cut short")
    others = {tmp_path / "cache" / index.name, tmp_path / "cache" / OWN / "notes.index"}
    for other in others:
        other.write_text("mine")

    listed = run("cache", "list", "--cache-dir", "cache").stdout
    assert (listed.count(str(tmp_path / "a.h5")), listed.count("damaged")) == (2, 1)
    assert run("cache", "clear", "--cache-dir", "cache").returncode == 0
    left = [*tmp_path.glob("cache/**/*"), *tmp_path.glob("home/**/*")]
    assert set(filter(os.path.isfile, left)) == others


def test_clear_follows_no_link_that_stands_in_for_its_folder(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (kept := tmp_path / "elsewhere" / f"{'0' * 32}.index").touch()
    (tmp_path / OWN).symlink_to("elsewhere")
    done = run("cache", "clear", "--cache-dir", ".")
    assert (done.returncode, kept.exists()) == (1, True)
    assert "not a folder of your own" in done.stderr


@pytest.mark.slow
def test_a_fill_says_that_images_are_still_to_be_decoded(tmp_path):
    write(tmp_path / "a.h5", {"x": np.array([encoded(noise(0, (8, 8, 3), "u1"))] * 4)})
    table = "[datasets.a]\nfiles = 'a.h5'\nfields.x = { path = 'x', decode = 'image' }"
    assert "decode and prepare are added in the first epoch" in filled(tmp_path, table).stdout


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_fill_with_the_usual_status(tmp_path, number):
    write(tmp_path / "a.h5", {"x": noise(0, (4, 4))})
    (tmp_path / "slow.py").write_text(
        "import time\nopen('began', 'w').close()\ntime.sleep(100)\ndef f(sample): ...\n"
    )
    (tmp_path / "feed.toml").write_text(
        "[server]\nworkers = 1\ncache_dir = 'cache'\n[datasets.a]\nfiles = 'a.h5'\n"
        "prepare = 'slow:f'"
    )
    command = [*H5FEED, "cache", "fill", "feed.toml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as fill:
        wait_for((tmp_path / "began").exists)
        fill.send_signal(number)
        assert "Traceback" not in fill.communicate(timeout=30)[1]
    assert fill.returncode == 128 + number
