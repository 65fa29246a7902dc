"""PyCUDA's `GPUArray`, and what stands in for it without PyCUDA. Both are used on the default stream."""

import sys
from math import prod
from typing import Any

from pycudaops.core.elements import DType, Shape
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.runtime.arrays.base import ArrayLibrary, View, is_kind_of, strided_error, traits_of
from pycudaops.runtime.cuda import driver
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.device import Allocator
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.memory.plain import PlainArray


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
        library = self if array.allocator in (sys.modules["pycuda.driver"].mem_alloc, None) else _LENDING
        found = library.inspect(array, name, array.shape, array.dtype, array.flags.c_contiguous)
        array._pycudaops_view = array.shape, array.dtype, found.address, found
        return found

    view_output = view

    def inspect(self, array: Any, name: str, shape: Shape, dtype: DType, contiguous: bool, stream: int = 0) -> View:
        if not contiguous:
            raise strided_error(name, shape, array.strides, f"gpuarray.to_gpu(np.ascontiguousarray({name}.get()))")
        address = int(array.gpudata or 0)
        return self.describe(name, shape, dtype, gpu_holding(address, shape), address, stream)

    def allocator(self, device: Gpu, shape: Shape, dtype: DType) -> Allocator:
        allocate, size = device.allocator(shape, dtype), prod(shape) * dtype.itemsize
        traits = traits_of(shape, dtype, self, device, VECTOR_BYTES, True)

        def allocate_and_describe(first: Any) -> tuple[Any, int]:
            array, address = allocate(first)  # The next layer will want its view.
            array._pycudaops_view = array.shape, array.dtype, address, View(traits, address, address + size, 0)
            return array, address

        return allocate_and_describe if size else allocate

    def default_device(self) -> Gpu:
        return Gpu.default()


class _LendingArrays(GPUArrays):
    """Arrays with an allocator of their own, which their results use, as those of PyCUDA's own operators do."""

    def allocator(self, device: Gpu, shape: Shape, dtype: DType) -> Allocator:
        from pycudaops.runtime.memory.results import GPUArray

        def lend(first: Any) -> Any:
            try:
                return GPUArray(shape, dtype, first.allocator)
            except driver.load().MemoryError:
                if not device.make_room():
                    raise OutOfMemoryError(device.context.shortage(prod(shape) * dtype.itemsize)) from None
                return lend(first)

        def allocate(first: Any) -> tuple[Any, int]:
            array = device.context.call_with_pycuda(lend, first)
            if (address := int(array.gpudata or 0)) % VECTOR_BYTES:
                raise ValueError(f"the input's allocator gave {address:#x}, but must align to {VECTOR_BYTES} bytes")
            return array, address

        return allocate


class PlainArrays(ArrayLibrary):
    def accepts(self, kind: type) -> bool:
        return kind is PlainArray

    def view(self, array: Any, name: str) -> View:
        if "_view" not in vars(array):  # Nobody changes one, so the driver is asked only once who owns it.
            address = int(array.gpudata or 0)
            array._view = self.describe(name, array.shape, array.dtype, gpu_holding(address, array.shape), address)
        return array._view  # type: ignore[no-any-return]

    def default_device(self) -> Gpu:
        return Gpu.default()


GPUARRAYS, _LENDING, PLAIN = GPUArrays(), _LendingArrays(), PlainArrays()
