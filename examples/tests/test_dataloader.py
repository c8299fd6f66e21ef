"""A Dataset inside PyTorch's own DataLoader."""

import pytest
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import h5feed.torch


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_every_sample_once_an_epoch(numbered, start):
    kept = numbered[[7] * 8]  # The parent is connected, and views a slot, when the workers start.
    loader = DataLoader(
        numbered,
        batch_size=8,
        shuffle=True,
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=start == "spawn",
    )
    for _ in range(2):
        batches = list(loader)
        assert sorted(index for batch in batches for index in batch["index"]) == list(range(50))
        assert all((batch["wide"] == batch["x"]).all() for batch in batches)
    assert (kept["wide"] == 7).all()
    assert numbered[3]["index"] == 3


@pytest.mark.parametrize("loader", [DataLoader, h5feed.torch.Loader])
def test_either_loader_follows_a_batch_sampler_of_pytorch(numbered, loader):
    sampler = BatchSampler(RandomSampler(numbered), batch_size=8, drop_last=False)
    batches = list(loader(numbered, batch_sampler=sampler))
    assert [len(batch["wide"]) for batch in batches] == [8] * 6 + [2]
    assert sorted(index for batch in batches for index in batch["index"]) == list(range(50))
