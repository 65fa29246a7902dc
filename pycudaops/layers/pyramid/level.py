"""The geometry of one level of the pyramid."""

from itertools import product
from typing import Any, NamedTuple

from pycudaops.core.elements import Shape

AXES = ("H1", "W1", "H2", "W2")


def shape_above(lower: Shape, number: int, pool: bool = True) -> Shape:
    """Return the shape of level `number`, given that of the level below. Sizes may be symbolic."""
    patches = (count + 1 if number == 1 else count for count in lower[:2])
    return *patches, *((side + 1) // 2 if pool else side for side in lower[2:])


class Level(NamedTuple):
    """Along each axis, the children of a cell are at (patch + a, position + 1) and (patch - b, position - 1)."""

    lower: Shape
    upper: Shape
    a: int
    b: int
    pool: bool

    @classmethod
    def above(cls, lower: Shape, number: int, pool: bool = True) -> "Level":
        upper = shape_above(lower, number, pool)
        if number == 1:
            return cls(lower, upper, 0, 1, pool)
        reach = min(2 ** min(number - 2, 62), max(*lower[:2], 1))  # Any further is just as far outside the grid.
        return cls(lower, upper, reach, reach, pool)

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

    def struct(self) -> dict[str, Any]:
        """Return the `Level` of cuda/pyramid/level.cuh."""
        fields = "patch_rows", "patch_columns", "rows", "columns"
        lower, upper = (dict(zip(fields, shape, strict=True)) for shape in (self.lower, self.upper))
        return {"lower": lower, "upper": upper, "a": self.a, "b": self.b}
