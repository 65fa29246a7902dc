"""PyTorch's tensors. One on the CPU is viewed as a NumPy array, whose results are tensors."""

import sys
from collections.abc import Callable
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.bounded import BoundedCache
from pycudaops.core.elements import Array, DType, Shape
from pycudaops.runtime.arrays.base import ArrayLibrary, Stream, View, is_kind_of, strided_error, traits_of
from pycudaops.runtime.arrays.pooled import PooledLibrary, make_room_or_raise
from pycudaops.runtime.device import Allocator
from pycudaops.runtime.gpu import Gpu


@cache
def _numpy_type(dtype: Any) -> DType | None:
    import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)

    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name in np.sctypeDict else None


def element_type(tensor: Any, name: str) -> DType:
    if (dtype := _numpy_type(tensor.dtype)) is None:
        raise TypeError(f"{name} has type {tensor.dtype}, but must have one that NumPy also has")
    return dtype


@cache
def torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@cache
def _cuda_device(ordinal: int) -> Any:
    return sys.modules["torch"].device("cuda", ordinal)


class _CpuTensors(ArrayLibrary):
    on_host = True

    def view(self, array: Any, name: str) -> View:
        if array.layout is not sys.modules["torch"].strided:
            raise TypeError(f"{name} has layout {array.layout}, but must be dense. Give {name}.to_dense()")
        if not array.is_cpu:
            raise TypeError(f"{name} is on {array.device}, but must be on a CUDA device or the CPU")
        dtype = element_type(array, name)
        bits = array if dtype.isbuiltin == 1 else array.view(torch_type(np.dtype(f"i{dtype.itemsize}")))
        return View(traits_of(tuple(array.shape), dtype, self), data=bits.numpy().view(dtype))

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return sys.modules["torch"].empty(shape, dtype=torch_type(dtype), device="cpu")


_CPU_TENSORS = _CpuTensors()


class Tensors(PooledLibrary):
    _captures = BoundedCache[int, bool](limit=64)

    @cached_property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    @cached_property
    def _current_stream(self) -> Callable[[int], int]:
        """The private call is what PyTorch's compiler uses. The public one takes microseconds longer."""
        private = getattr(self._torch._C, "_cuda_getCurrentRawStream", None)
        return private or (lambda ordinal: self._torch.cuda.current_stream(ordinal).cuda_stream)

    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "torch", "Tensor")

    def on_device(self, array: Any) -> bool:
        return not array.is_cpu

    def view(self, array: Any, name: str) -> View:
        torch = self._torch
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but a bare layer records none. "
                f"Use a module of pycudaops.interop.torch, or give {name}.detach()"
            )
        try:
            is_plain = array.is_cuda and array.is_contiguous()
        except RuntimeError:  # Some sparse layouts cannot say.
            is_plain = False
        if not is_plain:
            if not array.is_cuda or array.layout is not torch.strided:
                return _CPU_TENSORS.view(array, name)
            raise strided_error(name, tuple(array.shape), array.stride(), f"{name}.contiguous()")
        key = array.data_ptr(), array.shape, array.dtype, (ordinal := array.get_device()), self._current_stream(ordinal)
        return self._views.get(key) or self._describe_and_keep(key, element_type(array, name), name)

    def view_output(self, array: Any, name: str) -> View:
        found = self.view(array, name)
        try:  # Autograd may have saved what is about to be overwritten. The private call takes half the time.
            self._torch._C._increment_version((array,))
        except (AttributeError, TypeError):
            self._torch.autograd.graph.increment_version(array)
        return found

    def allocator(self, device: Gpu, shape: Shape, dtype: DType) -> Allocator:
        torch, element, place = self._torch, torch_type(dtype), _cuda_device(device.context.ordinal)

        def allocate(_: Any) -> tuple[Any, int]:
            try:
                tensor = torch.empty(shape, dtype=element, device=place)
            except torch.OutOfMemoryError as error:
                make_room_or_raise(device, prod(shape) * dtype.itemsize, error)
                return self.allocator(device, shape, dtype)(None)
            return tensor, tensor.data_ptr()

        return allocate

    def scratch(self, device: Gpu, size: int, capture: int) -> tuple[object, int] | None:
        try:  # A storage takes half the time of a tensor.
            storage = self._torch.UntypedStorage(size, device=_cuda_device(device.context.ordinal))
        except self._torch.OutOfMemoryError as error:
            make_room_or_raise(device, size, error)
            return self.scratch(device, size, capture)
        address = storage.data_ptr()
        return (storage, address) if not capture or self._keeps_memory_for(capture, address) else None

    def _keeps_memory_for(self, capture: int, address: int) -> bool:
        """A capture has a pool of its own, which lasts as its graph does, only if PyTorch began it."""
        if (keeps := self._captures.get(capture)) is None:
            cuda = self._torch.cuda
            segments = cuda.memory_snapshot() if cuda.get_allocator_backend() == "native" else ()  # Others cannot say.
            pools = (
                each["segment_pool_id"] for each in segments if 0 <= address - each["address"] < each["total_size"]
            )
            keeps = self._captures.keep(capture, any(map(any, pools)))
        return keeps

    def current_stream(self, array: Any) -> Stream | None:
        return (self._current_stream(array.get_device()), None) if array.is_cuda else None

    def to_host(self, array: Any) -> Array:
        host: Array = _CPU_TENSORS.view(array.cpu(), "the array").data
        return host


TENSORS = Tensors()
