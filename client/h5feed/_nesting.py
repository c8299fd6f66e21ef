"""Gives a batch the nested dicts that a transform has returned. On the wire a batch is flat."""

from collections.abc import Iterable, Mapping
from typing import Any

from h5feed_protocol.messages import FieldInfo

Paths = dict[str, tuple[str, ...]]


def paths_of(infos: Iterable[FieldInfo]) -> Paths:
    """For each field that lies within nested dicts, the keys that lead to it."""
    return {info.name: info.path for info in infos if info.path}


def nested(batch: dict[str, Any], paths: Paths) -> dict[str, Any]:
    if not paths:
        return batch
    result: dict[str, Any] = {}
    for name, value in batch.items():
        *outer, last = paths.get(name, (name,))
        level = result
        for key in outer:
            level = level.setdefault(key, {})
        level[last] = value
    return result


def flattened(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `nested`: each value under its name in `Dataset.fields`."""
    flat: dict[str, Any] = {}
    for key, value in batch.items():
        if isinstance(value, dict):
            flat |= {f"{key}/{name}": inner for name, inner in flattened(value).items()}
        else:
            flat[key] = value
    return flat
