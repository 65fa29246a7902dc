"""What the layers share that pick elements of their input, and send the gradient back along the indices."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, ceil_div, divisor
from pycudaops.extend.layer import Layer, OpType
from pycudaops.runtime.arrays import to_host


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

    def struct(self) -> dict[str, Any]:
        """Return the `Windows` of cuda/include/windows.cuh."""
        sizes = self._asdict() | {"cell_rows": self.cells[0], "cell_columns": self.cells[1]}
        return {name: divisor(size) for name, size in sizes.items()}


def require_routable(dy: ArraySpec, indices: ArraySpec, shape: Shape, dx: ArraySpec) -> None:
    """Check the inputs of a gradient, for which `dy` must have `shape`."""
    dy.require_float()
    indices.require_type(np.int32, np.int64)
    dy.require_shape(shape, origin=dx)
    indices.require_shape(dy.shape, origin=dy)


@dataclass(frozen=True)
class FindStrays(Op):
    """Each element of the result is the flat position of an index that is outside its window, or -1."""

    windows: Windows

    def infer(self, indices: ArraySpec) -> ArraySpec:
        return ArraySpec((min(ceil_div(indices.size, 2048), 1024),), np.int64)

    def reference(self, indices: Array) -> Array:
        strays = np.flatnonzero(~self.windows.hold(indices))
        return np.full(self.infer(ArraySpec(indices.shape, indices.dtype)).shape, strays[0] if strays.size else -1)

    def plan(self, p: Planner, indices: Buffer, strays: Buffer) -> None:
        p.launch(
            p.source("argsort/check_indices.cu", GIVEN_INDEX=indices.dtype, WIDE_INDEX=True),
            "find_stray",
            grid=strays.size,
            block=256,
            indices=indices,
            strays=strays,
            count=indices.size,
            windows=self.windows.struct(),
        )


_stray_finder = lru_cache(maxsize=256)(FindStrays)  # An operator keeps its compiled plans.


class Selection(Layer[OpType], ABC):
    @abstractmethod
    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        """Return where indices into an input of `shape` may point, and the same in words."""

    def fprop(self, x: Any, *, out: tuple[Any, Any] | None = None, inference: bool = False) -> tuple[Any, Any]:
        """Return the chosen values and their indices. With `inference`, nothing is kept for `bprop`."""
        results: tuple[Any, Any] = self._fprop((x,), out, 1.0, 0.0, inference)
        return results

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
        check = check if type(check) is bool else Checker(self).flag("check", check)
        places = self._recall("indices") if indices is None else indices
        shape = self._find_input_shape(input_shape, out, dy)
        guard = partial(self._refuse_strays, indices, shape) if check and indices is not None else None
        return self._backward_for(shape).call((dy, places), out, alpha, beta, (), guard)[0]

    def _refuse_strays(self, indices: Any, shape: Shape) -> None:
        windows, rule = self._index_rule(shape)
        if (position := to_host(_stray_finder(windows)(indices)).max(initial=-1)) >= 0:
            raise ValueError(f"indices holds {to_host(indices).flat[position]}, but each must be {rule}")
