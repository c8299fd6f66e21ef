"""Copies to a GPU, straight from pinned slots and beside the kernels that are running there.

A copy has ended before its source is let go, so no slot is rewritten under it.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from h5feed._slots import SlotMapping, mapping_of
from h5feed_protocol.errors import Error

ToTensor = Callable[[NDArray[Any]], torch.Tensor]

_runtime: Callable[[], Any] = torch.cuda.cudart
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


@contextlib.contextmanager
def uploads(device: torch.device) -> Iterator[ToTensor]:
    """A function that copies arrays to the device. They must live until the block has ended."""
    training = torch.cuda.current_stream(device)
    copying = _side_stream(training.device)
    # A fork in another thread takes a slot's pin away, and this list keeps it until the copy ends.
    pins: list[object] = []

    def upload(array: NDArray[Any]) -> torch.Tensor:
        mapping = mapping_of(array)
        # Pinning a slot that a fork has made copy-on-write would copy all of its pages.
        if mapping is not None and mapping.is_shared:
            mapping.pin = pin = mapping.pin or _CudaRegistration(mapping, training.device)
            pins.append(pin)
        tensor = torch.from_numpy(array).to(training.device, non_blocking=True)
        # The allocator must not give this memory to the next copy while the step still reads it.
        tensor.record_stream(training)
        return tensor

    try:
        with torch.cuda.stream(copying):
            yield upload
    finally:
        # Only this thread waits, and only for the copies. The last step's kernels go on.
        copying.record_event().synchronize()
        pins.clear()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class _CudaRegistration:
    """Keeps a slot pinned. The mapping owns it, and drops it before it unmaps or remaps."""

    def __init__(self, mapping: SlotMapping, device: torch.device) -> None:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        with torch.cuda.device(device):
            code = int(_runtime().cudaHostRegister(address, len(mapping), _PORTABLE))
        if code:
            raise Error(
                f"CUDA cannot pin {len(mapping)} bytes of shared memory (CUDA error {code}); "
                "leave device out and move each batch with .to(device)"
            )
        weakref.finalize(self, _unpin, address, device, os.getpid()).atexit = False


def _unpin(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not touch its parent's CUDA.
        with torch.cuda.device(device):
            _runtime().cudaHostUnregister(address)
