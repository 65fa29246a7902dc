"""Queues launches on the caller's stream, whichever library made it."""

import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_char, c_uint64, c_void_p
from typing import Any, NamedTuple

from pycudaops.runtime.cuda import driver, libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.device import Streams
from pycudaops.runtime.launch.packing import Packer

_END, _BUFFER_POINTER, _BUFFER_SIZE = 0, 1, 2  # CU_LAUNCH_PARAM_*
_EXTRA = struct.Struct("=6Q")  # the list that tells the driver where the arguments are, and after its end their size

Geometry = tuple[int, ...]
"""A launch's grid, block and bytes of dynamic shared memory, as seven numbers."""


class Step(NamedTuple):
    kernel: str
    function: c_void_p
    geometry: Geometry
    start: int  # of its arguments in the packer's data
    size: int


def launcher(context: Context, steps: Sequence[Step], packer: Packer) -> Callable[..., None]:
    """Return a `BoundPlan` that queues `steps`. Small calls spend their time in it, so all else is done beforehand.

    With one step, a call may give a `Geometry` in place of the step's.
    """
    data, stream, current, calls = packer.data, c_void_p(), c_uint64(), []
    lists = len(data) + -len(data) % 8
    data += bytes(lists - len(data) + len(steps) * _EXTRA.size)
    origin = addressof(anchor := c_char.from_buffer(data))
    for _, function, geometry, start, size in steps:
        _EXTRA.pack_into(data, lists, _BUFFER_POINTER, origin + start, _BUFFER_SIZE, origin + lists + 40, _END, size)
        calls.append((function, *geometry, stream, None, byref(anchor, lists) if size else None))
        lists += _EXTRA.size
    library = libcuda.library()
    launch, get_context_id = library.cuLaunchKernel, library.cuCtxGetId
    wanted, into_current = context.unique, byref(current)
    lock = threading.RLock()  # Threads share the arguments' buffer. The driver copies it before a launch returns.

    def queue(values: tuple[Any, ...], streams: Streams, geometry: Geometry | None = None) -> None:
        with lock:
            if driver.forked or get_context_id(None, into_current) or current.value != wanted:
                context.call(itself, values, streams, geometry)
                return
            packer.fill(values)
            stream.value = streams[0]
            if several := len(streams) > 1:
                libcuda.order(streams[1:], then=streams[:1])
            for call in calls if geometry is None else [(calls[0][0], *geometry, *calls[0][8:])]:
                if status := launch(*call):
                    kernel = steps[0 if geometry else calls.index(call)].kernel
                    raise libcuda.failure(f"{kernel}<<<{call[1:4]}, {call[4:7]}, {call[7]}>>>", status)
            if several:
                libcuda.order(streams[:1], then=streams[1:])
            if 0 not in streams:
                context.side_uses += 1

    itself = weakref.proxy(queue)  # A strong reference would keep a dropped plan until the cycle collector runs.
    return queue
