"""What PyTorch and CuPy share: results and scratch space come from their own pools, on their current streams."""

from collections.abc import Hashable
from functools import cache
from math import prod
from typing import Any

from pycudaops.core.elements import DType
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.runtime import libcuda
from pycudaops.runtime.arrays.base import ArrayLibrary, View
from pycudaops.runtime.context import Context
from pycudaops.runtime.gpu import Gpu

_KEPT_VIEWS = 4096


@cache
def _ours_and(theirs: type) -> type[OutOfMemoryError]:
    """Programs catch their library's error, for example to try a smaller batch."""
    return type("OutOfMemoryError", (OutOfMemoryError, theirs), {"__init__": Exception.__init__})


def shortage(gpu: Gpu, size: int, error: Exception) -> OutOfMemoryError:
    theirs: type = type(error)
    return _ours_and(theirs)(gpu.context.shortage(size))


class PooledLibrary(ArrayLibrary):
    def __init__(self) -> None:
        # Pools hand out the same addresses again and again, and describing one takes several microseconds.
        self._views: dict[Hashable, View] = {}

    def _describe_and_keep(self, key: tuple[Any, ...], dtype: DType, name: str) -> View:
        address, shape, _, ordinal, stream = key
        # This is the primary context, unless the memory was taken while PyCUDA had one of its own current.
        context = Context.owning(address, ordinal) if prod(shape) else Context.primary(ordinal)
        stream = 0 if stream == libcuda.LEGACY_STREAM else stream
        if len(self._views) >= _KEPT_VIEWS:
            self._views.clear()
        found = self._views[key] = self.describe(name, tuple(shape), dtype, Gpu.of(context), address, stream)
        return found
