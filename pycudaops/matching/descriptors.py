"""The first stages of the matcher, as layers: pixel descriptors, patches, and a caller's own descriptors."""

import struct
from functools import partial
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, DType
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Arguments, Launch, Plan, Slot, Source, ceil_div, round_up
from pycudaops.layers.base import Layer, Operands, Result, Task
from pycudaops.layers.gaussian_pool import GaussianPool
from pycudaops.matching.images import grey
from pycudaops.runtime.arrays import Form, view

DEPTH = 144
"""The length of a patch's descriptor."""

_CONSTANT = 0.3  # The ninth channel, which keeps flat patches from being scaled up into noise.
_TILE, _HALO = 32, 7
_HALF = np.dtype(np.float16)


def _describe(side: int, image: Array) -> Array:
    blur = partial(GaussianPool(5, 1, 2, padding_mode="replicate").fprop, inference=True)
    padded = np.pad(blur(grey(image)[None, None]), [(0, 0), (0, 0), (1, 1), (1, 1)], mode="edge")
    gx, gy = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2], padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
    rows, columns = image.shape[0] // side, image.shape[1] // side
    means = np.empty((rows, columns, 8), np.float32)
    for k, angle in enumerate(np.arange(8, dtype=np.float32) * np.float32(np.pi / 4)):
        plane = blur(np.tanh(0.1 * blur(np.maximum(gx * np.cos(angle) + gy * np.sin(angle), 0))))
        means[..., k] = plane[0, 0, : rows * side, : columns * side].reshape(rows, side, -1, side).mean(axis=(1, 3))
    return means


def _plan_describe(side: int, operands: Operands) -> Plan:
    (rows, columns, channels), result = operands.shapes
    code = Source.of("describe_pixels.cu", {"PIXEL": "unsigned char" if operands.dtype == np.uint8 else "float"})
    taps = np.exp(-(np.arange(3) ** 2) / 2)
    blur, planes = struct.pack("=3f", *taps / (2 * taps.sum() - 1)), Slot(4)
    tiles, shared = ceil_div(rows, _TILE) * ceil_div(columns, _TILE), 3 * 4 * (_TILE + 2 * _HALO) ** 2
    launches = (
        Launch(code, "describe_pixels", tiles, 256, (Slot(0), planes, rows, columns, channels, blur), shared),
        Launch(code, "average_blocks", ceil_div(prod(result), 256), 256, (planes, Slot(1), rows, columns, side)),
    )
    return Plan(launches, scratch=(8 * 4 * rows * columns,))


class DescribePixels(Layer):
    """Takes what `images.prepare` returns to float32 (H // downscale, W // downscale, 8)."""

    def __init__(self, downscale: int) -> None:
        super().__init__()
        self.downscale = downscale

    def fprop(self, image: Any, *, out: Any = None) -> Any:
        return self._call(DescribePixels._forward, None, (view(image, self._name, "image"),), (out,))[0]

    def _forward(self, _: None, blend: bool, image: Form) -> Task:
        side = self.downscale
        result = Result((image.shape[0] // side, image.shape[1] // side, 8), np.dtype(np.float32))
        return Task({"image": image}, (result,), partial(_describe, side), partial(_plan_describe, side))


def _cut(stride: int, pad: int, pixels: Array) -> Array:
    nine = np.concatenate([pixels, np.full_like(pixels[..., :1], _CONSTANT)], axis=-1)
    padded = np.pad(nine, [(pad, pad), (pad, pad), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4, 9))[::stride, ::stride, 0]
    grid = windows.shape[:2]
    patches = np.concatenate([windows[..., :8].reshape(*grid, -1), windows[..., 8].reshape(*grid, -1)], axis=-1)
    patches /= np.sqrt(np.einsum("ijk,ijk->ij", patches, patches))[..., None]
    return patches


def _code(dtype: DType) -> Source:
    return Source.of("patch_descriptors.cu", {"ELEMENT": FLOAT_TYPES[dtype.name], "WIDE_INDEX": True})


def _plan_cut(stride: int, pad: int, operands: Operands) -> Plan:
    pixels, (down, across, _) = operands.shapes
    arguments: Arguments = (Slot(0), Slot(1), *pixels[:2], stride, pad, _CONSTANT, down * across, divisor(across))
    return Plan((Launch(_code(operands.dtype), "cut_patches", ceil_div(down * across, 16), 256, arguments),))


class CutPatches(Layer):
    """Takes pixel descriptors to unit patches: side by side, or with `dense` centred on every corner of a pixel.

    They are float16 with `half`, which a device needs.
    """

    def __init__(self, dense: bool, half: bool) -> None:
        super().__init__()
        self.dense, self.half = dense, half

    def fprop(self, pixels: Any, *, out: Any = None) -> Any:
        return self._call(CutPatches._forward, None, (view(pixels, self._name, "pixels"),), (out,))[0]

    def _forward(self, _: None, blend: bool, pixels: Form) -> Task:
        stride, pad = (1, 2) if self.dense else (4, 0)
        grid = ((side + 2 * pad - 4) // stride + 1 for side in pixels.shape[:2])
        result = Result((*grid, DEPTH), _HALF if self.half else pixels.dtype)
        return Task({"pixels": pixels}, (result,), partial(_cut, stride, pad), partial(_plan_cut, stride, pad))


def packed_depth(depth: int) -> int:
    """Return the next odd multiple of 16."""
    return round_up(depth + 16, 32) - 16


def _pack(descriptors: Array) -> Array:
    depth = descriptors.shape[2]
    return np.pad(descriptors.astype(np.float32), [(0, 0), (0, 0), (0, packed_depth(depth) - depth)])


def _plan_pack(operands: Operands) -> Plan:
    given, packed = operands.shapes
    arguments = (Slot(0), Slot(1), prod(packed), given[2], divisor(packed[2]))
    return Plan((Launch(_code(operands.dtype), "pack_descriptors", ceil_div(prod(packed), 256), 256, arguments),))


class PackDescriptors(Layer):
    """Takes (H, W, D) descriptors of any floating type to the form that a device correlates."""

    def fprop(self, descriptors: Any, *, out: Any = None) -> Any:
        return self._call(PackDescriptors._forward, None, (view(descriptors, self._name, "descriptors"),), (out,))[0]

    def _forward(self, _: None, blend: bool, descriptors: Form) -> Task:
        result = Result((*descriptors.shape[:2], packed_depth(descriptors.shape[2])), _HALF)
        return Task({"descriptors": descriptors}, (result,), _pack, _plan_pack)
