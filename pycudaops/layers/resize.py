"""Nearest-neighbour enlargement to any sides, which is what `pycudaops.interop.torch.interpolate` runs."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import (
    ArraySpec,
    Buffer,
    Op,
    Planner,
    accumulator_type,
    bits_type,
    ceil_div,
    divisor,
    needs_wide_index,
    surely,
    vector_width,
)
from pycudaops.layers.image import ROW_AXIS, Images, infer_copies, infer_gradient, sides_of, with_sides
from pycudaops.layers.nearest_upsample import RepeatPixels, SumBlocks

MAX_SIDE = 2**20  # Up to here, float32 finds a pixel's first copy to within one.
MAX_ROW = 2**30  # elements

_THREADS = 256
_MOST_UNROLLED_COPIES = 8

# For the gradient, fitted on an H100.
_BYTES_IN_FLIGHT = 64  # for each thread. A narrower load takes a register too, so it counts as 4.
_MOST_ROWS = 8  # of the big side, that a thread walks down. Longer walks spread a block's accesses too far.
_LEAST_SHARED = 2**20  # elements. Below this, the card has no threads to spare.


class Side(NamedTuple):
    """Pixel d of the `big` side copies pixel `floor(d * step)`, or if it is `centred`, `floor((d + 0.5) * step)`."""

    big: int
    step: float
    centred: bool
    precision: str = "float32"  # of that product, which is then rounded to float32

    def sources(self, small: int) -> Array:
        positions = (np.arange(self.big) + 0.5 * self.centred).astype(self.precision)
        products = positions * np.array(self.step, self.precision)
        sources: Array = np.minimum(products.astype(np.float32).astype(np.intp), small - 1)
        return sources

    def copies(self, small: int) -> Array:
        """Return how many each pixel of the small side has."""
        return np.bincount(self.sources(small), minlength=small)

    def struct(self, small: int) -> dict[str, Any]:
        return {"step": self.step, "inverse": 1 / self.step, "small": small, "big": self.big}


@dataclass(frozen=True)
class _Resizing(Op):
    """What both passes share. The two sides have the same `centred` and `precision`."""

    down: Side
    across: Side
    layout: str

    batch_axis = 0

    def big_shape(self, small: ArraySpec) -> Shape:
        sides, big = sides_of(small, self.layout), (self.down.big, self.across.big)
        limits = zip(sides, big, strict=True)
        if any(surely(side < 1) or surely(side > limit) or surely(limit > MAX_SIDE) for side, limit in limits):
            raise ValueError(f"{small.name} has sides {sides}, but they must be from 1 to {big}, and those up to 2^20")
        shape = with_sides(small.shape, self.layout, *big)
        if surely(Images.of(shape, self.layout).length > MAX_ROW):
            raise ValueError(f"the result has shape {shape}, but its rows must have at most 2^30 elements")
        return shape

    def whole_scale(self, small: Images) -> tuple[int, int] | None:
        """Return the factors, if every pixel has as many copies as the others."""
        scale = self.down.big // small.rows, self.across.big // small.columns
        if (scale[0] * small.rows, scale[1] * small.columns) != (self.down.big, self.across.big):
            return None
        return scale if self.most_copies(small) == scale else None

    def most_copies(self, small: Images) -> tuple[int, int]:
        return int(self.down.copies(small.rows).max()), int(self.across.copies(small.columns).max())

    def source(self, p: Planner, big: Buffer, **macros: Any) -> Any:
        return p.source(
            "pooling/resize.cu",
            STEP=np.dtype(self.down.precision),
            CENTRED=self.down.centred,
            THREADS=_THREADS,
            WIDE_INDEX=needs_wide_index(2 * big.size),
            **macros,
        )


@dataclass(frozen=True)
class SumCopies(_Resizing):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return infer_gradient(dy, self.input_shape, result_shape=self.big_shape)

    def reference(self, dy: Array) -> Array:
        total = dy.astype(accumulator_type(dy.dtype), copy=False)
        for axis, side in enumerate((self.down, self.across), ROW_AXIS[self.layout]):
            starts = np.flatnonzero(np.diff(sources := side.sources(self.input_shape[axis]), prepend=-1))
            sums = np.zeros((*total.shape[:axis], self.input_shape[axis], *total.shape[axis + 1 :]), total.dtype)
            sums.swapaxes(0, axis)[sources[starts]] = np.add.reduceat(total, starts, axis).swapaxes(0, axis)
            total = sums
        return total

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        small = Images.of(dx.shape, self.layout)
        if scale := self.whole_scale(small):
            return p.call(SumBlocks(scale, self.layout, dx.shape), dy, dx)
        _, most_x = self.most_copies(small)
        piece = vector_width(dy.itemsize, min(dy.alignment, dx.alignment), small.inner)
        # Loads of 16 bits leave too little time to find the copies, unless several images share that work.
        shares = piece * dy.itemsize < 4 and dx.size > _LEAST_SHARED and dy.size // small.outer < 2**31
        images = next(count for count in (2, 3, 1) if small.outer % count == 0) if shares else 1
        rows = min(max(_BYTES_IN_FLIGHT // (images * most_x * max(piece * dy.itemsize, 4)), 1), _MOST_ROWS)
        bands = ceil_div(small.rows, max(int((_MOST_ROWS if shares else rows) * self.down.step), 1))
        items = small.outer // images * bands * small.length // piece
        code = self.source(
            p,
            dy,
            BACKWARD=True,
            ELEMENT=dy.dtype,
            PIECE=piece,
            FLAT=small.inner == piece,
            IMAGES=images,
            ROWS=rows,
            MOST_X=most_x if most_x <= _MOST_UNROLLED_COPIES else 0,
        )
        return p.launch(
            code,
            "sum_copies",
            grid=ceil_div(items, _THREADS),
            block=_THREADS,
            small=dx,
            big=dy,
            items=items,
            band_rows=ceil_div(small.rows, bands),
            down=self.down.struct(small.rows),
            across=self.across.struct(small.columns),
            inner=divisor(small.inner // piece),
            columns=divisor(small.columns),
            bands=divisor(bands),
        )


@dataclass(frozen=True)
class Enlarge(_Resizing):
    gradient = SumCopies
    linear = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        return infer_copies(x, result_shape=self.big_shape)

    def reference(self, x: Array) -> Array:
        axis = ROW_AXIS[self.layout]
        return x.take(self.across.sources(x.shape[axis + 1]), axis + 1).take(self.down.sources(x.shape[axis]), axis)

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        small, big = Images.of(x.shape, self.layout), Images.of(y.shape, self.layout)
        # That kernel is the faster only if its rows are whole vectors.
        if big.length * x.itemsize % VECTOR_BYTES == 0 and (scale := self.whole_scale(small)):
            return p.call(RepeatPixels(scale, self.layout), x, y)
        piece = vector_width(x.itemsize, min(x.alignment, y.alignment), small.inner)
        inner, length = small.inner // piece, big.length // piece
        vectors = 4 if piece * x.itemsize == 1 else 2  # Single bytes leave the least time to find their sources.
        width = min(max(y.alignment // (piece * x.itemsize), 1), 1 << length.bit_length() - 1)
        all_rows = big.outer * big.rows
        period = min(width // gcd(length, width), all_rows)
        period_vectors = ceil_div(period * length, width)
        code = self.source(
            p,
            y,
            BACKWARD=False,
            ELEMENT=bits_type(x.dtype),
            PIECE=piece,
            WIDTH=width,
            VECTORS=vectors,
            SPANS_ROWS=length % width > 0,
            INNER=inner if inner <= 3 else 0,
        )
        return p.launch(
            code,
            "enlarge",
            grid=ceil_div(ceil_div(all_rows, vectors * period) * period_vectors, _THREADS),
            block=_THREADS,
            small=x,
            big=y,
            all_rows=all_rows,
            period=period,
            period_vectors=divisor(period_vectors),
            down=self.down.struct(small.rows),
            across=self.across.struct(small.columns),
            length=divisor(length),
            rows=divisor(big.rows),
            inner=divisor(inner),
        )
