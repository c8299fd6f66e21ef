"""Finds datasets that number the same labels differently, as a split that lacks a class does."""

import json
from typing import Protocol

from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import printable, quoted

_SHARED = 0.9
"""Two lists are of the same things where one has this share of the other's labels."""
_LONGEST_LIST = 1000


class Described(Protocol):
    """A dataset, as far as its codes go."""

    @property
    def name(self) -> str: ...
    @property
    def fields(self) -> list[FieldInfo]: ...


def contradicting_codes(first: Described, second: Described) -> str | None:
    """The error's text, which ends in a remedy, or None where their codes agree."""
    lists = {info.name: info.categories for info in first.fields if info.categories}
    for info in second.fields:
        one, other = lists.get(info.name), info.categories
        if not (one and other) or one == other:
            continue
        codes = {label: code for code, label in enumerate(one)}
        shared = [(label, code) for code, label in enumerate(other) if label in codes]
        moved = [(label, code) for label, code in shared if codes[label] != code]
        if moved and len(shared) >= _SHARED * min(len(one), len(other)):
            union = list(
                dict.fromkeys((*one, *other) if len(one) >= len(other) else (*other, *one))
            )
            listed = printable(json.dumps(union, ensure_ascii=False))
            if len(union) > _LONGEST_LIST:
                listed = f"[…], the {len(union):,} labels that ds.fields gives for the two"
            label, code = moved[0]
            return (
                f"{quoted(label)} in the field {quoted(info.name)} has the code {codes[label]} in "
                f"{quoted(first.name)} but {code} in {quoted(second.name)}; give both "
                f"categorical = {listed}, or, if they are unrelated, rename the field in one"
            )
    return None
