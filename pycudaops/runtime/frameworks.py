"""PyTorch's and CuPy's arrays. Their results and scratch space come from their own pools, on their current streams."""

import sys
from collections.abc import Hashable
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.core.errors import OutOfMemoryError
from pycudaops.runtime import streams
from pycudaops.runtime.arrays import DeviceLibrary, Form, View, is_contiguous, is_kind_of, strided_error
from pycudaops.runtime.context import Context
from pycudaops.runtime.launcher import Launcher

_KEPT_VIEWS = 4096
_BYTE = np.dtype(np.uint8)

_views: dict[Hashable, View] = {}
"""Pools hand out the same addresses again and again, and describing one takes several microseconds."""


def _describe(library: DeviceLibrary, key: tuple[Any, ...], dtype: DType, owner: str, name: str) -> View:
    address, shape, _, device, stream = key
    # This is the primary context, unless the memory was taken while PyCUDA had one of its own current.
    context = Context.owning(address, device) if prod(shape) else Context.primary(device)
    found = library.describe(tuple(shape), dtype, Launcher.of(context), address, owner, name)
    if len(_views) >= _KEPT_VIEWS:
        _views.clear()
    found = _views[key] = found._replace(stream=streams.foreign(stream))
    return found


@cache
def _ours_and(theirs: type) -> type[OutOfMemoryError]:
    """Programs catch their library's error, for example to try a smaller batch."""
    return type("OutOfMemoryError", (OutOfMemoryError, theirs), {"__init__": Exception.__init__})


def _shortage(runner: Launcher, shape: Shape, dtype: DType, error: Exception) -> OutOfMemoryError:
    theirs: type = type(error)
    return _ours_and(theirs)(runner.context.shortage(prod(shape) * dtype.itemsize))


@cache
def _numpy_type(dtype: Any) -> DType | None:
    import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)

    name = str(dtype).removeprefix("torch.")
    return np.dtype(name) if name in np.sctypeDict else None


@cache
def _torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class Tensors(DeviceLibrary):
    """A CPU tensor is viewed as a NumPy array, whose results are tensors."""

    @cached_property
    def _torch(self) -> Any:
        return sys.modules["torch"]

    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "torch", "Tensor")

    def on_device(self, array: Any) -> bool:
        return not array.is_cpu

    def view(self, array: Any, owner: str, name: str) -> View:
        torch = self._torch
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{owner}: {name} requires a gradient, but a bare layer records none. "
                f"Use a module of pycudaops.interop.torch, or give {name}.detach()"
            )
        if not array.is_cuda or array.layout is not torch.strided:
            return self._view_on_host(array, owner, name)
        if not array.is_contiguous():
            raise strided_error(owner, name, tuple(array.shape), array.stride(), f"{name}.contiguous()")
        device = array.get_device()
        # This is what PyTorch's compiler calls. `torch.cuda.current_stream` would also build a `Stream`.
        key = array.data_ptr(), array.shape, array.dtype, device, torch._C._cuda_getCurrentRawStream(device)
        return _views.get(key) or _describe(self, key, self._element_type(array, owner, name), owner, name)

    def view_output(self, array: Any, owner: str, name: str) -> View:
        found = self.view(array, owner, name)
        self._torch.autograd.graph.increment_version(array)  # Autograd may have saved what is about to be overwritten.
        return found

    def _element_type(self, array: Any, owner: str, name: str) -> DType:
        if (dtype := _numpy_type(array.dtype)) is None:
            raise TypeError(f"{owner}: {name} has type {array.dtype}, but must have one that NumPy also has")
        return dtype

    def _view_on_host(self, array: Any, owner: str, name: str) -> View:
        if array.layout is not self._torch.strided:
            raise TypeError(f"{owner}: {name} has layout {array.layout}, but must be dense. Give {name}.to_dense()")
        if not array.is_cpu:
            raise TypeError(f"{owner}: {name} is on {array.device}, but must be on a CUDA device or the CPU")
        dtype = self._element_type(array, owner, name)
        bits = array if dtype.isbuiltin == 1 else array.view(_torch_type(np.dtype(f"i{dtype.itemsize}")))
        return View(Form(tuple(array.shape), dtype), bits.numpy().view(dtype), host_empty=self._host_empty)

    def _host_empty(self, shape: Shape, dtype: DType) -> Any:
        return self._torch.empty(shape, dtype=_torch_type(dtype), device="cpu")

    def empty(self, runner: Launcher, shape: Shape, dtype: DType) -> Any:
        try:
            return self._torch.empty(shape, dtype=_torch_type(dtype), device=self._device(runner.context.ordinal))
        except self._torch.OutOfMemoryError as error:
            raise _shortage(runner, shape, dtype, error) from error

    @staticmethod
    @cache
    def _device(ordinal: int) -> Any:
        return sys.modules["torch"].device("cuda", ordinal)

    def scratch(self, runner: Launcher, size: int) -> tuple[object, int]:
        try:  # A storage takes half the time of a tensor.
            storage = self._torch.UntypedStorage(size, device=self._device(runner.context.ordinal))
        except self._torch.OutOfMemoryError as error:
            raise _shortage(runner, (size,), _BYTE, error) from error
        return storage, storage.data_ptr()

    def to_host(self, array: Any) -> Array:
        host: Array = self._view_on_host(array.cpu(), "", "").host
        return host


class CuPyArrays(DeviceLibrary):
    @cached_property
    def _cupy(self) -> Any:
        return sys.modules["cupy"]

    def accepts(self, kind: type) -> bool:
        return is_kind_of(kind, "cupy", "ndarray")

    def view(self, array: Any, owner: str, name: str) -> View:
        if not (array.flags.c_contiguous or is_contiguous(array.shape, array.strides, array.itemsize)):
            raise strided_error(owner, name, array.shape, array.strides, f"cupy.ascontiguousarray({name})")
        data = array.data
        key = data.ptr, array.shape, array.dtype, data.device_id, self._cupy.cuda.get_current_stream(data.device_id).ptr
        return _views.get(key) or _describe(self, key, array.dtype, owner, name)

    def empty(self, runner: Launcher, shape: Shape, dtype: DType) -> Any:
        try:
            with self._cupy.cuda.Device(runner.context.ordinal):
                return self._cupy.empty(shape, dtype)
        except self._cupy.cuda.memory.OutOfMemoryError as error:
            raise _shortage(runner, shape, dtype, error) from error

    def scratch(self, runner: Launcher, size: int) -> tuple[object, int]:
        array = self.empty(runner, (size,), _BYTE)
        return array, array.data.ptr

    def to_host(self, array: Any) -> Array:
        return np.asarray(array.get())
