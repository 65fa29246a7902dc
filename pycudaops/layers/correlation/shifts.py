"""Correlation of two feature maps at fixed shifts, which is the cost volume of FlowNetC and PWC-Net."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.source import Source
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Planner, accumulator_type, ceil_div, divisor
from pycudaops.layers.correlation.maps import Maps, MapsOp, require_room
from pycudaops.layers.correlation.tiles import TILE_PIXELS, Slices, Tiles, Tuning, pitch_for, tuning_for

Pair = tuple[int, int]

_LARGEST = 4096  # radius, dilation or stride
_FEW_BLOCKS_PARTS = 3  # The window of a small map is cut into this many, so that more of the card has work.

# For correlate_direct.cu. Maps with more channels are small, and its few blocks would go through them one by one.
_DIRECT_RADIUS, _DIRECT_CHANNELS, _DIRECT_TILE, _DIRECT_BAND = 4, 128, (4, 32), 3


class _Shift(NamedTuple):
    """Along one axis: its place in the window, and the results, pixels of a and pixels of b that it pairs."""

    number: int
    out: slice
    a: slice
    b: slice


def _shifts(side: int, radius: int, dilation: int, stride: int) -> Iterator[_Shift]:
    """Give those that pair any pixels."""
    for number in range(2 * radius + 1):
        move = (number - radius) * dilation
        first, end = ceil_div(max(-move, 0), stride), ceil_div(side - max(move, 0), stride)
        if first < end:
            a, b = (slice(first * stride + by, (end - 1) * stride + by + 1, stride) for by in (0, move))
            yield _Shift(number, slice(first, end), a, b)


@dataclass(frozen=True)
class _Correlating(MapsOp):
    radius: Pair
    dilation: Pair
    stride: Pair
    mean: bool

    @property
    def window(self) -> Pair:
        return 2 * self.radius[0] + 1, 2 * self.radius[1] + 1

    def volume(self, a: ArraySpec | Array) -> ArraySpec:
        count, _, rows, columns = self.sizes(a)
        down, across = self.stride
        sizes = count, self.window[0] * self.window[1], (rows + down - 1) // down, (columns + across - 1) // across
        return require_room(ArraySpec([sizes["NCHW".index(axis)] for axis in self.layout], a.dtype), self.radius)

    def scale(self, channels: int) -> float:
        return 1 / max(channels, 1) if self.mean else 1.0

    def pairings(self, a: Array) -> Iterator[tuple[Any, Any, Any]]:
        """For each shift, give the indices of what it pairs in the NHWC volume, in a and in b."""
        for y, x in product(*map(_shifts, self.sizes(a)[2:], self.radius, self.dilation, self.stride)):
            yield np.s_[:, y.out, x.out, y.number * self.window[1] + x.number], np.s_[:, y.a, x.a], np.s_[:, y.b, x.b]

    def tiles(self, tuning: Tuning, stride: Pair) -> Tiles:
        """Choose the tile whose windows have the smallest box. For stereo that is one row."""
        common = [gcd(*each) for each in zip(stride, self.dilation, strict=True)]

        def box(rows: int) -> int:
            sides = zip((rows, TILE_PIXELS // rows), stride, common, self.window, strict=True)
            height, width = ((tile - 1) * step // shared + window for tile, step, shared, window in sides)
            return height * width

        spacing = self.dilation[0] // common[0], self.dilation[1] // common[1]
        return Tiles(tuning, min((4, 2, 1, 8, 16), key=box), spacing)

    def parts(self, maps: Maps, most: int, least_pitch: int = 0) -> dict[str, Any]:
        """Cut the window evenly into parts of at most `most` shifts."""
        rows, columns = self.window
        down, across = ceil_div(rows, max(most // columns, 1)), ceil_div(columns, most)
        part_rows, part_columns = ceil_div(rows, down), ceil_div(columns, across)
        return {
            "rows": part_rows,
            "columns": part_columns,
            "count": down * across,
            "across": divisor(across),
            "pitch": pitch_for(max(part_rows * part_columns, least_pitch), maps.dtype),
        }

    def source(self, p: Planner, maps: Maps, tiles: Tiles, **macros: Any) -> Source:
        for name, (y, x) in (("RADIUS", self.radius), ("DILATION", self.dilation), ("STRIDE", self.stride)):
            macros |= {f"{name}_Y": y, f"{name}_X": x}
        macros |= tiles.macros()
        return p.source("correlation/correlate.cu", ELEMENT=maps.dtype, PLANAR=self.is_planar, **macros)


@dataclass(frozen=True)
class CorrelateGradient(_Correlating):
    results = optional_results = ("da", "db")

    def infer(self, dy: ArraySpec, a: ArraySpec, b: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        self.check_maps(a, b)
        dy.require_type(a.dtype)
        dy.require_shape(self.volume(a).shape, origin=a)
        return a, b

    def reference(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        gradients, first, second = (self.to_nhwc(array, accumulator_type(a.dtype)) for array in (dy, a, b))
        da, db = np.zeros_like(first), np.zeros_like(second)
        for out, in_a, in_b in self.pairings(a):
            da[in_a] += gradients[out][..., None] * second[in_b]
            db[in_b] += gradients[out][..., None] * first[in_a]
        scale = self.scale(first.shape[3])
        return self.from_nhwc(scale * da), self.from_nhwc(scale * db)

    def plan(self, p: Planner, dy: Buffer, a: Buffer, b: Buffer, da: Buffer | None, db: Buffer | None) -> None:
        maps, tuning = self.maps(a), tuning_for(p, "correlate_backward", a.dtype)
        tiles, slices = self.tiles(tuning, stride=(1, 1)), Slices.of(maps, tuning)
        parts = self.parts(maps, tuning.part_bytes // a.itemsize, least_pitch=slices.channels)
        p.launch(
            self.source(p, maps, tiles, BACKWARD=True, LOADS=slices.loads),
            "correlate_backward",
            shared_bytes=tiles.slots * parts["pitch"] * a.itemsize,
            dy=dy,
            packed=self.pack(p, a, b, maps),
            da=da,
            db=db,
            scale=self.scale(maps.channels),
            maps=maps.struct(),
            parts=parts,
            slices=slices.count,
            **tiles.geometry(maps.count, maps.rows, maps.columns, parts=slices.count * (bool(da) + bool(db))),
        )


@dataclass(frozen=True)
class Correlate(_Correlating):
    gradient = CorrelateGradient
    adapts_layout = True

    def infer(self, a: ArraySpec, b: ArraySpec) -> ArraySpec:
        self.check_maps(a, b)
        return self.volume(a)

    def reference(self, a: Array, b: Array) -> Array:
        first, second = (self.to_nhwc(array, accumulator_type(a.dtype)) for array in (a, b))
        count, shifts, rows, columns = self.sizes(self.volume(a))
        volume = np.zeros((count, rows, columns, shifts), first.dtype)
        for out, in_a, in_b in self.pairings(a):
            volume[out] = np.einsum("nyxc,nyxc->nyx", first[in_a], second[in_b])
        return self.from_nhwc(self.scale(first.shape[3]) * volume)

    def plan(self, p: Planner, a: Buffer, b: Buffer, out: Buffer) -> None:
        is_small_and_dense = max(self.radius) <= _DIRECT_RADIUS and self.dilation == self.stride == (1, 1)
        if is_small_and_dense and self.is_planar and a.dtype == np.float32 and a.shape[1] <= _DIRECT_CHANNELS:
            self._plan_direct(p, a, b, out)
        else:
            self._plan_products(p, a, b, out)

    def _plan_direct(self, p: Planner, a: Buffer, b: Buffer, out: Buffer) -> None:
        (maps := self.maps(a)).require_countable()
        down, across = ceil_div(maps.rows, _DIRECT_TILE[0]), ceil_div(maps.columns, _DIRECT_TILE[1])
        sizes = {"rows": maps.rows, "columns": maps.columns, "channels": maps.channels}
        p.launch(
            p.source("correlation/correlate_direct.cu", RADIUS_Y=self.radius[0], RADIUS_X=self.radius[1]),
            "correlate_direct",
            grid=maps.count * down * across,
            block=32 * ceil_div(self.window[0], _DIRECT_BAND),
            a=a,
            b=b,
            out=out,
            scale=self.scale(maps.channels),
            images=sizes | {"across": divisor(across), "down": divisor(down)},
        )

    def _plan_products(self, p: Planner, a: Buffer, b: Buffer, out: Buffer) -> None:
        maps, tuning = self.maps(a), tuning_for(p, "correlate", a.dtype)
        tiles, (_, shifts, rows, columns) = self.tiles(tuning, self.stride), self.sizes(out)
        most, (down, across) = tuning.part_bytes // a.itemsize, tiles.blocks(rows, columns)
        if maps.count * down * across * ceil_div(shifts, most) < p.limits.multiprocessors:
            most = min(most, ceil_div(shifts, _FEW_BLOCKS_PARTS))
        parts = self.parts(maps, most)
        p.launch(
            self.source(p, maps, tiles, BACKWARD=False, STEPS=tuning.steps),
            "correlate",
            shared_bytes=tiles.slots * parts["pitch"] * a.itemsize,
            packed=self.pack(p, a, b, maps),
            out=out,
            scale=self.scale(maps.channels),
            maps=maps.struct(),
            parts=parts,
            **tiles.geometry(maps.count, rows, columns, parts["count"]),
        )


class Correlation(Layer[Correlate]):
    """The dot products of each pixel of `a` with a window of pixels of `b`, which are 0 outside the image.

    Channel `(dy + ry) * (2 * rx + 1) + (dx + rx)` at pixel p pairs `a` at `stride * p` with `b` at
    `stride * p + dilation * (dy, dx)`, and is divided by the number of channels if `mean`. `radius`, `dilation` and
    `stride` are each one number or a `(y, x)` pair. `layout` is "NCHW" or "NHWC". `bprop(dy)` returns `(da, db)`.
    """

    def __init__(
        self,
        radius: int | Pair = 4,
        *,
        dilation: int | Pair = 1,
        stride: int | Pair = 1,
        mean: bool = True,
        layout: str = "NCHW",
    ) -> None:
        check = Checker(self)
        self.radius = check.pair("radius", radius, partial(check.integer, least=0, most=_LARGEST))
        self.dilation = check.pair("dilation", dilation, partial(check.integer, most=_LARGEST))
        self.stride = check.pair("stride", stride, partial(check.integer, most=_LARGEST))
        self.mean = check.flag("mean", mean)
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        super().__init__(Correlate(self.layout, self.radius, self.dilation, self.stride, self.mean))
