"""NumPy's arrays, on which an operator runs its reference."""

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.runtime.arrays.base import ArrayLibrary, View, traits_of


class NumPyArrays(ArrayLibrary):
    on_host = True

    def accepts(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def view(self, array: Array, name: str) -> View:
        return View(traits_of(array.shape, array.dtype, self), data=np.asarray(array))

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def to_host(self, array: Array) -> Array:
        return array


NUMPY = NumPyArrays()
