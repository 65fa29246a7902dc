"""One axis of separable pooling, and its adjoint, in NumPy. This is what the kernels are tested against."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.plan import Computed

PADDING_MODES: dict[str, Any] = {"zeros": "constant", "reflect": "reflect", "replicate": "edge"}
"""Our name for each mode, and `numpy.pad`'s."""


class AxisFilter(NamedTuple):
    taps: tuple[float, ...]
    stride: int
    before: int
    after: int
    mode: str
    changing_taps: Computed | None = None  # In a plan, those of each call, for which `taps` then only keeps the place.

    def argument(self, make: Callable[[tuple[float, ...]], Any]) -> Any:
        """Return the kernel's argument that `make` gives for the taps."""
        return self.changing_taps.then(make) if self.changing_taps else make(self.taps)

    def windows(self, pixels: int) -> int:
        """Return how many windows fit along `pixels`; less than 1 if none does."""
        return (pixels + self.before + self.after - len(self.taps)) // self.stride + 1

    def unweighted(self) -> "AxisFilter":
        """Return the same filter with taps of 1, which is the key for all that does not depend on their values."""
        return AxisFilter((1,) * len(self.taps), self.stride, self.before, self.after, self.mode)

    def pool(self, x: Array, axis: int) -> Array:
        windows, padded = self.windows(x.shape[axis]), self._pad(x, axis)
        total = self.taps[0] * self._under_tap(padded, axis, 0, windows)
        for tap, weight in enumerate(self.taps[1:], 1):
            total += weight * self._under_tap(padded, axis, tap, windows)
        return total

    def spread(self, dy: Array, axis: int, pixels: int) -> Array:
        padded = np.zeros((*dy.shape[:axis], self.before + pixels + self.after, *dy.shape[axis + 1 :]), dy.dtype)
        for tap, weight in enumerate(self.taps):
            self._under_tap(padded, axis, tap, dy.shape[axis])[...] += weight * dy
        lines = np.moveaxis(padded, axis, 0)
        if self.mode != "zeros":
            origins = self._pad(np.arange(pixels), axis=0)
            for position in (*range(self.before), *range(self.before + pixels, len(lines))):
                lines[self.before + origins[position]] += lines[position]
        return np.moveaxis(lines[self.before : self.before + pixels], 0, axis)

    def _pad(self, x: Array, axis: int) -> Array:
        widths = [(self.before, self.after) if i == axis else (0, 0) for i in range(x.ndim)]
        return np.pad(x, widths, PADDING_MODES[self.mode]) if self.before or self.after else x

    def _under_tap(self, padded: Array, axis: int, tap: int, windows: int) -> Array:
        """Return the view of `padded` that lies under one tap of every window."""
        positions = slice(tap, tap + (windows - 1) * self.stride + 1, self.stride)
        return padded[(*[slice(None)] * axis, positions)]


UNFILTERED = AxisFilter(taps=(1.0,), stride=1, before=0, after=0, mode="zeros")
