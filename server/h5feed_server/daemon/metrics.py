"""Prometheus metrics and health checks over HTTP, on threads that only read the latest status.

Labels come from the config and from fixed lists, never from clients, so the number of series is
bounded however many trainers come and go.
"""

import contextlib
import logging
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, get_args

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_server.daemon.status import Cause, DaemonStatus

log = logging.getLogger("h5feed")

_STUCK_AFTER = 30
"""Seconds without a new status. The dispatcher makes one about every second."""
_CONNECTIONS, _SILENCE = 32, 5
"""Idle connections must not use up the descriptors that trainers need."""


@contextlib.contextmanager
def serve_metrics(address: tuple[str, int], latest: Callable[[], DaemonStatus]) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(latest))
    ProcessCollector(registry=registry)
    try:
        server = _MetricsServer(address, registry, latest)
    except (OSError, TypeError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "that is not a host's name"
        raise ConfigError(
            f"cannot serve metrics at {printable(address[0])}:{address[1]}: {reason}; set metrics "
            "to a free port at an address of this host"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _StatusCollector(Collector):
    """Turns the latest status into metrics."""

    def __init__(self, latest: Callable[[], DaemonStatus]) -> None:
        self._latest = latest

    def collect(self) -> Iterable[Metric]:
        status = self._latest()
        memory, cache, workers = status.memory, status.cache, status.workers
        datasets = {printable(dataset.name): dataset for dataset in status.datasets}
        waits: dict[str, list[float]] = {name: [] for name in datasets}
        for trainer in status.trainers:
            waits.get(printable(trainer.dataset), []).append(trainer.waiting)

        def by_dataset(kind: type[Counter | Gauge], name: str, text: str, key: str) -> Metric:
            values = {name: getattr(dataset, key) for name, dataset in datasets.items()}
            return _labelled(kind, name, text, "dataset", values)

        yield Gauge("h5feed_ready", "Whether the datasets are loaded.", status.ready)
        causes = {cause: cause == status.limit.cause for cause in get_args(Cause)}
        yield _labelled(Gauge, "h5feed_limit", "1 for what limits the rate.", "cause", causes)

        served = {name: dataset.state == "served" for name, dataset in datasets.items()}
        yield _labelled(Gauge, "h5feed_dataset_up", "Whether it is served.", "dataset", served)
        loading = {name: dataset.state == "loading" for name, dataset in datasets.items()}
        yield _labelled(
            Gauge, "h5feed_dataset_loading", "Whether it is loading.", "dataset", loading
        )
        failed = {
            name: bool(dataset.error or dataset.reload_error) for name, dataset in datasets.items()
        }
        text = "Whether its latest load or reload failed."
        yield _labelled(Gauge, "h5feed_dataset_load_failed", text, "dataset", failed)
        yield by_dataset(Gauge, "h5feed_dataset_samples", "Its length.", "length")
        yield by_dataset(Counter, "h5feed_served_batches", "Batches sent.", "batches")
        yield by_dataset(Counter, "h5feed_served_samples", "Samples sent.", "samples")
        yield by_dataset(Counter, "h5feed_served_bytes", "Bytes of batches sent.", "bytes")
        yield by_dataset(Counter, "h5feed_failed_batches", "Batches that failed.", "errors")
        counts = {name: len(fractions) for name, fractions in waits.items()}
        yield _labelled(Gauge, "h5feed_trainers", "Connected trainers.", "dataset", counts)
        longest = {name: max(fractions, default=0) for name, fractions in waits.items()}
        text = "The largest share of its time that a trainer waits for batches."
        yield _labelled(Gauge, "h5feed_trainer_waiting_ratio", text, "dataset", longest)

        yield Gauge("h5feed_memory_budget_bytes", "The memory setting.", memory.budget)
        uses = {"blocks": memory.blocks, "slots": memory.slots}
        yield _labelled(Gauge, "h5feed_memory_used_bytes", "Memory in use.", "use", uses)
        yield Counter("h5feed_cache_hits", "Samples found decoded.", cache.hits)
        yield Counter("h5feed_cache_misses", "Samples that had to be decoded.", cache.misses)
        yield Counter("h5feed_disk_cache_hits", "Entries found in cache_dir.", cache.disk_hits)
        yield Counter("h5feed_disk_cache_misses", "Entries not found there.", cache.disk_misses)
        yield Counter("h5feed_disk_cache_damaged", "Entries found damaged.", cache.disk_damaged)
        decoded = status.storage.decoded_bytes
        yield Counter("h5feed_decoded_bytes", "Bytes decoded from compressed chunks.", decoded)
        yield Counter("h5feed_fetched_bytes", "Bytes read from URLs.", status.storage.fetched_bytes)
        yield Counter("h5feed_fetch_requests", "Ranges read from URLs.", status.storage.requests)

        yield Gauge("h5feed_workers", "Reader processes.", workers.count)
        yield Counter("h5feed_worker_restarts", "Workers that were replaced.", workers.restarts)
        yield Counter("h5feed_worker_busy_seconds", "Time spent on tasks.", workers.busy_seconds)


def _labelled(
    kind: type[Counter | Gauge], name: str, text: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class _MetricsServer(socketserver.ThreadingTCPServer):
    """The listener. It is no `HTTPServer`, whose start waits for a reverse DNS lookup."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _CONNECTIONS

    def __init__(
        self,
        address: tuple[str, int],
        registry: CollectorRegistry,
        latest: Callable[[], DaemonStatus],
    ) -> None:
        self.address_family = min(
            (found[0] for found in socket.getaddrinfo(*address, type=socket.SOCK_STREAM)),
            key=lambda family: family != socket.AF_INET,
        )
        self.registry, self.latest = registry, latest
        self._room = threading.Semaphore(_CONNECTIONS)
        super().__init__(address, _RouteHandler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a request for metrics failed", exc_info=True)


class _RouteHandler(MetricsHandler):
    """Answers one HTTP request."""

    server: _MetricsServer
    timeout = _SILENCE

    def do_GET(self) -> None:
        route, status = self.path.partition("?")[0], self.server.latest()
        if route == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif route not in ("/healthz", "/readyz"):
            self._answer(HTTPStatus.NOT_FOUND, "there are /metrics, /healthz and /readyz")
        elif (silent := time.time() - status.time) > _STUCK_AFTER:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, f"stuck for {silent:.0f} s")
        elif route == "/readyz" and not status.ready:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, "loading the datasets")
        else:
            self._answer(HTTPStatus.OK, "ok")

    def _answer(self, code: HTTPStatus, text: str) -> None:
        self.send_response(code)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())
