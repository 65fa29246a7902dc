"""Queues launches on the caller's stream, whichever library made it."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from pycudaops.core.plan import Dim3
from pycudaops.runtime import driver, libcuda
from pycudaops.runtime.context import Context
from pycudaops.runtime.device import Streams
from pycudaops.runtime.packing import Packer

_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # CU_LAUNCH_PARAM_BUFFER_POINTER and _SIZE


class Step(NamedTuple):
    kernel: str
    function: c_void_p
    grid: Dim3
    block: Dim3
    shared_bytes: int
    start: int  # of its arguments in the packer's data
    size: int


class Launcher:
    """Launches that are ready to go. Small calls spend their time here, so all that can be is built beforehand."""

    def __init__(self, context: Context, steps: Sequence[Step], packer: Packer) -> None:
        self._context, self._steps = context, steps
        self._buffer = (ctypes.c_char * len(packer.data))()
        self._fill = packer.filler(self._buffer)
        self._stream, self._context_id = c_void_p(), c_uint64()
        self._sizes = [c_size_t(step.size) for step in steps]
        self._calls = [self._driver_arguments(*both) for both in zip(steps, self._sizes, strict=True)]
        self._launch, self._get_id = libcuda.library().cuLaunchKernel, libcuda.library().cuCtxGetId
        self._context_id_pointer = byref(self._context_id)
        self._lock = threading.RLock()  # Threads share the buffer. The driver copies it before a launch returns.

    def _driver_arguments(self, step: Step, size: c_size_t) -> tuple[Any, ...]:
        start = addressof(self._buffer) + step.start
        extra = (c_void_p * 5)(_BUFFER_POINTER, start, _BUFFER_SIZE, addressof(size)) if step.size else None
        return step.function, *step.grid, *step.block, step.shared_bytes, self._stream, None, extra

    def queue(self, values: tuple[Any, ...], streams: Streams) -> None:
        with self._lock:
            self._fill(values)
            switch = (
                driver.forked
                or self._get_id(None, self._context_id_pointer)
                or self._context_id.value != self._context.unique
            )
            if switch:
                self._context.require_alive()
                libcuda.push_context(self._context.handle)  # A launch does not look at PyCUDA's own stack.
            try:
                self._stream.value = streams[0]
                if len(streams) > 1:
                    libcuda.order(streams[1:], then=streams[:1])
                for call in self._calls:
                    if status := self._launch(*call):
                        kernel, _, grid, block, shared, *_ = self._steps[self._calls.index(call)]
                        raise libcuda.failure(f"{kernel}<<<{grid}, {block}, {shared}>>>", status)
                if len(streams) > 1:
                    libcuda.order(streams[:1], then=streams[1:])
            finally:
                if switch:
                    libcuda.pop_context()
