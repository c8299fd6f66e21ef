"""Finds and starts the private server of `h5feed.open`.

Its address follows from the launch, so the ranks of one launch meet there without being told.
"""

import contextlib
import hashlib
import json
import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from h5feed._target import DaemonTarget
from h5feed_protocol import addresses
from h5feed_protocol.errors import ConfigError, ServerUnavailable
from h5feed_protocol.messages import VERSION

_LAUNCH = "H5FEED_LAUNCH"
_MARKS_OF_A_LAUNCH = ("MASTER_ADDR", "MASTER_PORT"), ("SLURM_JOB_ID", "SLURM_STEP_ID")


def private_target(workers: object, memory: object) -> DaemonTarget:
    settings = json.dumps({"workers": workers, "memory": memory})
    # A launcher may spell the script's path otherwise than the user did.
    script = os.path.normpath(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    identity = ascii([_launch(), script, sys.prefix, VERSION, settings])
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return DaemonTarget(
        (addresses.parse(f"ipc://{addresses.user_folder()}/{name}"),), settings=settings
    )


def _launch() -> str:
    """A name that all ranks of a launch have in common, and that this process's children get."""
    if _LAUNCH not in os.environ:
        marks = ([os.environ.get(name) for name in names] for names in _MARKS_OF_A_LAUNCH)
        parent = multiprocessing.parent_process()
        own = f"child of {parent.pid}" if parent else secrets.token_hex(8)
        os.environ[_LAUNCH] = str(next(filter(all, marks), own))
    return os.environ[_LAUNCH]


@contextlib.contextmanager
def starter(target: DaemonTarget) -> Iterator[Callable[[], None]]:
    """Gives what to call when nothing listens. A server that it starts lasts through the block."""
    lines: list[socket.socket] = []

    def start() -> None:
        if target.settings is None:
            return
        if lines:
            try:
                reason = lines[0].recv(4096, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return  # It is on its way.
            if reason:
                raise ConfigError(reason.decode(errors="replace"))
        if len(lines) > 4:
            raise ServerUnavailable(
                "the private server ends as soon as it is started; see its output, and check "
                "the installation"
            )
        lines.insert(0, _spawn(target))

    try:
        yield start
    finally:
        for line in lines:
            line.close()


def _spawn(target: DaemonTarget) -> socket.socket:
    module, address = "h5feed_server.daemon.private", str(target.addresses[0])
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, address, str(target.settings)],
            stdin=theirs.fileno(),
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # Ctrl-C in a notebook must not end it.
        )
    threading.Thread(target=child.wait, name="h5feed-reaper", daemon=True).start()
    return ours
