"""One dataset's trouble is its own."""

import os
import re
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import h5feed
from h5feed._net.connection import daemon_status
from h5feed_server.daemon.metrics import serve_metrics
from tests.daemons import H5FEED, free_port, wait_for
from tests.data.files import counting, epoch, gzip, write

TRANSFORMS = """
import os, time

def wait(sample, rng, gate):
    while not os.path.exists(gate):
        time.sleep(0.01)
    return sample

def crash(sample, rng, tally):
    if sample["_index"] == 5:
        with open(tally, "a") as file:
            file.write("x")
        os._exit(1)
    return sample
"""


def get(host, port, route):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{host}:{port}{route}") as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


@pytest.mark.slow
def test_each_loads_or_fails_by_itself_and_a_reload_tries_again(serve, tmp_path):
    good, port, gate = write(tmp_path / "good.h5", x=range(9)), free_port(), tmp_path / "gate"
    datasets = {
        "slow": {"files": good, "transform": "own:wait", "transform_args": {"gate": gate}},
        "missing": {"files": tmp_path / "missing.h5"},
        "small": {"files": write(tmp_path / "small.h5", x=range(7))},
    }
    daemon = serve(datasets, start=False, metrics=f"127.0.0.1:{port}")
    (daemon.folder / "own.py").write_text(TRANSFORMS)
    daemon.start(wait=False)

    def status():
        return {one["name"]: one for one in daemon_status(daemon.ipc)["datasets"]}

    with daemon.connect("small") as small:
        assert epoch(small, 3)["x"].tolist() == [*range(7)]
    with pytest.raises(h5feed.ConfigError, match=r"missing\.h5: No such file"):
        daemon.connect("missing")
    assert [one["state"] for one in status().values()] == ["loading", "failed", "served"]
    assert get("127.0.0.1", port, "/readyz")[0] == 503
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(lambda: daemon.connect("slow").close())
        gate.touch()
        waiting.result()
    wait_for(lambda: get("127.0.0.1", port, "/readyz")[0] == 200)
    metrics = get("127.0.0.1", port, "/metrics")[1]
    assert 'h5feed_dataset_up{dataset="missing"} 0' in metrics
    assert 'h5feed_dataset_up{dataset="small"} 1' in metrics
    assert "not served: missing: " in daemon.log

    write(tmp_path / "missing.h5", x=range(5))
    daemon.reload(datasets | {"small": {"files": tmp_path / "absent.h5"}})
    assert [one["length"] for one in status().values()] == [9, 5, 7]
    assert "absent.h5" in status()["small"]["reload_error"]


@pytest.mark.slow
def test_a_config_of_which_nothing_can_be_served_ends_the_daemon(serve, tmp_path):
    daemon = serve({"a": {"files": tmp_path / "absent.h5"}}, start=False, workers=1)
    done = subprocess.run([*H5FEED, "serve", daemon.config], capture_output=True, timeout=60)
    assert done.returncode and b"absent.h5" in done.stderr


@pytest.mark.slow
def test_a_deadly_sample_costs_three_workers_as_its_error_says(serve, tmp_path):
    tally = tmp_path / "tally"
    keys = {"transform": "own:crash", "transform_args": {"tally": tally}}
    daemon = serve({"a": {"files": write(tmp_path / "f.h5", x=range(12)), **keys}}, start=False)
    (daemon.folder / "own.py").write_text(TRANSFORMS)
    with daemon.start().connect("a") as dataset:
        for _ in range(2):
            with pytest.raises(h5feed.DataError, match=r"sample 5, .* has ended 3 workers"):
                epoch(dataset, 4)
    assert os.path.getsize(tally) == 3


@pytest.mark.slow
def test_another_client_is_served_while_a_loader_starts_on_500_fields(serve, tmp_path):
    values = counting(4000, 8)
    wide = write(tmp_path / "wide.h5", **{f"f{n}": gzip(values, 4000, 2) for n in range(500)})
    datasets = {
        "wide": {"files": wide, "fields": {f"f{n}": f"f{n}" for n in range(500)}},
        "small": {"files": write(tmp_path / "small.h5", x=range(7))},
    }
    daemon, progress = serve(datasets, workers=1), set()

    def first_batch():
        with daemon.connect("wide") as dataset, h5feed.Loader(dataset, 8, shuffle=True) as loader:
            return len(next(iter(loader)))

    with daemon.connect("small") as small, ThreadPoolExecutor() as threads:
        starting = threads.submit(first_batch)
        while not starting.done():
            assert small[3]["x"] == 3
            progress.add(daemon_status(daemon.ipc)["storage"]["decoded_bytes"])
    assert starting.result() == 500
    assert len(progress) > 2, "the only worker decoded all fields in one go"


def test_a_private_server_warns_its_client_of_a_cache_dir_that_it_cannot_use(tmp_path):
    path = write(tmp_path / "f.h5", x=range(7))
    with pytest.warns(UserWarning, match="cache_dir .* cannot be used"):
        dataset = h5feed.open(path, cache_dir=path / "cache", workers=1)
    with dataset:
        assert dataset[3]["x"] == 3


def test_metrics_are_served_on_a_name_with_only_an_ipv6_address():
    named = re.search(r"^::1\s.*\bip6-localhost\b", Path("/etc/hosts").read_text(), re.MULTILINE)
    try:
        with socket.create_server(("::1", 0), family=socket.AF_INET6) as listener:
            port = listener.getsockname()[1]
    except OSError:
        pytest.skip("needs IPv6 on loopback")
    with serve_metrics(("ip6-localhost" if named else "::1", port), lambda: None):
        assert get("[::1]", port, "/other")[0] == 404
