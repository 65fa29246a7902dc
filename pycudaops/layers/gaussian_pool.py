"""Pooling with Gaussian weights."""

import math

import numpy as np

from pycudaops.extend import Checker, Layer
from pycudaops.layers.image import SIDE_AXES, per_side
from pycudaops.layers.pooling import Pool, check_padding
from pycudaops.layers.pooling.reference import PADDING_MODES, AxisFilter

MAX_WINDOW = 2**20


def gaussian_taps(window: int, sigma: float, mean: float, normalize: str | None) -> tuple[float, ...]:
    """Return one axis of the separable weights."""
    positions, centre = np.arange(window), (window - 1) / 2 + mean
    with np.errstate(all="ignore"):
        if normalize is None:
            return tuple(np.exp(-(((positions - centre) / sigma) ** 2) / 2).tolist())
        # Exponents are taken relative to the largest weight's, as a product, so the sum is never 0 or infinite.
        nearest = min(max(round(centre), 0), window - 1)
        step, distance = (positions - nearest) / sigma, ((positions + nearest) / 2 - centre) / sigma
        weights = np.exp(-np.where((step == 0) | (distance == 0), 0, step * distance))
        weights /= weights.sum()
    return tuple((np.sqrt(weights) if normalize == "l2" else weights).tolist())


class GaussianPool(Layer[Pool]):
    """A strided, Gaussian-weighted sum over each window of each channel.

    `window`, `stride` (by default the window), `padding`, `sigma` and `mean` are each one number, or one for each side,
    as in `(y, x)`. A side's `padding` may also be `(before, after)`, each less than the window. `mean` moves the peak
    from the window's centre, and `sigma=inf` is a box filter. The weights sum to 1 with `normalize="l1"`, their squares
    do with `"l2"`, and the peak is 1 with None. `padding_mode` is `"zeros"`, `"reflect"` or `"replicate"`.
    """

    def __init__(
        self,
        window: int | tuple[int, ...],
        stride: int | tuple[int, ...] | None = None,
        padding: int | tuple[int | tuple[int, int], ...] = 0,
        *,
        sigma: float | tuple[float, ...] = 1.0,
        mean: float | tuple[float, ...] = 0.0,
        normalize: str | None = "l1",
        padding_mode: str = "zeros",
        layout: str = "NCHW",
    ) -> None:
        check = Checker(self)
        self.layout = check.choice("layout", layout, SIDE_AXES)
        self.window = per_side(check, layout, "window", window, check.integer)
        self.stride = self.window if stride is None else per_side(check, layout, "stride", stride, check.integer)
        self.padding = check_padding(check, layout, padding)
        self.sigma = per_side(check, layout, "sigma", sigma, check.real)
        self.mean = per_side(check, layout, "mean", mean, check.real)
        self.normalize = check.choice("normalize", normalize, ("l1", "l2", None))
        self.padding_mode = check.choice("padding_mode", padding_mode, PADDING_MODES)
        if max(self.window) > MAX_WINDOW:
            raise ValueError(check.complaint("window", window, f"at most {MAX_WINDOW}"))
        if any(max(ends) >= size for ends, size in zip(self.padding, self.window, strict=True)):
            raise ValueError(check.complaint("padding", padding, f"less than the window, {self.window}"))
        if not all(value > 0 for value in self.sigma):
            raise ValueError(check.complaint("sigma", sigma, "positive"))
        if not all(map(math.isfinite, self.mean)):
            raise ValueError(check.complaint("mean", mean, "finite"))

        filters = tuple(
            AxisFilter(
                gaussian_taps(self.window[i], self.sigma[i], self.mean[i], normalize),
                self.stride[i],
                *self.padding[i],
                padding_mode,
            )
            for i in range(len(self.window))
        )
        super().__init__(Pool(filters, layout))
