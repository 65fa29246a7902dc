"""Times work on the device's default stream, from a cold cache."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.plan import Buffer
from pycudaops.core.spec import ArraySpec
from pycudaops.extend.op import Op
from pycudaops.extend.planner import Planner
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.gpu import Gpu

_EVICTION_BYTES = 256 * 2**20
_COPY_BYTES = 2**30


@dataclass(frozen=True)
class _EvictCache(Op):
    results = ("zeros",)

    def infer(self, zeros: ArraySpec) -> ArraySpec:
        return zeros

    def reference(self, zeros: Array) -> Array:
        return zeros

    def plan(self, p: Planner, zeros: Buffer) -> None:
        code, blocks = p.source("extend/evict_cache.cu"), 16 * p.limits.multiprocessors
        for _ in range(2):  # Twice, so that the device is still busy when the host has queued the work to be timed.
            p.launch(code, "evict_cache", grid=blocks, block=256, buffer=zeros, count=zeros.nbytes // 16)


class Stopwatch:
    """Times work in this thread's current context, or else in the primary context of the default device."""

    def __init__(self) -> None:
        self._gpu, self._evict = Gpu.default(), _EvictCache()
        self._context, self._zeros = self._gpu.context, self._gpu.upload(np.zeros(_EVICTION_BYTES, np.uint8))

    def milliseconds(self, work: Callable[[], object], repeats: int = 21) -> float:
        """Return the median time of `work` on the device, after a warm-up."""

        def measure() -> list[float]:
            for _ in range(3):
                work()
            return libcuda.time_on_default_stream(lambda: self._evict(self._zeros), work, repeats)

        return median(self._context.call_with_pycuda(measure))

    def copy_rate(self) -> float:
        """Return the bytes read plus the bytes written by a large copy, in each millisecond."""
        block = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)
        source = self._gpu.upload(block, min(_COPY_BYTES, self._context.card.total_bytes // 8) // block.size)
        size: int = source.nbytes
        target = self._gpu.allocate(source.shape, source.dtype)
        return 2 * size / self.milliseconds(lambda: libcuda.copy_on_device(target.gpudata, source.gpudata, size))
