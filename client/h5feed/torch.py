"""A Loader that gives PyTorch tensors.

A tensor on the CPU views the memory that its batch arrived in, and keeps that memory from reuse.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.data import Subset

import h5feed
from h5feed._dataset.mix import Mix
from h5feed._loader import frameworks
from h5feed._loader.look_ahead import LookAhead
from h5feed._loader.tensors import Pinner, Upload, tensors_of
from h5feed._net.queue import RequestQueue

__all__ = ["Loader"]


class Loader(h5feed.Loader):
    """`h5feed.Loader`, with tensors in place of numeric arrays.

        for batch in h5feed.torch.Loader(train, 64, shuffle=True, device="cuda"):
            step(batch["x"], batch["y"])

    A list of arrays becomes a list of tensors. What no tensor can hold stays as it is: strings,
    compounds and long doubles.

    It is no `DataLoader`, because Accelerate and Lightning would split one among the ranks again.

    Args:
        device: Where the tensors go. To a GPU, the next batch is copied while the step runs.
        pin_memory: Whether tensors on the CPU are pinned, for a framework that moves them itself.
        options: Those of `h5feed.Loader`, such as `shuffle`, `seed` and `drop_last`.
    """

    def __init__(
        self,
        dataset: h5feed.Dataset | Mix | Subset[Any],
        batch_size: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        **options: Any,
    ) -> None:
        try:
            self._device = torch.device("cpu" if device is None else device)
        except RuntimeError as error:
            raise ValueError(f"device={device!r} is no device: {error}") from None
        # Unlike `is_available`, `device_count` does not start CUDA, so a later fork can use it.
        if self._device.type == "cuda" and not torch.cuda.device_count():
            raise ValueError(f"device={device!r}, but PyTorch finds no GPU; leave device out")
        self._pinner = Pinner()
        self._pins = bool(pin_memory) and self._device.type == "cpu"
        super().__init__(dataset, batch_size, **options)  # type: ignore[arg-type]
        if self._pins and not torch.cuda.device_count():
            self._pinner.give_up("PyTorch finds no GPU")

    def close(self) -> None:
        super().close()
        if isinstance(self._feed, LookAhead):
            self._feed.drop()

    @property
    def sampler(self) -> frameworks.SamplerStandIn:
        """Has `len()` and `set_epoch`, for Lightning and for loops written for a `DataLoader`."""
        return frameworks.SamplerStandIn(self)

    @property
    def batch_sampler(self) -> Iterable[Iterable[int]]:
        """The one that was passed, or else a stand-in for Accelerate's `skip_first_batches`."""
        return frameworks.BatchSamplerStandIn(self) if self._sampler is None else self._sampler

    @property
    def collate_fn(self) -> Callable[[Sequence[object]], Any]:
        """Only for Accelerate's `skip_first_batches`."""
        return functools.partial(frameworks.collate, self)

    @property
    def prefetch_factor(self) -> None:
        """Only for `skip_first_batches`, whose default a DataLoader without workers refuses."""

    def _set_up_feed(self, queues: list[RequestQueue]) -> None:
        super()._set_up_feed(queues)
        if self._device.type == "cuda":
            upload = functools.partial(Upload, self._device, self._pinner)
            self._feed = LookAhead(self._prefetcher, upload)

    def _convert(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._device.type == "cuda":  # The feed has copied it.
            return batch
        if self._pins:
            # A slot would not do: it could be rewritten under the framework's asynchronous copy.
            return tensors_of(batch, self._pinner.copied)
        return tensors_of(batch, lambda array: torch.from_numpy(array).to(self._device))
