"""Files behind URLs give h5py's values, whatever the link does, and give away no secret."""

import json
import multiprocessing
import operator
import os
import pickle
import shutil
import socket
import sys
import threading
import weakref

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable
from h5feed_protocol.urls import shown
from h5feed_server.store import buckets, services, web
from h5feed_server.store.remote import PAGE, RemoteFile
from tests.daemons import run, wait_for
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess, planned
from tests.storage.servers import KEY, SECRET, HttpServer, S3Server, s3_environment

TOKEN = "signature-7c1e55"
X = counting(120, 40)
NUMBERS = ("plain", "chunks", "gzip", "lzf")
ITEMS = {"items": "/g/*", "sample": "item", "fields": {"x": ".", "n": {"attr": "n"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("urls")
    for number in (1, 2, 10):
        x = X + number
        write(
            folder / f"rows-{number}.h5",
            plain=x,
            chunks={"data": x, "chunks": (7, 16)},
            gzip=gzip(x, 7, 16),
            lzf={"data": x, "chunks": (7, 16), "compression": "lzf"},
            text={"data": [f"row {n}" * (n % 5) for n in x[:, 0]], "dtype": h5py.string_dtype()},
        )
    with h5py.File(folder / "items.h5", "w") as file:
        for n in range(len(X)):
            file.create_dataset(f"g/{n}", data=X[n], compression="gzip" if n % 2 else None)
            file[f"g/{n}"].attrs["n"] = n
    return folder


@pytest.fixture
def http(folder):
    with HttpServer(folder, token=TOKEN) as server:
        yield server


def check_rows(batch, *numbers):
    x = np.concatenate([X + number for number in numbers])[batch["_index"]]
    for name in NUMBERS:
        assert np.array_equal(batch[name], x), name
    assert list(batch["text"]) == [f"row {n}" * (n % 5) for n in x[:, 0]]


def whole(url, **keys):
    with InProcess(url, meta=True, **keys) as dataset:
        return dataset.batch(np.random.default_rng(0).permutation(len(dataset)))


def test_http_gives_h5pys_values_and_its_signature_appears_nowhere(serve, http, tmp_path):
    datasets = {
        "rows": {"files": [http.url("rows-1.h5"), http.url("rows-2.h5")]},
        "items": {"files": http.url("items.h5").replace("//", f"//me:{TOKEN}@"), **ITEMS},
        "missing": {"files": http.url("missing.h5")},
        "misnamed": {"files": http.url("rows-1.h5"), "fields": {"x": "nothing"}},
        "pasted": {"files": f"ftp://127.0.0.1/x.h5?sig={TOKEN}"},
    }
    daemon, seen = serve(datasets, cache_dir=tmp_path), []
    with daemon.connect("rows") as dataset:
        check_rows(epoch(dataset, 50, shuffle=True), 1, 2)
        seen += [repr(dataset), repr(dataset.items), h5feed.Loader(dataset, 5).state_dict()]
    with daemon.connect("items") as dataset:
        batch = epoch(dataset, 50, shuffle=True)
        assert np.array_equal(batch["x"], X[batch["_index"]])
        assert np.array_equal(batch["n"], batch["_index"])
    for name, cause in {"missing": "no such object", "misnamed": "nothing", "pasted": "s3"}.items():
        with pytest.raises(ConfigError, match=cause) as caught:
            daemon.connect(name)
        seen.append(str(caught.value))
        assert "127.0.0.1" in seen[-1]
    seen += [daemon.log, json.dumps(daemon.status())]
    kept = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".index", ".entries"} <= {path.suffix for path in kept}
    seen += [(path, path.read_bytes()) for path in kept]
    assert not [request for request in seen if TOKEN in str(request)]


@pytest.mark.slow
def test_s3_gives_h5pys_values_and_names_what_is_wrong(serve, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "bucket")
    with S3Server(tmp_path / "bucket") as s3:
        datasets = {
            "rows": {"files": s3.url("rows-*.h5")},
            "items": {"files": s3.url("items.h5"), **ITEMS},
            "replaced": {"files": s3.url("large.h5")},
            "missing": {"files": s3.url("missing.h5")},
            "unmatched": {"files": s3.url("none-*.h5")},
        }
        write(s3.folder / "large.h5", x=counting(1000, 500))
        daemon = serve(datasets, env=s3.environment(), workers=1)
        with daemon.connect("rows") as dataset:
            check_rows(epoch(dataset, 50, shuffle=True), 1, 2, 10)
        with daemon.connect("items") as dataset:
            assert np.array_equal(epoch(dataset, 50)["x"], X)
        for name, cause in {"missing": "no such object", "unmatched": "no file matches"}.items():
            with pytest.raises(ConfigError, match=cause) as caught:
                daemon.connect(name)
            assert datasets[name]["files"] in str(caught.value)
        write(s3.folder / "large.h5", x=-counting(1000, 500))
        cause = r"s3://bucket/large\.h5: it was replaced"
        with daemon.connect("replaced") as dataset, pytest.raises(DataError, match=cause):
            epoch(dataset, 100)
        assert not [secret for secret in (KEY, SECRET) if secret in daemon.log]


@pytest.mark.slow
def test_refused_s3_credentials_are_named_and_not_shown(folder):
    with S3Server(folder) as s3:
        done = run("inspect", s3.url("items.h5"), env=s3.environment("wrong-secret"))
    said = " ".join((done.stdout + done.stderr).split())
    assert done.returncode and "s3://bucket/items.h5: access is refused" in said
    assert "wrong-secret" not in said and KEY not in said


@pytest.mark.slow
def test_the_s3_client_outlasts_passing_faults_and_names_ignored_ranges(serve, folder):
    """To a client that only reads, the HTTP server passes for a bucket, and it can be spoiled."""
    faults = ["reset", "short", "stall", "stall-body", 429, 500, 503]
    with HttpServer(folder.parent, process=True) as server:
        for fault in faults:
            server.inject(fault, path="rows-1", method="GET", seconds=0.1)
        server.inject("ignore-range", path="items", times=None)
        datasets = {
            "rows": {"files": f"s3://{folder.name}/rows-1.h5"},
            "items": {"files": f"s3://{folder.name}/items.h5", **ITEMS},
        }
        daemon = serve(datasets, env=s3_environment(server.address), workers=1)
        with daemon.connect("rows") as dataset:
            check_rows(epoch(dataset, 50, shuffle=True), 1)
        assert {request.fault for request in server.requests()} >= set(faults)
        with pytest.raises(DataError, match=r"items\.h5: the server ignores ranges"):
            daemon.connect("items")


@pytest.mark.slow
def test_no_route_fetches_anything_after_a_restart(serve, http, tmp_path):
    datasets = {
        "rows": {"files": http.url("rows-1.h5")},
        "items": {"files": http.url("items.h5"), **ITEMS},
    }
    daemon = serve(datasets, start=False, cache_dir=tmp_path)
    for _ in range(2):
        http.reset()
        with daemon.start().connect("rows") as rows, daemon.connect("items") as items:
            check_rows(epoch(rows, 50, shuffle=True), 1)
            assert np.array_equal(epoch(items, 50)["x"], X)
        daemon.kill()
    assert {request.range for request in http.requests()} == {"bytes=0-4095"}


def test_a_field_is_fetched_without_its_neighbours(tmp_path):
    write(tmp_path / "f.h5", a=counting(4000, 500), x=X, b=counting(4000, 500))
    with HttpServer(tmp_path) as server:
        batch = whole(server.url("f.h5"), fields={"x": "x"})
        assert np.array_equal(batch["x"], X[batch["_index"]])
        assert X.nbytes <= server.counts().bytes < X.nbytes + (128 << 10)


@pytest.mark.slow
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("kind", ["chunks", "growing", "items"])
def test_a_scan_pays_few_round_trips_for_many_nodes(tmp_path, monkeypatch, libver, kind):
    """A round trip is paid where HDF5 asks for a page that nobody has requested before."""
    with h5py.File(tmp_path / "f.h5", "w", libver=libver) as file:
        if kind == "items":
            for n in range(600):
                file.create_dataset(f"g/{n}", data=np.zeros(5000, "i4")).attrs["n"] = n
        else:
            limit = (None, 128) if kind == "growing" else None
            file.create_dataset("x", data=counting(30000, 128), chunks=(1, 128), maxshape=limit)
    read_into, paid = RemoteFile.read_into, []

    def counted(file, buffer, offset):
        mine = threading.current_thread() is threading.main_thread()
        paid.extend([offset] if mine and offset // PAGE not in file._by_page else [])
        read_into(file, buffer, offset)

    monkeypatch.setattr(RemoteFile, "read_into", counted)
    with HttpServer(tmp_path, process=True) as server:
        planned(server.url("f.h5"), **ITEMS if kind == "items" else {})
        assert 0 < len(paid) <= 5 + server.counts().requests // 5


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("fault", ["stall", "stall-body", "reset", "short", 429, 500, 503])
def test_a_passing_fault_costs_only_time_in_the_scan_too(http, impatient, fault):
    http.inject(fault, times=6, every=2)
    check_rows(whole(http.url("rows-1.h5")), 1)
    assert sum(request.fault == fault for request in http.requests()) >= 3


@pytest.mark.parametrize(
    "answer", ["first-half", "whole-as-200", "aligned", "unknown-size", "capital-unit"]
)
@pytest.mark.parametrize("rows", [10, 5000])
def test_every_answer_to_a_range_that_http_allows_is_read(tmp_path, answer, rows):
    write(tmp_path / "f.h5", x=counting(rows))
    with HttpServer(tmp_path) as server:
        server.inject(answer, times=None)
        version = services.version_of(server.url("f.h5"))
        for start in (0, 99):
            fetched = services.fetch(version, start, version.size)
            assert fetched == (tmp_path / "f.h5").read_bytes()[start:]
        batch = whole(server.url("f.h5"))
    assert np.array_equal(batch["x"], batch["_index"])


@pytest.mark.slow
def test_an_objects_name_is_taken_as_written_before_it_is_taken_for_a_glob(serve, tmp_path):
    (tmp_path / "bucket").mkdir()
    for name, rows in {"scan[1].h5": 3, "scan1.h5": 5, "scan2.h5": 7}.items():
        write(tmp_path / "bucket" / name, x=counting(rows))
    with S3Server(tmp_path / "bucket") as s3:
        files = {"written": s3.url("scan[1].h5"), "glob": s3.url("scan[12].h5")}
        datasets = {name: {"files": url} for name, url in files.items()}
        daemon = serve(datasets, env=s3.environment(), workers=1)
        with daemon.connect("written") as written, daemon.connect("glob") as matched:
            assert (written[:]["x"].tolist(), len(matched)) == ([0, 1, 2], 12)


def test_the_users_settings_for_the_s3_client_are_kept(monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("s3fs")
    own = {"s3": {"addressing_style": "virtual"}, "read_timeout": 99}
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": own})
    system = buckets.BucketService("s3://bucket/", False)._connect(anonymous=True)
    assert system.config_kwargs.items() > own.items()


@pytest.mark.parametrize("after", [1, 2, 3])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(404, "no such object"), (403, "access is refused"), ("ignore-range", "ignores ranges")],
)
def test_a_lasting_fault_is_named_wherever_the_scan_meets_it(
    http, monkeypatch, fault, cause, after
):
    fetch, calls = web.HttpService._get, []

    def failing_later(*arguments):
        calls.append(1)
        if len(calls) == after:
            http.inject(fault, times=None)
        return fetch(*arguments)

    monkeypatch.setattr(web.HttpService, "_get", failing_later)
    with pytest.raises((ConfigError, DataError), match=cause) as caught:
        whole(http.url("items.h5"), **ITEMS)
    message = str(caught.value)
    assert f"{http.address}/items.h5" in message
    assert TOKEN not in message and "damaged" not in message


@pytest.mark.parametrize("layout", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_an_object_that_is_replaced_is_never_read(tmp_path, layout):
    x = np.random.default_rng(0).integers(1 << 30, size=(400, 500))
    write(tmp_path / "f.h5", x={"data": x, **layout})
    with HttpServer(tmp_path) as server, InProcess(server.url("f.h5")) as dataset:
        os.replace(write(tmp_path / "new.h5", x={"data": x[::-1], **layout}), tmp_path / "f.h5")
        with pytest.raises(DataError, match=r"f\.h5: it was replaced"):
            dataset.batch([200], cached=slice(0))


def test_garbage_of_h5pys_does_not_stop_a_fetch_that_h5py_waits_for(http, monkeypatch):
    fetch, spaces = services.fetch, [h5py.h5s.create_simple((1,)) for _ in range(100)]

    def littering(*arguments):
        cycle = [spaces.pop()]
        cycle.append(cycle)
        del cycle
        assert [[] for _ in range(20000)]  # So many new objects make a collection due.
        return fetch(*arguments)

    monkeypatch.setattr(services, "fetch", littering)
    check_rows(whole(http.url("rows-1.h5")), 1)

    class Cycle:
        pass

    cycle = Cycle()
    cycle.itself, alive = cycle, weakref.ref(cycle)
    del cycle
    kept = []
    wait_for(lambda: kept.extend([] for _ in range(1000)) or not alive())


def test_a_cut_tls_handshake_is_tried_again_and_not_blamed_on_the_certificate(monkeypatch):
    monkeypatch.setattr(services, "_RETRY_OPENING_FOR", 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def hang_up():
            for _ in range(3):
                with listener.accept()[0] as link:
                    link.recv(1 << 16)

        threading.Thread(target=hang_up, daemon=True).start()
        with pytest.raises(ConfigError, match="in 3 tries"):
            services.version_of(f"https://127.0.0.1:{listener.getsockname()[1]}/f.h5")


def test_a_wildcard_in_a_buckets_url_is_shown_and_a_secret_is_not():
    assert shown("s3://bucket/part-?.h5") == "s3://bucket/part-?.h5"
    assert shown("az://box/f.h5?sv=2024&sig=secret") == "az://box/f.h5"
    assert printable("az://box/f.h5?sig=secret s3://b/?.h5") == "az://box/f.h5 s3://b/?.h5"
    assert "secret" not in printable('no file matches "http:/host/f.h5?token=secret"')
    assert shown("s3://key:sec/ret@bucket/f.h5") == "s3://bucket/f.h5"
    assert shown("http://127.0.0.1:80/repo@main/f.h5") == "http://127.0.0.1:80/repo@main/f.h5"


def test_a_container_and_a_chosen_version_are_no_secrets():
    url = "az://box@account.blob.core.windows.net/f.h5"
    assert printable(shown(f"{url}?sig=secret")) == url
    assert shown("s3://bucket/f.h5?versionId=7") == "s3://bucket/f.h5?versionId=7"
    for secret in ("az://me:secret@box/f.h5", "s3://b/f.h5?versionId=7&X-Amz-Signature=secret"):
        assert "secret" not in shown(secret) + printable(secret)


def test_the_missing_extra_is_named(http, monkeypatch):
    monkeypatch.setitem(sys.modules, "requests", None)
    monkeypatch.setattr(services, "_web", services._web.__wrapped__)
    with pytest.raises(ConfigError, match=r"pip install 'h5feed\[remote\]'"):
        planned(http.url("items.h5"))


@pytest.mark.slow
def test_a_pickle_holds_no_signature_and_a_spawned_child_still_reads(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(9)
    with (
        HttpServer(tmp_path, token="hush-hush") as http,
        h5feed.open(http.url("a.h5"), workers=1) as dataset,
        multiprocessing.get_context("spawn").Pool(1) as pool,
    ):
        pickled = pickle.dumps([dataset, dataset.subset([1]), h5feed.Loader(dataset)])
        assert b"hush" not in pickled
        assert (
            pickle.loads(pickled)[0][7]["x"] == pool.apply(operator.getitem, (dataset, 7))["x"] == 7
        )
