"""Two feature maps: their checks, and their packing for cuda/correlation/maps.cuh."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.extend import ArraySpec, Buffer, Planner, accumulator_type, ceil_div, divisor, surely, vector_width
from pycudaops.layers.image import ImageOp

CHUNK_BYTES = 64
_VECTORS_IN_CHUNK = 4
_THREADS = 128
_MAX_SIDE, _MAX_PIXELS = 2**16, 2**26  # so that kernels can count within an image in 32 bits
_MAX_RESULT_BYTES = 2**38


class Level(NamedTuple):
    first: int  # pixel, in a plane
    rows: int
    columns: int


class Maps(NamedTuple):
    count: int  # type: ignore[assignment]
    channels: int
    rows: int
    columns: int
    dtype: DType
    level_count: int

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def lookup_scale(self) -> float:
        """RAFT divides its products by the root of the number of channels."""
        return float(max(self.channels, 1) ** -0.5)

    @property
    def chunk(self) -> int:
        """Its channels."""
        return CHUNK_BYTES // self.dtype.itemsize

    @property
    def chunks(self) -> int:
        return (self.channels + self.chunk - 1) // self.chunk

    @property
    def levels(self) -> list[Level]:
        sides = [(self.rows // 2**n, self.columns // 2**n) for n in range(self.level_count)]
        firsts = accumulate((rows * columns for rows, columns in sides), initial=self.pixels)
        return [Level(first, *each) for first, each in zip(firsts, sides, strict=False)]

    @property
    def plane(self) -> int:
        """Its pixels."""
        last = self.levels[-1]
        return last.first + last.rows * last.columns

    @property
    def packed_shape(self) -> Shape:
        return self.count, self.chunks, self.plane, self.chunk

    def require_countable(self) -> None:
        if max(self.rows, self.columns) > _MAX_SIDE or self.pixels > _MAX_PIXELS:
            rule = "on a device its sides are at most 2^16, and its pixels 2^26"
            raise ValueError(f"a is {self.columns} x {self.rows}, but {rule}")

    def struct(self) -> dict[str, Any]:
        sizes = {"rows": self.rows, "columns": self.columns, "channels": self.channels, "chunks": self.chunks}
        return sizes | {"plane": self.plane * _VECTORS_IN_CHUNK}


def pooled_levels(b: Array, count: int) -> list[Array]:
    """Return NHWC `b` and its coarser levels, each rounded to its type as `avg_pool2d`'s result is."""
    levels = [b]
    for _ in range(count - 1):
        _, rows, columns, _ = levels[-1].shape
        even = levels[-1][:, : rows // 2 * 2, : columns // 2 * 2].astype(accumulator_type(b.dtype))
        pairs = even[:, :, 0::2] + even[:, :, 1::2]
        levels.append(((pairs[:, 0::2] + pairs[:, 1::2]) / 4).astype(b.dtype))
    return levels


@dataclass(frozen=True)
class MapsOp(ImageOp):
    inputs_of_one_type = ("a", "b")

    def check_maps(self, a: ArraySpec, b: ArraySpec) -> None:
        self.require_images(a)
        b.require_type(a.dtype)
        b.require_shape(a.shape, origin=a)

    def maps(self, a: ArraySpec | Array, levels: int = 1) -> Maps:
        count, channels, rows, columns = self.sizes(a)
        return Maps(count, channels, rows, columns, a.dtype, levels)

    def pack(self, p: Planner, a: Buffer, b: Buffer, maps: Maps, into: Buffer | None = None) -> Buffer:
        maps.require_countable()
        packed = into or p.scratch(maps.packed_shape, a.dtype)
        if not packed.size:
            return packed
        width = 1 if self.is_planar else vector_width(a.itemsize, min(a.alignment, b.alignment), maps.channels)
        code = p.source("correlation/pack.cu", ELEMENT=a.dtype, PLANAR=self.is_planar, WIDTH=width, THREADS=_THREADS)
        runs, struct = ceil_div(maps.pixels, _THREADS), maps.struct()
        p.launch(
            code,
            "pack_maps",
            grid=maps.count * 2 * runs * maps.chunks,
            block=_THREADS,
            a=a,
            b=b,
            packed=packed,
            maps=struct,
            chunks=divisor(maps.chunks),
            runs=divisor(runs),
        )
        for finer, level in pairwise(maps.levels):
            if vectors := maps.count * maps.chunks * level.rows * level.columns * _VECTORS_IN_CHUNK:
                p.launch(
                    code,
                    "pool_level",
                    grid=ceil_div(vectors, _THREADS),
                    block=_THREADS,
                    packed=packed,
                    count=vectors,
                    plane=struct["plane"],
                    level={
                        "rows": divisor(level.rows),
                        "columns": divisor(level.columns),
                        "first": level.first,
                        "finer_first": finer.first,
                        "finer_columns": finer.columns,
                    },
                )
        return packed


def require_room(result: ArraySpec, radius: object) -> ArraySpec:
    """Refuse at once what no card could hold, and name the cause, which a failed allocation cannot."""
    if surely(result.nbytes > _MAX_RESULT_BYTES):
        needs = f"a result of {result.shape}, which is {result.nbytes / 1e9:,.0f} GB"
        raise ValueError(f"radius is {radius}, but must be smaller: it needs {needs}")
    return result


@dataclass(frozen=True)
class PackMaps(MapsOp):
    """It does once what a lookup otherwise does at each call."""

    levels: int

    def infer(self, a: ArraySpec, b: ArraySpec) -> ArraySpec:
        self.check_maps(a, b)
        return ArraySpec(self.maps(a, self.levels).packed_shape, a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        maps = self.maps(a, self.levels)
        images = [self.to_nhwc(a, a.dtype), *pooled_levels(self.to_nhwc(b, b.dtype), self.levels)]
        planes = np.concatenate([image.reshape(maps.count, -1, maps.channels) for image in images], axis=1)
        padded = np.pad(planes, [(0, 0), (0, 0), (0, -maps.channels % maps.chunk)])
        return padded.reshape(maps.count, maps.plane, maps.chunks, maps.chunk).swapaxes(1, 2)

    def plan(self, p: Planner, a: Buffer, b: Buffer, packed: Buffer) -> None:
        self.pack(p, a, b, self.maps(a, self.levels), into=packed)
