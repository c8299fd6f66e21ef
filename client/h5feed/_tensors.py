"""Which of a batch's values become PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_TENSOR_TYPES = frozenset(map(np.dtype, "?bhilqBHILQefdFD"))  # Tensors hold no long doubles.


def tensors_of(
    batch: dict[str, Any], to_tensor: Callable[[NDArray[Any]], torch.Tensor]
) -> dict[str, Any]:
    return {name: _converted(value, to_tensor) for name, value in batch.items()}


def _converted(value: Any, to_tensor: Callable[[NDArray[Any]], torch.Tensor]) -> Any:
    if isinstance(value, np.ndarray):
        return to_tensor(value) if value.dtype in _TENSOR_TYPES else value
    if isinstance(value, list):
        return [_converted(one, to_tensor) for one in value]
    return tensors_of(value, to_tensor) if isinstance(value, dict) else value
