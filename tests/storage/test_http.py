"""HTTP's pauses and redirects are honoured, and each of its faults gets its own cause."""

import base64
import email.utils
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_server import memory
from h5feed_server.store import notes, services
from tests.daemons import wait_for
from tests.data.files import counting, epoch, write
from tests.storage.servers import HttpServer

X = counting(3000, 256)
SIGNATURE = "signature-90d1c4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("http")
    write(folder / "f.h5", x=X)
    write(folder / "other.h5", x=-X)
    (folder / "empty.h5").touch()
    (folder / "short.html").write_text("<!doctype html><title>Sign in</title>")
    (folder / "long.html").write_text("\n<html>Sign in" + " " * 50_000)
    return folder


@pytest.fixture(autouse=True)
def own_notes(monkeypatch):
    """A pause must not meet a later test whose server gets the same port."""
    monkeypatch.setattr(notes, "descriptor", memory.create("notes", 0))
    yield
    os.close(notes.descriptor)


@pytest.fixture
def server(folder):
    with HttpServer(folder) as server:
        yield server


@pytest.fixture
def target(folder, server):
    """Another host, to whose signed URL `server` redirects."""
    with HttpServer(folder, token=SIGNATURE) as target:
        redirect(server, target.url("f.h5"))
        yield target


def redirect(server, location, path="f.h5"):
    server.heal()
    server.inject(302, times=None, path=path, headers={"Location": location})


def date(seconds):
    return email.utils.formatdate(seconds, usegmt=True)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "1"}),
        (503, {"Retry-After": date(1_000_001), "Date": date(1_000_000)}),
        (429, {"RateLimit": '"resolvers";r=0;t=1'}),
    ],
    ids=["seconds", "date by the server's clock", "rate limit"],
)
def test_a_pause_is_waited_out_when_a_file_is_opened(server, few_tries, status, headers):
    server.inject(500, times=2)
    server.inject(status, headers=headers)
    services.version_of(server.url("f.h5"))
    *_, asked, following = server.requests()
    assert asked.fault == status and following.time - asked.time >= 1


@pytest.mark.slow
def test_all_processes_wait_out_a_pause_and_no_worker_is_taken_for_hung(serve, server):
    daemon = serve({"a": {"files": server.url("f.h5")}}, workers=2, task_timeout=4)
    with daemon.connect("a") as dataset, ThreadPoolExecutor() as threads:
        server.reset()
        server.inject(429, headers={"Retry-After": "9"})
        reloading = threads.submit(daemon.reload)
        wait_for(lambda: "asks for a pause of 9 s" in daemon.log)
        assert np.array_equal(epoch(dataset, 100)["x"], X)
        reloading.result()
    asked, *following = server.requests()
    assert min(request.time for request in following) >= asked.time + 9
    assert "reload done" in daemon.log and "is replaced" not in daemon.log


def test_too_long_a_pause_is_an_error_and_the_service_is_still_left_alone(server):
    version = services.version_of(server.url("f.h5"))
    server.inject(429, headers={"Retry-After": "3600"})
    with pytest.raises(DataError, match=r"pause of 3,600 s in all, and h5feed waits at most 900 s"):
        services.fetch(version, 0, 9)
    with pytest.raises(ConfigError, match="try again later"):
        services.version_of(server.url("other.h5"))
    assert len(server.requests()) == 2


@pytest.mark.parametrize("value", ["0", "-5", "soon", date(0), "Sun, 99 Jan 99999999999 1:1:1 GMT"])
def test_a_retry_after_that_asks_for_no_pause_ends_like_any_fault(server, few_tries, value):
    server.inject(503, times=None, headers={"Retry-After": value})
    with pytest.raises(ConfigError, match="answers 503, in 3 tries"):
        services.version_of(server.url("f.h5"))


@pytest.mark.slow
def test_one_redirect_serves_all_workers_and_takes_no_credentials_along(serve, server, target):
    url = server.url("f.h5").replace("//", "//me:password@") + "?token=own"
    daemon = serve({"a": {"files": url}}, workers=2)
    with daemon.connect("a") as dataset:
        assert np.array_equal(epoch(dataset, 100)["x"], X)
    [request] = server.requests()
    assert request.authorization == f"Basic {base64.b64encode(b'me:password').decode()}"
    assert len(target.requests()) > 1
    assert not any(request.authorization for request in target.requests())


def test_credentials_stay_with_a_target_on_the_same_host(server):
    redirect(server, server.url("other.h5"))
    version = services.version_of(server.url("f.h5").replace("//", "//me:password@"))
    services.fetch(version, 0, 9)
    assert [request.path for request in server.requests()] == ["/f.h5", "/other.h5", "/other.h5"]
    assert all(request.authorization for request in server.requests())


@pytest.mark.parametrize("end", ["expired", "gone"])
def test_a_target_that_has_ended_is_asked_for_once_by_all_threads(folder, server, target, end):
    version = services.version_of(server.url("f.h5"))
    with HttpServer(folder) as mirror, ThreadPoolExecutor(16) as threads:
        target.change_token("renewed") if end == "expired" else target.close()
        redirect(server, (target if end == "expired" else mirror).url("f.h5"))
        parts = threads.map(lambda start: services.fetch(version, start, start + 9), range(64))
        stored = (folder / "f.h5").read_bytes()
        assert list(parts) == [stored[start : start + 9] for start in range(64)]
    assert len(server.requests()) == 2


def test_a_url_that_leads_elsewhere_now_is_another_version(server, target):
    old = services.version_of(server.url("f.h5"))
    redirect(server, target.url("other.h5"))
    assert services.version_of(server.url("f.h5")).key != old.key
    with pytest.raises(DataError, match="it was replaced"):
        services.fetch(old, 0, 9)


def test_a_targets_signature_appears_in_no_error(server, target):
    version = services.version_of(server.url("f.h5"))
    target.change_token("renewed")
    with pytest.raises(DataError, match="access is refused") as caught:
        services.fetch(version, 0, 9)
    assert SIGNATURE not in str(caught.value)


@pytest.mark.parametrize("page", ["short.html", "long.html"])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_login_page_is_named_when_a_file_is_opened_and_later(server, page, ranges):
    version = services.version_of(server.url("f.h5"))
    redirect(server, f"/{page}")
    if not ranges:
        server.inject("ignore-range", times=None)
    with pytest.raises(DataError, match="a web page, as for a login"):
        services.fetch(version, 8192, 16384)
    with pytest.raises(ConfigError, match="a web page, as for a login"):
        services.version_of(server.url("f.h5"))


@pytest.mark.parametrize(
    ("fault", "headers", "cause"),
    [
        (302, {"Location": "/f.h5"}, "redirects in a loop"),
        (302, {"Location": "file:///etc/hostname"}, "a redirect from it, is not a valid URL"),
        ("headers", {"Content-Encoding": "gzip"}, "Content-Encoding gzip"),
        ("ignore-range", {"Content-Encoding": "br"}, "Content-Encoding br"),
        ("ignore-range", {"Content-Type": "text/html"}, "ignores ranges"),
        ("headers", {"Content-Range": None}, "no valid Content-Range"),
        ("headers", {"Content-Range": "bytes 1-4096/9000"}, "another range"),
    ],
)
def test_an_answer_that_is_not_the_file_gets_its_own_cause(server, fault, headers, cause):
    server.inject(fault, times=None, headers=headers)
    with pytest.raises(ConfigError, match=cause) as caught:
        services.version_of(server.url("f.h5"))
    assert "tries" not in str(caught.value)


@pytest.mark.parametrize("answer", ["headers", "ignore-range"])
def test_an_empty_file_is_called_empty(server, answer):
    server.inject(answer)
    with pytest.raises(ConfigError, match="it is empty"):
        services.version_of(server.url("empty.h5"))


def test_a_file_is_read_whatever_harmless_labels_it_has(folder, server):
    labels = {"Content-Type": "text/html", "Retry-After": "3600"}
    server.inject("headers", times=None, headers=labels)
    version = services.version_of(server.url("f.h5"))
    assert services.fetch(version, 0, 99) == (folder / "f.h5").read_bytes()[:99]


@pytest.mark.parametrize("part", ["drip-headers", "drip-body"])
def test_a_server_that_drips_bytes_times_out(server, few_tries, part):
    server.inject(part, times=None)
    with pytest.raises(ConfigError, match="sends too slowly, in 3 tries"):
        services.version_of(server.url("f.h5"))


@pytest.mark.slow
def test_a_slow_but_steady_answer_may_take_longer_than_the_timeout(folder, few_tries):
    with HttpServer(folder, bandwidth=3 << 20) as server:
        version, began = services.version_of(server.url("f.h5")), time.monotonic()
        assert services.fetch(version, 0, version.size) == (folder / "f.h5").read_bytes()
        assert time.monotonic() - began > 0.6
