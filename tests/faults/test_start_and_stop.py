import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from tests.daemons import TRANSPORTS, has_ended, run, wait_for
from tests.faults.streams import Streams


@pytest.fixture(scope="module")
def daemon(serve_module, datasets):
    return serve_module(datasets, workers=1)


def second_daemon(daemon, address):
    done = run("serve", daemon.config, "--listen", address)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.slow
def test_a_second_daemon_on_a_taken_address_harms_nothing(daemon, undisturbed, values):
    streams = Streams(undisturbed, [daemon.ipc, daemon.tcp])
    streams.take(3)
    assert f"another daemon listens at {daemon.ipc}" in second_daemon(daemon, daemon.ipc)
    assert f"cannot listen at {daemon.tcp}" in second_daemon(daemon, daemon.tcp)
    (daemon.folder / "feed.sock.lock").unlink()  # As a cleaner of /tmp might.
    assert "another daemon listens" in second_daemon(daemon, daemon.ipc)
    streams.finish()
    assert not any(loader.stats["reconnects"] for _, loader in streams.loaders)
    for transport in TRANSPORTS:
        assert np.array_equal(daemon.connect("plain", transport)[0]["x"], values[0])


def test_a_regular_file_at_the_address_is_left_alone(daemon):
    (path := daemon.folder / "thesis").write_text("years of work")
    assert "is not a socket" in second_daemon(daemon, f"ipc://{path}")
    assert path.read_text() == "years of work"
    assert list(daemon.folder.glob("thesis*")) == [path]


def test_a_path_that_is_too_long_for_a_socket_is_refused(daemon):
    assert "choose a shorter one" in second_daemon(daemon, f"ipc://{daemon.folder}/{'x' * 107}")


def catches_sigterm(pid):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> signal.SIGTERM - 1 & 1


MOMENTS = {
    "starting": lambda daemon: catches_sigterm(daemon.process.pid),
    "importing": lambda daemon: daemon.workers(),
    "loading": lambda daemon: is_listening(daemon.tcp),
}


def is_listening(address):
    with socket.socket() as caller:
        return not caller.connect_ex(("127.0.0.1", int(address.rpartition(":")[2])))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("moment", MOMENTS)
def test_sigterm_during_the_start_gives_status_0(serve, datasets, moment):
    daemon = serve(datasets, start=False).start(wait=False)
    wait_for(lambda: MOMENTS[moment](daemon))
    workers = daemon.workers()
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log
    assert not list(daemon.folder.glob("feed.sock*"))
    wait_for(lambda: all(map(has_ended, workers)))


@pytest.mark.slow
def test_sigterm_waits_for_neither_workers_nor_trainers(serve, datasets, undisturbed):
    daemon = serve(datasets)
    streams = Streams(undisturbed, [daemon.ipc, daemon.tcp])
    streams.take(2)  # They have batches on the way, and read none of them.
    workers = daemon.workers()
    workers[0].suspend()
    (daemon.folder / "feed.sock").unlink()
    (daemon.folder / "feed.sock").write_text("not the daemon's")
    deadline = time.monotonic() + 20
    while daemon.process.poll() is None:  # An impatient operator, up to its last instruction.
        assert time.monotonic() < deadline
        daemon.process.send_signal(signal.SIGTERM)
        time.sleep(0.002)
    assert daemon.process.returncode == 0
    assert all(map(has_ended, workers))
    assert [path.name for path in daemon.folder.glob("feed.sock*")] == ["feed.sock"]


@pytest.mark.slow
def test_a_read_only_file_system_is_served(serve, datasets, folder, values):
    # The mount is seen by this one command and ends with it.
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, str(folder)]
    if (
        not shutil.which("unshare")
        or subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        pytest.skip("mount namespaces cannot be made here")
    daemon = serve(datasets, prefix=prefix, workers=1)
    assert np.array_equal(daemon.connect("hostile")[:]["x"], values)
