"""Real daemons and commands for tests, started as users start them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

import h5feed
from h5feed._net.connection import daemon_status

H5FEED = [sys.executable, "-m", "h5feed_server"]
CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
TRANSPORTS = ["ipc", "tcp"]


def run(*arguments, **options):
    """The finished `h5feed` command, with its output as text."""
    command = [*H5FEED, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def importing_from(folder):
    """The environment, for processes that must find this folder's modules first."""
    search_path = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


def wait_for(condition, within=30):
    """The condition's first true value."""
    deadline = time.monotonic() + within
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.01)
    return value


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def toml(value):
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


class Daemon:
    """`h5feed serve` on a config in `folder`, with a socket there and a loopback port."""

    def __init__(self, folder, datasets, *, prefix=(), env=None, **server):
        self.folder = Path(folder)
        self.config = self.folder / "feed.toml"
        self.ipc, self.tcp = f"ipc://{self.folder}/feed.sock", f"tcp://127.0.0.1:{free_port()}"
        self.server = {"listen": [self.ipc, self.tcp], "workers": 2, "memory": "1GiB"} | server
        if not server.keys() & {"listen", "token_file", "encrypt"}:
            self.server.setdefault("insecure", True)  # Raw clients then need no token.
        self._prefix, self._env = prefix, env
        self.process = None
        self.configure(datasets)

    def configure(self, datasets):
        self.config.write_text(f"server = {toml(self.server)}\ndatasets = {toml(datasets)}\n")

    def start(self, wait=True):
        with (self.folder / "log").open("w") as log:
            command = [*self._prefix, *H5FEED, "serve", str(self.config)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._env)
        if wait:
            wait_for(lambda: "h5feed.connect(" in self.log or self.process.poll() is not None, 100)
            assert self.process.poll() is None, self.log
        return self

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def address(self, transport="ipc"):
        return getattr(self, transport)

    def connect(self, name, transport="ipc", **options):
        return h5feed.connect(name, self.address(transport), **options)

    def status(self):
        return daemon_status(self.ipc)

    def workers(self):
        return [one for one in psutil.Process(self.process.pid).children() if not has_ended(one)]

    def reload(self, datasets=None):
        """Sends SIGHUP, and waits until the daemon has said how that went."""
        if datasets is not None:
            self.configure(datasets)
        before = self.log.count("reload ")
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.log.count("reload ") > before, 100)

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        return self.process.wait(20)

    def kill(self):
        self.stop(signal.SIGKILL)
