"""The arithmetic of shapes, grids, vector accesses, index widths and shared memory."""

from math import gcd

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import Shape

VECTOR_BYTES = 16
"""The widest access that one thread can make."""

_INDEX_LIMIT = 2**31
"""Kernels count in 32 bits below this, which leaves room for a sign or for a last, partial block."""


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def with_width(shape: Shape, axis: int, width: int) -> Shape:
    """Return `shape` with `width` along `axis`, which may be negative."""
    return *shape[:axis], width, *shape[axis:][1:]


def vector_width(itemsize: int, alignment: int, *counts: int) -> int:
    """Return the most elements in one access to an array aligned to `alignment` bytes that divide `counts`."""
    return gcd(min(alignment, VECTOR_BYTES) // itemsize, *counts)


def needs_wide_index(*counts: int) -> bool:
    """Return the macro WIDE_INDEX (cuda/include/index.cuh) for a kernel that counts up to these."""
    return max(counts) >= _INDEX_LIMIT


class SharedLayout:
    """Arrays in a block's dynamic shared memory, each given by its name as a count and an element type.

    A launch takes `nbytes` as its `shared_bytes`, and `starts` as a struct of unsigned numbers. The kernel finds each
    array with `shared_array` (cuda/include/shared.cuh), so the layout is written only here.
    """

    def __init__(self, **arrays: tuple[int, DTypeLike]) -> None:
        self.starts, self.nbytes = dict[str, int](), 0
        for name, (count, dtype) in arrays.items():
            self.starts[name] = start = round_up(self.nbytes, VECTOR_BYTES)
            self.nbytes = start + count * np.dtype(dtype).itemsize
