"""Pairs a field's own files with the dataset's, by the part of their names that varies.

Sorting fails: `case1` comes before `case1_flip`, but `case1_seg` after `case1_flip_seg`.
"""

import itertools
import re
from collections.abc import Callable, Sequence

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_protocol.urls import shown
from h5feed_server.store.finding import Matches, each_once, joined

_Key = tuple[str, ...]
_LETTERS, _WORDS = re.compile(r"[0-9]+|[^\W_]"), re.compile(r"[0-9]+|[^\W_0-9]+")
_AS_WRITTEN = re.compile(r"[0-9]+|.", re.DOTALL)


def partners(entries: Sequence[Matches], others: Sequence[Matches], partly: bool) -> list[str]:
    """The other files, in the order of the dataset's. Two explicit lists stay as they are.

    With `partly`, some of the dataset's files may get "", as long as all the others find theirs.
    """
    primary, offered = joined(entries), joined(others)
    # A single file may be a static field's, which pairs with all.
    if len(offered) == 1 or not any(entry.globbed for entry in (*entries, *others)):
        return offered
    unpaired: list[list[str]] = []
    # Further names of a file are doubles, or else stand for one partner that several files have.
    for candidates in (each_once(others), others):
        if paired := _by_name(primary, joined(candidates), unpaired):
            return paired
        if len(entries) == len(candidates) > 1:
            pairs = zip(entries, candidates, strict=True)
            parts = [_by_name(entry.locations, other.locations, []) for entry, other in pairs]
            if all(parts):
                return list(itertools.chain(*parts))
    if partly and (paired := _by_name(primary, joined(each_once(others)), [], partly)):
        return paired
    raise ConfigError(
        f"{quoted(shown(min(unpaired, key=len)[0]))} has no partner: a field's files, "
        f"{quoted(shown(offered[0]))} and on, pair with the dataset's, {quoted(shown(primary[0]))} "
        "and on, by the part of their names that varies; add what is missing, narrow a glob, or "
        "give both as lists without globs, which pair in order"
    )


def _by_name(
    primary: list[str], offered: list[str], unpaired: list[list[str]], partly: bool = False
) -> list[str]:
    """Empty unless the files find partners. `unpaired` gets what each attempt left over."""
    for keys_of in _WAYS:
        by_key = dict(zip(keys_of(list(map(shown, offered))), offered, strict=True))
        found = [by_key.pop(key, "") for key in keys_of(list(map(shown, primary)))]
        if (partly or all(found)) and sum(map(bool, found)) == len(offered):
            return found
        left = [name for name, partner in zip(primary, found, strict=True) if not partner]
        unpaired.append([*left, *by_key.values()] or offered)
    return []


def _tokens(names: Sequence[str], pattern: re.Pattern[str]) -> list[_Key]:
    """A number is never cut. Unless names are taken as written, 7 is 007 and case is ignored."""
    if pattern is _AS_WRITTEN:
        return [tuple(pattern.findall(name)) for name in names]
    return [
        tuple(token.lstrip("0") for token in pattern.findall(name.casefold())) for name in names
    ]


def _is_constant(column: _Key) -> bool:
    return len(set(column)) == 1


def _without_start(keys: Sequence[_Key]) -> list[_Key]:
    common = len(list(itertools.takewhile(_is_constant, zip(*keys, strict=False))))
    return [key[common:] for key in keys]


def _without_end(keys: Sequence[_Key]) -> list[_Key]:
    return [key[::-1] for key in _without_start([key[::-1] for key in keys])]


def _varying_words(names: Sequence[str]) -> list[_Key]:
    """For names that say it twice, as `case1/case1_image` does, or have fixed words in between."""
    words = _tokens(names, _WORDS)
    if len(set(map(len, words))) > 1:
        return words
    columns = dict.fromkeys(
        column for column in zip(*words, strict=True) if not _is_constant(column)
    )
    return list(zip(*columns, strict=True)) or words


_WAYS: tuple[Callable[[Sequence[str]], list[_Key]], ...] = (
    lambda names: _without_start(_without_end(_tokens(names, _AS_WRITTEN))),
    lambda names: _without_start(_without_end(_tokens(names, _LETTERS))),
    lambda names: _without_end(_without_start(_tokens(names, _LETTERS))),
    _varying_words,
)
"""The first of these that gives every file a partner counts."""
