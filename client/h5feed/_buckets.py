"""Reorders an epoch so that each step's samples are of similar size.

No sample leaves its shuffle window, so no block is decoded more often for it. Saved states rely on
this order, so it never changes.
"""

import numpy as np

from h5feed_protocol.permutation import Indices, hashed

_STEPS_IN_POOL = 64
"""Larger pools pad less, and put the same samples together more often."""


def bucketed(sizes: Indices, bounds: Indices, step_size: int, key: int) -> Indices:
    """For each position, the position whose sample comes there instead.

    `sizes` has one entry for each position, and `bounds` are those of the shuffle windows. These
    are cut into pools. Each pool is sorted, and the steps that lie within it are then shuffled.
    """
    places, steps = np.arange(len(sizes)), len(sizes) // step_size
    # A last step that is not full stays unsorted, or `drop_last` would always drop the extremes.
    end = steps * step_size
    pools = _pools(np.minimum(bounds, end), _STEPS_IN_POOL * step_size)
    # Pools ascend and descend in turn, so a step that lies across two also gets similar sizes.
    by_size = np.lexsort((np.where(pools % 2, -sizes[:end], sizes[:end]), pools))
    firsts, lasts = pools[::step_size], pools[step_size - 1 :: step_size]
    order, within = np.arange(steps), np.flatnonzero(firsts == lasts)
    order[within] = within[np.lexsort((hashed(within, key), firsts[within]))]
    places[:end] = by_size.reshape(steps, step_size)[order].ravel()
    return places


def _pools(bounds: Indices, most: int) -> Indices:
    """Each position's pool. Each shuffle window is cut evenly into pools of at most `most`."""
    lengths = np.diff(bounds)
    counts = -(-lengths // most)
    windows = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(windows)) - (np.cumsum(counts) - counts)[windows]
    least, longer = np.divmod(lengths[windows], counts[windows])
    return np.repeat(np.arange(len(windows)), least + (numbers < longer))
