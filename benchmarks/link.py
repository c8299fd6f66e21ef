"""Two new network namespaces, joined by a wire with a delay. It needs root.

The wire is VDE's `wirefilter` between two tap devices, which works on kernels without netem. No
device is made in the host's own namespace, so no packet can leave the pair.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import Unavailable

DAEMON_HOST = "10.77.0.1"
TRAINER_HOST = "10.77.0.2"
CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Namespace:
    """A network namespace that `link` has made, and will delete."""

    name: str

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows inside this namespace."""
        return ["ip", "netns", "exec", self.name]

    def ip(self, arguments: str) -> str:
        return subprocess.check_output(["ip", "-n", self.name, *arguments.split()], text=True)

    def enter(self) -> None:
        """Move this thread, and the threads that it starts from now on."""
        with Path("/run/netns", self.name).open() as handle:
            if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter the namespace {self.name}")


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[Namespace]:
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        yield Namespace(name)
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def _running(command: list[str], ready: Callable[[], bool]) -> Iterator[None]:
    # Both VDE programs end when their input does, so they also end with this process.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **quiet) as process:
        try:
            deadline = time.monotonic() + 10
            while not ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"did not start: {' '.join(command)}")
                time.sleep(0.02)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def link(round_trip_ms: int) -> Iterator[tuple[Namespace, Namespace]]:
    """The daemon's namespace and the trainer's."""
    if os.geteuid() or not all(map(shutil.which, ["ip", "vde_switch", "wirefilter"])):
        raise Unavailable("it needs root, iproute2, vde-switch and vde-wirefilter")
    name = f"h5feed-{os.getpid()}-{round_trip_ms}ms"
    with (
        _namespace(f"{name}-daemon") as near,
        _namespace(f"{name}-trainer") as far,
        tempfile.TemporaryDirectory() as folder,
    ):
        for tap in ("near", "far"):
            near.ip(f"tuntap add {tap} mode tap")
            near.ip(f"link set {tap} up")
        hub = Path(folder, "hub")
        switch = ["vde_switch", "--hub", "--tap", "near", "--sock", str(hub)]
        wire = ["wirefilter", "-v", f"{hub}:tap://far", "-d", str(round_trip_ms / 2)]
        with (
            _running(near.prefix + switch, (hub / "ctl").exists),
            _running(near.prefix + wire, lambda: "LOWER_UP" in near.ip("link show far")),
        ):
            near.ip(f"link set far netns {far.name}")  # An open tap keeps working when moved.
            for side, tap, host in ((near, "near", DAEMON_HOST), (far, "far", TRAINER_HOST)):
                side.ip(f"address add {host}/30 dev {tap}")
                side.ip(f"link set {tap} up")
            yield near, far
