"""PyCUDA's `GPUArray`, and neon's tensors, which also hold PyCUDA's memory."""

from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.runtime import driver
from pycudaops.runtime.arrays import DeviceLibrary, View, is_kind_of, strided_error, view
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher


class GPUArrays(DeviceLibrary):
    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "pycuda.gpuarray", "GPUArray")

    def view(self, array: Any, owner: str, name: str) -> View:
        # Asking the driver who owns an address takes a microsecond, so the answer stays on the array, as its flags do.
        known: View | None = array.__dict__.get("_pycudaops_view")
        if (
            known is None
            or known.address != int(array.gpudata or 0)
            or known.form.shape is not array.shape
            or known.form.dtype is not array.dtype
        ):
            known = self.inspect(array, array.shape, array.dtype, array.flags.c_contiguous, owner, name)
            array._pycudaops_view = known
        return known

    def inspect(self, array: Any, shape: Shape, dtype: DType, contiguous: bool, owner: str, name: str) -> View:
        if not contiguous:
            copy = f"gpuarray.to_gpu(np.ascontiguousarray({name}.get()))"
            raise strided_error(owner, name, shape, array.strides, copy)
        address = int(array.gpudata or 0)
        runner = Launcher.of(Context.owning(address)) if prod(shape) else None
        return self.describe(shape, dtype, runner, address, owner, name)

    def default_runner(self) -> Launcher:
        return Launcher.of(Context.default())

    def empty(self, runner: Launcher, shape: Shape, dtype: DType) -> Any:
        import pycuda.gpuarray

        size = prod(shape) * dtype.itemsize
        allocation = runner.allocate(size) if size else None
        with runner.context.current():
            array = pycuda.gpuarray.GPUArray(shape, dtype, gpudata=allocation and allocation.memory)
        # Set last, so released last: the allocation then holds the only reference, and frees it from any thread.
        array._pycudaops_allocation = allocation
        return array

    def to_host(self, array: Any) -> Array:
        return download(array)


def view_buffer(buffer: Any, shape: Shape, owner: str, name: str) -> View:
    """Describe as `shape`, which is CHWN, a tensor of either of neon's backends or any other array.

    The buffer itself may be (C*H*W, N).
    """
    if isinstance(data := getattr(buffer, "_tensor", None), np.ndarray):
        found = view(data, owner, name)
    elif hasattr(buffer, "gpudata") and hasattr(buffer, "backend"):
        sizes, dtype = tuple(map(int, buffer.shape)), np.dtype(buffer.dtype)
        found = GPUArrays.instance.inspect(buffer, sizes, dtype, buffer.is_contiguous, owner, name)
        found = found._replace(stream=buffer.backend.stream)
    else:
        found = view(buffer, owner, name)
    if found.form.shape not in (shape, flat := (prod(shape[:3]), shape[3])):
        raise ValueError(f"{owner}: {name} has shape {found.form.shape}, but must be {shape} or {flat}")
    host = None if found.form.library else found.host.reshape(shape)  # Splitting an axis never copies.
    return found._replace(form=found.form._replace(shape=shape), host=host)


def allocate(shape: Shape, dtype: DType) -> Any:
    """Return a new `GPUArray` in the current context."""
    return GPUArrays.instance.empty(GPUArrays.instance.default_runner(), shape, dtype)


def upload(host: Array, repeats: int = 1, *, out: Any = None) -> Any:
    """Return `repeats` copies of `host`, joined along the first axis. Unlike `to_gpu`, this takes bfloat16."""
    array = allocate(host.shape and (repeats * len(host), *host.shape[1:]), host.dtype) if out is None else out
    data = np.ascontiguousarray(host).view(np.uint8)
    address, done = int(array.gpudata or 0), min(host.nbytes, array.nbytes)
    with driver.translated_errors():
        if done:
            driver.load().memcpy_htod(address, data)
        while more := min(done, array.nbytes - done):
            driver.load().memcpy_dtod(address + done, address, more)
            done += more
    return array


def fetch(address: int, shape: Shape, dtype: DType) -> Array:
    """Wait for the default stream, and return a copy of the memory at `address`."""
    host = np.empty(shape, dtype)
    if host.size:
        with Context.owning(address).current():
            driver.load().memcpy_dtoh(host.view(np.uint8), address)
    return host


def download(array: Any) -> Array:
    return fetch(int(array.gpudata or 0), array.shape, array.dtype)


def window(array: Any, start: int, shape: Shape) -> Any:
    """Return the part of a `GPUArray` that begins at flat element `start`, as an array of `shape`."""
    address = int(array.gpudata or 0) + start * array.itemsize
    return type(array)(shape, array.dtype, gpudata=address, base=array)
