"""Hosts on one machine: new network namespaces, each alone or two joined by a virtual cable.

No device is made in the machine's own namespace and no host has a route, so no packet can leave.
"""

import contextlib
import ctypes
import os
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
    def entered(self):
        """Puts this thread on the host. Sockets, threads and processes that it makes stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as host:
            _enter(host)
            try:
                yield
            finally:
                _enter(home)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextlib.contextmanager
def lone_host(address="127.0.0.1"):
    """A `Host` that has nothing but loopback. Skips the test where it cannot be made."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    host = Host(f"h5feed-{secrets.token_hex(4)}", address)
    made = subprocess.run(["ip", "netns", "add", host.namespace], capture_output=True, text=True)
    if made.returncode:
        pytest.skip(f"network namespaces cannot be made here: {made.stderr.strip()}")
    try:
        host.ip("link set lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "delete", host.namespace], check=True)


@contextlib.contextmanager
def linked_hosts():
    """Two `Host`s that reach only each other. Skips the test where they cannot be made."""
    with lone_host("10.77.0.1") as first, lone_host("10.77.0.2") as second:
        first.ip(f"link add {INTERFACE} type veth peer name {INTERFACE} netns {second.namespace}")
        for host in (first, second):
            host.ip(f"address add {host.address}/30 dev {INTERFACE}")
            host.ip(f"link set {INTERFACE} up")
        yield first, second


def as_pid_1():
    """A prefix that makes a command the first process of a namespace, as in a container."""
    prefix = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("PID namespaces cannot be made here")
    return prefix
