"""A stable sort or top-k of the last axis, and its gradient."""

from functools import partial

import numpy as np

from pycudaops.core.elements import Array, Shape, sum_type
from pycudaops.layers.argsort_plans import plan_scatter, plan_sort
from pycudaops.layers.base import Result, Task
from pycudaops.layers.selection import Selection, Windows
from pycudaops.runtime.arrays import Form

_WIDTH_LIMIT = 2**31


def _sort(k: int, descending: bool, x: Array) -> tuple[Array, Array]:
    keys = x.astype(sum_type(x.dtype), copy=False)  # NumPy puts NaN last only in its own types.
    if descending:  # Reversing before and after keeps the lower index first among equals.
        order = x.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(keys, kind="stable")
    return np.take_along_axis(x, order[..., :k], axis=-1), order[..., :k]


def _scatter(shape: Shape, dy: Array, indices: Array) -> Array:
    width = shape[-1]
    dx = np.zeros((*shape[:-1], width + 1), dy.dtype)  # The extra column takes the entries that are skipped.
    np.put_along_axis(dx, np.where((indices >= 0) & (indices < width), indices, width), dy, axis=-1)
    return dx[..., :width]


class Argsort(Selection):
    """Sorts the last axis and keeps the first `k`, by default all.

    The sort is stable in both directions. NaN of either sign is greater than everything, and -0 equals +0.
    Indices are int32. `bprop` gives `dx[row, indices[row, j]] = dy[row, j]`, for indices that are distinct in a row.
    """

    def __init__(self, k: int | None = None, *, descending: bool = False) -> None:
        super().__init__()
        self.k = None if k is None else self._check.integer("k", k, least=0)
        self.descending = self._check.flag("descending", descending)

    def _default_input_shape(self, dy: Shape) -> Shape:
        return dy if self.k is None else super()._default_input_shape(dy)

    def _width(self, name: str, shape: Shape) -> int:
        if not shape:
            raise ValueError(f"{self._name}: {name} has shape (), but must have an axis to sort")
        if shape[-1] >= _WIDTH_LIMIT:
            raise ValueError(f"{self._name}: {name} has width {shape[-1]}, but must be narrower than 2^31")
        if self.k is not None and self.k > shape[-1]:
            raise ValueError(self._check.complaint("k", self.k, f"at most the width of {name}, {shape[-1]}"))
        return shape[-1]

    def _select(self, x: Form) -> Task:
        width = self._width("x", x.shape)
        shape = (*x.shape[:-1], width if self.k is None else self.k)
        results = Result(shape, x.dtype), Result(shape, np.dtype(np.int32))
        return Task({"x": x}, results, partial(_sort, shape[-1], self.descending), partial(plan_sort, self.descending))

    def _route(self, origin: tuple[str, Shape], dy: Form, indices: Form) -> Task:
        name, shape = origin
        width = self._width(name, shape)
        entries = min((*dy.shape[-1:], width)) if self.k is None else self.k
        self._require_shape("dy", dy, (*shape[:-1], entries), origin)
        inputs, results = {"dy": dy, "indices": indices}, (Result(shape, dy.dtype),)
        return Task(inputs, results, partial(_scatter, shape), partial(plan_scatter, indices.dtype))

    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        return Windows(shape[-1]), f"from 0 to {shape[-1] - 1}"
