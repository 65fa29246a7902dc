"""`Allocation`: memory from the driver."""

import sys
from ctypes import c_uint64

from pycudaops.core.errors import OutOfMemoryError
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context


class Allocation:
    """Device memory that any thread may let go of, with or without a context."""

    _pointer = c_uint64()
    _exiting = staticmethod(sys.is_finalizing)  # At exit, `__del__` can run after modules have been emptied.

    def __init__(self, context: Context, size: int) -> None:
        self.context, self.size, self._pointer = context, size, c_uint64()
        if not context.call(libcuda.allocate, self._pointer, size):
            raise OutOfMemoryError(context.shortage(size))
        self.address = self._pointer.value

    def __del__(self) -> None:
        # Otherwise it goes with the process, or went with its context, and then the address may be another's by now.
        if self._pointer.value and not self._exiting() and self.context.is_alive():
            self.context.call(libcuda.free, self._pointer)
