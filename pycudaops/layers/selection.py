"""What the layers share that pick elements of their input, and send the gradient back along the indices."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.errors import arguments_of
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import (
    ArraySpec,
    Buffer,
    Checker,
    Layer,
    Op,
    Planner,
    bits_type,
    ceil_div,
    divisor,
    needs_wide_index,
    to_host,
)
from pycudaops.layers.counters import cleared

_Selecting = TypeVar("_Selecting", bound=Op)

_THREADS, _MOST_BLOCKS = 1024, 1024
_RUN_INDICES, _RUN_PLACES = 2**14, 2**18  # A block checks at most this much at a time, unless one slab has more.
_FEW_SLABS = 20  # This many blocks are as fast in shared memory as the whole card is in global memory.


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


def with_width(shape: Shape, axis: int, width: int) -> Shape:
    """Return `shape` with `width` along `axis`, which may be negative."""
    return *shape[:axis], width, *shape[axis:][1:]


def require_routable(dy: ArraySpec, indices: ArraySpec, shape: Shape, dx: ArraySpec) -> None:
    """Check the inputs of a gradient, for which `dy` must have `shape`."""
    dy.require_float()
    indices.require_type(np.int32, np.int64)
    dy.require_shape(shape, origin=dx)
    indices.require_shape(dy.shape, origin=dy)


@dataclass(frozen=True)
class CheckIndices(Op):
    """Each element of the result is the flat position of a bad index, or -1.

    An index is bad if it is outside its window, or if it repeats another of its line along the axis `distinct_along`.
    """

    windows: Windows
    distinct_along: int | None = None

    def _places(self, indices: ArraySpec) -> int:
        """Return how many places all the lines can point to. The kernel has a bit for each."""
        if self.distinct_along is None or not indices.size:
            return 0
        return prod(with_width(indices.shape, self.distinct_along, self.windows.channels))

    def infer(self, indices: ArraySpec) -> ArraySpec:
        runs = max(ceil_div(indices.size, _RUN_INDICES), ceil_div(self._places(indices), _RUN_PLACES))
        return ArraySpec((min(runs, _MOST_BLOCKS),), np.int64)

    def reference(self, indices: Array) -> Array:
        is_bad = ~self.windows.hold(indices)
        if (axis := self.distinct_along) is not None and not is_bad.any():
            # Each index writes its position to where it points. Of two that are equal, one then finds the other's.
            positions = np.arange(indices.size).reshape(indices.shape)
            owners = np.empty(with_width(indices.shape, axis, self.windows.channels), np.int64)
            np.put_along_axis(owners, indices, positions, axis)
            is_bad = np.take_along_axis(owners, indices, axis) != positions
        shape = self.infer(ArraySpec(indices.shape, indices.dtype)).shape
        return np.full(shape, is_bad.argmax() if is_bad.any() else -1)

    def plan(self, p: Planner, indices: Buffer, bad: Buffer) -> None:
        seen, shared_vectors, run, picks, inner = None, 0, _RUN_INDICES, 1, 1
        if (axis := self.distinct_along) is not None:
            # A slab is the lines that are interleaved in memory. On the last axis, it is one row.
            picks, inner = indices.shape[axis], prod(indices.shape[axis:][1:])
            slab_indices, slab_places = picks * inner, self.windows.channels * inner
            is_shared_faster = slab_indices <= _RUN_INDICES or indices.size // slab_indices > _FEW_SLABS
            if is_shared_faster and slab_places <= 8 * p.limits.shared_bytes:
                slabs = max(min(_RUN_INDICES // slab_indices, _RUN_PLACES // slab_places), 1)
                run, shared_vectors = slabs * slab_indices, ceil_div(slabs * slab_places, 8 * VECTOR_BYTES)
            else:
                (seen,) = cleared(p, (ceil_div(self._places(indices), 32),))
        in_windows = self.windows.channels * self.windows.rows * self.windows.columns
        code = p.source(
            "argsort/check_indices.cu",
            GIVEN_INDEX=indices.dtype,
            THREADS=_THREADS,
            SEEN_IS_SHARED=shared_vectors > 0,
            WIDE_INDEX=needs_wide_index(indices.size + bad.size * run, in_windows, self._places(indices)),
        )
        p.launch(
            code,
            "check_indices",
            grid=bad.size,
            block=_THREADS,
            shared_bytes=shared_vectors * VECTOR_BYTES,
            indices=indices,
            bad=bad,
            seen=seen,
            shared_vectors=shared_vectors,
            count=indices.size,
            run=run,
            windows=self.windows.struct(),
            lines={"picks": divisor(picks), "inner": divisor(inner)},
        )


index_check = lru_cache(maxsize=256)(CheckIndices)  # An operator keeps its compiled plans.


def plan_gather(p: Planner, x: Buffer, indices: Buffer, picked: Buffer) -> None:
    """Pick along the middle axis. `x` is (outer, width, inner), and the others are (outer, picks, inner)."""
    (_, picks, inner), is_wide = indices.shape, needs_wide_index(x.size, picked.size)
    p.launch(
        p.source("argsort/gather.cu", RAW=bits_type(x.dtype), GIVEN_INDEX=indices.dtype, WIDE_INDEX=is_wide),
        "gather",
        grid=ceil_div(picked.size, 256),
        block=256,
        x=x,
        indices=indices,
        picked=picked,
        count=picked.size,
        width=x.shape[1],
        picks=divisor(picks),
        inner=divisor(inner),
    )


class Selection(Layer[_Selecting], ABC):
    @abstractmethod
    def _index_rule(self, dy: ArraySpec, indices: ArraySpec, input_shape: Shape) -> tuple[CheckIndices, str]:
        """Check the arguments of `bprop`. Return the check of its indices, and what that asks for in words."""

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

        `indices` are int32 or int64, and are by default those of the last `fprop`. Given ones are checked, which
        waits for the device; with `check=False` one that is out of range is skipped instead. The input's shape comes
        from `input_shape`, else `out`, else the last `fprop`; a full sort takes it from `dy` instead of the last.
        """
        check = check if type(check) is bool else Checker(self).flag("check", check)
        if indices is None:
            return super().bprop(dy, out=out, alpha=alpha, beta=beta, input_shape=input_shape)
        if check:
            self._refuse_bad_indices(dy, indices, self.find_input_shape(dy, out, input_shape))
        return super().bprop(dy, indices=indices, out=out, alpha=alpha, beta=beta, input_shape=input_shape)

    def _refuse_bad_indices(self, dy: Any, indices: Any, input_shape: Shape) -> None:
        with arguments_of(type(self).__name__):
            check, rule = self._index_rule(self.spec_of(dy, "dy"), self.spec_of(indices, "indices"), input_shape)
            if (position := to_host(check(indices)).max(initial=-1)) >= 0:
                raise ValueError(f"indices holds {to_host(indices).flat[position]}, but each must be {rule}")
