"""A stable sort or top-k of the last axis, and its gradient."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.spec import surely
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, accumulator_type
from pycudaops.layers.argsort.plan_scatter import plan_scatter
from pycudaops.layers.argsort.plan_sort import plan_sort
from pycudaops.layers.selection import Selection, Windows, require_routable

_WIDTH_LIMIT = 2**31


def _width(x: ArraySpec, k: int | None) -> int:
    if not x.shape:
        raise ValueError(f"{x.name} has shape (), but must have an axis to sort")
    if surely((width := x.shape[-1]) >= _WIDTH_LIMIT):
        raise ValueError(f"{x.name} has width {width}, but must be narrower than 2^31")
    if k is not None and surely(k > width):
        raise ValueError(f"k is {k}, but must be at most the width of {x.name}, {width}")
    return width


@dataclass(frozen=True)
class Scatter(Op):
    """It skips any index that is out of range."""

    k: int | None
    input_shape: Shape

    def infer(self, dy: ArraySpec, indices: ArraySpec) -> ArraySpec:
        dx = ArraySpec(self.input_shape, dy.dtype, "input_shape")
        entries = _width(dx, self.k)
        if self.k is not None:
            entries = self.k
        elif dy.shape and not surely(dy.shape[-1] > entries):  # A full sort's gradient may be of its first few.
            entries = dy.shape[-1]
        require_routable(dy, indices, (*dx.shape[:-1], entries), dx)
        return dx

    def reference(self, dy: Array, indices: Array) -> Array:
        *leading, width = self.input_shape
        dx = np.zeros((*leading, width + 1), dy.dtype)  # The extra column takes the entries that are skipped.
        np.put_along_axis(dx, np.where((indices >= 0) & (indices < width), indices, width), dy, axis=-1)
        return dx[..., :width]

    def plan(self, p: Planner, dy: Buffer, indices: Buffer, dx: Buffer) -> None:
        plan_scatter(p, dy, indices, dx)


@dataclass(frozen=True)
class Sort(Op):
    k: int | None
    descending: bool

    results = ("values", "indices")
    gradient = Scatter

    def infer(self, x: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        x.require_float()
        width = _width(x, self.k)
        shape = (*x.shape[:-1], width if self.k is None else self.k)
        return ArraySpec(shape, x.dtype), ArraySpec(shape, np.int32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        keys = x.astype(accumulator_type(x.dtype), copy=False)  # NumPy puts NaN last only in its own types.
        if self.descending:  # Reversing before and after keeps the lower index first among equals.
            order = x.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(keys, kind="stable")
        return np.take_along_axis(x, order[..., : self.k], axis=-1), order[..., : self.k]

    def plan(self, p: Planner, x: Buffer, values: Buffer, indices: Buffer) -> None:
        plan_sort(p, x, values, indices, self.descending)


class Argsort(Selection[Sort]):
    """Sorts the last axis and keeps the first `k`, by default all.

    The sort is stable in both directions. NaN of either sign is greater than everything, and -0 equals +0.
    Indices are int32. `bprop` gives `dx[row, indices[row, j]] = dy[row, j]`, for indices that are distinct in a row.
    """

    def __init__(self, k: int | None = None, *, descending: bool = False) -> None:
        check = Checker(self)
        self.k = None if k is None else check.integer("k", k, least=0)
        self.descending = check.flag("descending", descending)
        super().__init__(Sort(self.k, self.descending))

    def _default_input_shape(self, dy: Any) -> Shape:
        return self._shape_of(dy, "dy") if self.k is None else super()._default_input_shape(dy)

    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        return Windows(shape[-1]), f"from 0 to {shape[-1] - 1}"
