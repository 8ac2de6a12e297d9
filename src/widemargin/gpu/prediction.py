"""Prediction on a device."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from widemargin.gpu.gram import DeviceGram, DeviceRows
from widemargin.gpu.tensors import BYTES_PER_DENSE_VALUE, translate_memory_errors
from widemargin.gram.prediction import KernelExpansion
from widemargin.kernels import Kernel
from widemargin.runtime.parallel import ThreadPool

MAX_CHUNK_BYTES = 2**28  # larger chunks gain nothing, and pin more host memory


class DeviceExpansion(KernelExpansion):
    """New rows, from the host or the device, pass through in a few large chunks."""

    def __init__(self, source: KernelExpansion, device: str, cache_bytes: float) -> None:
        super().__init__(source.kernel, source.vectors, source.weights, source._columns.offsets)
        self.device = device
        self.cache_bytes = cache_bytes

    def _create_gram(self) -> DeviceGram:
        assert isinstance(self.kernel, Kernel)
        vectors = DeviceRows(self.vectors, self.device, self.cache_bytes)
        return vectors.create_gram(self.kernel.expression())

    @translate_memory_errors()
    def _map_chunks(
        self, X: Any, task: Callable[[Any, ThreadPool], NDArray[Any]], n_jobs: int | None
    ) -> NDArray[Any]:
        row_count, feature_count = X.shape
        sum_count = len(self.weights) * len(self._columns.sizes)
        row_bytes = BYTES_PER_DENSE_VALUE * (feature_count + 16 + sum_count)
        step = max(int(min(self.cache_bytes, MAX_CHUNK_BYTES) / row_bytes), 1)
        starts = range(0, row_count, step)
        return np.concatenate([task(X[start : start + step], ThreadPool()) for start in starts])


_expansions: WeakKeyDictionary[KernelExpansion, DeviceExpansion] = WeakKeyDictionary()


def get_device_expansion(
    source: KernelExpansion, device: str, cache_bytes: float
) -> DeviceExpansion:
    """Return `source` on `device`, where its support vectors stay for as long as it exists."""
    expansion = _expansions.get(source)
    if expansion is None or (expansion.device, expansion.cache_bytes) != (device, cache_bytes):
        expansion = _expansions[source] = DeviceExpansion(source, device, cache_bytes)
    return expansion
