"""A worker as a process: how it is started, and its first steps.

This imports little, so that a server can start its workers before it loads anything else.
"""

import contextlib
import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

from h5feed_server.workers.pipe import Pipe

_SET_PARENT_DEATH_SIGNAL = 1
_OPEN_FILES = 1 << 16
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_THREAD_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""Under these, every worker whose transform imports PyTorch would bind itself to the first core."""


class Process(NamedTuple):
    """A started worker, and the dispatcher's end of its pipe."""

    child: subprocess.Popen[bytes]
    pipe: Pipe


def raise_open_files() -> None:
    """The limit is often kept low only for `select`'s sake."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def spawn_all(count: int) -> list[Process]:
    raise_open_files()
    return [spawn() for _ in range(count)]


def spawn() -> Process:
    """Call it from the main thread: Linux ties the worker's life to the thread that starts it."""
    ours, theirs = socket.socketpair()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_environment(),
            start_new_session=True,  # Ctrl-C is for the daemon, which then stops its workers.
        )
    ours.setblocking(False)
    return Process(child, Pipe(ours))


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _THREAD_BINDING}
    # All opens of a file in one process must agree on these two, a transform's own included.
    prefix = inherited.get("HDF5_EXTFILE_PREFIX") or "${ORIGIN}"
    hdf5 = {"HDF5_USE_FILE_LOCKING": "FALSE", "HDF5_EXTFILE_PREFIX": prefix}
    chosen = {
        "H5FEED_EXTFILE_PREFIX": inherited.get("HDF5_EXTFILE_PREFIX", ""),
        "H5FEED_FILE_LOCKING": inherited.get("HDF5_USE_FILE_LOCKING", ""),
    }
    # A worker has no terminal, so a `breakpoint()` is left to `Dataset.debug`.
    chosen["PYTHONBREAKPOINT"] = "0"
    return ONE_THREAD | inherited | hdf5 | chosen


def _main(descriptor: int, parent: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # A worker that is woken then never pushes the trainer or the dispatcher off its core.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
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
