"""Applies `normalize` to values that are already in memory. The gather does it for most others."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.dtypes import DType
from h5feed_protocol.text import quoted
from h5feed_server.config.model import NormalizeConfig
from h5feed_server.kernels import library
from h5feed_server.kernels.arithmetic import Normalization
from h5feed_server.pipeline.user_function import Misfit
from h5feed_server.read.targets import bytes_of


class Normalizer:
    """That of one field, in one worker."""

    def __init__(self, name: str, config: NormalizeConfig) -> None:
        self._name, self._shape = name, config.shape
        # Without their leading ones, they serve samples of any length along those axes.
        self._rank = len(np.trim_zeros(np.array(config.shape) != 1, "f"))
        last = config.shape[len(config.shape) - self._rank :]
        mean, std = (array.reshape(last) for array in config.arrays())
        self._of = functools.lru_cache(16)(functools.partial(Normalization.of, mean, std))

    def of(self, shape: tuple[int, ...], dtype: DType) -> Normalization:
        """For one sample of this shape, or for several that are stacked."""
        if dtype.kind not in "biuf":
            raise Misfit(f"returned {quoted(self._name)} as {dtype}; normalize takes real numbers")
        try:
            return self._of(shape[max(len(shape) - self._rank, 0) :], dtype.newbyteorder("="))
        except ValueError:
            raise Misfit(
                f"returned {quoted(self._name)} in the shape {shape}, which the mean and std of "
                f"normalize, of the shape {self._shape}, do not fit; correct one of them"
            ) from None

    def write(self, values: NDArray[Any], into: NDArray[Any]) -> None:
        """`into` is contiguous, and of the results' type."""
        if values.size:
            library.normalize(values, self.of(values.shape, values.dtype), bytes_of(into))

    def applied(self, values: Any) -> Any:
        """To an array, or to each in nested lists."""
        if isinstance(values, list):
            return list(map(self.applied, values))
        values = np.asarray(values)
        result = np.empty(values.shape, self.of(values.shape, values.dtype).dtype)
        self.write(values, result)
        return result
