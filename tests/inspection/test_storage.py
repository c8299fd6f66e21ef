"""`h5feed inspect` on URLs, on mounts, under each `shuffle_plan` and with a `cache_dir`."""

import json
import re
import tomllib

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.config.sizes import parse_size
from h5feed_server.tools.inspection.as_text import as_text
from h5feed_server.tools.inspection.report import as_json, report_on
from tests.daemons import run
from tests.docs.layouts import noise, write
from tests.storage.mounts import Mount
from tests.storage.servers import SECRET, HttpServer, S3Server

TOKEN = "s3cr3t"
MIB = 1 << 20


def inspected(folder, files, server="", keys=""):
    config = folder / "feed.toml"
    config.write_text(f"[server]\n{server}\n[datasets.a]\nfiles = '{files}'\n{keys}")
    report = report_on([config])
    [dataset] = report.datasets
    return dataset.figures, " ".join(dataset.advice), " ".join(as_text(report).split())


def settings(advice, *keys):
    return "\n".join(re.search(rf'{key} = "\w+"', advice)[0] for key in keys)


def sparse_table(path, size):
    """Rows of 128 bytes in a file that has its full size and takes no room."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (size // 128, 32), "f4", fill_time="never")[-1] = 1
    return path


@pytest.mark.slow
def test_signed_urls_get_a_config_without_secrets_that_works_once_they_are_back(tmp_path):
    for number in range(2):
        write(tmp_path / f"images_{number}.h5", {"x": noise(number, (40, 6))})
        write(tmp_path / f"labels_{number}.h5", {"y": noise(number, 40, "i8")})
    with HttpServer(tmp_path, token=TOKEN, process=True) as server:
        urls = [server.url(file.name) for file in tmp_path.iterdir()]
        report = report_on([url.replace("//", "//me:hunter2@") for url in urls])
        assert not re.search(f"{TOKEN}|hunter2", as_text(report) + as_json(report))
        assert "add them back" in report.config
        assert report.files[0].files[0] == f"{server.address}/images_0.h5"
        assert report.files[0].size == (tmp_path / "images_0.h5").stat().st_size

        (tmp_path / "feed.toml").write_text(report.config.replace('.h5"', f'.h5?token={TOKEN}"'))
        report = report_on([tmp_path / "feed.toml"])
        assert TOKEN not in as_text(report) + as_json(report)
        figures = report.datasets[0].figures
        assert (figures.samples, len(figures.fields)) == (80, 2)

        done = run("inspect", server.url("missing.h5"))
    assert (done.returncode, TOKEN in done.stderr) == (1, False)
    assert f"{server.address}/missing.h5: there is no such object" in done.stderr


@pytest.mark.slow
def test_a_buckets_glob_is_proposed_as_a_glob(tmp_path):
    for number in range(3):
        write(tmp_path / f"part-{number}.h5", {"x": noise(number, (40, 6))})
    with S3Server(tmp_path) as bucket:
        done = run("inspect", bucket.url("p*.h5"), "--json", env=bucket.environment())
    assert (done.returncode, SECRET in done.stdout) == (0, False), done.stderr
    report = json.loads(done.stdout)
    assert tomllib.loads(report["config"])["datasets"]["part"]["files"] == bucket.url("part-*.h5")
    assert report["datasets"][0]["samples"] == 120


def test_a_poor_shuffle_is_mended_by_the_first_advice_in_the_room_that_it_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4096, 8192), "f4", chunks=(512, 256), compression="gzip")
    server, buffer = "memory = '48MiB'\nworkers = 1\n", "shuffle_buffer = '32MiB'\n"
    _, advice, _ = inspected(tmp_path, "a.h5", server, buffer)
    free = re.search(r'; set shuffle_plan = "full" and a cache_dir with (.*?) free', advice)[1]
    size, keys = parse_size(free) * 4 // 5, buffer + "shuffle_plan = 'full'"

    figures, advice, _ = inspected(tmp_path, "a.h5", server, keys)
    assert figures.memory.window >= 128 * MIB
    assert "temporary file" in advice
    assert "shuffle_buffer" not in advice

    server += "cache_dir = 'cache'\n"
    _, advice, _ = inspected(tmp_path, "a.h5", server + "cache_size = '64MiB'", keys)
    assert inspected(tmp_path, "a.h5", server + settings(advice, "cache_size"), keys)[1] == ""

    figures, advice, text = inspected(tmp_path, "a.h5", f"{server}cache_size = {size}", keys)
    assert (figures.plan.kind, figures.memory.window, advice) == ("cached", 0, "")
    assert figures.memory.window_on_disk >= figures.memory.disk == 128 * MIB
    assert "kept in cache_dir" in text
    cache = {"cache_dir": tmp_path / "cache", "cache_size": size}
    with h5feed.open(
        tmp_path / "a.h5", shuffle_plan="full", memory="48MiB", workers=1, **cache
    ) as ds:
        batch = next(iter(h5feed.Loader(ds, 128, shuffle=True, meta=True)))
        assert len(np.unique(batch["_index"] // 512)) == 8


def test_small_rows_beyond_the_hosts_memory_are_advised_blocks_that_fit(tmp_path, monkeypatch):
    sparse_table(tmp_path / "a.h5", 1024 * MIB)
    assert inspected(tmp_path, "a.h5")[1] == ""
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    _, advice, _ = inspected(tmp_path, "a.h5")
    assert "larger than this host's memory" in advice

    keys = settings(advice, "shuffle_plan", "shuffle_buffer")
    figures, advice, text = inspected(tmp_path, "a.h5", keys=keys)
    assert (figures.plan.kind, figures.plan.groups, advice) == ("windows", 1024, "")
    assert figures.memory.window == pytest.approx(64 * MIB, rel=0.1)
    assert "read in large blocks, with nothing to decode" in text


def test_small_rows_on_a_mount_are_advised_blocks_unless_a_cache_dir_holds_them(tmp_path):
    (tmp_path / "data").mkdir()
    sparse_table(tmp_path / "data/a.h5", 128 * MIB)
    with Mount(tmp_path / "data") as mount:
        file = mount.path / "a.h5"
        _, advice, _ = inspected(tmp_path, file)
        assert "from a mount" in advice
        assert inspected(tmp_path, file, keys=settings(advice, "shuffle_plan"))[1] == ""
        assert inspected(tmp_path, file, "cache_dir = 'cache'")[1] == ""


def test_a_url_that_memory_cannot_hold_is_advised_a_cache_dir(tmp_path):
    sparse_table(tmp_path / "a.h5", 256 * MIB)
    server, keys = "memory = '64MiB'\n", "shuffle_buffer = '32MiB'"
    with HttpServer(tmp_path, process=True) as http:
        assert "every epoch fetches it" in inspected(tmp_path, http.url("a.h5"), server, keys)[1]
        server += "cache_dir = 'cache'\n"
        assert inspected(tmp_path, http.url("a.h5"), server, keys)[1] == ""
        advice = inspected(tmp_path, http.url("a.h5"), server + "cache_size = '99MiB'", keys)[1]
        assert "every epoch fetches the rest" in advice
        server += settings(advice, "cache_size")
        assert inspected(tmp_path, http.url("a.h5"), server, keys)[1] == ""


def test_variable_length_values_at_a_url_are_advised_a_cache_dir(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("jpeg", (80,), h5py.vlen_dtype("u1"))
        for row in range(80):
            rows[row] = np.zeros(MIB, "u1")
        file["label"] = np.arange(80)
    assert inspected(tmp_path, "a.h5")[1] == ""
    with HttpServer(tmp_path, process=True) as http:
        _, advice, text = inspected(tmp_path, http.url("a.h5"))
        assert "about 80 MiB, are fetched from the URL whenever" in advice
        assert "the arrays of fixed size read once" in text
        assert inspected(tmp_path, http.url("a.h5"), "cache_dir = 'cache'")[1] == ""
    (tmp_path / "a.h5").unlink()


@pytest.mark.slow
def test_figures_from_some_items_of_a_url_agree_with_those_from_all(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("actions", "states"):
            file.create_dataset(f"demo_0/{name}", (512, 2048), "f4")
        for number in range(1, 1100):
            file.copy("demo_0", f"demo_{number}")
    with HttpServer(tmp_path, process=True) as http:
        report = report_on([http.url("a.h5")])
        (tmp_path / "feed.toml").write_text(report.config + "[server]\nworkers = 1")
        whole = report_on([tmp_path / "feed.toml"]).datasets[0].figures
    some = report.datasets[0].figures
    assert (some.estimated, whole.plan.kind) == (True, "windows")
    assert (some.plan, some.memory.cache) == (whole.plan, whole.memory.cache)
    assert some.memory.window == pytest.approx(whole.memory.window, rel=0.01)


def test_the_size_of_values_behind_a_url_is_estimated_from_few_requests(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = file.create_dataset("x", (400,), h5py.vlen_dtype("i4"))
        for row in range(400):
            values[row] = np.full(10_000, row)
    with HttpServer(tmp_path, process=True) as http:
        report = report_on([http.url("a.h5")])
        assert http.counts().requests < 50
    assert report.datasets[0].figures.memory.variable == 40_000
