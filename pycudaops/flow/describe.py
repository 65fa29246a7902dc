"""A frame's pyramid, and the 16 bytes that describe each of its pixels."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid

BORDER = 8
"""Descriptors are repeated this far outside the image, which is as far as a sheared patch reaches."""

_CENTRE_TAP = 6  # of the blur of the orientations, between two taps of 1
_FLAT = 3.1  # the gradient, in levels across two pixels, below which orientations fade
_FLAT_SQUARED = float(np.float32((_FLAT * grid.STEPS * (_CENTRE_TAP + 2) ** 2) ** 2))
_DIAGONAL = float(np.float32(0.5**0.5))
_MACROS = {"BORDER": BORDER, "CENTRE_TAP": _CENTRE_TAP, "FLAT_SQUARED": _FLAT_SQUARED, "DIAGONAL": _DIAGONAL}


def _filtered(images: Array, taps: tuple[int, ...], stride: int, rows: int, columns: int) -> Array:
    """`images` already have their border."""
    down = sum(tap * images[:, n::stride][:, :rows] for n, tap in enumerate(taps))
    return np.asarray(sum(tap * np.asarray(down)[:, :, n::stride][:, :, :columns] for n, tap in enumerate(taps)))


@dataclass(frozen=True)
class Filter(Op):
    """Blurs with up to five whole `taps`, whose sum is a power of two, and keeps one pixel in `stride`."""

    taps: tuple[int, ...]
    stride: int

    @property
    def _shift(self) -> int:
        return 2 * (sum(self.taps).bit_length() - 1)

    def infer(self, pixels: ArraySpec) -> ArraySpec:
        count, rows, columns, channels = pixels.shape
        return ArraySpec((count, ceil_div(rows, self.stride), ceil_div(columns, self.stride), channels), np.uint16)

    def reference(self, pixels: Array) -> Array:
        skipped = 2 - (len(self.taps) - 1) // 2
        bordered = grid.with_border(pixels, 2)[:, skipped:, skipped:].astype(np.int32)
        sums = _filtered(bordered, self.taps, self.stride, *(ceil_div(n, self.stride) for n in pixels.shape[1:3]))
        return np.asarray((sums + (1 << self._shift - 1)) >> self._shift)

    def plan(self, p: Planner, pixels: Buffer, out: Buffer) -> None:
        taps = {"taps": (*self.taps, 0, 0)[:5], "count": len(self.taps), "stride": self.stride, "shift": self._shift}
        code = grid.source(p, "describe", _MACROS)
        grid.launch(p, code, "filter_pixels", out.shape, in_=pixels, out=out, size=grid.size(pixels.shape), filter=taps)


@dataclass(frozen=True)
class DescribeForSearch(Op):
    """Gives four words for each pixel: a census of its 5 x 5 window, eight orientations in two, and its colour."""

    def infer(self, pixels: ArraySpec) -> ArraySpec:
        count, rows, columns, _ = pixels.shape
        return ArraySpec((count, rows + 2 * BORDER, columns + 2 * BORDER, 4), np.uint32)

    def reference(self, pixels: Array) -> Array:
        (rows, columns), grey = pixels.shape[1:3], grid.with_border(pixels[..., 3], 2).astype(np.int32)
        census: Array = np.zeros(pixels.shape[:3], np.uint32)
        for r, s in product(range(5), repeat=2):
            if (r, s) != (2, 2):
                census = census << 1 | (grey[:, r : r + rows, s : s + columns] > grey[:, 2:-2, 2:-2])

        gx, gy = grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
        oriented = []
        for sign, (n, along) in product((1, -1), enumerate((gx, gx + gy, gy, gy - gx))):
            rising = _filtered(np.maximum(sign * along, 0), (1, _CENTRE_TAP, 1), 1, rows, columns)
            oriented.append(rising.astype(np.float32) * (_DIAGONAL if n % 2 else 1))
        scale = 255 / np.sqrt(sum((channel**2 for channel in oriented), np.float32(_FLAT_SQUARED)))

        described = np.zeros((*census.shape, 16), np.uint8)
        described.view(np.uint32)[..., 0] = census
        for n, channel in enumerate(oriented):
            described[..., 4 + n] = np.rint(channel * scale)
        described[..., 12:15] = (np.minimum(pixels[..., :3], 255 * grid.STEPS) + grid.STEPS // 2) // grid.STEPS
        return grid.with_border(described.view(np.uint32), BORDER)

    def plan(self, p: Planner, pixels: Buffer, out: Buffer) -> None:
        code = grid.source(p, "describe", _MACROS)
        grid.launch(p, code, "describe_for_search", out.shape, in_=pixels, out=out, size=grid.size(pixels.shape))
