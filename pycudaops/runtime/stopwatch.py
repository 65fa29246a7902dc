"""Times work on the device's default stream, from a cold cache."""

from collections.abc import Callable
from statistics import median

import numpy as np

from pycudaops.core.plan import Launch, Plan, Slot, Source
from pycudaops.runtime import driver, gpuarrays
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher

_EVICTION_BYTES = 256 * 2**20
_COPY_BYTES = 2**30


class Stopwatch:
    """Use it inside `with KernelRegistry()`."""

    def __init__(self) -> None:
        self._context = Context.default()
        self._zeros = gpuarrays.upload(np.zeros(_EVICTION_BYTES, np.uint8))
        blocks, arguments = 16 * self._context.limits.multiprocessors, (Slot(0), _EVICTION_BYTES // 16)
        evict = Launch(Source.of("benchmark.cu", {}), "evict_cache", blocks, 256, arguments)
        # Twice, so that the device is still busy when the host has queued the work to be timed.
        self._evict = Launcher.of(self._context).bind(Plan((evict, evict)))

    def milliseconds(self, work: Callable[[], object], repeats: int = 21) -> float:
        """Return the median time of `work` on the device, after a warm-up."""
        cuda = self._context.cuda
        with driver.translated_errors():
            for _ in range(3):
                work()
            events = [(cuda.Event(), cuda.Event()) for _ in range(repeats)]
            for start, end in events:
                self._evict((int(self._zeros.gpudata),), (), None)
                start.record()
                work()
                end.record()
            cuda.Context.synchronize()
            return float(median(end.time_since(start) for start, end in events))

    def copy_rate(self) -> float:
        """Return the bytes read plus the bytes written by a large copy, in each millisecond."""
        cuda = self._context.cuda
        block = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)
        source = gpuarrays.upload(block, min(_COPY_BYTES, self._context.device.total_memory() // 8) // block.size)
        size: int = source.nbytes
        target = gpuarrays.allocate(source.shape, source.dtype)
        return 2 * size / self.milliseconds(lambda: cuda.memcpy_dtod_async(target.gpudata, source.gpudata, size))

    def synchronize(self) -> None:
        with driver.translated_errors():
            self._context.cuda.Context.synchronize()
