"""Finds the indices, among those that a caller gives to a gradient, that are out of range or repeat."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.geometry import VECTOR_BYTES, with_width
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div, divisor, needs_wide_index
from pycudaops.layers.counters import cleared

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
