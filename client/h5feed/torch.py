"""A Loader that gives PyTorch tensors.

A tensor on the CPU views the memory that its batch arrived in, and keeps that memory from reuse.
"""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import h5feed
from h5feed import _cuda

__all__ = ["Loader"]

_TENSOR_TYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))  # Tensors hold no long doubles.


class Loader(h5feed.Loader):
    """`h5feed.Loader`, with tensors on `device` in place of numeric arrays.

    A list of arrays becomes a list of tensors. What no tensor can hold stays as it is: strings,
    compounds and long doubles.

    It is no `DataLoader`, because Accelerate and Lightning would split one among the ranks again.
    """

    def __init__(
        self,
        dataset: h5feed.Dataset,
        batch_size: int = 1,
        *,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        try:
            self._device = torch.device("cpu" if device is None else device)
        except RuntimeError as error:
            raise ValueError(f"device={device!r} is no device: {error}") from None
        if self._device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={device!r}, but PyTorch finds no GPU; leave device out")
        super().__init__(dataset, batch_size, **options)

    @property
    def sampler(self) -> SimpleNamespace:
        """Offers `set_epoch` where Lightning and loops written for a `DataLoader` look for it."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    @property
    def batch_sampler(self) -> Iterable[Iterable[int]] | None:
        """The `batch_sampler` that was passed. Lightning expects it beside any `sampler`."""
        return self._sampler

    def _convert(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._device.type != "cuda":
            return _tensors(batch, lambda array: torch.from_numpy(array).to(self._device))
        with _cuda.uploads(self._device) as upload:
            return _tensors(batch, upload)


def _tensors(batch: dict[str, Any], to_tensor: _cuda.ToTensor) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, dict):
            return _tensors(value, to_tensor)
        if isinstance(value, list):
            return [convert(one) for one in value]
        if isinstance(value, np.ndarray) and value.dtype in _TENSOR_TYPES:
            return to_tensor(value)
        return value

    return {name: convert(value) for name, value in batch.items()}
