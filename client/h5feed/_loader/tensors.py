"""Makes tensors, and copies them to a GPU from pinned memory, beside the kernels that run there.

A batch's arrays are kept until its copy has ended, so no slot is rewritten under a copy whose
result is used.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from h5feed._net.slots import SlotMapping, mapping_of
from h5feed._warnings import warn

_runtime: Callable[[], Any] = torch.cuda.cudart
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.
_TENSOR_TYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))  # Tensors hold no long doubles.


def tensors_of(
    batch: dict[str, Any], to_tensor: Callable[[NDArray[Any]], torch.Tensor]
) -> dict[str, Any]:
    return {name: _converted(value, to_tensor) for name, value in batch.items()}


def _converted(value: Any, to_tensor: Callable[[NDArray[Any]], torch.Tensor]) -> Any:
    if isinstance(value, np.ndarray):
        return to_tensor(value) if value.dtype in _TENSOR_TYPES else value
    if isinstance(value, list):
        return [_converted(entry, to_tensor) for entry in value]
    return tensors_of(value, to_tensor) if isinstance(value, dict) else value


class Pinner:
    """Gives tensors in pinned memory, and plain ones once a pin has failed. A loader owns it."""

    def __init__(self) -> None:
        self._failed = False

    def copied(self, array: NDArray[Any]) -> torch.Tensor:
        """A copy in PyTorch's pinned memory, which is not reused while a transfer reads it."""
        tensor = torch.from_numpy(array)
        try:
            return tensor if self._failed else tensor.pin_memory()
        except RuntimeError as error:  # PyTorch has cleared the CUDA error that it raises.
            self.give_up(str(error).partition("\n")[0])
            return tensor

    def in_place(self, mapping: SlotMapping, device: torch.device) -> object:
        """Pins a slot, once. It stays pinned while it or the result lives. None if it cannot be."""
        # Pinning a slot that a fork has made copy-on-write would copy all of its pages.
        if mapping.pin is None and mapping.is_shared and not self._failed:
            # CUDA keeps an error for its thread's next kernel launch to report, and PyTorch has no
            # call that clears it. So the attempt is made in a thread that then ends.
            failures: list[str] = []
            thread = threading.Thread(target=_register, args=(mapping, device, failures))
            thread.start()
            thread.join()
            if failures:
                self.give_up(failures[0])
        return mapping.pin

    def give_up(self, reason: str) -> None:
        self._failed = True
        warn(
            f"batches cannot be pinned ({reason}), so this loader leaves them in ordinary memory, "
            "from which a copy to a GPU is slower and is waited for"
        )


class Upload:
    """One batch's copy to a device, which begins when this is made. A `LookAhead` owns it."""

    def __init__(self, device: torch.device, pinner: Pinner, batch: dict[str, Any]) -> None:
        copying = _side_stream(torch.cuda.current_stream(device).device)
        self._device, self._pinner = copying.device, pinner
        self._pins: list[object] = []
        """A fork takes a slot's pin away, and this list keeps it until the copy ends."""
        self._sources = batch
        self._tensors: list[torch.Tensor] = []
        # Leaving a stream selects the device from before, which would make a context on GPU 0.
        # Leaving a device makes none, so the device is entered first.
        with torch.cuda.device(self._device), torch.cuda.stream(copying):
            self._batch = tensors_of(batch, self._copy)
        self._copied = copying.record_event()

    def __call__(self) -> dict[str, Any]:
        """The batch on the device, for use on the current stream."""
        # Only this thread waits, and only for the copy. The last step's kernels go on.
        self._copied.synchronize()
        training = torch.cuda.current_stream(self._device)
        for tensor in self._tensors:
            # The allocator must not give this memory to a later copy while the step still reads it.
            tensor.record_stream(training)
        return self._batch

    def _copy(self, array: NDArray[Any]) -> torch.Tensor:
        mapping = mapping_of(array)
        if mapping is not None and (pin := self._pinner.in_place(mapping, self._device)):
            self._pins.append(pin)
            source = torch.from_numpy(array)
        else:
            source = self._pinner.copied(array)
        self._tensors.append(source.to(self._device, non_blocking=True))
        return self._tensors[-1]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _register(mapping: SlotMapping, device: torch.device, failures: list[str]) -> None:
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    try:
        torch.cuda.set_device(device)  # A new thread would otherwise make a context on GPU 0.
        code = int(_runtime().cudaHostRegister(address, len(mapping), _PORTABLE))
    except RuntimeError as error:
        failures.append(str(error).partition("\n")[0])
        return
    if code:
        failures.append(f"CUDA error {code} for {len(mapping)} bytes of shared memory")
    else:
        mapping.pin = _CudaRegistration(address, device)


class _CudaRegistration:
    """Keeps a slot pinned. The mapping owns it, and drops it before it unmaps or remaps."""

    def __init__(self, address: int, device: torch.device) -> None:
        weakref.finalize(self, _unpin, address, device, os.getpid()).atexit = False


def _unpin(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not touch its parent's CUDA.
        with torch.cuda.device(device):
            # The copy of a batch that was dropped before its turn may still be reading the slot.
            _side_stream(device).synchronize()
            _runtime().cudaHostUnregister(address)
