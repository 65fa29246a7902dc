"""A stable sort or top-k of the last axis, and its gradient."""

from functools import partial
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape, sum_type
from pycudaops.core.plan import ceil_div
from pycudaops.layers.argsort_plans import plan_check, plan_scatter, plan_sort
from pycudaops.layers.base import Layer, Result, Task
from pycudaops.runtime.arrays import Form, View, view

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


def _find_stray(width: int, indices: Array) -> Array:
    strays = indices[(indices < 0) | (indices >= width)]
    return np.array(strays[0] if strays.size else 0)


class Argsort(Layer):
    """Sorts the last axis and keeps the first `k`, by default all.

    The sort is stable in both directions. NaN of either sign is greater than everything, and -0 equals +0.
    """

    def __init__(self, k: int | None = None, *, descending: bool = False) -> None:
        super().__init__()
        self.k = None if k is None else self._check.integer("k", k, least=0)
        self.descending = self._check.flag("descending", descending)
        self._indices: Any = None  # of the last `fprop`

    def fprop(self, x: Any, *, out: tuple[Any, Any] | None = None, inference: bool = False) -> tuple[Any, Any]:
        """Return the values and their int32 indices. With `inference`, nothing is kept for `bprop`."""
        source = view(x, self._name, "x")
        values, indices = self._call(Argsort._forward, None, (source,), self._pair(out))
        if not inference:
            self._input_shape, self._indices = source.form.shape, indices
        return out if isinstance(out, tuple) else (values, indices)

    def bprop(
        self,
        dy: Any,
        *,
        indices: Any = None,
        check: bool = True,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
    ) -> Any:
        """Return `out = alpha * dx + beta * out`, where `dx[row, indices[row, j]] = dy[row, j]` and the rest is 0.

        `indices` are int32 or int64 and distinct within a row, and are by default those of the last `fprop`. Given
        ones are checked to be in range, which waits for the device; with `check=False` a stray one is skipped instead.
        The input's shape comes from `input_shape`, else `out`, else `dy` if `k` is None, else the last `fprop`.
        """
        check, gradient = self._check.flag("check", check), view(dy, self._name, "dy")
        if indices is None and self._indices is None:
            raise ValueError(f"{self._name}: bprop needs indices: give them, or call fprop first")
        places = view(self._indices if indices is None else indices, self._name, "indices")
        origin = self._find_input_shape(input_shape, out, gradient.form.shape)
        if check and indices is not None:
            self._backward(origin, False, gradient.form, places.form)  # Its errors say more than a stray index does.
            self._refuse_strays(places, origin[1][-1])
        return self._call(Argsort._backward, origin, (gradient, places), (out,), alpha, beta)[0]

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

    def _forward(self, _: None, blend: bool, x: Form) -> Task:
        self._require_float("x", x)
        width = self._width("x", x.shape)
        shape = (*x.shape[:-1], width if self.k is None else self.k)
        results = Result(shape, x.dtype), Result(shape, np.dtype(np.int32))
        return Task({"x": x}, results, partial(_sort, shape[-1], self.descending), partial(plan_sort, self.descending))

    def _backward(self, origin: tuple[str, Shape], blend: bool, dy: Form, indices: Form) -> Task:
        self._require_float("dy", dy)
        if indices.dtype not in (np.int32, np.int64):
            raise TypeError(f"{self._name}: indices has type {indices.dtype}, but must be int32 or int64")
        name, shape = origin
        width = self._width(name, shape)
        entries = min((*dy.shape[-1:], width)) if self.k is None else self.k
        if dy.shape != (expected := (*shape[:-1], entries)):
            raise ValueError(f"{self._name}: dy has shape {dy.shape}, but must be {expected}, as {name} is {shape}")
        if indices.shape != dy.shape:
            raise ValueError(f"{self._name}: indices has shape {indices.shape}, but must be dy's, {dy.shape}")
        inputs, results = {"dy": dy, "indices": indices}, (Result(shape, dy.dtype),)
        return Task(inputs, results, partial(_scatter, shape), partial(plan_scatter, indices.dtype))

    def _strays(self, width: int, blend: bool, indices: Form) -> Task:
        blocks = min(ceil_div(prod(indices.shape), 2048), 1024)
        results = (Result((blocks,), np.dtype(np.int64)),)
        return Task({"indices": indices}, results, partial(_find_stray, width), partial(plan_check, width))

    def _refuse_strays(self, indices: View, width: int) -> None:
        (found,) = self._call(Argsort._strays, width, (indices,), (None,))
        strays = found if indices.form.library is None else indices.form.library.to_host(found)
        if strays.any():
            stray = strays[strays != 0][0]
            raise ValueError(f"{self._name}: indices holds {stray}, but each must be from 0 to {width - 1}")
