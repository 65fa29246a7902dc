"""The pool that `GPUArray` results come from. The driver takes 0.1 ms to allocate, and waits for the device to free.

A block is lent in the order of the default stream, which is that of `GPUArray`s. Anyone may have queued work on a
result, on any stream, before dropping it. So a block is lent again only behind a fence, which makes the default stream
wait for all that the context had queued by then.

Any thread may return a block, and the cycle collector may do so in the middle of any method here. So there is no lock:
each step is one operation on a queue or a number, which the GIL keeps whole.
"""

import ctypes
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from pycudaops.core import settings
from pycudaops.core.geometry import round_up
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.memory.allocation import Allocation

_SMALLEST_BLOCK = 512
_SIZE_BITS = 4  # Sizes are rounded up to this many leading bits, so that near shapes share blocks.
_SHARE_OF_THE_CARD = 16  # By default, the idle blocks may fill one part in this many.

# A fence takes the host as long as a small call does, so a loop goes round a few small blocks and fences once a turn.
_BLOCKS_PER_FENCE, _SMALL_BLOCK = 4, 8 * 2**20


class Loan(int):
    """A result's `gpudata`: its address, which keeps its block as PyCUDA's `DeviceAllocation` would."""

    pool: "MemoryPool"

    @property
    def gpudata(self) -> int:
        """PyCUDA's kernels take anything that has this for a pointer."""
        return int(self)

    def as_buffer(self, size: int, offset: int = 0) -> memoryview:
        return memoryview((ctypes.c_char * size).from_address(self + offset)).cast("B")

    def free(self) -> None:
        if pool := vars(self).pop("pool", None):
            shelf, block, generation = pool.on_loan.pop(self)
            shelf.take_back(block, generation)

    __del__ = free

    def __reduce__(self) -> Any:
        raise TypeError("device memory cannot be pickled or deep-copied. Use the array's get() or copy()")


class Shelf:
    """The idle blocks of one size. It lasts, and so do they, while a layer or a result of that size does."""

    def __init__(self, pool: "MemoryPool", block_size: int) -> None:
        self._pool, self._block_size = pool, block_size
        self._idle = deque[tuple[int, Allocation]]()  # each with the time of its return, the oldest first
        has_spares = block_size <= min(_SMALL_BLOCK, pool.limit // _BLOCKS_PER_FENCE)
        self._enough_for_a_fence = _BLOCKS_PER_FENCE if has_spares else 1

    def lend(self) -> Loan:
        pool, idle, block = self._pool, self._idle, None
        try:
            if len(idle) >= self._enough_for_a_fence or idle[0][0] <= pool.fenced_at:
                returned_at, block = idle.popleft()
        except IndexError:  # The shelf is empty, perhaps only since another thread took its last block.
            pass
        if block is None:
            block = pool.allocate(self._block_size)
        else:
            pool.idle_bytes -= self._block_size
            if returned_at > pool.fenced_at:
                pool.fence()
        pool.on_loan[block.address] = self, block, pool.generation
        loan = Loan(block.address)
        loan.pool = pool
        return loan

    def take_back(self, block: Allocation, generation: int) -> None:
        """A block that is not kept goes back to the driver."""
        pool = self._pool
        if generation == pool.generation and block.size <= pool.limit:
            if pool.idle_bytes + block.size > pool.limit:
                pool.free_idle()
            pool.idle_bytes += block.size
            self._idle.append((pool.now(), block))

    def clear(self) -> None:
        with suppress(IndexError):  # Another thread has taken the last one.
            while self._idle:
                self._idle.pop()
                self._pool.idle_bytes -= self._block_size

    def __del__(self) -> None:
        self._pool.idle_bytes -= len(self._idle) * self._block_size


class MemoryPool:
    """`allocate` is the driver's allocation, which frees what it can before it fails."""

    def __init__(self, context: Context, allocate: Callable[[int], Allocation]) -> None:
        self._context, self.allocate = context, allocate
        self.limit = settings.megabytes("PYCUDAOPS_POOL_MB", context.card.total_bytes // _SHARE_OF_THE_CARD)
        self._shelves = WeakValueDictionary[int, Shelf]()  # by the size of their blocks
        # The pool holds these, by address, and their loans do not. The collector finalizes everything that only a cycle
        # holds, so a result in a cycle would return its block to a shelf and also free it.
        self.on_loan: dict[int, tuple[Shelf, Allocation, int]] = {}  # each with the generation in which it was lent
        self.idle_bytes = self.generation = self.fenced_at = 0
        self.now = itertools.count(1).__next__  # a clock that only orders returns and fences

    def shelf_for(self, size: int) -> Shelf:
        rounded = round_up(size, max(1 << size.bit_length() >> _SIZE_BITS, _SMALLEST_BLOCK))
        block_size = rounded if rounded <= self.limit else size
        return self._shelves.get(block_size) or self._shelves.setdefault(block_size, Shelf(self, block_size))

    def fence(self) -> None:
        started_at = self.now()
        self._context.call(libcuda.order_default_stream_last, self._context.handle)
        self.fenced_at = started_at

    def release(self) -> None:
        """Free the idle blocks, and those now on loan when they return."""
        self.generation += 1
        self.free_idle()

    def free_idle(self) -> None:
        for reference in self._shelves.valuerefs():
            if shelf := reference():
                shelf.clear()
