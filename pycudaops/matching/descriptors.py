"""The first stages of the matcher: pixel descriptors, patches, and a caller's own descriptors."""

from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np

from pycudaops.core.elements import Array, DType
from pycudaops.core.source import Source
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, accumulator_type, ceil_div, divisor, round_up
from pycudaops.images.pictures import grey
from pycudaops.layers.gaussian_pool import GaussianPool

DEPTH = 144
"""The length of a patch's descriptor."""

_DIRECTIONS = 8
_CONSTANT = 0.3  # The ninth channel, which keeps flat patches from being scaled up into noise.
_TILE, _HALO = 32, 7


@dataclass(frozen=True)
class DescribePixels(Op):
    """Takes the pixels and gain of an `Picture` to float32 (H // downscale, W // downscale, 8).

    A batch of them has one more axis in front.
    """

    downscale: int

    def infer(self, image: ArraySpec) -> ArraySpec:
        image.require_axes(*("NHWC" if len(image.shape) > 3 else "HWC"))
        image.require_type(np.uint8, np.float32)
        return ArraySpec(
            (*image.shape[:-3], *(side // self.downscale for side in image.shape[-3:-1]), _DIRECTIONS), np.float32
        )

    def reference(self, image: Array, *, gain: float = 1) -> Array:
        if image.ndim > 3:
            return np.stack([self.reference(each, gain=gain) for each in image])
        side, blur = self.downscale, partial(GaussianPool(5, 1, 2, padding_mode="replicate").fprop, inference=True)
        padded = np.pad(blur(np.float32(gain) * grey(image)[None, None]), [(0, 0), (0, 0), (1, 1), (1, 1)], mode="edge")
        gx, gy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        rows, columns = image.shape[0] // side, image.shape[1] // side
        means = np.empty((rows, columns, _DIRECTIONS), np.float32)
        for k, angle in enumerate(np.arange(_DIRECTIONS, dtype=np.float32) * np.float32(np.pi / 4)):
            plane = blur(np.tanh(0.1 * blur(np.maximum(gx * np.cos(angle) + gy * np.sin(angle), 0))))
            blocks = plane[0, 0, : rows * side, : columns * side].reshape(rows, side, -1, side)
            means[..., k] = blocks.mean(axis=(1, 3))
        return means

    def plan(self, p: Planner, image: Buffer, means: Buffer) -> None:
        count, (rows, columns, channels) = prod(image.shape[:-3]), image.shape[-3:]
        code = p.source("matching/describe_pixels.cu", PIXEL=image.dtype, TILE=_TILE, HALO=_HALO)
        planes, taps = p.scratch((count, _DIRECTIONS, rows, columns), np.float32), np.exp(-(np.arange(3) ** 2) / 2)
        p.launch(
            code,
            "describe_pixels",
            grid=(ceil_div(rows, _TILE) * ceil_div(columns, _TILE), count),
            block=256,
            image=image,
            planes=planes,
            rows=rows,
            columns=columns,
            channels=channels,
            gain=p.scalar("gain"),
            blur={"taps": taps / (2 * taps.sum() - 1)},
        )
        p.launch(
            code,
            "average_blocks",
            grid=(ceil_div(means.size // count, 256), count),
            block=256,
            planes=planes,
            means=means,
            rows=rows,
            columns=columns,
            side=self.downscale,
        )


def _patch_kernels(p: Planner, dtype: DType) -> Source:
    return p.source("matching/patch_descriptors.cu", ELEMENT=dtype, DEPTH=DEPTH, WIDE_INDEX=True)


@dataclass(frozen=True)
class CutPatches(Op):
    """Takes pixel descriptors to unit patches: side by side, or with `dense` centred on every corner of a pixel.

    They are float16 with `half`, which a device needs.
    """

    dense: bool
    half: bool

    @property
    def _stride_and_pad(self) -> tuple[int, int]:
        return (1, 2) if self.dense else (4, 0)

    def infer(self, pixels: ArraySpec) -> ArraySpec:
        stride, pad = self._stride_and_pad
        grid = ((side + 2 * pad - 4) // stride + 1 for side in pixels.shape[:2])
        return ArraySpec((*grid, DEPTH), np.float16 if self.half else pixels.dtype)

    def reference(self, pixels: Array) -> Array:
        stride, pad = self._stride_and_pad
        nine = np.concatenate([pixels, np.full_like(pixels[..., :1], _CONSTANT)], axis=-1)
        padded = np.pad(nine, [(pad, pad), (pad, pad), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4, 9))[::stride, ::stride, 0]
        grid = windows.shape[:2]
        patches = np.concatenate([windows[..., :8].reshape(*grid, -1), windows[..., 8].reshape(*grid, -1)], axis=-1)
        patches /= np.sqrt(np.einsum("ijk,ijk->ij", patches, patches))[..., None]
        return patches

    def plan(self, p: Planner, pixels: Buffer, patches: Buffer) -> None:
        (down, across, _), (stride, pad) = patches.shape, self._stride_and_pad
        p.launch(
            _patch_kernels(p, pixels.dtype),
            "cut_patches",
            grid=ceil_div(down * across, 16),
            block=256,
            pixels=pixels,
            patches=patches,
            rows=pixels.shape[0],
            columns=pixels.shape[1],
            stride=stride,
            pad=pad,
            constant=_CONSTANT,
            count=down * across,
            across=divisor(across),
        )


def packed_depth(depth: int) -> int:
    """Return the next odd multiple of 16."""
    return round_up(depth + 16, 32) - 16


def unit_length(descriptors: Array) -> Array:
    """Return float32 descriptors of length 1. One that is zero or not finite becomes zero, and so matches nothing."""
    wide = descriptors.astype(accumulator_type(descriptors.dtype), copy=False)
    lengths = np.sqrt(np.einsum("ijk,ijk->ij", wide, wide, dtype=np.float64))[..., None]
    unit = np.zeros(wide.shape, np.float32)
    np.divide(wide, lengths, out=unit, where=np.isfinite(lengths) & (lengths > 0))
    return unit


@dataclass(frozen=True)
class PackDescriptors(Op):
    """Takes (H, W, D) descriptors of any floating type and length to the form that a device correlates."""

    def infer(self, descriptors: ArraySpec) -> ArraySpec:
        return ArraySpec((*descriptors.shape[:2], packed_depth(descriptors.shape[2])), np.float16)

    def reference(self, descriptors: Array) -> Array:
        depth = descriptors.shape[2]
        return np.pad(unit_length(descriptors), [(0, 0), (0, 0), (0, packed_depth(depth) - depth)])

    def plan(self, p: Planner, descriptors: Buffer, packed: Buffer) -> None:
        count = prod(packed.shape[:2])
        p.launch(
            _patch_kernels(p, descriptors.dtype),
            "pack_descriptors",
            grid=ceil_div(count, 256 // 32),
            block=256,
            given=descriptors,
            packed=packed,
            count=count,
            given_depth=descriptors.shape[2],
            depth=packed.shape[2],
        )
