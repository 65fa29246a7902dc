"""The `GPUArray`s that layers return. This imports PyCUDA, so it is imported only when one is needed."""

import sys
from collections.abc import Callable
from functools import cache, cached_property
from math import prod
from typing import Any

from pycuda import gpuarray
from pycuda.compyte.array import c_contiguous_strides

from pycudaops.core.elements import DType, Shape
from pycudaops.runtime.cuda import libcuda
from pycudaops.runtime.cuda.context import Context
from pycudaops.runtime.memory import dlpack


class GPUArray(gpuarray.GPUArray):  # type: ignore[misc]
    """PyCUDA's array, which also tells other libraries that it is ready in the order of the default stream."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {**super().__cuda_array_interface__, "stream": libcuda.LEGACY_STREAM}

    # PyCUDA's own kernels use these. It takes long to work them out, and remembers them for good for each size.
    @cached_property
    def _grid(self) -> Any:
        return gpuarray.splay(self.mem_size)[0]

    @cached_property
    def _block(self) -> Any:
        return gpuarray.splay(self.mem_size)[1]

    def _context(self) -> Context:
        return Context.owning(int(self.gpudata)) if self.size else vars(self).get("_made_in") or Context.default()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._context().ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a result of pycudaops is exported only where it is, with no copy")
        return dlpack.export(self, self._context(), stream)

    def __jax_array__(self) -> Any:
        """`jax.numpy.asarray` looks for this first."""
        return sys.modules["jax.numpy"].from_dlpack(self)


@cache
def _attributes(context: Context, dtype: DType) -> dict[str, Any]:
    """Return those that PyCUDA gives any array of a type."""
    model = context.call_with_pycuda(lambda: GPUArray((1,), dtype, gpudata=0))
    kept = {name: value for name, value in vars(model).items() if name not in ("_grid", "_block")}
    return kept | {"gpudata": None, "_made_in": context}


def blank_arrays(context: Context, shape: Shape, dtype: DType) -> Callable[[], Any]:
    """Return what makes an array that has no `gpudata` yet. PyCUDA's constructor takes longer than a launch."""
    strides, size = c_contiguous_strides(dtype.itemsize, shape), prod(shape)
    sizes = {"shape": shape, "strides": strides, "size": size, "mem_size": size, "nbytes": size * dtype.itemsize}
    attributes = _attributes(context, dtype) | sizes

    def blank() -> Any:
        array = GPUArray.__new__(GPUArray)
        array.__dict__ = attributes.copy()
        return array

    return blank
