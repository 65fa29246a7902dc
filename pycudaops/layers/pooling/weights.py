"""Folds padding into the weights of the windows at each end of an axis, for cuda/pooling/filter.cuh."""

from functools import lru_cache
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ceil_div
from pycudaops.layers.pooling.reference import AxisFilter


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


@lru_cache(maxsize=1024)
def _places(axis: AxisFilter, pixels: int) -> tuple[Array, int]:
    """Return where each window's taps go in the flat table of weights, and the last window that has the plain ones."""
    ends, windows, width = edge(axis), axis.windows(pixels), tap_count(axis)
    last_plain = max((pixels + axis.before - len(axis.taps)) // axis.stride, ends)
    unused = (2 * ends + 1) * width  # the place after the table, for the taps of a window that does not exist
    places = np.full((2 * ends + 1, len(axis.taps)), unused)
    for row, window in zip(range(len(places)), (*range(ends + 1), *range(last_plain + 1, windows)), strict=False):
        start = window * axis.stride - axis.before
        for tap in range(len(axis.taps) if window < windows else 0):
            places[row, tap] = row * width + _pixel_at(start + tap, pixels, axis.mode) - start + reach(axis)
    return places, last_plain


def struct(axis: AxisFilter, pixels: int) -> Any:
    """Return the kernels' `Weights` struct for an axis of `pixels`."""
    places, last_plain = _places(axis.unweighted(), pixels)
    rows, width = len(places), tap_count(axis)

    def folded(taps: tuple[float, ...]) -> dict[str, Any]:
        table = np.bincount(places.ravel(), weights=taps * rows, minlength=rows * width)[: rows * width]
        return {"at": table.reshape(rows, width), "last_plain": last_plain}

    return axis.argument(folded)
