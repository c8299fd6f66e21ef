import contextlib
import json
import multiprocessing
import operator
import os
import pickle
import select
import socket
import socketserver
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import psutil
import pytest
import zmq

import h5feed
from h5feed_protocol import credentials
from h5feed_server.config.load import server_settings
from h5feed_server.daemon.access import check_access
from tests.access.setting import TOKEN, VALUES, reads_right
from tests.daemons import wait_for
from tests.namespaces import linked_hosts

WRONG = "incorrect-horse-battery-staple"


@pytest.fixture(scope="module")
def daemons(serve_module, datasets, token_file):
    curve = {"token_file": token_file}
    modes = {"open": {}, "plain": curve | {"encrypt": False}, "curve": curve}
    modes["own"] = {"insecure": False}
    found = {mode: serve_module(datasets, start=False, workers=1, **modes[mode]) for mode in modes}
    for daemon in found.values():
        daemon.start(wait=False)
    wait_for(lambda: all("h5feed.connect(" in daemon.log for daemon in found.values()), 100)
    return found


@pytest.mark.parametrize("mode", ["plain", "curve"])
def test_the_token_admits_as_an_argument_or_from_the_environment(daemons, mode, monkeypatch):
    daemon, encrypt = daemons[mode], mode == "curve"
    assert reads_right(daemon.connect("data", "ipc"))
    assert reads_right(daemon.connect("data", "tcp", token=f"{TOKEN}\n", encrypt=encrypt))
    monkeypatch.setenv("H5FEED_ADDRESS", f"ipc://{daemon.folder}/absent, {daemon.tcp}")
    monkeypatch.setenv("H5FEED_TOKEN", TOKEN)
    monkeypatch.setenv("H5FEED_ENCRYPT", str(encrypt))
    assert reads_right(h5feed.connect("data"))
    with pytest.raises(h5feed.AuthError):
        h5feed.connect("data", token=WRONG)


@pytest.mark.parametrize(
    ("mode", "token", "encrypt", "remedy"),
    [
        ("plain", None, False, "H5FEED_TOKEN"),
        ("plain", WRONG, False, "the token is wrong"),
        ("plain", TOKEN, True, "encrypt=False or H5FEED_ENCRYPT=0"),
        ("curve", None, False, "H5FEED_TOKEN"),
        ("curve", None, True, "H5FEED_TOKEN"),
        ("curve", WRONG, True, "the token is wrong"),
        ("curve", TOKEN, False, "do not switch encrypt"),
        ("own", TOKEN, True, "the token is wrong"),
        ("open", TOKEN, False, "it has no token"),
        ("open", TOKEN, True, "it has no token"),
    ],
)
@pytest.mark.timeout(60)
def test_a_refusal_is_prompt_and_says_what_to_change(daemons, mode, token, encrypt, remedy):
    with pytest.raises(h5feed.AuthError, match=remedy) as caught:
        daemons[mode].connect("data", "tcp", token=token, encrypt=encrypt, timeout=3600)
    assert "horse" not in str(caught.value)


def test_the_daemons_public_key_alone_admits_nobody(daemons):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        dealer.curve_serverkey = credentials.server_keys(TOKEN).public
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        with dealer.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            dealer.connect(daemons["curve"].tcp)
            refused = refusals.poll(30_000)
            dealer.disable_monitor()
    assert refused


@contextlib.contextmanager
def wiretap(address):
    """A relay's address, and all bytes that pass through it."""
    heard = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            port = int(address.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
                other = {far: self.request, self.request: far}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    heard.extend(data)
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=[0.01], daemon=True).start()
        yield f"tcp://127.0.0.1:{relay.server_address[1]}", heard
        relay.shutdown()


@pytest.mark.parametrize("mode", ["plain", "curve"])
def test_the_wire_never_shows_the_token_and_shows_data_only_without_encrypt(daemons, mode):
    options = {"encrypt": False} if mode == "plain" else {}
    with (
        wiretap(daemons[mode].tcp) as (address, heard),
        h5feed.connect("data", address, token=TOKEN, **options) as dataset,
    ):
        assert reads_right(dataset)
    assert TOKEN.encode() not in heard
    assert (VALUES[0].tobytes() in heard) == (credentials.password(TOKEN) in heard)
    assert (VALUES[0].tobytes() in heard) == (mode == "plain")


def test_the_token_shows_nowhere(daemons):
    daemon = daemons["curve"]
    dataset = daemon.connect("data", "tcp", token=TOKEN)
    loader = h5feed.Loader(dataset, 4)
    next(iter(loader))
    with pytest.raises(h5feed.AuthError) as caught:
        daemon.connect("data", "tcp", token=WRONG)
    processes = [psutil.Process(daemon.process.pid), *daemon.workers()]
    shown = [dataset, vars(dataset), loader, vars(loader), loader.state_dict(), daemon.status()]
    shown += [
        pickle.dumps(dataset),
        pickle.dumps(loader),
        daemon.log,
        traceback.format_exception_only(caught.value),
    ]
    shown += [process.cmdline() for process in processes]
    assert "horse" not in repr(shown)
    assert credentials.password(TOKEN).decode() not in repr(shown)
    assert reads_right(pickle.loads(pickle.dumps(dataset)))


@pytest.mark.slow
def test_a_spawned_child_gets_the_token_and_a_stored_pickle_needs_it_again(daemons, tmp_path):
    dataset = daemons["curve"].connect("data", "tcp", token=TOKEN)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(operator.getitem, (dataset, 3))["x"].tolist() == VALUES[3].tolist()
    (tmp_path / "saved").write_bytes(pickle.dumps(dataset))
    reader = "import pickle; print(pickle.load(open('saved', 'rb'))[3]['x'].tolist())"
    command = {"args": [sys.executable, "-c", reader], "cwd": tmp_path, "capture_output": True}
    assert b"AuthError" in subprocess.run(**command).stderr
    done = subprocess.run(**command, env=os.environ | {"H5FEED_TOKEN": TOKEN})
    assert json.loads(done.stdout) == VALUES[3].tolist()


def test_on_loopback_only_the_daemons_own_user_gets_in_with_no_set_up(
    daemons, runtime_folder, monkeypatch, tmp_path
):
    with wiretap(daemons["own"].tcp) as (address, heard), h5feed.connect("data", address) as own:
        assert reads_right(own)
    assert VALUES[0].tobytes() not in heard
    [token] = Path(runtime_folder).glob("*/loopback.token")
    assert not (token.stat().st_mode | token.parent.stat().st_mode) & 0o077
    monkeypatch.setenv("H5FEED_RUNTIME_DIR", str(tmp_path))  # Another user has another folder.
    with pytest.raises(h5feed.AuthError, match="only its own user"):
        daemons["own"].connect("data", "tcp")


def test_wrong_tokens_are_logged_but_cannot_flood_the_log(daemons):
    for _ in range(30):
        with pytest.raises(h5feed.AuthError):
            daemons["plain"].connect("data", "tcp", token=WRONG, encrypt=False)
    assert 1 <= daemons["plain"].log.count("a client at 127.0.0.1 gave a wrong token") <= 20


@pytest.mark.parametrize(
    "content", [None, b"", b"short", b"two lines\nof a token file", b"\xff" * 32]
)
def test_an_unfit_token_file_is_refused_and_not_taken_for_none(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(h5feed.ConfigError, match="h5feed token FILE"):
        check_access(server_settings({"token_file": str(tmp_path / "token"), "insecure": True}))


def test_encrypt_without_a_token_is_refused():
    with pytest.raises(h5feed.ConfigError, match="encrypt: it needs a token_file"):
        server_settings({"encrypt": True, "insecure": True})


def test_an_unclear_h5feed_encrypt_is_not_taken_for_off(daemons, monkeypatch):
    monkeypatch.setenv("H5FEED_ENCRYPT", "please")
    with pytest.raises(ValueError, match="H5FEED_ENCRYPT"):
        daemons["plain"].connect("data", "tcp", token=TOKEN)


@pytest.mark.parametrize("host", ["*", "0.0.0.0", "[::]", "10.77.0.2", "0"])
def test_settings_that_open_the_daemon_to_other_hosts_are_refused(host):
    listen = ["tcp://localhost:7555", f"tcp://{host}:7555"]  # They are checked, and never bound.
    with pytest.raises(h5feed.ConfigError, match=r"other hosts.*insecure = true"):
        check_access(server_settings({"listen": listen}))
    assert len(check_access(server_settings({"listen": listen[:1]}))) > 40
    assert check_access(server_settings({"listen": listen, "insecure": True})) is None


VISITOR = """
import h5feed, sys
try:
    h5feed.connect("data", sys.argv[1])
except h5feed.AuthError:
    print(h5feed.connect("data", sys.argv[1], token=input())[3]["x"].tolist())
"""


@pytest.mark.slow
def test_beyond_loopback_the_daemon_needs_a_token_and_other_hosts_need_it_too(
    serve, datasets, token_file
):
    with linked_hosts() as (near, far):
        settings = {"prefix": far.prefix, "listen": ["tcp://*:7555"], "workers": 1}
        careless = serve(datasets, start=False, **settings).start(wait=False)
        serve(datasets, token_file=token_file, **settings)
        assert careless.process.wait(60) == 1
        assert "there is no token" in careless.log
        command = [*near.prefix, sys.executable, "-c", VISITOR, f"tcp://{far.address}:7555"]
        output = subprocess.check_output(command, input=TOKEN, text=True, timeout=100)
    assert json.loads(output) == VALUES[3].tolist()
