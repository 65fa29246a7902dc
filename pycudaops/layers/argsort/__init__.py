"""A stable sort or top-k along one axis, and its gradient."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.geometry import with_width
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, is_float, surely
from pycudaops.layers.argsort.axis import Axis
from pycudaops.layers.argsort.plan_scatter import plan_scatter
from pycudaops.layers.argsort.plan_sort import plan_sort, takes_one_launch
from pycudaops.layers.argsort.problem import Rows, SortProblem
from pycudaops.layers.argsort.reference import first_in_order
from pycudaops.layers.index_check import CheckIndices, Windows, index_check
from pycudaops.layers.selection import Selection, plan_gather, require_routable

WIDTH_LIMIT = 2**31


def _width(x: ArraySpec, k: int | None, axis: int) -> int:
    if not -len(x.shape) <= axis < len(x.shape):
        raise ValueError(f"{x.name} has shape {x.shape}, but must have an axis {axis} to sort")
    if surely((width := x.shape[axis]) >= WIDTH_LIMIT):
        raise ValueError(f"{x.name} has width {width}, but must be narrower than 2^31")
    if k is not None and surely(k > width):
        raise ValueError(f"k is {k}, but must be at most the width of {x.name}, {width}")
    return width


@dataclass(frozen=True)
class Scatter(Op):
    """It skips any index that is out of range."""

    k: int | None
    input_shape: Shape
    axis: int = -1

    def infer(self, dy: ArraySpec, indices: ArraySpec) -> ArraySpec:
        dx = ArraySpec(self.input_shape, dy.dtype, "input_shape")
        entries = _width(dx, self.k, self.axis)
        if self.k is not None:
            entries = self.k
        elif len(dy.shape) == len(dx.shape) and not surely(dy.shape[self.axis] > entries):
            entries = dy.shape[self.axis]  # A full sort's gradient may be of its first few.
        require_routable(dy, indices, with_width(dx.shape, self.axis, entries), dx)
        return dx

    def reference(self, dy: Array, indices: Array) -> Array:
        width = self.input_shape[self.axis]
        # One more place along the axis takes the entries that are skipped.
        dx = np.zeros(with_width(self.input_shape, self.axis, width + 1), dy.dtype)
        np.put_along_axis(dx, np.where((indices >= 0) & (indices < width), indices, width), dy, self.axis)
        return np.split(dx, [width], self.axis)[0]

    def plan(self, p: Planner, dy: Buffer, indices: Buffer, dx: Buffer) -> None:
        axis = Axis.of(dx.shape, self.axis)
        rows = axis.rows_like(p, dx)
        plan_scatter(p, axis.to_rows(p, dy), axis.to_rows(p, indices), rows, blends=p.blends and axis.inner == 1)
        axis.from_rows(p, rows, dx)


@dataclass(frozen=True)
class Gather(Op):
    """The transpose of `Scatter`: what `indices` point to along `axis`, or 0 for one that is out of range."""

    axis: int = -1

    def infer(self, dx: ArraySpec, indices: ArraySpec) -> ArraySpec:
        _width(dx, None, self.axis)
        indices.require_type(np.int32, np.int64)
        indices.require_shape(with_width(dx.shape, self.axis, indices.shape[self.axis]), origin=dx)
        return ArraySpec(indices.shape, dx.dtype)

    def reference(self, dx: Array, indices: Array) -> Array:
        width, zeros = dx.shape[self.axis], np.zeros(with_width(dx.shape, self.axis, 1), dx.dtype)
        places = np.where((indices >= 0) & (indices < width), indices, width)
        return np.take_along_axis(np.concatenate([dx, zeros], self.axis), places, self.axis)

    def plan(self, p: Planner, dx: Buffer, indices: Buffer, out: Buffer) -> None:
        outer, inner = Axis.of(dx.shape, self.axis)
        plan_gather(p, *(array.view((outer, array.shape[self.axis], inner)) for array in (dx, indices, out)))


@dataclass(frozen=True)
class Sort(Op):
    k: int | None
    descending: bool
    axis: int = -1
    index_type: str = "int32"

    results = ("values", "indices")
    constant_results = ("indices",)
    gradient = Scatter
    tangent = Gather

    @property
    def batch_axis(self) -> Literal["leading", "trailing"]:
        """A new axis goes at the end from which `axis` is not counted."""
        return "leading" if self.axis < 0 else "trailing"

    def infer(self, x: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        if not is_float(x.dtype) and not (x.dtype.kind in "biu" and x.dtype.isnative):
            raise TypeError(f"{x.name} has type {x.dtype}, but must be a float, an integer or bool")
        width = _width(x, self.k, self.axis)
        shape = with_width(x.shape, self.axis, width if self.k is None else self.k)
        return ArraySpec(shape, x.dtype), ArraySpec(shape, self.index_type)

    def reference(self, x: Array) -> tuple[Array, Array]:
        k = x.shape[self.axis] if self.k is None else self.k
        order = np.moveaxis(first_in_order(np.moveaxis(x, self.axis, -1), k, self.descending), -1, self.axis)
        return np.take_along_axis(x, order, self.axis), order

    def plan(self, p: Planner, x: Buffer, values: Buffer, indices: Buffer) -> None:
        axis = Axis.of(x.shape, self.axis)
        if takes_one_launch(x.size, x.shape[self.axis]):
            results = Rows(axis.as_matrix(values), axis.as_matrix(indices))
            return plan_sort(SortProblem(p, axis.as_matrix(x), self.descending, results, axis.inner))
        results = Rows(axis.rows_like(p, values), axis.rows_like(p, indices, np.int32))
        plan_sort(SortProblem(p, axis.to_rows(p, x), self.descending, results))
        axis.from_rows(p, results.values, values)
        axis.from_rows(p, results.indices, indices)


class Argsort(Selection[Sort]):
    """Sorts floats, integers or bools along `axis`, and keeps the first `k`, by default all.

    The sort is stable in both directions. NaN of either sign is greater than everything, and -0 equals +0. `index_type`
    is `"int32"` or `"int64"`. `bprop` gives `dx[row, indices[row, j]] = dy[row, j]`, for indices that differ in a row.
    """

    def __init__(
        self, k: int | None = None, *, descending: bool = False, axis: int = -1, index_type: str = "int32"
    ) -> None:
        check = Checker(self)
        self.k = None if k is None else check.integer("k", k, least=0)
        self.descending = check.flag("descending", descending)
        self.axis = check.integer("axis", axis, least=-64)
        self.index_type = check.choice("index_type", index_type, ("int32", "int64"))
        super().__init__(Sort(self.k, self.descending, self.axis, self.index_type))

    def default_input_shape(self, dy: Any) -> Shape:
        return self.spec_of(dy, "dy").shape if self.k is None else super().default_input_shape(dy)

    def _index_rule(self, dy: ArraySpec, indices: ArraySpec, input_shape: Shape) -> tuple[CheckIndices, str]:
        width = Scatter(self.k, input_shape, self.axis).infer(dy, indices).shape[self.axis]
        return index_check(Windows(width), self.axis), f"from 0 to {width - 1}, and differ from the rest of its row"
