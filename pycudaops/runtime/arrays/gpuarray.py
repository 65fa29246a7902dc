"""PyCUDA's `GPUArray`, which is used on the default stream."""

from math import prod
from typing import Any

from pycudaops.core.elements import DType, Shape
from pycudaops.runtime.arrays.base import ArrayLibrary, View, is_kind_of, strided_error
from pycudaops.runtime.context import Context
from pycudaops.runtime.gpu import Gpu


def gpu_holding(address: int, shape: Shape) -> Gpu | None:
    """An empty array has no memory, and so belongs nowhere."""
    return Gpu.of(Context.owning(address)) if prod(shape) else None


class GPUArrays(ArrayLibrary):
    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "pycuda.gpuarray", "GPUArray")

    def view(self, array: Any, name: str) -> View:
        # Asking the driver who owns an address takes a microsecond, so the answer stays on the array, as its flags do.
        try:
            shape, dtype, address, known = array._pycudaops_view
            if address == int(array.gpudata) and shape is array.shape and dtype is array.dtype:
                return known  # type: ignore[no-any-return]
        except (AttributeError, TypeError):  # It is new to us, or has no memory.
            pass
        found = self.inspect(array, name, array.shape, array.dtype, array.flags.c_contiguous)
        array._pycudaops_view = array.shape, array.dtype, found.address, found
        return found

    view_output = view

    def inspect(self, array: Any, name: str, shape: Shape, dtype: DType, contiguous: bool, stream: int = 0) -> View:
        if not contiguous:
            raise strided_error(name, shape, array.strides, f"gpuarray.to_gpu(np.ascontiguousarray({name}.get()))")
        address = int(array.gpudata or 0)
        return self.describe(name, shape, dtype, gpu_holding(address, shape), address, stream)

    def default_device(self) -> Gpu:
        return Gpu.default()


GPUARRAYS = GPUArrays()
