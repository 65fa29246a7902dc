"""Nearest-neighbour upsampling by whole factors. The kernels are in cuda/nearest_upsample.cu."""

from math import gcd
from typing import NamedTuple

from pycudaops.core.elements import FLOAT_TYPES, UNSIGNED_TYPES, Array, Shape, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import VECTOR_BYTES, Launch, Plan, Source, ceil_div, needs_wide_index, vector_width
from pycudaops.layers.base import Operands
from pycudaops.layers.image import ALPHA, BETA, IN, OUT, ImageLayer, Images
from pycudaops.runtime.arrays import Form

_THREADS = 512
_MAX_UNROLLED_SCALE = 16


class Repetition(NamedTuple):
    scale_y: int
    scale_x: int

    def forward(self, x: Array) -> Array:
        return x.repeat(self.scale_x, axis=2).repeat(self.scale_y, axis=1)

    def backward(self, dy: Array, rows: int, columns: int) -> Array:
        blocks = dy.reshape(len(dy), rows, self.scale_y, columns, self.scale_x, -1)
        total: Array = blocks.astype(sum_type(dy.dtype), copy=False).sum(axis=4).sum(axis=2)
        return total

    def plan(self, backward: bool, source: Images, result: Images, operands: Operands) -> Plan:
        dtype = operands.dtype
        small, big = (result, source) if backward else (source, result)
        accesses = self._backward_accesses(small, operands) if backward else self._forward_accesses(small, operands)
        # Narrow accesses to the big side need more of them in flight, and wide ones do best in memory's own order.
        access_bytes = accesses["PIECE" if backward else "WIDTH"] * dtype.itemsize
        rows = 1 if access_bytes >= 8 else 4 if backward else 2
        vectors, all_rows = result.length // accesses["WIDTH"], small.outer * small.rows
        items = vectors * ceil_div(all_rows, rows)
        defines: dict[str, int | str] = {
            **accesses,
            "ELEMENT": FLOAT_TYPES[dtype.name] if backward or operands.blend else UNSIGNED_TYPES[dtype.itemsize],
            "BACKWARD": backward,
            "BLEND": operands.blend,
            "SCALE_Y": self.scale_y,
            "SCALE_X": self.scale_x,
            "ROWS": rows,
            "WIDE_INDEX": needs_wide_index(big.size),
        }
        arguments = (IN, OUT, ALPHA, BETA, items, all_rows, small.length, divisor(vectors), divisor(small.inner))
        kernel = "upsample_backward" if backward else "upsample_forward"
        code = Source.of("nearest_upsample.cu", defines)
        return Plan((Launch(code, kernel, ceil_div(items, _THREADS), _THREADS, arguments),))

    def _forward_accesses(self, small: Images, operands: Operands) -> dict[str, int]:
        itemsize, (in_alignment, out_alignment) = operands.dtype.itemsize, operands.alignments
        width = vector_width(itemsize, out_alignment, small.length * self.scale_x)
        if small.inner > 1:
            repeat, piece = 1, vector_width(itemsize, in_alignment, width, small.inner)
        else:
            repeat = gcd(width, self.scale_x)
            piece = vector_width(itemsize, in_alignment, width // repeat) if repeat == self.scale_x else 1
        return {"FLAT": small.inner == 1, "WIDTH": width, "PIECE": piece, "REPEAT": repeat}

    def _backward_accesses(self, small: Images, operands: Operands) -> dict[str, int]:
        itemsize, (in_alignment, out_alignment) = operands.dtype.itemsize, operands.alignments
        if small.inner > 1 or self.scale_x > _MAX_UNROLLED_SCALE:
            width = vector_width(itemsize, min(in_alignment, out_alignment), small.inner)
            return {"FLAT": False, "WIDTH": width, "PIECE": width}
        # The results of one load, so that a warp's loads are adjacent.
        per_load = max(VECTOR_BYTES // itemsize // gcd(self.scale_x, VECTOR_BYTES), 1)
        width = vector_width(itemsize, out_alignment, small.columns, per_load)
        return {"FLAT": True, "WIDTH": width, "PIECE": vector_width(itemsize, in_alignment, width * self.scale_x)}


class NearestUpsample(ImageLayer):
    """Repeats each pixel: `y[i, j] = x[i // scale_y, j // scale_x]`, which is PyTorch's `nearest-exact`.

    `scale` is a positive integer or a `(y, x)` pair. Without `alpha` and `beta`, `fprop` only copies, so it also takes
    integer and bool arrays. `bprop` sums each block, and needs no earlier `fprop`.
    """

    def __init__(self, scale: int | tuple[int, int] = 2, *, layout: str = "NCHW") -> None:
        super().__init__(layout)
        self.scale = self._check.pair("scale", scale, self._check.integer)
        self._resampling = Repetition(*self.scale)

    def _check_input_type(self, x: Form, blend: bool) -> None:
        if blend or x.dtype.kind not in "biu":
            self._require_float("x", x)

    def _output_sides(self, name: str, rows: int, columns: int) -> tuple[int, int]:
        return rows * self.scale[0], columns * self.scale[1]

    def _default_input_shape(self, dy: Shape) -> Shape:
        rows, columns = self._sides("dy", dy)
        if rows % self.scale[0] or columns % self.scale[1]:
            raise ValueError(f"{self._name}: dy has sides {rows, columns}, but they must be multiples of {self.scale}")
        return self._with_sides(dy, (rows // self.scale[0], columns // self.scale[1]))
