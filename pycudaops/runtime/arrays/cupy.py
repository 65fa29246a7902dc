"""CuPy's arrays."""

import sys
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.runtime.arrays.base import Stream, View, is_contiguous, is_kind_of, strided_error
from pycudaops.runtime.arrays.pooled import PooledLibrary, make_room_or_raise
from pycudaops.runtime.device import Allocator
from pycudaops.runtime.gpu import Gpu

_BYTE = np.dtype(np.uint8)


class CuPyArrays(PooledLibrary):
    @cached_property
    def _cupy(self) -> Any:
        return sys.modules["cupy"]

    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "cupy", "ndarray")

    def view(self, array: Any, name: str) -> View:
        if not (array.flags.c_contiguous or is_contiguous(array.shape, array.strides, array.itemsize)):
            raise strided_error(name, array.shape, array.strides, f"cupy.ascontiguousarray({name})")
        data = array.data
        key = data.ptr, array.shape, array.dtype, data.device_id, self._cupy.cuda.get_current_stream(data.device_id).ptr
        return self._views.get(key) or self._describe_and_keep(key, array.dtype, name)

    def allocator(self, device: Gpu, shape: Shape, dtype: DType) -> Allocator:
        return lambda _: self._allocate(device, shape, dtype)

    def scratch(self, device: Gpu, size: int, capture: int) -> tuple[object, int] | None:
        return None if capture else self._allocate(device, (size,), _BYTE)  # CuPy's pool knows nothing of graphs.

    def current_stream(self, array: Any) -> Stream:
        stream = self._cupy.cuda.get_current_stream(array.data.device_id)
        return stream.ptr, stream

    def _allocate(self, device: Gpu, shape: Shape, dtype: DType) -> tuple[Any, int]:
        try:
            with self._cupy.cuda.Device(device.context.ordinal):
                array = self._cupy.empty(shape, dtype)
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            make_room_or_raise(device, prod(shape) * dtype.itemsize, error)
            return self._allocate(device, shape, dtype)
        return array, array.data.ptr

    def to_host(self, array: Any) -> Array:
        return np.asarray(array.get())


CUPY = CuPyArrays()
