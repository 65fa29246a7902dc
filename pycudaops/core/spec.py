"""`ArraySpec`: what an operator knows of an array while it checks a call."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import FLOAT_TYPES, DType, Shape, is_float


def surely(condition: object) -> bool:
    """Whether a comparison of sizes is true, and was not made on the symbolic sizes of a framework's compiler.

    Branching on those would tie a compiled program to the answer. The check is made again when the program runs.
    """
    return condition is True or condition is np.True_


@dataclass(frozen=True, init=False)
class ArraySpec:
    """An array's shape and element type. `name` is what errors call it."""

    shape: Shape
    dtype: DType
    name: str = field(compare=False)

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, name: str = "the result") -> None:
        fields = self.__dict__  # This is the quickest way into a frozen class.
        fields["shape"], fields["dtype"], fields["name"] = tuple(shape), np.dtype(dtype), name

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def require_float(self) -> None:
        if not is_float(self.dtype):
            raise TypeError(f"{self.name} has type {self.dtype}, but must be one of {', '.join(FLOAT_TYPES)}")

    def require_type(self, *allowed: DTypeLike) -> None:
        if self.dtype not in (types := [np.dtype(dtype) for dtype in allowed]):
            raise TypeError(f"{self.name} has type {self.dtype}, but must be {' or '.join(map(str, types))}")

    def require_axes(self, *axes: str) -> None:
        """`axes` are the names of the axes, for the error."""
        if len(self.shape) != len(axes):
            raise ValueError(f"{self.name} has shape {self.shape}, but must be {len(axes)}-D ({', '.join(axes)})")

    def require_shape(self, shape: Sequence[int], origin: "ArraySpec | None" = None) -> None:
        """`origin` is the array that `shape` follows from, for the error."""
        if len(self.shape) != len(shape) or any(surely(a != b) for a, b in zip(self.shape, shape, strict=True)):
            reason = f", as {origin.name} is {origin.shape}" if origin else ""
            raise ValueError(f"{self.name} has shape {self.shape}, but must be {tuple(shape)}{reason}")
