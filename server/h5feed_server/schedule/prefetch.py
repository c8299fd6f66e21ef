"""How far a client should ask ahead, and how many batches it may bundle in one request.

A request costs the trainer, the dispatcher and a worker the same whatever its size. So a trainer
that takes batches quickly asks for several at a time, and cuts them apart itself.
"""

from typing import NamedTuple

from h5feed_protocol import limits
from h5feed_server.plan.spec import BatchSpec

_AHEAD_PER_WORKER = 64 << 20
_BUNDLED_SAMPLES = 1 << 17
"""A worker plans a read in several arrays of that length."""


class _RoundTrip(NamedTuple):
    """What is needed to cover a transport's round trip."""

    bytes: int
    batches: int
    reads: int
    bundle_bytes: int


_LOCAL = _RoundTrip(16 << 20, 64, 0, 64 << 20)
# The batches of a remote bundle are copied out of a frame, so it is small.
_REMOTE = _RoundTrip(64 << 20, 128, 32, 256 << 10)


class Prefetch(NamedTuple):
    """How far one client should ask ahead."""

    batches: int
    reads: int = 0
    """The reads to keep open, however many batches each has."""
    bundle: int = 1
    """The most batches in one, where memory is ample."""
    bundle_bytes: int = 0


def prefetch_for(spec: BatchSpec, batch_bytes: int, workers: int, remote: bool) -> Prefetch:
    """Enough to keep the workers busy and to cover the round trip."""
    start, size, trip = spec.start, max(batch_bytes, 1), _REMOTE if remote else _LOCAL
    count = start.batch_size or 1
    busy = min(_AHEAD_PER_WORKER * workers // size, 2 * workers + 8)
    enough = min(max(busy, min(trip.bytes // size, trip.batches), 3), _REMOTE.batches)
    batches = min(start.prefetch or enough, limits.MAX_PENDING_SAMPLES // count)
    # Padding follows from a batch's own samples, so it would differ in a bundle.
    if spec.padded or not start.batch_size:
        return Prefetch(batches)
    reads = min(max(workers + 2, trip.reads), batches)
    weight = max(size, count * spec.sample_weight)
    bundle = min(trip.bundle_bytes // weight, _BUNDLED_SAMPLES // count, limits.MAX_BUNDLE)
    if start.prefetch:
        bundle = min(bundle, batches // reads)
    return Prefetch(batches, reads, bundle, trip.bundle_bytes) if bundle > 1 else Prefetch(batches)
