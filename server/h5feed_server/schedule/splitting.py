"""Cuts a read into parts: at shuffle windows and datasets, and where it is too large a task."""

import math

from h5feed_protocol.messages import Cut
from h5feed_server.schedule.streams import BatchPart, PendingRead, Stream

_TASK_BYTES = 32 << 20
_TASK_SECONDS = 0.025
_MOST_PARTS = 256


def parts_of(stream: Stream, pending: PendingRead, size: int) -> list[BatchPart]:
    spec, read, count = stream.spec, pending.read, pending.read.count
    cuts: tuple[Cut, ...] = read.cuts or ((0, None, count),)
    sample = max(spec.sample_weight, size // count)
    # A long task would keep other clients waiting, and other workers idle. So a batch is cut by
    # its bytes, a transformed one by its time too, and a bundle by its time alone.
    finest = _MOST_PARTS if spec.by_sample else read.batches
    in_time = max(_TASK_SECONDS / stream.sample_seconds, count / finest)
    most_bytes = _TASK_BYTES * read.batches
    small = len(cuts) == 1 and sample * count <= most_bytes and count <= in_time
    if small or not spec.sized:
        return [BatchPart(stream, stream.source(cuts[0][0]), pending, 0, count, cuts[0][1])]
    task = max(most_bytes, sample * count // _MOST_PARTS)
    # Each portion of a sample would write the sample's padding, over what the others have read.
    portions = 1 if spec.prefills or spec.by_sample else max(math.ceil(sample / task), 1)
    most = min(task / sample if sample else count, in_time)
    parts: list[BatchPart] = []
    first = 0
    for dataset, lease, length in cuts:
        source = stream.source(dataset)
        pieces = min(max(math.ceil(length / most), 1), length)
        for piece in range(pieces):
            start, stop = (first + length * edge // pieces for edge in (piece, piece + 1))
            for number in range(portions):
                parts.append(
                    BatchPart(stream, source, pending, start, stop, lease, (number, portions))
                )
        first += length
    return parts
