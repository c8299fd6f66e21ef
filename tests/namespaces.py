"""Two hosts on one machine: new network namespaces, joined by a virtual cable.

No device is made in the machine's own namespace and neither host has a route, so no packet can
leave the pair.
"""

import contextlib
import secrets
import shutil
import subprocess
from dataclasses import dataclass

import pytest

INTERFACE = "cable"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    @property
    def prefix(self):
        """Runs the command that follows on this host, with the same process id."""
        return ["ip", "netns", "exec", self.namespace]

    def ip(self, arguments):
        subprocess.run(["ip", "-n", self.namespace, *arguments.split()], check=True)


@contextlib.contextmanager
def _host(address):
    host = Host(f"h5feed-{secrets.token_hex(4)}", address)
    made = subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True, text=True)
    if made.returncode:
        pytest.skip(f"network namespaces cannot be made here: {made.stderr.strip()}")
    try:
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


@contextlib.contextmanager
def linked_hosts():
    """Two `Host`s that reach only each other. Skips the test where they cannot be made."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    with _host("10.77.0.1") as first, _host("10.77.0.2") as second:
        first.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second.namespace}")
        for host in (first, second):
            host.ip(f"address add {host.address}/30 dev {INTERFACE}")
            host.ip(f"link set {INTERFACE} up")
            host.ip("link set lo up")
        yield first, second


def as_pid_1():
    """A prefix that makes a command the first process of a namespace, as in a container."""
    prefix = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("PID namespaces cannot be made here")
    return prefix
