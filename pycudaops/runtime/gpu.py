"""`Gpu`: one CUDA context as a `Device`, whose own arrays are `GPUArray`s."""

import threading
from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.core.plan import Plan
from pycudaops.runtime import dlpack, libcuda
from pycudaops.runtime.context import Allocation, Context
from pycudaops.runtime.device import BoundPlan, Pool, Streams
from pycudaops.runtime.launcher import Step, launcher
from pycudaops.runtime.modules import Modules
from pycudaops.runtime.packing import Packer, find_signature, pack_launch

_SCRATCH_STREAMS = 256
"""Nothing tells us when a stream is destroyed, so beyond this many the oldest one's scratch space is let go."""

_gpus: dict[Context, "Gpu"] = {}


class Gpu:
    """Get it from `Gpu.of`. Any number of threads may use it at once, with or without a context current."""

    def __init__(self, context: Context) -> None:
        self.context, self.limits, self.modules = context, context.limits, Modules(context)
        self._scratch: dict[Hashable, Allocation] = {}  # by stream
        self._scratch_lock = threading.RLock()

    def __str__(self) -> str:
        return f"context {self.context.unique} on {self.context.device.name()}"

    @staticmethod
    def of(context: Context) -> "Gpu":
        return _gpus.get(context) or _gpus.setdefault(context, Gpu(context))

    @staticmethod
    def default() -> "Gpu":
        return Gpu.of(Context.default())

    def bind(self, plan: Plan, pool: Pool | None = None) -> BoundPlan:
        sources = dict.fromkeys(launch.source for launch in plan.launches)
        modules = {source: self.modules.get(source, named=True) for source in sources}
        packer, steps = Packer(), []
        for launch in plan.launches:
            find_signature(modules[launch.source].signatures, launch)
            handle, compiled = modules[launch.source].function(launch.kernel)
            place = pack_launch(packer, launch, compiled, self.limits)
            steps.append(Step(launch.kernel, handle, launch.grid, launch.block, launch.shared_bytes, *place))
        queue, size = launcher(self.context, steps, packer), plan.scratch_bytes
        if not size:
            return queue

        if pool:

            def queue_with_loan(values: tuple[Any, ...], streams: Streams) -> None:
                _loan, address = pool(self, size)  # The pool lends it again only to later work on the same stream.
                queue((*values, address), streams)

            return queue_with_loan

        def queue_with_scratch(values: tuple[Any, ...], streams: Streams) -> None:
            key = (threading.get_ident(),) if streams[0] == libcuda.PER_THREAD_STREAM else streams[0]
            with self._scratch_lock:  # Threads that share a stream share its scratch, so their launches must not mix.
                held = self._scratch.get(key)  # A finalizer may empty the dictionary at any moment.
                if held is None or held.size < size:
                    del held
                    held = self._replace_scratch(key, size)
                queue((*values, held.address), streams)

        return queue_with_scratch

    def _replace_scratch(self, key: Hashable, size: int) -> Allocation:
        self._scratch.pop(key, None)
        for oldest in list(self._scratch)[: 1 - _SCRATCH_STREAMS]:
            self._scratch.pop(oldest, None)
        held = self._scratch[key] = self._allocate_bytes(size)
        return held

    def _allocate_bytes(self, size: int) -> Allocation:
        try:
            return Allocation(self.context, size)
        except OutOfMemoryError:
            self.release_scratch()
        return Allocation(self.context, size)

    def free_bytes(self) -> int:
        with self._scratch_lock:
            free, _ = self.context.call(self.context.cuda.mem_get_info)
            return int(free) + sum(held.size for held in self._scratch.values())

    def release_scratch(self) -> None:
        with self._scratch_lock:
            self._scratch.clear()

    def wait(self, stream: int) -> None:
        self.context.call(libcuda.wait_for_stream, stream)

    def allocate(self, shape: Shape, dtype: DType) -> Any:
        import pycuda.gpuarray

        size = prod(shape) * dtype.itemsize
        allocation = self._allocate_bytes(size) if size else None
        with self.context.current():
            array = pycuda.gpuarray.GPUArray(shape, dtype, gpudata=allocation and allocation.memory)
        # Set last, so released last: the allocation then holds the only reference, and frees it from any thread.
        dlpack.offer(array, self.context, allocation)
        return array

    def upload(self, host: Array, repeats: int = 1, *, out: Any = None) -> Any:
        """Return `repeats` copies of `host`, joined along the first axis. Unlike `to_gpu`, this takes bfloat16."""
        shape = host.shape and (repeats * len(host), *host.shape[1:])
        array = self.allocate(shape, host.dtype) if out is None else out
        address, done = int(array.gpudata or 0), min(host.nbytes, array.nbytes)
        if done:
            self.context.call(self.context.cuda.memcpy_htod, address, np.ascontiguousarray(host).view(np.uint8))
        while more := min(done, array.nbytes - done):
            self.context.call(self.context.cuda.memcpy_dtod, address + done, address, more)
            done += more
        return array

    def download(self, array: Any) -> Array:
        return self.read(int(array.gpudata or 0), array.shape, array.dtype)

    def read(self, address: int, shape: Shape, dtype: DType) -> Array:
        host = np.empty(shape, dtype)
        if host.size:
            self.context.call(self.context.cuda.memcpy_dtoh, host.reshape(-1).view(np.uint8), address)
        return host

    def window(self, array: Any, start: int, shape: Shape) -> Any:
        with self.context.current():
            return type(array)(shape, array.dtype, gpudata=int(array.gpudata or 0) + start * array.itemsize, base=array)
