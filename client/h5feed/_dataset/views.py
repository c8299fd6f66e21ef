"""The client's side of a view: its keys as they are sent, and a subset's samples under them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5feed._dataset.columns import facts_of
from h5feed._dataset.keys import SentKeys
from h5feed._dataset.parts import Part, whole_part
from h5feed._dataset.splits import RunValues, apart
from h5feed._dataset.statistics import check_fit
from h5feed._net.connector import Connector
from h5feed._net.private import changed_variables
from h5feed._order.numbers import Numbers
from h5feed_protocol import codec, limits
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import ROLES, View
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import size

_KEYS_OF_ROWS = {"sample", "window", "stride", "window_pad"}
_KEYS_OF_CROPS = {"crop", "crops_per_sample", "crop_stride"}


def view_of(part: Part, keys: Mapping[str, Any]) -> Part:
    with whole_part(_connector_to(part.served.connector, keys)) as view:
        check_fit(keys.get("normalize"), view.served.opened)
        return view if part.samples.whole else Part(view.served, _carried_over(part, view, keys))


def _connector_to(connector: Connector, keys: Mapping[str, Any]) -> Connector:
    """It is the daemon that checks the keys."""
    earlier = connector.view
    try:
        sent = SentKeys.of(keys)
        functions = {role: code for role, code in earlier.functions.items() if role not in keys}
        # A daemon is sent only the names of functions, which it refuses.
        functions |= sent.functions if connector.definition else {}
        search_path = (sent.search_path or earlier.search_path) if functions else ()
        view = View([*earlier.changes, sent.keys], search_path=search_path, functions=functions)
        packed = codec.pack(view)
    except (TypeError, OverflowError, RecursionError) as error:
        raise ConfigError(f"an argument of view is not valid: {error}") from None
    for role in (role for role in ROLES if keys.get(f"{role}_args") and not keys.get(role)):
        raise ConfigError(f"{role}_args travel with their function; give {role} as well")
    for name in changed_variables(sent.variables) if view.functions else ():
        raise ConfigError(
            f"the function reads the variable {name}, which has changed since the workers were "
            "started; set it before the first h5feed.open, or pass its value as an argument"
        )
    if len(view.changes) > limits.MAX_VIEW_DEPTH:
        raise ConfigError(
            f"views may be {limits.MAX_VIEW_DEPTH} deep; take this one from the first dataset"
        )
    if len(packed) > limits.MAX_VIEW_BYTES or not codec.has_at_most(packed, limits.MAX_ENTRIES):
        raise ConfigError(
            f"the keys of this view are too long: the limits are {limits.MAX_ENTRIES:,} values and "
            f"{size(limits.MAX_VIEW_BYTES)}; to keep many single samples, use "
            "ds.subset(np.isin(ds.column(NAME), VALUES))"
        )
    return connector.of_view(view)


def _carried_over(subset: Part, view: Part, keys: Mapping[str, Any]) -> Numbers:
    """The view's samples that lie within a subset of its parent.

    Samples are matched by their item and first row. Where the view cuts the rows anew they are
    matched by their item alone, so that no row of one part of a split can reach another part.
    """
    if not keys.keys() & {*_KEYS_OF_ROWS, *_KEYS_OF_CROPS, "where", "fields"}:
        return subset.samples
    indices, parent = subset.samples.array(), subset.served
    both = (parent, Numbers.all(parent.opened.plan.samples)), (view.served, view.samples)
    old, new = (facts_of(*side, "item")[:, 0] for side in both)
    by_item = bool(keys.keys() & _KEYS_OF_ROWS)
    if not by_item:
        rows = [facts_of(*side, "row")[:, 0] for side in both]
        low, high = min(map(np.min, rows)), max(map(np.max, rows))
        old, new = (
            item * (high - low + 1) + row - low for item, row in zip((old, new), rows, strict=True)
        )
    # Both arrays ascend, so the samples of one place are a run in each.
    places = old[indices]
    old_first, new_first = old.searchsorted(places), new.searchsorted(places)
    old_count = old.searchsorted(places, "right") - old_first
    new_count = new.searchsorted(places, "right") - new_first
    kept: Indices
    now_overlap = view.served.opened.overlapping and not parent.opened.overlapping
    if not (by_item or now_overlap) and ((new_count == old_count) | (new_count == 0)).all():
        kept = (indices - old_first + new_first)[new_count > 0]
    elif np.count_nonzero(np.isin(old, places)) == len(np.unique(indices)):
        within = np.isin(new, places)
        if by_item and view.served.opened.overlapping:  # A window may run on into the next item.
            within = apart(view, RunValues(1 * within)).spread() == 1
        kept = np.flatnonzero(within)
    else:
        whole = "items" if by_item else "samples with all their crops"
        raise ConfigError(
            f"this view makes other samples, so it needs a subset of whole {whole}; take the view "
            'first and the subset of that, or split by "item"'
        )
    if not len(kept):
        raise ConfigError("the view keeps no sample of this subset; loosen it, or take another")
    return Numbers.of(kept)
