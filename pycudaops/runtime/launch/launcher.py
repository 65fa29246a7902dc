"""Queues launches on the caller's stream, whichever library made it."""

import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_char, c_void_p
from typing import Any, NamedTuple

from pycudaops.runtime.cuda import libcuda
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


class Launcher:
    """Its `queue` is a `BoundPlan`. Small calls spend their time in that, so all else is done beforehand."""

    # A program may go round thousands of plans, and then each object that a call touches is a miss in the CPU's cache.
    __slots__ = "__weakref__", "_calls", "_context", "_data", "_kernels", "_launch", "_lock", "_runs", "_stream"

    def __init__(self, context: Context, steps: Sequence[Step], packer: Packer) -> None:
        self._context, self._data, self._runs = context, (data := packer.data), packer.runs()
        self._launch, self._stream = libcuda.library().cuLaunchKernel, c_void_p()
        self._lock = threading.RLock()  # Threads share the arguments. The driver copies them before a launch returns.
        self._kernels, self._calls = [step.kernel for step in steps], []
        lists = len(data) + -len(data) % 8
        data += bytes(lists - len(data) + len(steps) * _EXTRA.size)
        origin = addressof(anchor := c_char.from_buffer(data))
        for _, function, geometry, start, size in steps:
            _EXTRA.pack_into(
                data, lists, _BUFFER_POINTER, origin + start, _BUFFER_SIZE, origin + lists + 40, _END, size
            )
            self._calls.append((function, *geometry, self._stream, None, byref(anchor, lists) if size else None))
            lists += _EXTRA.size

    def queue(
        self, values: tuple[Any, ...], streams: Streams, geometry: Geometry | None = None, is_current: bool = False
    ) -> None:
        """With one step, a call may give a `geometry` in place of the step's."""
        if not (is_current or self._context.is_current()):
            self._context.call(self.queue, values, streams, geometry, True)
            return
        with self._lock:
            data, calls = self._data, self._calls
            for write, offset, pick in self._runs:
                write(data, offset, *pick(values))
            self._stream.value = streams[0]
            if several := len(streams) > 1:
                libcuda.order(streams[1:], then=streams[:1])
            for call in calls if geometry is None else [(calls[0][0], *geometry, *calls[0][8:])]:
                if status := self._launch(*call):
                    kernel = self._kernels[0 if geometry else calls.index(call)]
                    raise libcuda.failure(f"{kernel}<<<{call[1:4]}, {call[4:7]}, {call[7]}>>>", status)
            if several:
                libcuda.order(streams[:1], then=streams[1:])
