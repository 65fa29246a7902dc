"""The pool that `GPUArray` results come from. The driver takes 0.1 ms to allocate, and waits for the device to free.

A block is lent again in the order of the default stream, which is that of `GPUArray`s. If we have queued work on a
stream that is not ordered with that one, the block's next loan first waits for the device.

Any thread may return a block, and the cycle collector may do so in the middle of any method here. So there is no lock:
each step is one operation on a list or a number, which the GIL keeps whole.
"""

from collections.abc import Callable
from typing import Any

from pycudaops.core import settings
from pycudaops.core.geometry import round_up
from pycudaops.runtime.cuda.context import Allocation, Context

_SMALLEST_BLOCK = 512
_SIZE_BITS = 4  # Sizes are rounded up to this many leading bits, so that near shapes share blocks.
_SHARE_OF_THE_CARD = 16  # By default, the idle blocks may fill one part in this many.


class Loan(int):
    """A result's `gpudata`: its address, which keeps its block as PyCUDA's `DeviceAllocation` would."""

    block: Allocation
    pool: "MemoryPool"
    generation: int
    side_uses: int

    @property
    def gpudata(self) -> int:
        """PyCUDA's kernels take anything that has this for a pointer."""
        return int(self)

    def as_buffer(self, size: int, offset: int = 0) -> Any:
        return self.block.memory.as_buffer(size, offset)

    def free(self) -> None:
        if block := vars(self).pop("block", None):
            self.pool.take_back(block, self)

    __del__ = free

    def __reduce__(self) -> Any:
        raise TypeError("device memory cannot be pickled or deep-copied. Use the array's get() or copy()")


class MemoryPool:
    """`allocate` is the driver's allocation, which frees what it can before it fails."""

    def __init__(self, context: Context, allocate: Callable[[int], Allocation]) -> None:
        self._context, self._allocate = context, allocate
        self._limit = settings.megabytes("PYCUDAOPS_POOL_MB", context.device.total_memory() // _SHARE_OF_THE_CARD)
        self._idle: dict[int, list[Allocation]] = {}  # by size
        self.idle_bytes = 0
        self._generation = 0
        self._side_uses_waited_for = self._side_uses_to_wait_for = 0

    def block_size(self, size: int) -> int:
        rounded = round_up(size, max(1 << size.bit_length() >> _SIZE_BITS, _SMALLEST_BLOCK))
        return rounded if rounded <= self._limit else size

    def lend(self, block_size: int) -> Loan:
        try:
            block = self._idle[block_size].pop()
        except LookupError:
            block = self._allocate(block_size)
        else:
            self.idle_bytes -= block_size
            if self._side_uses_to_wait_for > self._side_uses_waited_for:
                uses = self._context.side_uses
                self._context.call(self._context.cuda.Context.synchronize)
                self._side_uses_waited_for = uses
        loan = Loan(block.address)
        loan.pool, loan.generation, loan.side_uses, loan.block = self, self._generation, self._context.side_uses, block
        return loan

    def take_back(self, block: Allocation, loan: Loan) -> None:
        """A block that is not kept goes back to the driver."""
        if loan.generation != self._generation or block.size > self._limit:
            return
        if loan.side_uses != self._context.side_uses:
            self._side_uses_to_wait_for = self._context.side_uses
        if self.idle_bytes + block.size > self._limit:
            self._free_idle()
        self.idle_bytes += block.size
        self._idle.setdefault(block.size, []).append(block)

    def release(self) -> None:
        """Free the idle blocks, and those now on loan when they return."""
        self._generation += 1
        self._free_idle()

    def _free_idle(self) -> None:
        for blocks in list(self._idle.values()):
            while blocks:
                size = blocks.pop().size
                self.idle_bytes -= size
