"""`Gpu`: one CUDA context as a `Device`, whose own arrays are `GPUArray`s, or `PlainArray`s without PyCUDA."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from itertools import cycle
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.core.plan import Limits, Plan
from pycudaops.runtime.cuda import cards, driver, libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.device import Allocator, BoundPlan, ScratchLender
from pycudaops.runtime.launch.launcher import Launcher, Step
from pycudaops.runtime.launch.modules import Modules
from pycudaops.runtime.launch.packing import Packer, find_signature, pack_launch
from pycudaops.runtime.memory.allocation import Allocation
from pycudaops.runtime.memory.plain import PlainArray
from pycudaops.runtime.memory.pool import MemoryPool
from pycudaops.runtime.memory.scratch import ScratchSpace

_COPYING_STREAMS = 4  # They take turns, so that a copy seldom finds itself behind the wait for a later result.

_gpus: dict[Context, "Gpu"] = {}


class Gpu:
    """Get it from `Gpu.of`. Any number of threads may use it at once, with or without a context current."""

    def __init__(self, context: Context) -> None:
        self.context, self.modules = context, Modules(context)
        self._scratch = ScratchSpace(context, self._allocate_bytes)
        self._results = MemoryPool(context, self._allocate_bytes)
        self._allocators = lru_cache(maxsize=1024)(self.allocator)

    def __str__(self) -> str:
        return f"context {self.context.unique} on {self.context.card.name}"

    @cached_property
    def limits(self) -> Limits:
        """Every plan asks for these. A kernel from a registry does not, and so may run on an older card."""
        cards.require_supported(self.context.architecture)
        return self.context.limits

    @staticmethod
    def of(context: Context) -> "Gpu":
        return _gpus.get(context) or _gpus.setdefault(context, Gpu(context))

    @staticmethod
    def default() -> "Gpu":
        return Gpu.of(Context.default())

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Be the device of all new arrays in this context for a while, as the self-test's watchful one is."""
        usual = Gpu.of(self.context)
        _gpus[self.context] = self
        try:
            yield
        finally:
            _gpus[self.context] = usual

    def bind(self, plan: Plan, pool: ScratchLender | None, loaded: dict[Any, Any]) -> BoundPlan:
        # A source takes microseconds to hash, so it is known by its identity. Its entry keeps it alive.
        if new := {id(each.source): each.source for each in plan.launches if (self, id(each.source)) not in loaded}:
            for source, module in zip(new.values(), self.modules.get(list(new.values()), named=True), strict=True):
                loaded[self, id(source)] = module, source
        packer, steps = Packer(), []
        for launch in plan.launches:
            module, _ = loaded[self, id(launch.source)]
            signature = find_signature(module.signatures, launch)
            handle, compiled = module.function(launch.kernel)
            start = pack_launch(packer, launch, compiled, self.limits)
            geometry = (*launch.grid, *launch.block, launch.shared_bytes)
            steps.append(Step(launch.kernel, handle, geometry, start, signature.size))
        queue = Launcher(self.context, steps, packer).queue
        if not plan.scratch_bytes:
            return queue
        return self._scratch.supply(queue, plan.scratch_bytes, pool and partial(pool, self))

    def _allocate_bytes(self, size: int) -> Allocation:
        try:
            return Allocation(self.context, size)
        except OutOfMemoryError:
            gc.collect()  # Arrays may be left in cycles, and the collector does not count their memory.
            self.make_room()
        return Allocation(self.context, size)

    def make_room(self) -> bool:
        """Free all that we keep on this card, in any context. Return whether there was any."""
        holders = [gpu for gpu in list(_gpus.values()) if gpu.context.ordinal == self.context.ordinal]
        held = sum(gpu._kept_bytes() for gpu in holders)
        for gpu in holders:
            gpu.release_memory()
        return held > 0

    def _kept_bytes(self) -> int:
        return self._results.idle_bytes + self._scratch.kept_bytes()

    def free_bytes(self) -> int:
        free, _ = self.context.call(libcuda.memory_info)
        return free + self._kept_bytes()

    def release_memory(self) -> None:
        self._scratch.release()
        self._results.release()

    def wait(self, stream: int) -> None:
        self.context.call(libcuda.wait_for_stream, stream)

    def allocate(self, shape: Shape, dtype: DType) -> Any:
        return self._allocators(tuple(shape), dtype)(None)[0]

    def allocator(self, shape: Shape, dtype: DType) -> Allocator:
        blank = self._blank_arrays(tuple(map(int, shape)), dtype)
        if not (size := prod(shape) * dtype.itemsize):
            return lambda _: (blank(), 0)
        lend = self._results.shelf_for(size).lend

        def allocate(_: Any) -> tuple[Any, int]:
            array = blank()
            array.gpudata = loan = lend()
            return array, int(loan)

        return allocate

    def _blank_arrays(self, shape: Shape, dtype: DType) -> Callable[[], Any]:
        if not driver.has_pycuda():
            return partial(PlainArray, shape, dtype)
        from pycudaops.runtime.memory.results import blank_arrays

        return blank_arrays(self.context, shape, dtype)

    def upload(self, host: Array, repeats: int = 1, *, out: Any = None) -> Any:
        """Return `repeats` copies of `host`, joined along the first axis. Unlike `to_gpu`, this takes bfloat16."""
        shape = host.shape and (repeats * len(host), *host.shape[1:])
        array = self.allocate(shape, host.dtype) if out is None else out
        address, done = int(array.gpudata or 0), min(host.nbytes, array.nbytes)
        if done:
            contiguous = np.ascontiguousarray(host)
            self.context.call(libcuda.copy_to_device, address, contiguous.ctypes.data, done)
        while more := min(done, array.nbytes - done):
            self.context.call(libcuda.copy_on_device, address + done, address, more)
            done += more
        return array

    def download(self, array: Any, stream: int = 0) -> Array:
        return self.read(int(array.gpudata or 0), array.shape, array.dtype, stream)

    def downloader(self) -> Callable[[Any], Array]:
        stream = next(self._copying_streams)
        self.context.call(libcuda.order, [0], [stream])
        return partial(self.download, stream=stream)

    @cached_property
    def _copying_streams(self) -> Iterator[int]:
        return cycle([self.context.call(libcuda.new_stream) for _ in range(_COPYING_STREAMS)])

    def read(self, address: int, shape: Shape, dtype: DType, stream: int = 0) -> Array:
        host = np.empty(shape, dtype)
        if host.size:
            self.context.call(libcuda.copy_to_host, host.ctypes.data, address, host.nbytes, stream)
        return host

    def window(self, array: Any, start: int, shape: Shape) -> Any:
        address = int(array.gpudata or 0) + start * array.dtype.itemsize
        return self.context.call_with_pycuda(lambda: type(array)(shape, array.dtype, gpudata=address, base=array))
