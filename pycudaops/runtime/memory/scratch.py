"""Where a plan's scratch space comes from: a graph under capture, the pool of the arrays' library, or our own."""

import threading
import weakref
from collections.abc import Callable, Hashable
from ctypes import c_uint64
from typing import Any, NamedTuple

from pycudaops.core.errors import OutOfMemoryError
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.device import BoundPlan, Streams
from pycudaops.runtime.memory.allocation import Allocation

_MOST_STREAMS = 256
"""Nothing tells us when a stream is destroyed, so beyond this many the oldest one's scratch space is let go."""

Borrow = Callable[[int, int], tuple[object, int] | None]
"""A `ScratchLender` for one device."""


class _Kept(NamedTuple):
    memory: Allocation
    user: object  # a weak reference to the plan that needed this much. Its callback lets the memory go.


class ScratchSpace:
    """That of one context. `allocate` is the driver's allocation, which frees what it can before it fails."""

    def __init__(self, context: Context, allocate: Callable[[int], Allocation]) -> None:
        self._context, self._allocate = context, allocate
        self._kept: dict[Hashable, _Kept] = {}  # by stream
        self._lock = threading.RLock()

    def supply(self, queue: BoundPlan, size: int, borrow: Borrow | None) -> BoundPlan:
        """Return a plan that needs no scratch space, given one that takes the address of `size` bytes last."""

        def queue_with_scratch(values: tuple[Any, ...], streams: Streams) -> None:
            capture = 0
            for stream in streams:  # One that is under capture draws the others in.
                if stream and (capture := self._context.capture_of(stream)):
                    break
            if borrow and (loan := borrow(size, capture)):
                queue((*values, loan[1]), streams)  # The library lends it again only to later work on this stream.
            elif capture:
                self._context.call(self._queue_in_graph, queue, size, values, streams, stream)
            else:
                self._queue_with_ours(queue, size, values, streams)

        return queue_with_scratch

    def _queue_in_graph(
        self, queue: BoundPlan, size: int, values: tuple[Any, ...], streams: Streams, captured: int
    ) -> None:
        """Allocating and freeing become nodes of the graph, so the memory is there whenever that is launched."""
        if not libcuda.allocate(address := c_uint64(), size, captured):
            raise OutOfMemoryError(self._context.shortage(size))
        try:
            queue((*values, address.value), streams)
        finally:
            libcuda.free(address, captured)

    def _queue_with_ours(self, queue: BoundPlan, size: int, values: tuple[Any, ...], streams: Streams) -> None:
        key = (threading.get_ident(),) if streams[0] == libcuda.PER_THREAD_STREAM else streams[0]
        with self._lock:  # Threads that share a stream share its scratch, so their launches must not mix.
            kept = self._kept.get(key)  # A finalizer may empty the dictionary at any moment.
            if kept is None or kept.memory.size < size:
                del kept
                kept = self._replace(key, size, user=queue)
            queue((*values, kept.memory.address), streams)

    def _replace(self, key: Hashable, size: int, user: BoundPlan) -> _Kept:
        self._kept.pop(key, None)
        for oldest in list(self._kept)[: 1 - _MOST_STREAMS]:
            self._kept.pop(oldest, None)
        kept = self._kept[key] = _Kept(self._allocate(size), weakref.ref(user, lambda _: self._kept.pop(key, None)))
        return kept

    def kept_bytes(self) -> int:
        return sum(kept.memory.size for kept in list(self._kept.values()))

    def release(self) -> None:
        self._kept.clear()  # The lock is not taken, since its owner may be waiting for the caller.
