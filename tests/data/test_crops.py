"""Where crops fall, and what they cost."""

import itertools
import os

import numpy as np
import pytest

import h5feed
from h5feed_server.index.model import DEFLATE
from h5feed_server.read import filters, in_place
from tests.data.files import counting, epoch, gzip, write
from tests.data.inprocess import InProcess

VOLUME = counting(32, 32, 32)


@pytest.fixture
def volume(tmp_path):
    return write(tmp_path / "volume.h5", x=gzip(VOLUME, 8, 8, 8))


@pytest.fixture
def decoded(monkeypatch):
    """Gets an entry for each chunk that is decoded in this process."""
    calls, decode = [], filters.decoder((DEFLATE,), 4)

    def counted(stored, into):
        calls.extend(stored.sizes)
        decode(stored, into)

    monkeypatch.setattr(filters, "decoder", lambda *_: counted)
    return calls


def test_origins_never_change_since_saved_states_rely_on_them(opened, volume):
    dataset = opened(volume, sample="item", crop=[4, 8, 16], crops_per_sample=3)
    origins = epoch(dataset, 2, seed=7, fixed_epoch=2)["_origin"]
    assert origins.tolist() == [[11, 19, 8], [8, 12, 9], [19, 21, 2]]
    repeated = epoch(dataset, 2, seed=7, fixed_epoch=2, indices=[1, 1])
    assert repeated["_origin"].tolist() == [[8, 12, 9], [23, 18, 13]]


def test_origins_differ_by_seed_and_epoch_and_reach_every_edge(opened, volume):
    dataset = opened(volume, sample="item", crop=[30, 31, 32], crops_per_sample=100)
    choices = [{}, {"seed": 1}, {"fixed_epoch": 1}]
    origins = [epoch(dataset, 50, **one)["_origin"] for one in choices]
    assert len({one.tobytes() for one in origins}) == 3
    assert set(map(tuple, origins[0])) == set(np.ndindex(3, 2, 1))


def test_direct_access_draws_a_fresh_crop_each_time(opened, volume):
    dataset = opened(volume, sample="item", crop=[1, 1, 1])
    assert len({dataset[0]["x"].item() for _ in range(5)}) > 1


def test_tiles_cover_everything_and_end_flush(opened, volume):
    dataset = opened(volume, sample="item", crop=[32, 20, 12], crop_stride=[32, 20, 9])
    origins = epoch(dataset, 4)["_origin"].tolist()
    assert origins == [[0, y, x] for y in (0, 12) for x in (0, 9, 18, 20)]


@pytest.mark.parametrize("cached", [slice(None), slice(0)], ids=["cached", "uncached"])
def test_a_crop_decodes_only_the_chunks_that_it_touches(volume, decoded, cached):
    for index in range(9):
        with InProcess(volume, meta=True, sample="item", crop=[6] * 3, crops_per_sample=9) as crops:
            decoded.clear()
            [origin] = crops.batch([index], cached=cached)["_origin"]
            assert len(decoded) == np.prod((origin + 5) // 8 - origin // 8 + 1)


@pytest.mark.parametrize("cached", [slice(None), slice(0)], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    ("select", "chunks"), [("[0, 31, 1], 9:16", 8), ("3", 16), ("::31, ::31", 16)]
)
def test_a_select_decodes_only_the_chunks_that_it_touches(volume, decoded, cached, select, chunks):
    with InProcess(volume, sample="item", fields={"x": {"path": "x", "select": select}}) as dataset:
        dataset.batch([0], cached=cached)
    assert len(decoded) == chunks


def test_a_cold_crop_asks_the_disk_for_little_more_than_itself(tmp_path, monkeypatch):
    path = write(tmp_path / "wide.h5", x=counting(64, 128, 128))
    asked = []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, __, size, ___: asked.append(size))
    with InProcess(path, sample="item", crop=[4, 4, 4]) as dataset:
        dataset.batch([0])
    assert 4 * 4 * 4 * 4 <= sum(asked) <= 4 * 4 * 128 * 4


def test_cold_portions_of_a_huge_sample_are_left_to_the_kernels_read_ahead(tmp_path, monkeypatch):
    sample = counting(2, 8, 1024)
    asked, read, preadv = [], [], os.preadv
    monkeypatch.setattr(in_place, "_STREAMED_FROM", sample.nbytes // 8)
    monkeypatch.setattr("h5feed_server.store.warmth.storage_waits", itertools.count().__next__)
    with InProcess(write(tmp_path / "huge.h5", x=sample), sample="item") as dataset:
        monkeypatch.setattr(os, "posix_fadvise", lambda *arguments: asked.append(arguments))
        monkeypatch.setattr(os, "preadv", lambda *call: read.append(preadv(*call)) or read[-1])
        assert np.array_equal(dataset.batch([0], portions=4)["x"][0], sample)
    assert (asked, read) == ([], [sample.nbytes // 8] * 8)


@pytest.mark.parametrize("array", [VOLUME, gzip(VOLUME, 32, 32, 32)], ids=["contiguous", "gzip"])
def test_a_batch_mixes_crops_of_many_volumes(opened, tmp_path, array):
    files = [write(tmp_path / "0.h5", x=array)] * 40
    keys = {"sample": "item", "crop": [4, 4, 4], "crops_per_sample": 16}
    dataset = opened(files, shuffle_buffer=20 * VOLUME.nbytes, **keys)
    loader = h5feed.Loader(dataset, 16, shuffle=True, meta=True)
    assert min(len(set(batch["_item"])) for batch in loader) >= 8


def test_advice_never_overrules_the_axes_that_the_user_wrote(tmp_path):
    fields = {"x": {"path": "x", "crop_axes": [0]}}
    with pytest.raises(
        h5feed.ConfigError, match=r"crop \[8\]; give the field a pad_value, take a smaller crop"
    ):
        InProcess(
            write(tmp_path / "a.h5", x=np.ones((5, 80))), sample="item", crop=[8], fields=fields
        )
