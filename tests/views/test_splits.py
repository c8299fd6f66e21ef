"""Splits are disjoint, cover the dataset, keep groups whole, and never change."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import h5feed
from h5feed._dataset.dealing import by_size, checked_fractions
from tests.views.data import ROWS

PINNED = json.loads(Path(__file__).with_name("splits.json").read_text())


def split(labels, fractions, seed):
    _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    parts = by_size(sizes, fractions, seed)[groups]
    return [np.flatnonzero(parts == number) for number in range(len(fractions))]


def rows_of(part):
    return (part.column("x")[:, 0, 0] // 24).astype(int).tolist()


@pytest.mark.parametrize("case", PINNED["of_datasets"])
def test_a_seeds_split_of_a_dataset_never_changes(connect, case):
    parts = connect(case["dataset"]).split(case["fractions"], by=case["by"], seed=case["seed"])
    assert [part._parts[0].samples.array().tolist() for part in parts[1:]] == case["later_parts"]


@pytest.mark.parametrize("case", PINNED["of_groups"])
def test_a_seeds_split_of_many_uneven_groups_never_changes(case):
    groups = np.arange(case["groups"])
    labels = np.repeat(groups, groups**2 % case["largest"] + 1)
    parts = split(labels, checked_fractions(case["fractions"]), case["seed"])
    assert [len(part) for part in parts] == case["lengths"]
    assert hashlib.sha256(np.concatenate(parts).astype("<i8")).hexdigest()[:16] == case["digest"]


def test_parts_cover_the_dataset_and_can_be_split_again(connect):
    rows = connect("rows")
    parts = rows.split([0.7, 0.2, 0.1])
    assert list(map(len, parts)) == [84, 24, 12]
    assert sorted(itertools.chain(*map(rows_of, parts))) == list(range(ROWS))
    assert rows_of(parts[2]) != rows_of(rows.split([0.7, 0.2, 0.1], seed=1)[2])
    halves = parts[1].split([0.5, 0.5])
    assert sorted(itertools.chain(*map(rows_of, halves))) == rows_of(parts[1])
    repeated = rows.subset([1, 2, 1, 2]).split([0.5, 0.5])
    assert sorted(map(rows_of, repeated)) == [[1, 1], [2, 2]]


def test_groups_are_never_divided(connect):
    windows = connect("episodes").view(window=2)
    for by, count in (("item", 12), ("file", 2), ("task", 3)):
        held = [
            {item.file if by == "file" else item.path for item in part.items if item.samples}
            if by != "task"
            else set(part.column("task"))
            for part in windows.split([0.6, 0.4], by=by)
        ]
        assert all(held) and not held[0] & held[1] and len(held[0] | held[1]) == count


@pytest.mark.parametrize("seed", range(8))
def test_parts_are_as_near_their_fractions_as_groups_allow(seed):
    sizes = np.random.default_rng(seed).integers(1, 100, 9) * 5
    _, held = split(np.repeat(np.arange(9), sizes), checked_fractions([0.8, 0.2]), seed)
    possible = np.array(list(itertools.product((0, 1), repeat=9))) @ sizes
    assert abs(len(held) - sizes.sum() // 5) == np.abs(possible - sizes.sum() // 5).min()
    for fractions in ([0.9, 0.1], [0.1, 0.9]):  # An empty part would be just as near.
        assert all(map(len, split(np.arange(50) % 5, checked_fractions(fractions), seed)))


@pytest.mark.parametrize(
    ("fractions", "keys", "error", "message"),
    [
        ([0.8, 0.1], {}, ValueError, "add up to 0.9"),
        ([100, 20], {}, ValueError, "add up to 120"),
        ([1.5, -0.5], {}, ValueError, "above 0"),
        ([float("nan"), 1], {}, ValueError, "above 0"),
        (0.9, {}, ValueError, "a list"),
        ([0.5, 0.5], {"seed": -1}, ValueError, "seed"),
        ([0.999, 0.001], {}, ValueError, "0.001 would be empty"),
        ([0.5, 0.5], {"by": "file"}, ValueError, "form 1 group"),
        ([0.5, 0.5], {"by": "donr"}, h5feed.ConfigError, 'did you mean "donor"'),
        ([0.5, 0.5], {"by": "x"}, h5feed.ConfigError, "one value for each sample"),
    ],
)
def test_bad_input_is_named_at_once(connect, fractions, keys, error, message):
    with pytest.raises(error, match=message):
        connect("rows").split(fractions, **keys)
