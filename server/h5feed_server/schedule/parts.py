"""Cuts a job into parts: at shuffle windows, and where it is too large for one task."""

import math

from h5feed_server.schedule.streams import Job, Part, Stream

_TASK_BYTES = 32 << 20
_TASK_SECONDS = 0.025
_MOST_PARTS = 256


def parts_of(stream: Stream, job: Job) -> list[Part]:
    recipe, count = stream.recipe, job.read.count
    windows: tuple[tuple[int | None, int], ...] = job.read.leases or ((None, count),)
    sample = max(stream.sample_weight, job.size // count)
    # A long task would keep other clients waiting, and other workers idle. So a batch is cut by
    # its bytes, a staged one by its time too, and a bundle by its time alone.
    finest = _MOST_PARTS if recipe.staged else job.read.batches
    in_time = max(_TASK_SECONDS / stream.sample_seconds, count / finest)
    most_bytes = _TASK_BYTES * job.read.batches
    small = len(windows) == 1 and sample * count <= most_bytes and count <= in_time
    if small or not recipe.sized:
        return [Part(stream, job, 0, count, windows[0][0])]
    task = max(most_bytes, sample * count // _MOST_PARTS)
    # Shares of one sample would each write its padding, over what the others have read.
    shares = 1 if recipe.padded or recipe.staged else max(math.ceil(sample / task), 1)
    most = min(task / sample if sample else count, in_time)
    parts: list[Part] = []
    first = 0
    for lease, length in windows:
        pieces = min(max(math.ceil(length / most), 1), length)
        for piece in range(pieces):
            start, stop = (first + length * edge // pieces for edge in (piece, piece + 1))
            parts += (Part(stream, job, start, stop, lease, n, shares) for n in range(shares))
        first += length
    return parts
