"""Folds padding into the weights of the windows at each end of an axis, for cuda/include/filter.cuh."""

import struct

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.core.plan import ceil_div
from pycudaops.layers.pooling.definition import AxisFilter


def edge(axis: AxisFilter) -> int:
    """Return how many windows at each end can have weights of their own."""
    return 0 if axis.mode == "zeros" else ceil_div(max(axis.before, axis.after), axis.stride)


def reach(axis: AxisFilter) -> int:
    """Return how far outside its window reflection can move a weight."""
    return max(2 * max(axis.before, axis.after) - len(axis.taps) + 1, 0) if axis.mode == "reflect" else 0


def tap_count(axis: AxisFilter) -> int:
    return len(axis.taps) + 2 * reach(axis)


def _pixel_at(position: int, pixels: int, mode: str) -> int:
    """Return the pixel that a position repeats. Zero padding stays outside, where kernels read zeros."""
    if mode == "zeros":
        return position
    if mode == "replicate" or pixels == 1:
        return min(max(position, 0), pixels - 1)
    period = 2 * (pixels - 1)
    return min(position % period, -position % period)


def pack(axis: AxisFilter, pixels: int, sums: DType) -> bytes:
    """Return the kernels' `Weights` struct for an axis of `pixels`."""
    ends, windows = edge(axis), axis.windows(pixels)
    last_plain = max((pixels + axis.before - len(axis.taps)) // axis.stride, ends)
    table = np.zeros((2 * ends + 1, tap_count(axis)))
    for row, window in zip(table, (*range(ends + 1), *range(last_plain + 1, windows)), strict=False):
        start = window * axis.stride - axis.before
        for tap, weight in enumerate(axis.taps if window < windows else ()):
            row[_pixel_at(start + tap, pixels, axis.mode) - start + reach(axis)] += weight
    return table.astype(sums).tobytes() + struct.pack("=i", last_plain).ljust(sums.itemsize, b"\0")
