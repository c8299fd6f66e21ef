"""Finds and starts the private server of `h5feed.open`.

Its address follows from the launch, so the ranks of one launch meet there without being told.
"""

import contextlib
import functools
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

from h5feed._net.cores import BINDING_VARIABLES, job_cores, running_on
from h5feed._net.target import DaemonTarget, PrivateServerSpec
from h5feed._ranks import launch
from h5feed_protocol import addresses
from h5feed_protocol.errors import ConfigError, ServerUnavailable
from h5feed_protocol.messages import VERSION

_SERVICE_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN", "HF_ENDPOINT", "FSSPEC_", "REQUESTS_")
_MAX_STARTS = 5
"""A server also ends without a reason where another rank's was quicker, so it is tried again."""


def private_target(
    workers: object, memory: object, variables: Iterable[str] = (), **others: object
) -> DaemonTarget:
    """Calls that would read files in the same way, within one launch, get the same address.

    `variables` are those of the environment that a user's function may read.
    """
    given = {key: value for key, value in others.items() if value is not None}
    settings = json.dumps({"workers": workers, "memory": memory, **given})
    # HDF5 reads these variables once, and they decide which files and plugins it finds.
    hdf5_variables = sorted(item for item in os.environ.items() if item[0].startswith("HDF5_"))
    server = PrivateServerSpec(settings, tuple(hdf5_variables), os.getcwd())
    # A launcher may spell the script's path otherwise than the user did.
    script = os.path.normpath(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    # A server keeps the endpoints and the credentials that it was started with.
    services = sorted(item for item in os.environ.items() if item[0].startswith(_SERVICE_PREFIXES))
    changed = [(name, os.environ[name]) for name in changed_variables(variables)]
    identity = ascii([launch(), script, sys.prefix, VERSION, *server, services, changed])
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    address = addresses.parse(f"ipc://{addresses.user_folder()}/{name}")
    return DaemonTarget((address,), private=server)


def changed_variables(names: Iterable[str]) -> list[str]:
    first = _first_environment()
    return sorted(name for name in names if os.environ[name] != first.get(name))


@functools.cache
def _first_environment() -> dict[str, str]:
    """As it was at the first `open`, whose server later calls share."""
    return dict(os.environ)


@contextlib.contextmanager
def starter(target: DaemonTarget) -> Iterator[Callable[[], None]]:
    """Gives a function to call when nothing listens, which starts the target's private server.

    The server stays for the whole block. For a daemon's address the function does nothing.
    """
    control_sockets: list[socket.socket] = []

    def start() -> None:
        if target.private is None:
            return
        if control_sockets:
            try:
                reason = control_sockets[-1].recv(4096, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return  # The server that was started last is still starting.
            if reason:
                raise ConfigError(reason.decode(errors="replace"))
        if len(control_sockets) >= _MAX_STARTS:
            raise ServerUnavailable(
                "the private server ends as soon as it is started; see its output, and check "
                "the limits of `ulimit -a` and the installation"
            )
        control_sockets.append(_spawn(str(target.addresses[0]), target.private))

    try:
        yield start
    finally:
        for control in control_sockets:
            control.close()


def _spawn(address: str, server: PrivateServerSpec) -> socket.socket:
    """Starts the server. It stays while the returned socket is open, and reports failure on it."""
    # With OpenMP's binding, each worker that imports torch would bind itself to the first core.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in BINDING_VARIABLES and not name.startswith("HDF5_")
    }
    ours, theirs = socket.socketpair()
    with theirs, running_on(job_cores()):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "h5feed_server.daemon.private", address, server.settings],
            stdin=theirs.fileno(),
            cwd=server.folder if os.path.isdir(server.folder) else None,
            env={"OPENBLAS_NUM_THREADS": "1"} | inherited | dict(server.hdf5_variables),
            start_new_session=True,  # Ctrl-C in a notebook must not end the server.
        )
    threading.Thread(target=child.wait, name="h5feed-reaper", daemon=True).start()
    return ours
