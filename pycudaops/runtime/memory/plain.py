"""`PlainArray`: the arrays that we make for our own work where there is no PyCUDA to make `GPUArray`s."""

from dataclasses import dataclass
from math import prod
from typing import Any

from pycudaops.core.elements import DType, Shape
from pycudaops.runtime.cuda import libcuda


@dataclass(eq=False)
class PlainArray:
    """A C-contiguous array on the default stream. Its attributes have the names that PyCUDA gives them."""

    shape: Shape
    dtype: DType
    gpudata: int | None = None
    base: object = None  # what keeps the memory, if `gpudata` does not

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Benchmarks give their peers the same memory through this."""
        data, stream = (int(self.gpudata or 0), False), libcuda.LEGACY_STREAM
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": stream}
