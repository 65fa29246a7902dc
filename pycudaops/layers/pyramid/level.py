"""The geometry of one level of the pyramid."""

import struct
from itertools import product
from typing import NamedTuple

from pycudaops.core.elements import Shape
from pycudaops.core.plan import ceil_div

AXES = ("H1", "W1", "H2", "W2")


class Level(NamedTuple):
    """Along each axis, the children of a cell are at (patch + a, position + 1) and (patch - b, position - 1)."""

    lower: Shape
    upper: Shape
    a: int
    b: int
    pool: bool

    @classmethod
    def above(cls, lower: Shape, number: int, pool: bool = True) -> "Level":
        patches, sides = lower[:2], tuple(ceil_div(side, 2 if pool else 1) for side in lower[2:])
        if number == 1:
            return cls(lower, (patches[0] + 1, patches[1] + 1, *sides), 0, 1, pool)
        reach = min(2 ** min(number - 2, 62), max(*patches, 1))  # Any further is just as far outside the grid.
        return cls(lower, (*patches, *sides), reach, reach, pool)

    @property
    def children(self) -> list[Shape]:
        """The steps from a cell to each of its children, along the four axes."""
        steps = (self.a, 1), (-self.b, -1)
        return [(i, j, y, x) for (i, y), (j, x) in product(steps, steps)]

    @property
    def parents(self) -> list[Shape]:
        return [tuple(-step for step in child) for child in self.children]

    @property
    def valued(self) -> Shape:
        """The rows and columns of a lower map that can have a value: with pooling, those whose window is not empty."""
        return tuple(side // 2 + 1 if self.pool and side else side for side in self.lower[2:])

    def pack(self, wide: bool) -> bytes:
        """Return the `Level` of cuda/include/pyramid.cuh."""
        return struct.pack("=10q" if wide else "=10i", *self.lower, *self.upper, self.a, self.b)
