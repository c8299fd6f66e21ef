import pickle
import subprocess
import sys
import types
import weakref

import h5py
import numpy as np
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from torch.utils.data import DataLoader, Subset, random_split

import h5feed.torch
from h5feed._loader import tensors
from h5feed._net.slots import mapping_of

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "mixed.h5"
    with h5py.File(path, "w") as file:
        for dtype in NUMBERS:
            file[np.dtype(dtype).name] = np.arange(3).astype(dtype)
        file["swapped"] = np.arange(3, dtype=">f4")
        file["enum"] = np.arange(3).astype(h5py.enum_dtype({"a": 0, "b": 1, "c": 2}, "u1"))
        file["long"] = np.arange(3, dtype=np.longdouble)
        file["fixed"] = np.array([b"a", b"bc", b""])
        file["pair"] = np.array([(1, 2.0)] * 3, "i4, f8")
        file["text"] = ["a", "bç", ""]
        ragged = file.create_dataset("ragged", (3,), h5py.vlen_dtype("i4"))
        for row in range(3):
            ragged[row] = np.arange(row)
    with h5feed.open(path, workers=1) as dataset:
        yield dataset


def is_in_a_slot(address):
    with open("/proc/self/maps") as maps:
        slots = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    return any(int(low, 16) <= address < int(high, 16) for low, high in slots)


def test_numbers_become_tensors_of_their_own_type(mixed):
    [batch] = h5feed.torch.Loader(mixed, 3, meta=True)
    assert type(batch) is dict
    for dtype in map(np.dtype, NUMBERS):
        assert batch[dtype.name].dtype == getattr(torch, dtype.name)
        assert batch[dtype.name].tolist() == np.arange(3).astype(dtype).tolist()
    for name in ("swapped", "enum", "_index"):
        assert torch.equal(batch[name], torch.arange(3))
    assert batch["_valid"].dtype == torch.bool


def test_ragged_samples_become_a_list_of_tensors(mixed):
    [batch] = h5feed.torch.Loader(mixed, 3)
    assert [row.dtype for row in batch["ragged"]] == [torch.int32] * 3
    assert [row.tolist() for row in batch["ragged"]] == [[], [0], [0, 1]]


def test_what_no_tensor_holds_stays_as_it_is(mixed):
    [batch], [plain] = h5feed.torch.Loader(mixed, 3), h5feed.Loader(mixed, 3)
    assert batch["text"] == ["a", "bç", ""]
    for name in ("long", "fixed", "pair"):
        assert type(batch[name]) is np.ndarray
        np.testing.assert_array_equal(batch[name], plain[name], strict=True)


def test_a_tensor_lies_in_the_memory_that_the_worker_wrote(numbered):
    wide = next(iter(h5feed.torch.Loader(numbered, 8)))["wide"]
    assert is_in_a_slot(wide.data_ptr())


def test_a_pin_is_dropped_while_its_slot_is_still_mapped(numbered):
    """CUDA must be told first. A weak reference to the mapping itself would come too late."""
    with h5feed.Loader(numbered, 8) as loader:
        wide = next(iter(loader))["wide"]
    address, mapped = wide.ctypes.data, []
    mapping_of(wide).pin = set()
    weakref.finalize(mapping_of(wide).pin, lambda: mapped.append(is_in_a_slot(address)))
    del wide
    assert mapped == [True]
    assert not is_in_a_slot(address)


def test_a_slice_of_a_tensor_keeps_its_batch_from_being_overwritten(numbered):
    loader = h5feed.torch.Loader(numbered, 2)
    kept = [batch["wide"][:, -1].detach() for batch in loader]
    loader.close()
    assert torch.cat(kept).tolist() == list(range(50))


def test_batches_go_to_the_device(numbered):
    batch = next(iter(h5feed.torch.Loader(numbered, 8, device="meta")))
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}


@pytest.mark.parametrize("device", ["gpu", *([] if torch.cuda.is_available() else ["cuda"])])
def test_a_device_that_is_not_there_is_refused_at_once(numbered, device):
    with pytest.raises(ValueError, match=f"device='{device}'"):
        h5feed.torch.Loader(numbered, device=device)


def test_the_sampler_sets_the_epoch_after_iter_and_after_pickling(numbered, order):
    loader = pickle.loads(pickle.dumps(h5feed.torch.Loader(numbered, 50, shuffle=True)))
    iter(loader)
    batches = iter(loader)
    loader.sampler.set_epoch(5)
    assert next(batches)["index"].tolist() == order(5)


def test_the_sampler_counts_this_ranks_samples(numbered):
    assert len(h5feed.torch.Loader(numbered, 8).sampler) == 50
    assert len(h5feed.torch.Loader(numbered, 8, rank=0, world_size=4).sampler) == 13


def test_the_subsets_of_random_split_are_taken(numbered):
    train, _ = random_split(numbered, [40, 10])
    inner = Subset(train, torch.tensor([5, 1]))
    assert next(iter(h5feed.torch.Loader(train, 50)))["index"].tolist() == train.indices
    [batch] = h5feed.Loader(h5feed.mix([inner, train]), 50)
    assert batch["index"].tolist() == [train.indices[5], train.indices[1], *train.indices]


def test_a_subset_that_does_more_than_choose_is_refused(numbered):
    class Doubled(Subset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["x"]

        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(ValueError, match="Doubled has a __getitem__ of its own"):
        h5feed.torch.Loader(Doubled(numbered, [0]))


def test_map_is_given_tensors_on_the_device(numbered):
    loader = h5feed.torch.Loader(numbered, 25, device="meta", map=lambda one: one["x"].device.type)
    assert list(loader) == ["meta", "meta"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_pin_memory_without_a_gpu_warns_once_and_gives_the_batches(numbered):
    with pytest.warns(match="cannot be pinned") as caught:
        batches = list(h5feed.torch.Loader(numbered, 25, pin_memory=True))
    assert len(caught) == 1
    assert torch.cat([batch["index"] for batch in batches]).tolist() == list(range(50))


def test_skip_first_batches_gives_the_rest_of_the_epoch(numbered, order):
    Accelerator(cpu=True)
    loader = h5feed.torch.Loader(numbered, 8, shuffle=True, map=lambda one: one["index"])
    loader.set_epoch(2)
    assert torch.cat(list(skip_first_batches(loader, 3))).tolist() == order(2)[24:]
    assert torch.cat(list(loader)).tolist() == order(3)
    with pytest.raises(ValueError, match="load_state_dict"):
        list(skip_first_batches(h5feed.torch.Loader(numbered, batch_sampler=[[0], [1]]), 1))


def test_accelerate_leaves_the_loader_alone(numbered):
    loader = h5feed.torch.Loader(numbered)
    assert Accelerator(cpu=True).prepare(loader) is loader


@pytest.mark.parametrize(("drop_last", "steps", "remainder"), [(False, 4, 5), (True, 3, 0)])
def test_accelerate_is_told_where_an_unshuffled_pass_ends(numbered, drop_last, steps, remainder):
    state = Accelerator(cpu=True).gradient_state
    loader = h5feed.torch.Loader(numbered, 15, drop_last=drop_last)
    told = [(state.end_of_dataloader, state.remainder) for _ in loader]
    assert told == [(False, 0)] * (steps - 1) + [(True, remainder)]
    assert not state.in_dataloader


def test_a_pass_that_is_left_gives_a_prepared_dataloader_its_place_back(numbered):
    accelerator, ends = Accelerator(cpu=True), []
    for _ in accelerator.prepare(DataLoader(range(3))):
        next(iter(h5feed.torch.Loader(numbered, 50)))
        ends.append(accelerator.gradient_state.end_of_dataloader)
    assert ends == [False, False, True]


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_a_framework_is_loaded_on_first_use(framework):
    script = (
        "import sys, h5feed\n"
        "assert not {'torch', 'keras', 'jax'} & set(sys.modules)\n"
        f"h5feed.{framework}.Loader"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("option", [{"device": "cuda"}, {"pin_memory": True}])
def test_making_a_loader_does_not_start_cuda(numbered, monkeypatch, option):
    """PyTorch is told that it has a GPU. Asking CUDA itself for the count spoils later forks."""
    asked = []
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: asked.append(1) or 1, False)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    h5feed.torch.Loader(numbered, **option).close()
    assert not asked


def test_a_copy_to_the_second_gpu_never_selects_the_first(monkeypatch):
    """PyTorch's own context managers run, over a model of the native calls that they make."""
    current, with_context = [0], set()

    def select(index, makes_context=True):
        with_context.update([index] if makes_context else [])
        before, current[0] = current[0], index
        return before

    def stream(device=None):
        device = device or torch.device("cuda", current[0])
        return types.SimpleNamespace(device=device, record_event=lambda: None)

    monkeypatch.setattr(torch.cuda, "_exchange_device", select)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda index: select(index, False))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: select(stream.device.index))
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    monkeypatch.setattr(torch._utils, "_get_current_device_index", lambda: current[0])
    monkeypatch.setattr(tensors, "_side_stream", stream)
    tensors.Upload(torch.device("cuda:1"), tensors.Pinner(), {})
    assert (with_context, current) == ({1}, [0])


@needs_gpu
def test_a_busy_gpu_sees_no_batch_overwritten(numbered):
    loader = h5feed.torch.Loader(numbered, 2, shuffle=True, device="cuda")
    square = torch.ones(4096, 4096, device="cuda")
    verdicts = []
    for _ in range(3):
        for batch in loader:
            square @ square  # The GPU falls behind, so the comparison runs after later copies.
            verdicts.append((batch["wide"] == batch["x"]).all())
    assert torch.stack(verdicts).tolist() == [True] * 75


@needs_gpu
def test_a_slot_is_pinned_once(numbered):
    wide = next(iter(h5feed.Loader(numbered, 8)))["wide"]
    device, pinner = torch.device("cuda"), tensors.Pinner()
    first = tensors.Upload(device, pinner, {"wide": wide})()["wide"]
    pin = mapping_of(wide).pin
    tensors.Upload(device, pinner, {"wide": wide})()
    assert mapping_of(wide).pin is pin
    assert torch.from_numpy(wide).is_pinned()
    np.testing.assert_array_equal(first.cpu(), wide)


@needs_gpu
def test_a_failed_pin_warns_once_and_leaves_no_error_pending(numbered, monkeypatch):
    monkeypatch.setattr(tensors, "_PORTABLE", 1 << 30)  # CUDA refuses this flag.
    with pytest.warns(match="cannot be pinned") as caught:
        loader = h5feed.torch.Loader(numbered, 10, device="cuda")
        assert all((batch["wide"] == batch["x"]).all().item() for batch in loader)
    assert len(caught) == 1


@needs_gpu
def test_the_state_counts_no_batch_that_is_only_on_the_device(numbered):
    loader = h5feed.torch.Loader(numbered, 5, device="cuda")
    for step, batch in enumerate(loader, 1):
        assert batch["index"][-1].item() == 5 * step - 1
        assert loader.state_dict()["position"] == 5 * step % 50


@needs_gpu
def test_pin_memory_pins_every_tensor_and_hands_out_no_slot(numbered):
    for batch in h5feed.torch.Loader(numbered, 10, pin_memory=True):
        assert all(tensor.is_pinned() for tensor in batch.values())
        assert not is_in_a_slot(batch["wide"].data_ptr())


def test_results_take_tensors_of_any_type(numbered, tmp_path):
    weight = torch.full((1, 2), 0.3, requires_grad=True)

    def outputs(x):
        score = x @ weight
        return {
            "score": score,
            "brief": score.bfloat16(),
            "half": score.half(),
            "tiny": score.to(torch.float8_e4m3fn),
            "listed": list(score),
            "sparse": (score > 7).to_sparse(),
        }

    with h5feed.Results(tmp_path / "out.h5", numbered) as results:
        for batch in h5feed.torch.Loader(numbered, 8, shuffle=True, meta=True):
            results.write(batch, **outputs(batch["x"]))
    expected = outputs(torch.arange(50.0)[:, None])
    expected |= {name: expected[name].float() for name in ("brief", "tiny")}
    expected |= {"listed": expected["score"], "sparse": expected["sparse"].to_dense()}
    with h5py.File(tmp_path / "out.h5") as file:
        stored = {name: torch.from_numpy(file[name][:]) for name in file}
    torch.testing.assert_close(stored, expected, rtol=0, atol=0)
