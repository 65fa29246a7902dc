"""What warping and splatting share: the four pixels around each pixel plus its flow, in NumPy and for the kernels."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.source import Source
from pycudaops.extend import ArraySpec, Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index
from pycudaops.layers.image import ImageOp

_MAX_SIDE = 2**29  # so that a pixel plus the largest flow that is followed fits in 32 bits
_BLOCK = 32, 8
_LARGEST_FLOW = 2.0**30

FEW_CHANNELS = 8
"""Every thread works out its taps, so fewer than this are not worth sharing out."""


class WarpTuning(NamedTuple):
    lanes: int  # threads that share a pixel's channels
    width: int  # elements in one access
    batch: int  # accesses to each tap that are in flight at once
    channels_each: int  # for a block
    blocks: int  # for each multiprocessor, which sets how many registers the compiler takes


def whole_pixel_tuning(channels: int, planar: bool, batch: int, blocks: int, most_lanes: int = 32) -> WarpTuning:
    """For a kernel in which all of a pixel's channels are in one warp, so that it can add them up."""
    lanes = 1 if planar or channels < FEW_CHANNELS else min(1 << (channels - 1).bit_length(), most_lanes)
    return WarpTuning(lanes, width=1, batch=batch, channels_each=max(channels, 1), blocks=blocks)


class _Step(NamedTuple):
    """Along one axis: the first of two pixels, the second one's share, and whether that share follows the flow."""

    first: Array
    share: Array
    moves: Array

    @classmethod
    def of(cls, start: Array, flow: Array, count: int, padding_mode: str, nearest: bool) -> "_Step":
        kept = np.fmin(np.fmax(flow, -_LARGEST_FLOW), _LARGEST_FLOW)
        first, share = start + np.floor(kept).astype(np.int64), kept - np.floor(kept)
        if nearest:
            first, share = first + ((share > 0.5) | ((share == 0.5) & (first % 2 == 1))), 0 * share
        moves = np.full(first.shape, not nearest)
        if padding_mode == "zeros":
            return cls(first, share, moves)
        moves &= (first + (share > 0) > 0) & (first < count - 1)
        return cls(first.clip(0, count - 1), share * moves, moves)


class Taps:
    """Those of a flow. All arrays here are NHWC, and lists have an item for each tap, row by row.

    With `nearest`, the first tap is the nearest pixel, and has the whole share.
    """

    def __init__(self, flow: Array, padding_mode: str, nearest: bool = False) -> None:
        count, rows, columns, _ = flow.shape
        self._down = down = _Step.of(np.arange(rows)[:, None], flow[..., 1], rows, padding_mode, nearest)
        self._across = across = _Step.of(np.arange(columns), flow[..., 0], columns, padding_mode, nearest)
        self._pixels, self.inside, self.shares = list[Array](), list[Array](), list[Array]()
        for r, s in product((0, 1), repeat=2):
            y, x = down.first + r, across.first + s
            inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
            share = (down.share if r else 1 - down.share) * (across.share if s else 1 - across.share)
            self._pixels.append(((np.arange(count)[:, None, None] * rows + y) * columns + x) * inside)
            self.inside.append(inside[..., None])
            self.shares.append(share[..., None])

    def read(self, images: Array) -> list[Array]:
        flat = images.reshape(self._pixels[0].size, images.shape[3])
        zero = images.dtype.type(0)
        return [np.where(inside, flat[at], zero) for at, inside in zip(self._pixels, self.inside, strict=True)]

    def blend(self, values: list[Array]) -> Array:
        return np.asarray(sum(share * value for share, value in zip(self.shares, values, strict=True)))

    def scatter(self, images: Array) -> Array:
        """The transpose of reading and blending."""
        sums = np.zeros((self._pixels[0].size, images.shape[3]), images.dtype)
        for pixels, inside, share in zip(self._pixels, self.inside, self.shares, strict=True):
            np.add.at(sums, pixels, np.where(inside, share * images, 0))
        return sums.reshape(images.shape)

    def slopes(self, values: list[Array], gradients: Array | float = 1) -> Array:
        """Return the flow's gradient, given the `gradients` of `blend(values)`."""
        r, s = self._down.share[..., None], self._across.share[..., None]
        du = (gradients * ((1 - r) * (values[1] - values[0]) + r * (values[3] - values[2]))).sum(axis=-1)
        dv = (gradients * ((1 - s) * (values[2] - values[0]) + s * (values[3] - values[1]))).sum(axis=-1)
        return np.stack([np.where(self._across.moves, du, 0), np.where(self._down.moves, dv, 0)], axis=-1)


@dataclass(frozen=True)
class FlowOp(ImageOp):
    padding_mode: str
    deterministic: bool

    @property
    def is_nearest(self) -> bool:
        return False

    def check(self, x: ArraySpec, flow: ArraySpec) -> None:
        self.require_images(x)
        flow.require_float()
        flow.require_shape(self.with_channels(x.shape, 2), origin=x)

    def widened(self, flow: Array, *images: Array) -> tuple[Taps, list[Array]]:
        """Return the taps, and the images as NHWC. They are in float32 unless the images or the flow are in float64."""
        wide = np.promote_types(accumulator_type(flow.dtype), accumulator_type(images[0].dtype))
        taps = Taps(self.to_nhwc(flow, wide), self.padding_mode, self.is_nearest)
        return taps, [self.to_nhwc(array, wide) for array in images]

    def source(
        self,
        p: Planner,
        name: str,
        x: Buffer,
        flow: Buffer,
        tuning: WarpTuning,
        *,
        widest_shares: bool = True,
        **macros: Any,
    ) -> Source:
        """Return one of the files that include cuda/warp/taps.cuh.

        With `widest_shares`, a float64 flow keeps its precision in the taps' shares, even beside narrower images.
        """
        _, channels, rows, columns = self.sizes(x)
        if max(rows, columns, channels) > _MAX_SIDE:
            raise ValueError(
                f"x has shape {x.shape}, but on a device its rows, columns and channels must be at most 2^29"
            )
        return p.source(
            f"warp/{name}.cu",
            ELEMENT=x.dtype,
            FLOW_ELEMENT=flow.dtype,
            REPLICATE=self.padding_mode == "replicate",
            NEAREST=self.is_nearest,
            PLANAR=self.is_planar,
            FEW_CHANNELS=channels if not self.is_planar and tuning.lanes == 1 and channels < FEW_CHANNELS else 0,
            LARGEST_FLOW=_LARGEST_FLOW,
            WIDEST_SHARES=widest_shares,
            WIDTH=tuning.width,
            BATCH=tuning.batch,
            BLOCKS=tuning.blocks,
            WIDE_INDEX=needs_wide_index(2 * x.size, 2 * flow.size),
            **macros,
        )

    def geometry(self, x: Buffer, tuning: WarpTuning) -> dict[str, Any]:
        count, channels, rows, columns = self.sizes(x)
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
