"""Neurodata Without Borders, whose time series store counts beside the gain that gives units."""

import numpy as np

from h5feed_server.formats.model import Meaning, Packing
from h5feed_server.formats.node import Node
from h5feed_server.index.encodings import Unservable

MARKS = frozenset({"conversion"})
_OF_THE_FILE = {
    *("specifications", "general", "file_create_date", "identifier", "session_description"),
    *("session_start_time", "timestamps_reference_time"),
}


def meaning(node: Node) -> Meaning | None:
    if not (node.is_array and node.name == "data" and node.parent.has("neurodata_type")):
        return None
    try:
        return Meaning(format="NWB", packing=_packing(node), sample_axis=0)
    except Unservable as error:
        return Meaning(format="NWB", unpack_problem=str(error), sample_axis=0)


def why_no_data(node: Node) -> str:
    if node.name in _OF_THE_FILE and node.parent.has("nwb_version"):
        return "describes the session"
    if node.name in ("channel_conversion", "electrodes") and node.parent.has("neurodata_type"):
        return "describes the channels"
    return ""


def _packing(data: Node) -> Packing | None:
    """None where the stored numbers are in their unit already, as the pixels of a video are."""
    if data.handle.dtype.kind not in "iuf" or data.handle.shape is None:
        return None
    scale, offset = data.numbers("conversion")[:1], data.numbers("offset")[:1]
    listed = data.parent / "channel_conversion"
    gains = listed.read().ravel() if listed.is_array else np.empty(0)
    channels = (*data.handle.shape, 1, 1)[1]
    if len(gains) not in (0, channels) or gains.dtype.kind not in "iuf":
        raise Unservable(
            f"has {channels} channels but {len(gains)} numbers in channel_conversion; correct "
            "that, or set unpack = false"
        )
    factors = [values.dtype for values in (scale, offset, gains) if len(values)]
    single = channels == 1 and len(gains) == 1
    packing = Packing(
        np.result_type(np.float32, data.handle.dtype, *factors).name,
        float(scale.prod(dtype=float) * (gains[0] if single else 1)),
        float(offset.sum()),
        () if single or (gains == 1).all() else tuple(map(float, gains)),
    )
    return packing if packing.scales else None
