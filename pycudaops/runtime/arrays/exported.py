"""Any other array that has `__cuda_array_interface__` or DLPack. Its library is unknown, so results are `GPUArray`s."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pycudaops.core.elements import DType, Shape
from pycudaops.core.errors import UnavailableError
from pycudaops.runtime.arrays.base import ArrayLibrary, View, is_contiguous, strided_error
from pycudaops.runtime.arrays.gpuarray import gpu_holding
from pycudaops.runtime.arrays.numpy import NUMPY
from pycudaops.runtime.cuda import driver, libcuda
from pycudaops.runtime.device import Allocator
from pycudaops.runtime.gpu import Gpu
from pycudaops.runtime.memory import dlpack


def _require_contiguous(name: str, shape: Shape, strides: Sequence[int] | None, itemsize: int) -> None:
    if strides is not None and not is_contiguous(shape, strides, itemsize):
        raise strided_error(name, shape, strides, "its library's ascontiguousarray")


class _Foreign(ArrayLibrary):
    def default_device(self) -> Gpu:
        return Gpu.default()

    def allocator(self, device: Any, shape: Shape, dtype: DType) -> Allocator:
        if not driver.has_pycuda():
            raise UnavailableError(
                "the result for this kind of array is a GPUArray, which needs PyCUDA. Give an array of your own as "
                "`out=`, or run `pycudaops setup-gpu`. For JAX, use `pycudaops.interop.jax.function_for`"
            )
        return super().allocator(device, shape, dtype)


class InterfaceArrays(_Foreign):
    """Arrays whose `__cuda_array_interface__` names their stream, which version 3 added."""

    def view(self, array: Any, name: str) -> View:
        interface = array.__cuda_array_interface__
        shape, dtype = tuple(map(int, interface["shape"])), np.dtype(interface["typestr"])
        address, read_only = interface["data"]
        if interface.get("mask") is not None:
            raise ValueError(f"{name} has a mask, but must have none. Fill in its masked elements first")
        _require_contiguous(name, shape, interface.get("strides"), dtype.itemsize)
        stream = 0 if interface.get("stream") in (None, libcuda.LEGACY_STREAM) else interface["stream"]
        return self.describe(name, shape, dtype, gpu_holding(address, shape), address or 0, stream, not read_only)


class UnorderedArrays(InterfaceArrays):
    """Arrays that cannot say which stream uses them. All that can be done is to wait, before the call and after it."""

    must_wait = True

    def view(self, array: Any, name: str) -> View:
        found = super().view(array, name)
        if isinstance(gpu := found.traits.device, Gpu):
            gpu.context.call(libcuda.wait_for_context)
        return found


class DLPackArrays(_Foreign):
    """DLPack orders our work after the array's. It cannot order the library's next use of the memory after ours."""

    must_wait = True

    def on_device(self, array: Any) -> bool:
        return bool(array.__dlpack_device__()[0] != dlpack.CPU)

    def view(self, array: Any, name: str, writable: bool = False) -> View:
        """`writable` is what the library has said in another way."""
        try:
            device_type, _ = array.__dlpack_device__()
            if device_type == dlpack.CPU:  # NumPy's `from_dlpack` has no bfloat16.
                return NUMPY.view(np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array), name)
            if device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
                raise TypeError(f"{name} is on {device_type!r}, but must be on a CUDA device or the CPU")
            capsule, address, shape, strides, dtype, flagged = dlpack.borrow(array, name)
        except BufferError as error:
            raise ValueError(f"{name} cannot be taken through DLPack: {error}") from None
        _require_contiguous(name, shape, strides, dtype.itemsize)
        found = self.describe(name, shape, dtype, gpu_holding(address, shape), address, 0, writable or flagged)
        return found._replace(data=capsule)


INTERFACE, UNORDERED, DLPACK = InterfaceArrays(), UnorderedArrays(), DLPackArrays()


def _has_dlpack(array: Any) -> bool:
    return hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")


class ExportedArrays(_Foreign):
    """Picks the protocol that says the most about streams."""

    def on_device(self, array: Any) -> bool:
        return hasattr(array, "__cuda_array_interface__") or (_has_dlpack(array) and DLPACK.on_device(array))

    def view(self, array: Any, name: str) -> View:
        interface = getattr(array, "__cuda_array_interface__", {})
        if _has_dlpack(array) and interface.get("stream") is None:
            return DLPACK.view(array, name, writable=bool(interface) and not interface["data"][1])
        if not interface:
            raise TypeError(
                f"{name} is a {type(array).__name__}, but must be a NumPy array, a GPUArray, a PyTorch tensor, or an "
                "array with __cuda_array_interface__ or DLPack"
            )
        return (INTERFACE if "stream" in interface else UNORDERED).view(array, name)


EXPORTED = ExportedArrays()
