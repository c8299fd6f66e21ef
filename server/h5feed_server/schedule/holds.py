"""Keeps the blocks that a part reads in the cache, from before its task is sent until it ends.

A block for which there is no room is named as absent, and the worker reads from the file instead.
"""

import numpy as np

from h5feed_protocol.permutation import Indices
from h5feed_server.schedule.cache import ABSENT, READY, Cache, Image
from h5feed_server.schedule.fills import Fills, FillWork
from h5feed_server.schedule.streams import Part


def hold(part: Part, cache: Cache, fills: Fills, pin: bool, now: float) -> list[FillWork] | None:
    """Returns the fills that the part has begun, or None if it should ask again later.

    `pin` allows holding a whole image at once, which is quick but keeps all of it from eviction.
    """
    stream, samples = part.stream, part.stop - part.start
    for source, image in stream.images.items():
        if source not in part.needs and not (pin and image.whole):
            own = part.job.samples(stream.recipe).cut(part.start, part.stop)
            part.needs[source] = stream.recipe.blocks_of(own, source)
    # Doing without a costly block is far worse than waiting for earlier parts to let go.
    if part.needs and stream.under_way and _unheld_costly_bytes(part) > max(cache.room, 0):
        return None
    missing = {}
    for source, image in stream.images.items():
        image.used_at, share = now, 0.0
        if source in part.needs:
            blocks = part.needs[source]
            absent = image.state[blocks] == ABSENT
            _keep(part, image, blocks[~absent])
            missing[source] = blocks[absent]
            share = len(missing[source]) / max(len(blocks), 1)
        else:
            image.pins, image.pinned_at = image.pins + 1, now
            part.pinned.append(image)
        cache.misses += share * samples
        cache.hits += (1 - share) * samples
    # Only now that all which is there is held may room be made for the rest.
    works = []
    for source, blocks in missing.items():
        image = stream.images[source]
        if len(blocks):
            works += fills.start(stream, source, blocks[image.state[blocks] == ABSENT], now)
            admitted = image.state[blocks] != ABSENT
            _keep(part, image, blocks[admitted])
            part.absent[source] = blocks[~admitted]
        fills.wait_for(part, image, part.needs[source])
    return works


def settle(part: Part) -> None:
    """Once its fills have ended: adds the blocks that failed to those it must do without."""
    for source, blocks in part.needs.items():
        failed = blocks[part.stream.images[source].state[blocks] != READY]
        absent = np.concatenate([part.absent.pop(source, failed), failed])
        if len(absent):
            part.absent[source] = absent


def release(part: Part, now: float) -> None:
    for image in part.pinned:
        image.pins -= 1
    for image, blocks in part.held:
        image.release(blocks, now)


def _keep(part: Part, image: Image, blocks: Indices) -> None:
    if len(blocks):
        image.hold(blocks)
        part.held.append((image, blocks))


def _unheld_costly_bytes(part: Part) -> int:
    images, costs = part.stream.images, part.stream.recipe.planned.costs
    needs = part.needs.items()
    return sum(images[source].unheld_bytes(some) for source, some in needs if costs[source].costly)
