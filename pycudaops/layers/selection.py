"""The base of layers that pick elements of their input, and send the gradient back along the indices."""

from abc import ABC, abstractmethod
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import INDEX_TYPES, Array, Shape
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Launch, Plan, Slot, Source, ceil_div
from pycudaops.layers.base import Layer, Operands, Result, Task
from pycudaops.runtime.arrays import Form, View, view


class Windows(NamedTuple):
    """Where indices may point: into (channels, rows, columns), each within the square window of its own cell.

    With the defaults, that is anywhere from 0 to `channels - 1`.
    """

    channels: int
    rows: int = 1
    columns: int = 1
    size: int = 1
    stride: int = 1

    @property
    def cells(self) -> tuple[int, int]:
        return (self.rows - self.size) // self.stride + 1, (self.columns - self.size) // self.stride + 1

    def hold(self, indices: Array) -> Array:
        """Return which of `indices`, whose last axes are the cells, are in their windows."""
        wide = indices.astype(np.int64, copy=False)
        held = (wide >= 0) & (wide < self.channels * self.rows * self.columns)
        if self.rows * self.columns > 1:
            top, left = (self.stride * cell for cell in np.indices(self.cells, sparse=True))
            y, x = wide // self.columns % self.rows - top, wide % self.columns - left
            held &= (y >= 0) & (y < self.size) & (x >= 0) & (x < self.size)
        return held

    def pack(self) -> bytes:
        """Return the `Windows` of cuda/include/windows.cuh."""
        return b"".join(map(divisor, (*self, *self.cells)))


def _find_stray(windows: Windows, indices: Array) -> Array:
    strays = np.flatnonzero(~windows.hold(indices))
    return np.array(strays[0] if strays.size else -1)


def _plan_search(windows: Windows, operands: Operands) -> Plan:
    indices, (blocks,) = operands.shapes
    code = Source.of("check_indices.cu", {"GIVEN_INDEX": INDEX_TYPES[operands.dtype.name], "WIDE_INDEX": True})
    return Plan((Launch(code, "find_stray", blocks, 256, (Slot(0), Slot(1), prod(indices), windows.pack())),))


class Selection(Layer, ABC):
    def __init__(self) -> None:
        super().__init__()
        self._indices: Any = None  # of the last `fprop`

    @abstractmethod
    def _select(self, x: Form) -> Task:
        """Describe `fprop`, whose results are the values and their indices."""

    @abstractmethod
    def _route(self, origin: tuple[str, Shape], dy: Form, indices: Form) -> Task:
        """Describe `bprop`, which skips any index that breaks the rule."""

    @abstractmethod
    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        """Return where indices into an input of `shape` may point, and the same in words."""

    def fprop(self, x: Any, *, out: tuple[Any, Any] | None = None, inference: bool = False) -> tuple[Any, Any]:
        """Return the chosen values and their indices. With `inference`, nothing is kept for `bprop`."""
        source = view(x, self._name, "x")
        values, indices = self._call(Selection._forward, None, (source,), self._pair(out))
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
        """Return `out = alpha * dx + beta * out`, where `dx` holds `dy` at the indices, and 0 elsewhere.

        `indices` are int32 or int64, and are by default those of the last `fprop`. Given ones are checked to be in
        range, which waits for the device; with `check=False` a stray one is skipped instead. The input's shape comes
        from `input_shape`, else `out`, else the last `fprop`; a full sort takes it from `dy` instead of the last.
        """
        check, gradient = self._check.flag("check", check), view(dy, self._name, "dy")
        if indices is None and self._indices is None:
            raise ValueError(f"{self._name}: bprop needs indices: give them, or call fprop first")
        places = view(self._indices if indices is None else indices, self._name, "indices")
        origin = self._find_input_shape(input_shape, out, gradient.form.shape)
        guard = partial(self._refuse_strays, indices, places, origin[1]) if check and indices is not None else None
        return self._call(Selection._backward, origin, (gradient, places), (out,), alpha, beta, guard)[0]

    def _forward(self, _: None, blend: bool, x: Form) -> Task:
        self._require_float("x", x)
        return self._select(x)

    def _backward(self, origin: tuple[str, Shape], blend: bool, dy: Form, indices: Form) -> Task:
        self._require_float("dy", dy)
        self._require_type("indices", indices, np.int32, np.int64)
        task = self._route(origin, dy, indices)
        self._require_shape("indices", indices, dy.shape, ("dy", dy.shape))
        return task

    def _search(self, windows: Windows, blend: bool, indices: Form) -> Task:
        """Each element of the result is the flat position of a stray index, or -1."""
        results = (Result((min(ceil_div(prod(indices.shape), 2048), 1024),), np.dtype(np.int64)),)
        return Task({"indices": indices}, results, partial(_find_stray, windows), partial(_plan_search, windows))

    def _refuse_strays(self, indices: Any, places: View, shape: Shape) -> None:
        windows, rule = self._index_rule(shape)
        fetch = np.asarray if places.form.library is None else places.form.library.to_host
        (found,) = self._call(Selection._search, windows, (places,), (None,))
        if (position := fetch(found).max(initial=-1)) >= 0:
            raise ValueError(f"{self._name}: indices holds {fetch(indices).flat[position]}, but each must be {rule}")
