"""Queues launches on the caller's stream, whichever library made it."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from pycudaops.core.plan import Dim3
from pycudaops.runtime import driver, libcuda
from pycudaops.runtime.context import Context
from pycudaops.runtime.device import BoundPlan, Streams
from pycudaops.runtime.packing import Packer

_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2  # CU_LAUNCH_PARAM_*


class Step(NamedTuple):
    kernel: str
    function: c_void_p
    grid: Dim3
    block: Dim3
    shared_bytes: int
    start: int  # of its arguments in the packer's data
    size: int


def _driver_arguments(step: Step, buffer: Any, stream: c_void_p) -> tuple[Any, ...]:
    """Return the arguments of `cuLaunchKernel`. They point into `buffer`, and hold `stream`, which calls then set."""
    extra = (c_size_t * 6)(_BUFFER_POINTER, addressof(buffer) + step.start, _BUFFER_SIZE, 0, _END, step.size)
    extra[3] = addressof(extra) + 5 * ctypes.sizeof(c_size_t)  # The size is kept after the list's end.
    arguments = byref(extra) if step.size else None
    sizes = map(c_uint.from_param, (*step.grid, *step.block, step.shared_bytes))  # or each call would convert them
    return c_void_p.from_param(step.function.value), *sizes, stream, None, arguments


def launcher(context: Context, steps: Sequence[Step], packer: Packer) -> BoundPlan:
    """Return a function that queues `steps`. Small calls spend their time in it, so all else is done beforehand."""
    buffer, stream, current = (ctypes.c_char * len(packer.data))(), c_void_p(), c_uint64()
    fill, calls = packer.filler(buffer), [_driver_arguments(step, buffer, stream) for step in steps]
    launch, get_context_id = libcuda.library().cuLaunchKernel, libcuda.library().cuCtxGetId
    wanted, into_current = context.unique, byref(current)
    lock = threading.RLock()  # Threads share the buffer. The driver copies it before a launch returns.

    def queue(values: tuple[Any, ...], streams: Streams) -> None:
        with lock:
            fill(values)
            switch = driver.forked or get_context_id(None, into_current) or current.value != wanted
            if switch:
                context.require_alive()
                libcuda.push_context(context.handle)  # A launch does not look at PyCUDA's own stack.
            try:
                stream.value = streams[0]
                if several := len(streams) > 1:
                    libcuda.order(streams[1:], then=streams[:1])
                for call in calls:
                    if status := launch(*call):
                        kernel, _, grid, block, shared, *_ = steps[calls.index(call)]
                        raise libcuda.failure(f"{kernel}<<<{grid}, {block}, {shared}>>>", status)
                if several:
                    libcuda.order(streams[:1], then=streams[1:])
            finally:
                if switch:
                    libcuda.pop_context()

    return queue
