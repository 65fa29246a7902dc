"""Samples images at each pixel plus its flow."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.source import Source
from pycudaops.extend import (
    ArraySpec,
    Buffer,
    Checker,
    Layer,
    Op,
    Planner,
    accumulator_type,
    ceil_div,
    divisor,
    needs_wide_index,
    vector_width,
)

_MAX_SIDE = 2**29  # so that a pixel plus the largest flow that is followed fits in 32 bits
_BLOCK = 32, 8
_LARGEST_FLOW = 2.0**30
_FEW_CHANNELS = 8  # Every thread works out its taps, so fewer than this are not worth sharing out.


class WarpTuning(NamedTuple):
    lanes: int  # threads that share a pixel's channels
    width: int  # elements in one access
    batch: int  # accesses to each tap that are in flight at once
    channels_each: int  # for a block
    blocks: int  # for each multiprocessor, which sets how many registers the compiler takes


def forward_tuning(channels: int, planar: bool, widest: int, itemsize: int) -> WarpTuning:
    """`widest` is the most channels that one access can move in NHWC."""
    width = 1 if planar else widest
    lanes = 1 if planar or channels < _FEW_CHANNELS else channels // width
    batch = 1 if lanes > 1 else min(channels // width, 8)
    blocks = 8 if batch * max(width * itemsize, 4) <= 16 else 4
    return WarpTuning(lanes, width, batch, channels_each=min(channels, 16) if planar else channels, blocks=blocks)


def backward_tuning(channels: int, planar: bool, widest: int, itemsize: int) -> WarpTuning:
    """`widest` is for the kernels that clear and round the sums."""
    lanes = 1 if planar or channels < _FEW_CHANNELS else min(1 << (channels - 1).bit_length(), 32)
    return WarpTuning(lanes, widest, batch=1, channels_each=max(channels, 1), blocks=5 if itemsize <= 4 else 3)


class _Step(NamedTuple):
    """Along one axis: the first of two pixels, the second one's share, and whether that share follows the flow."""

    first: Array
    share: Array
    moves: Array


@dataclass(frozen=True)
class _Warping(Op):
    padding_mode: str
    layout: str

    batch_axis = 0

    def _sizes(self, images: ArraySpec | Array) -> tuple[int, ...]:
        return tuple(images.shape[self.layout.index(axis)] for axis in "NCHW")

    def _check(self, x: ArraySpec, flow: ArraySpec) -> None:
        x.require_float()
        x.require_axes(*self.layout)
        flow.require_float()
        flow.require_shape([2 if axis == "C" else size for axis, size in zip(self.layout, x.shape, strict=True)], x)

    def _widened(self, flow: Array, *images: Array) -> list[Array]:
        """Return the arrays as NHWC, in float32 unless the images or the flow are in float64."""
        wide = np.promote_types(accumulator_type(flow.dtype), accumulator_type(images[0].dtype))
        return [
            np.asarray(np.moveaxis(array, self.layout.index("C"), -1), wide, order="C") for array in (flow, *images)
        ]

    def _from_nhwc(self, array: Array) -> Array:
        return np.moveaxis(array, -1, self.layout.index("C"))

    def _step(self, start: Array, flow: Array, count: int) -> _Step:
        kept = np.fmin(np.fmax(flow, -_LARGEST_FLOW), _LARGEST_FLOW)
        first, share = start + np.floor(kept).astype(np.int64), kept - np.floor(kept)
        if self.padding_mode == "zeros":
            return _Step(first, share, np.ones_like(first, bool))
        moves = (first + (share > 0) > 0) & (first < count - 1)
        return _Step(first.clip(0, count - 1), share * moves, moves)

    def _steps(self, flow: Array) -> tuple[_Step, _Step]:
        _, rows, columns, _ = flow.shape
        return self._step(np.arange(rows)[:, None], flow[..., 1], rows), self._step(
            np.arange(columns), flow[..., 0], columns
        )

    def _taps(self, down: _Step, across: _Step) -> Iterator[tuple[Array, Array, Array]]:
        """Give each of the four taps' flat pixel, whether that is inside the image, and its weight."""
        count, rows, columns = down.first.shape
        for r, s in product((0, 1), repeat=2):
            y, x = down.first + r, across.first + s
            inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
            weight = (down.share if r else 1 - down.share) * (across.share if s else 1 - across.share)
            yield (
                ((np.arange(count)[:, None, None] * rows + y) * columns + x) * inside,
                inside[..., None],
                weight[..., None],
            )

    def _source(self, p: Planner, x: Buffer, flow: Buffer, tuning: WarpTuning, **passes: Any) -> Source:
        _, channels, rows, columns = self._sizes(x)
        if max(rows, columns, channels) > _MAX_SIDE:
            raise ValueError(
                f"x has shape {x.shape}, but on a device its rows, columns and channels must be at most 2^29"
            )
        return p.source(
            "warp/warp.cu",
            ELEMENT=x.dtype,
            FLOW_ELEMENT=flow.dtype,
            REPLICATE=self.padding_mode == "replicate",
            PLANAR=self.layout == "NCHW",
            FEW_CHANNELS=channels if self.layout == "NHWC" and tuning.lanes == 1 and channels < _FEW_CHANNELS else 0,
            LARGEST_FLOW=_LARGEST_FLOW,
            WIDTH=tuning.width,
            BATCH=tuning.batch,
            BLOCKS=tuning.blocks,
            BLEND=p.blends,
            WIDE_INDEX=needs_wide_index(2 * x.size, 2 * flow.size),
            **passes,
        )

    def _geometry(self, x: Buffer, tuning: WarpTuning) -> dict[str, Any]:
        count, channels, rows, columns = self._sizes(x)
        across, down = ceil_div(columns * tuning.lanes, _BLOCK[0]), ceil_div(rows, _BLOCK[1])
        parts = max(ceil_div(channels, tuning.channels_each), 1)
        images = {
            "rows": rows,
            "columns": columns,
            "channels": channels,
            "channels_each": tuning.channels_each,
            "lanes": divisor(tuning.lanes),
            "tiles_across": divisor(across),
            "tiles_down": divisor(down),
            "channel_parts": divisor(parts),
        }
        return {"grid": across * down * parts * count, "block": _BLOCK, "images": images}


@dataclass(frozen=True)
class SampleGradient(_Warping):
    results = optional_results = ("dx", "dflow")

    def infer(self, dy: ArraySpec, x: ArraySpec, flow: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        self._check(x, flow)
        dy.require_type(x.dtype)
        dy.require_shape(x.shape, origin=x)
        return x, flow

    def reference(self, dy: Array, x: Array, flow: Array) -> tuple[Array, Array]:
        motion, gradients, images = self._widened(flow, dy, x)
        (down, across), flat = self._steps(motion), (motion.size // 2, images.shape[3])
        dx, values = np.zeros_like(images), []
        for pixels, inside, weight in self._taps(down, across):
            np.add.at(dx.reshape(flat), pixels, np.where(inside, weight * gradients, 0))
            values.append(np.where(inside, images.reshape(flat)[pixels], 0))
        r, s = down.share[..., None], across.share[..., None]
        du = (gradients * ((1 - r) * (values[1] - values[0]) + r * (values[3] - values[2]))).sum(axis=-1)
        dv = (gradients * ((1 - s) * (values[2] - values[0]) + s * (values[3] - values[1]))).sum(axis=-1)
        dflow = np.stack([np.where(across.moves, du, 0), np.where(down.moves, dv, 0)], axis=-1)
        return self._from_nhwc(dx), self._from_nhwc(dflow)

    def plan(self, p: Planner, dy: Buffer, x: Buffer, flow: Buffer, dx: Buffer | None, dflow: Buffer | None) -> None:
        wide = accumulator_type(x.dtype)
        sums = dx if dx is None or wide == x.dtype else p.scratch(x.shape, wide)
        width = vector_width(wide.itemsize, dx.alignment * wide.itemsize // x.itemsize, x.size) if dx else 1
        tuning = backward_tuning(self._sizes(x)[1], self.layout == "NCHW", width, x.itemsize)
        code = self._source(p, x, flow, tuning, BACKWARD=True, WANTS_DX=dx is not None, WANTS_DFLOW=dflow is not None)
        blocks = max(ceil_div(x.size, 256 * width), 1)
        flat: dict[str, Any] = {"grid": blocks, "block": 256, "sums": sums, "count": x.size}
        if dx:
            p.launch(code, "clear_sums", **flat)
        p.launch(code, "warp_backward", dy=dy, x=x, flow=flow, sums=sums, dflow=dflow, **self._geometry(x, tuning))
        if sums is not dx:
            p.launch(code, "round_sums", dx=dx, **flat)


@dataclass(frozen=True)
class Sample(_Warping):
    gradient = SampleGradient

    def infer(self, x: ArraySpec, flow: ArraySpec) -> ArraySpec:
        self._check(x, flow)
        return x

    def reference(self, x: Array, flow: Array) -> Array:
        motion, images = self._widened(flow, x)
        flat, taps = images.reshape(-1, images.shape[3]), self._taps(*self._steps(motion))
        return self._from_nhwc(
            np.asarray(sum(weight * np.where(inside, flat[pixels], 0) for pixels, inside, weight in taps))
        )

    def plan(self, p: Planner, x: Buffer, flow: Buffer, y: Buffer) -> None:
        channels = self._sizes(x)[1]
        widest = vector_width(x.itemsize, min(x.alignment, y.alignment), channels)
        tuning = forward_tuning(channels, self.layout == "NCHW", widest, x.itemsize)
        code = self._source(p, x, flow, tuning, BACKWARD=False)
        p.launch(code, "warp_forward", x=x, flow=flow, y=y, blend=p.blend, **self._geometry(x, tuning))


class Warp(Layer[Sample]):
    """Samples `x` bilinearly at each pixel plus its flow, as PyTorch's `grid_sample` does with `align_corners=True`.

    Outside the image are "zeros", or with "replicate" the nearest pixel. `layout` is "NCHW" or "NHWC".

    `fprop(x, flow)` takes u and v as two channels in the same layout, of any floating type. `bprop(dy)` returns
    `(dx, dflow)`, of which the last bits of `dx` may vary.
    """

    def __init__(self, *, padding_mode: str = "zeros", layout: str = "NCHW") -> None:
        check = Checker(self)
        self.padding_mode = check.choice("padding_mode", padding_mode, ("zeros", "replicate"))
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        super().__init__(Sample(self.padding_mode, self.layout))
