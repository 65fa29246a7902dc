"""One step down the correlation pyramid."""

from dataclasses import dataclass
from typing import Any

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Op, Planner
from pycudaops.layers.backtrack.plan import plan_bands, plan_tiles
from pycudaops.layers.pyramid import reference
from pycudaops.layers.pyramid.level import AXES, Level, shape_above


@dataclass(frozen=True)
class PassDown(Op):
    """The last `margin` rows and columns of a lower map are in no window."""

    level: int
    margin: int

    results = ("lower",)

    def infer(self, upper: ArraySpec, lower: ArraySpec) -> ArraySpec:
        lower.require_float()
        lower.require_axes(*AXES)
        upper.require_type(lower.dtype)
        origin = ArraySpec(lower.shape, lower.dtype, f"the level is {self.level} and lower")
        upper.require_shape(shape_above(lower.shape, self.level), origin)
        return lower

    def reference(self, upper: Array, lower: Array) -> Array:
        return reference.backtrack(Level.above(lower.shape, self.level), self.margin, upper, lower)

    def plan(self, p: Planner, upper: Buffer, lower: Buffer) -> None:
        level = Level.above(lower.shape, self.level)
        if not plan_bands(p, level, self.margin, upper, lower):
            plan_tiles(p, level, self.margin, upper, lower)


class Backtrack(Layer[PassDown]):
    """Passes the scores of `level` down: the winner of each window gains the greatest of 0 and its parents.

    With `exclude_borders`, the last row and the last column of a lower map are in no window.
    """

    def __init__(self, level: int, *, exclude_borders: bool = True) -> None:
        check = Checker(self)
        self.level = check.integer("level", level)
        self.exclude_borders = check.flag("exclude_borders", exclude_borders)
        super().__init__(PassDown(self.level, margin=int(self.exclude_borders)))

    def fprop(self, upper: Any, lower: Any) -> Any:
        """Update `lower` in place, and return it. `upper` has the shape that `Aggregate(level)` gives for it."""
        return super().fprop(upper, lower)
