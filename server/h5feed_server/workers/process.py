"""A worker as a process: how it is started, and its first steps.

This imports little, so that a server can start its workers before it loads anything else.
"""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

from h5feed_server.workers.pipe import Pipe

_SET_PARENT_DEATH_SIGNAL = 1
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Process(NamedTuple):
    child: subprocess.Popen[bytes]
    pipe: Pipe


def spawn() -> Process:
    """Call it from the main thread: Linux ties the worker's life to the thread that starts it."""
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_ONE_THREAD | dict(os.environ),
            start_new_session=True,  # Ctrl-C is for the daemon, which then stops its workers.
        )
    ours.setblocking(False)
    return Process(child, Pipe(ours))


def _main(descriptor: int, parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    pipe = Pipe(socket.socket(fileno=descriptor))
    try:
        from h5feed_server.workers.worker import Worker
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        sys.exit(1)
    Worker(pipe).run()


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]))
