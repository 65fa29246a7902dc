"""One step down the correlation pyramid."""

from functools import partial
from typing import Any

from pycudaops.layers.base import Layer, Result, Task
from pycudaops.layers.pyramid import backtrack_plans, definition
from pycudaops.layers.pyramid.level import AXES, Level
from pycudaops.runtime.arrays import Form, view


class Backtrack(Layer):
    """Passes the scores of `level` down: the winner of each window gains the greatest of 0 and its parents.

    With `exclude_borders`, the last row and the last column of a lower map are in no window.
    """

    def __init__(self, level: int, *, exclude_borders: bool = True) -> None:
        super().__init__()
        self.level = self._check.integer("level", level)
        self.exclude_borders = self._check.flag("exclude_borders", exclude_borders)

    def fprop(self, upper: Any, lower: Any) -> Any:
        """Update `lower` in place, and return it. `upper` has the shape that `Aggregate(level)` gives for it."""
        views = view(upper, self._name, "upper"), view(lower, self._name, "lower")
        return self._call(Backtrack._forward, None, views, (lower,))[0]

    def _forward(self, _: None, blend: bool, upper: Form, lower: Form) -> Task:
        self._require_float("lower", lower)
        self._require_axes("lower", lower.shape, *AXES)
        level, margin = Level.above(lower.shape, self.level), int(self.exclude_borders)
        self._require_type("upper", upper, lower.dtype)
        self._require_shape("upper", upper, level.upper, (f"the level is {self.level} and lower", lower.shape))
        return Task(
            {"upper": upper, "lower": lower},
            (Result(lower.shape, lower.dtype),),
            partial(definition.backtrack, level, margin),
            partial(backtrack_plans.plan, level, margin),
            in_place="lower",
            out_name="lower",
        )
