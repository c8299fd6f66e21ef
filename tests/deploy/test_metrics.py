import contextlib
import http.client
import re
import socket
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import h5feed
from h5feed._net.connection import daemon_status
from h5feed_server.daemon.metrics import serve_metrics
from h5feed_server.daemon.status import DaemonStatus
from tests.daemons import free_port, wait_for

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "monitoring.md"
HOSTILE = 'x"} 1\nh5feed_forged{a="\\'


@pytest.fixture(scope="module")
def daemon(serve_module, tmp_path_factory):
    path = tmp_path_factory.mktemp("metrics") / "data.h5"
    with h5py.File(path, "w") as file:
        file["x"] = np.arange(100)
    port = free_port()
    datasets = {"train": {"files": path}, HOSTILE: {"files": path}}
    daemon = serve_module(datasets, workers=1, metrics=f"127.0.0.1:{port}")
    daemon.port = port
    return daemon


def get(port, route):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request("GET", route)
        answer = link.getresponse()
        return answer.status, answer.read().decode()


def scrape(daemon):
    families = text_string_to_metric_families(get(daemon.port, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(one.name, *one.labels.values()): one.value for one in samples}


def test_trainers_are_counted_and_add_no_series(daemon):
    before = scrape(daemon)
    with daemon.connect("train") as dataset:
        passes = [iter(h5feed.Loader(dataset, 10)) for _ in range(3)]
        for batches in passes:
            next(batches)
        wait_for(lambda: scrape(daemon)["h5feed_trainers", "train"] == 3)
        wait_for(lambda: scrape(daemon)["h5feed_served_samples_total", "train"] >= 30)
        after = scrape(daemon)

    assert after.keys() == before.keys()
    assert after["h5feed_dataset_samples", "train"] == 100
    assert after["h5feed_memory_budget_bytes",] == 1 << 30
    assert sum(value for key, value in after.items() if key[0] == "h5feed_limit") == 1


def test_the_metrics_are_those_of_the_manual_whatever_a_dataset_is_called(daemon):
    series = scrape(daemon)

    names = {name for name, *_ in series if name.startswith("h5feed")}
    assert names == set(re.findall(r"`(h5feed_\w+)", MANUAL.read_text()))
    assert series["h5feed_dataset_up", HOSTILE.replace("\n", "\\n")] == 1


@pytest.mark.parametrize(
    ("ready", "age", "health", "readiness"),
    [(True, 0, 200, 200), (False, 0, 200, 503), (True, 3600, 503, 503)],
    ids=["serving", "loading", "stuck"],
)
def test_health_and_readiness_tell_loading_from_stuck(daemon, ready, age, health, readiness):
    now, port = daemon_status(daemon.ipc), free_port()
    status = msgspec.convert(now | {"ready": ready, "time": now["time"] - age}, DaemonStatus)
    with serve_metrics(("127.0.0.1", port), lambda: status):
        codes = [get(port, route)[0] for route in ("/healthz", "/readyz?probe", "/")]
    assert codes == [health, readiness, 404]


def test_idle_connections_are_limited_and_leave_the_log_quiet(daemon):
    def healthy():
        with contextlib.suppress(ConnectionError):
            return get(daemon.port, "/healthz") == (200, "ok\n")

    log = daemon.log
    with contextlib.ExitStack() as stack:
        for _ in range(40):
            last = stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 4))
        assert last.recv(1) == b""
    wait_for(healthy)
    assert daemon.log == log


@pytest.mark.slow
def test_a_taken_port_stops_the_start_with_the_remedy(daemon, serve):
    datasets = {"train": {"files": "unread.h5"}}
    second = serve(datasets, workers=1, metrics=daemon.server["metrics"], start=False)

    assert second.start(wait=False).process.wait(100) == 1
    assert re.fullmatch(r"h5feed: cannot serve metrics .* in use; set metrics .*\n", second.log)
