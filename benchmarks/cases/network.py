"""Batches over TCP: on loopback beside a raw stream, and between namespaces with a delay."""

import contextlib
import functools
import socket
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import h5feed
from benchmarks import data
from benchmarks.daemon import H5FEED, NAME, free_port, serve
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.link import DAEMON_HOST, Namespace, link
from benchmarks.processes import Start, together
from benchmarks.trainer import Stream, endless, rate

PORT = 7555


def _raw_rate(
    stack: data.Stack, seconds: float, sides: tuple[Namespace, Namespace] | None = None
) -> float:
    """One process sends a batch's bytes over and over, and another receives them in place."""
    batch = np.ones((stack.batch_size, stack.sample_bytes), "u1")
    address = DAEMON_HOST if sides else "127.0.0.1", free_port()

    def send(start: Start) -> float:
        if sides:
            sides[0].enter()
        with socket.create_server(address) as listener:
            start()
            with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
                while True:
                    connection.sendall(batch)
        return 0

    def receive(start: Start) -> float:
        def batches() -> Stream:
            while connection.recv_into(batch, 0, socket.MSG_WAITALL) == batch.nbytes:
                yield {"x": batch}

        if sides:
            sides[1].enter()
        start()
        with socket.create_connection(address) as connection:
            return rate(batches(), seconds)

    return together([send, receive])[1]


@case
def tcp(bench: Bench) -> Iterator[Figure]:
    """Features over TCP on loopback, with a token, plain and encrypted"""
    stack = data.FEATURES.warmed(bench)
    seconds = bench.seconds(1)
    contenders = {"raw TCP stream": functools.partial(_raw_rate, stack, seconds)}
    with contextlib.ExitStack() as running:
        secret = Path(running.enter_context(tempfile.TemporaryDirectory()), "token")
        subprocess.run([H5FEED, "token", secret], check=True, capture_output=True)
        token = secret.read_text().strip()
        for name, encrypt in {"h5feed": False, "h5feed with CURVE": True}.items():
            address = f"tcp://127.0.0.1:{free_port()}"
            daemon = serve(stack.config(bench), tcp=address, token_file=secret, encrypt=encrypt)
            running.enter_context(daemon)
            dataset = h5feed.connect(NAME, address, token=token, encrypt=encrypt)
            loader = h5feed.Loader(running.enter_context(dataset), stack.batch_size, shuffle=True)
            contenders[name] = functools.partial(rate, endless(loader), seconds)
        rates = bench.race(contenders)
    for name, seen in rates.items():
        yield Figure(name, seen * stack.sample_bytes / 1e9, "GB/s")
    yield ratio("h5feed over raw", rates["h5feed"], rates["raw TCP stream"], at_least=0.8)
    yield ratio("CURVE over plain", rates["h5feed with CURVE"], rates["h5feed"])


def _across(side: Namespace, batch_size: int, seconds: float, _: Start) -> tuple[float, float]:
    """Batches a second from the daemon's namespace, and the round trip as a handshake sees it."""
    side.enter()

    def handshake() -> None:
        socket.create_connection((DAEMON_HOST, PORT), timeout=10).close()

    round_trip = statistics.median(timed(handshake) for _ in range(5))
    with h5feed.connect(NAME, f"tcp://{DAEMON_HOST}:{PORT}") as dataset:
        stream = endless(h5feed.Loader(dataset, batch_size, shuffle=True))
        return rate(stream, seconds) / batch_size, round_trip


@case
def latency(bench: Bench) -> Iterator[Figure]:
    """Batches of 64 table rows between network namespaces, with and without a 10 ms round trip"""
    stack = replace(data.TABLE, batch_size=64).warmed(bench)
    bulk = replace(stack, batch_size=2048)
    with contextlib.ExitStack() as running:
        jobs, wires = {}, {}
        # Both run over the same kind of wire, whose own CPU cost is considerable.
        for name, milliseconds in {"no delay": 0, "delayed": 10}.items():
            wires[name] = near, far = running.enter_context(link(milliseconds))
            listen = {"tcp": f"tcp://{DAEMON_HOST}:{PORT}", "insecure": True}
            running.enter_context(serve(stack.config(bench), prefix=near.prefix, **listen))
            jobs[name] = functools.partial(_across, far, stack.batch_size, bench.seconds(2))

        def run() -> dict[str, float]:
            seen = {}
            for name, job in jobs.items():
                [(seen[name], seen[f"{name} trip"])] = together([job])
                seen[f"{name} raw"] = _raw_rate(bulk, bench.seconds(2), wires[name])
            return seen

        seen = bench.medians(run)
    for name in jobs:
        note = f"round trip {seen[f'{name} trip'] * 1e3:.1f} ms"
        yield Figure(name, seen[name], "batches/s", note=note)
    yield ratio("delayed over no delay", seen["delayed"], seen["no delay"], at_least=0.8)
    yield ratio("the same for a raw TCP stream", seen["delayed raw"], seen["no delay raw"])
