"""What PyTorch and CuPy share: results and scratch space come from their own pools, on their current streams."""

from collections.abc import Hashable
from functools import cache
from math import prod
from typing import Any

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import DType
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.runtime.arrays.base import ArrayLibrary, View
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.gpu import Gpu


@cache
def _ours_and(theirs: type) -> type[OutOfMemoryError]:
    """Programs catch their library's error, for example to try a smaller batch."""

    def reduce(self: Exception) -> tuple[Any, ...]:
        return restore_shortage, (theirs, *self.args), vars(self)

    return type("OutOfMemoryError", (OutOfMemoryError, theirs), {"__init__": Exception.__init__, "__reduce__": reduce})


def restore_shortage(theirs: type, *arguments: Any) -> OutOfMemoryError:
    """Pickles of the error name this function, since no module has its class."""
    return _ours_and(theirs)(*arguments)


def make_room_or_raise(gpu: Gpu, size: int, error: Exception) -> None:
    """The text begins as PyTorch's does, since tools that find a batch size look for those words."""
    if not gpu.make_room():
        text = f"CUDA out of memory. The call ran {gpu.context.shortage(size)}"
        raise restore_shortage(type(error), text) from error


class PooledLibrary(ArrayLibrary):
    has_current_stream = True

    def __init__(self) -> None:
        # Pools hand out the same addresses again and again, and describing one takes several microseconds.
        self._views = BoundedCache[Hashable, View](limit=2**15)

    def _describe_and_keep(self, key: tuple[Any, ...], dtype: DType, name: str) -> View:
        address, shape, _, ordinal, stream = key
        # This is the primary context, unless the memory was taken while PyCUDA had one of its own current.
        context = Context.owning(address, ordinal) if prod(shape) else Context.primary(ordinal)
        stream = 0 if stream == libcuda.LEGACY_STREAM else stream
        return self._views.keep(key, self.describe(name, tuple(shape), dtype, Gpu.of(context), address, stream))
