"""Nearest-neighbour upsampling by whole factors. The kernels are in cuda/pooling/nearest_upsample.cu."""

from dataclasses import dataclass
from math import gcd
from operator import floordiv, mod, mul
from typing import Any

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
    accumulator_type,
    bits_type,
    ceil_div,
    divisor,
    needs_wide_index,
    vector_width,
)
from pycudaops.layers.image import SIDE_AXES, Volumes, infer_copies, infer_gradient, per_side, sides_of, with_sides

_THREADS = 512
_MAX_UNROLLED_SCALE = 16


@dataclass(frozen=True)
class _Upsampling(Op):
    """What both passes share. The small side is the layer's input or its gradient, and the big side is the other."""

    scale: tuple[int, ...]
    layout: str

    batch_axis = 0

    def big_shape(self, small: ArraySpec) -> Shape:
        return with_sides(small.shape, self.layout, *map(mul, sides_of(small, self.layout), self.scale))

    @property
    def scale_zyx(self) -> tuple[int, ...]:
        return (1, 1, *self.scale)[-3:]

    def launch(self, p: Planner, small: Buffer, big: Buffer, *, backward: bool, rows: int, **accesses: int) -> None:
        """Each thread writes one vector in each of `rows` of the small side, or in the copies of those rows."""
        images, (scale_z, scale_y, scale_x) = Volumes.of(small.shape, self.layout), self.scale_zyx
        vectors = images.length * (1 if backward else scale_x) // accesses["WIDTH"]
        all_rows = images.outer * images.planes * images.rows
        items = vectors * ceil_div(all_rows, rows)
        macros: dict[str, Any] = {"SCALE_Z": scale_z, "SCALE_Y": scale_y, "SCALE_X": scale_x, "ROWS": rows, **accesses}
        code = p.source(
            "pooling/nearest_upsample.cu",
            ELEMENT=small.dtype if backward or p.blends else bits_type(small.dtype),
            BACKWARD=backward,
            BLEND=p.blends,
            WIDE_INDEX=needs_wide_index(big.size),
            **macros,
        )
        p.launch(
            code,
            "upsample_backward" if backward else "upsample_forward",
            grid=ceil_div(items, _THREADS),
            block=_THREADS,
            small=small,
            big=big,
            blend=p.blend,
            items=items,
            rows=all_rows,
            plane_rows=divisor(images.rows),
            length=images.length,
            vectors=divisor(vectors),
            inner=divisor(images.inner),
        )


@dataclass(frozen=True)
class SumBlocks(_Upsampling):
    input_shape: Shape

    def infer(self, dy: ArraySpec) -> ArraySpec:
        return infer_gradient(dy, self.input_shape, result_shape=self.big_shape)

    def reference(self, dy: Array) -> Array:
        outer, planes, rows, columns, inner = Volumes.of(self.input_shape, self.layout)
        scale_z, scale_y, scale_x = self.scale_zyx
        blocks = dy.reshape(outer, planes, scale_z, rows, scale_y, columns, scale_x, inner)
        total: Array = blocks.astype(accumulator_type(dy.dtype), copy=False).sum(axis=6).sum(axis=(2, 4))
        return total.reshape(self.input_shape)

    def plan(self, p: Planner, dy: Buffer, dx: Buffer) -> None:
        images, scale_x = Volumes.of(dx.shape, self.layout), self.scale[-1]
        flat = images.inner == 1 and scale_x <= _MAX_UNROLLED_SCALE
        if flat:  # A thread has the results of one load, so that a warp's loads are adjacent.
            per_load = max(VECTOR_BYTES // dy.itemsize // gcd(scale_x, VECTOR_BYTES), 1)
            width = vector_width(dy.itemsize, dx.alignment, images.columns, per_load)
            piece = vector_width(dy.itemsize, dy.alignment, width * scale_x)
        else:
            width = piece = vector_width(dy.itemsize, min(dy.alignment, dx.alignment), images.inner)
        # Narrow loads need more of them in flight, and wide ones do best in memory's own order.
        rows = 1 if piece * dy.itemsize >= 8 else 4
        self.launch(p, dx, dy, backward=True, rows=rows, FLAT=flat, WIDTH=width, PIECE=piece)


@dataclass(frozen=True)
class RepeatPixels(_Upsampling):
    gradient = SumBlocks
    linear = True
    adapts_layout = True

    def infer(self, x: ArraySpec) -> ArraySpec:
        return infer_copies(x, result_shape=self.big_shape)

    def reference(self, x: Array) -> Array:
        for axis, scale in reversed(list(enumerate(self.scale, SIDE_AXES[self.layout].start))):
            x = x.repeat(scale, axis)
        return x

    def plan(self, p: Planner, x: Buffer, y: Buffer) -> None:
        images, scale_x = Volumes.of(x.shape, self.layout), self.scale[-1]
        width = vector_width(x.itemsize, y.alignment, images.length * scale_x)
        if images.inner > 1:
            repeat, piece = 1, vector_width(x.itemsize, x.alignment, width, images.inner)
        else:
            repeat = gcd(width, scale_x)
            piece = vector_width(x.itemsize, x.alignment, width // repeat) if repeat == scale_x else 1
        rows = 1 if width * x.itemsize >= 8 else 2  # Narrow stores need more of them in flight.
        self.launch(p, x, y, backward=False, rows=rows, FLAT=images.inner == 1, WIDTH=width, PIECE=piece, REPEAT=repeat)


class NearestUpsample(Layer[RepeatPixels]):
    """Repeats each pixel: `y[i, j] = x[i // scale_y, j // scale_x]`, which is PyTorch's `nearest-exact`.

    `scale` is a positive whole number, or one for each side. Without `alpha` and `beta`, `fprop` only copies, so it
    also takes integer and bool arrays. `bprop` sums each block, and needs no earlier `fprop`.
    """

    def __init__(self, scale: float | tuple[float, ...] = 2, *, layout: str = "NCHW") -> None:
        check = Checker(self)

        def check_whole(name: str, value: Any) -> int:
            is_whole_float = isinstance(value, float | np.floating) and value.is_integer()
            return check.integer(name, int(value) if is_whole_float else value)

        self.layout = check.choice("layout", layout, SIDE_AXES)
        self.scale = per_side(check, layout, "scale", scale, check_whole)
        super().__init__(RepeatPixels(self.scale, layout))

    def default_input_shape(self, dy: Any) -> Shape:
        spec = self.spec_of(dy, "dy")
        with arguments_of(type(self).__name__):
            if any(map(mod, sides := sides_of(spec, self.layout), self.scale)):
                raise ValueError(f"dy has sides {sides}, but they must be multiples of {self.scale}")
        return with_sides(spec.shape, self.layout, *map(floordiv, sides, self.scale))
