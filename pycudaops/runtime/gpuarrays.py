"""PyCUDA's `GPUArray`, and neon's tensors, which also hold PyCUDA's memory."""

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.runtime import driver
from pycudaops.runtime.arrays import DeviceLibrary, View
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher


def _address(array: Any, contiguous: bool, itemsize: int, owner: str, name: str) -> int:
    if not contiguous:
        raise ValueError(
            f"{owner}: {name} has shape {array.shape} and strides {array.strides}, but must be C-contiguous. "
            f"Copy it first, for example with gpuarray.to_gpu(np.ascontiguousarray({name}.get()))"
        )
    address = int(array.gpudata or 0)
    if address % itemsize:
        raise ValueError(f"{owner}: {name} starts at {address:#x}, but must start at a multiple of {itemsize}")
    return address


class GPUArrays(DeviceLibrary):
    array_name = "GPUArray"

    def accepts(self, kind: type) -> bool:
        module = sys.modules.get("pycuda.gpuarray")
        return module is not None and issubclass(kind, module.GPUArray)

    def view(self, array: Any, owner: str, name: str) -> View:
        address = _address(array, array.flags.c_contiguous, array.itemsize, owner, name)
        return View(array, array.shape, array.dtype, self, address, array.nbytes)

    def runner(self, views: Sequence[View], owner: str) -> Launcher:
        handles = {Context.handle_owning(view.address) for view in views if view.nbytes}
        if len(handles) > 1:
            places = " and ".join(sorted(str(Context.of(handle)) for handle in handles))
            raise ValueError(f"{owner}: the arrays are in {places}, but must all be in one. Copy them to one device")
        return Launcher.of(Context.of(handles.pop()) if handles else Context.default())

    def empty(self, runner: Launcher, shape: Shape, dtype: DType) -> Any:
        import pycuda.gpuarray

        size = prod(shape) * dtype.itemsize
        allocation = runner.allocate(size) if size else None
        with runner.context.current():
            array = pycuda.gpuarray.GPUArray(shape, dtype, gpudata=allocation and allocation.memory)
        # Set last, so released last: the allocation then holds the only reference, and frees it from any thread.
        array._pycudaops_allocation = allocation
        return array


def view_neon(tensor: Any, owner: str, name: str) -> View | None:
    """Describe a tensor of either of neon's backends, or return None for anything else."""
    if isinstance(data := getattr(tensor, "_tensor", None), np.ndarray):
        return View(data, data.shape, data.dtype)
    if not (hasattr(tensor, "gpudata") and hasattr(tensor, "backend")):
        return None
    shape, dtype = tuple(map(int, tensor.shape)), np.dtype(tensor.dtype)
    address = _address(tensor, tensor.is_contiguous, dtype.itemsize, owner, name)
    return View(tensor, shape, dtype, GPUArrays(), address, prod(shape) * dtype.itemsize, tensor.backend.stream)


def allocate(shape: Shape, dtype: DType) -> Any:
    """Return a new `GPUArray` in the current context."""
    return GPUArrays().empty(Launcher.of(Context.default()), shape, dtype)


def upload(host: Array) -> Any:
    """Return a copy of `host` as a `GPUArray` in the current context. Unlike `to_gpu`, this takes bfloat16."""
    array = allocate(host.shape, host.dtype)
    if host.size:
        with driver.translated_errors():
            driver.load().memcpy_htod(array.gpudata, np.ascontiguousarray(host).view(np.uint8))
    return array


def download(array: Any) -> Array:
    host = np.empty(array.shape, array.dtype)
    if host.size:
        with driver.translated_errors():
            driver.load().memcpy_dtoh(host.view(np.uint8), array.gpudata)
    return host


def window(array: Any, start: int, shape: Shape) -> Any:
    """Return the part of a `GPUArray` that begins at flat element `start`, as an array of `shape`."""
    address = int(array.gpudata or 0) + start * array.itemsize
    return type(array)(shape, array.dtype, gpudata=address, base=array)
