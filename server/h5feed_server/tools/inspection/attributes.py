"""Chooses the attributes of items that look like labels, by reading those of a few."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_server.index.items import open_object
from h5feed_server.store import hdf5
from h5feed_server.tools.inspection.guess import Fields
from h5feed_server.tools.inspection.tree import ArrayNode, TreeNode, some_of
from h5feed_server.tools.inspection.words import BOUNDS, FACTS, says

_ITEMS, _CANDIDATES, _CHOSEN, _LARGEST = 24, 64, 8, 1024


def label_attributes(
    items: Mapping[str, Sequence[TreeNode]],
) -> tuple[Fields, list[str]]:
    """Takes items by file. Gives a field for each chosen attribute, and the others' names."""
    examples = some_of([(file, one) for file, own in items.items() for one in own], _ITEMS)
    names = [
        name for name in examples[0][1].labels if all(name in one.attributes for _, one in examples)
    ]
    values: dict[str, list[Any]] = {name: [] for name in names[:_CANDIDATES]}
    for path in dict(examples) if values else ():
        with hdf5.open_file(path, many_objects=True) as file:
            for item in (one for own, one in examples if own == path):
                attributes = h5py.HLObject(open_object(file, item.path)).attrs
                for name, seen in values.items():
                    seen.append(_value(attributes, name))
    steady = [name for name, seen in values.items() if _is_steady(seen)]
    varying = [name for name in steady if len({one.tobytes() for one in values[name]}) > 1]
    # In a group the labels are mostly arrays, and text beside them says where it came from.
    if not isinstance(examples[0][1], ArrayNode):
        varying = [name for name in varying if values[name][0].dtype.kind not in "SU"]
    # Writers note sizes, such as robomimic's num_samples, for their own readers.
    varying = [name for name in varying if not says(name, BOUNDS["lengths"])]
    chosen = ([name for name in steady if name == "y" or says(name, FACTS)] or varying)[:_CHOSEN]
    fields: Fields = {
        name: {"attr": name, **common_cast(value.dtype for value in values[name])}
        for name in chosen
    }
    every = dict.fromkeys(name for _, item in examples for name in item.labels)
    return fields, [name for name in every if name not in fields]


def common_cast(dtypes: Iterable[DType]) -> dict[str, str]:
    """The `dtype` key for a field whose numbers are stored in several types, or else no key."""
    distinct = {dtype.base.newbyteorder("=") for dtype in dtypes if dtype.base.kind in "biufc"}
    return {"dtype": np.result_type(*distinct).name} if len(distinct) > 1 else {}


def _value(attributes: h5py.AttributeManager, name: str) -> Any:
    try:
        return np.asarray(attributes[name])
    except hdf5.FAULTS:
        return np.asarray(None)


def _is_steady(values: Sequence[Any]) -> bool:
    """Whether they are all small, and all text or all numbers of one shape."""
    forms = {("f" if one.dtype.kind in "biuf" else one.dtype.kind, one.shape) for one in values}
    small = all(one.nbytes <= _LARGEST and one.dtype.kind in "biufcSU" for one in values)
    return small and len(forms) == 1
