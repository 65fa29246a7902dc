"""Adds each pixel at its place plus its flow, which is the transpose of warping."""

from dataclasses import dataclass

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Planner, accumulator_type
from pycudaops.layers.warp.scatter import Scatter, Weighting
from pycudaops.layers.warp.taps import FlowOp, Taps, whole_pixel_tuning

_CHANNELS_IN_FLIGHT = 2
_SECTOR_BYTES = 32  # A pixel's lanes need read no more at once, and each of them repeats the work on its taps.


@dataclass(frozen=True)
class _Splatting(FlowOp):
    eps: float

    def check_all(self, x: ArraySpec, flow: ArraySpec, weights: ArraySpec | None) -> None:
        self.check(x, flow)
        if weights:
            weights.require_float()
            weights.require_shape(self.with_channels(x.shape, 1), origin=x)

    def denominators(self, taps: Taps, weights: Array) -> Array:
        totals = taps.scatter(weights) + self.eps
        return np.where(totals == 0, 1, totals)

    def weighting(self, p: Planner, scatter: Scatter, x: Buffer, weights: Buffer | None) -> Weighting:
        """Splat the weights by themselves first. The images then need no further pass to divide them."""
        if weights is None:
            return Weighting()
        weights = p.as_type(weights, accumulator_type(x.dtype))
        scatter.splat(weights, totals := p.scratch(weights.shape, weights.dtype))
        return Weighting(weights, totals, self.eps)


@dataclass(frozen=True)
class SplatGradient(_Splatting):
    results = optional_results = ("dx", "dflow", "dweights")

    def infer(
        self, dy: ArraySpec, x: ArraySpec, flow: ArraySpec, weights: ArraySpec | None = None, y: ArraySpec | None = None
    ) -> tuple[ArraySpec, ArraySpec, ArraySpec | None]:
        self.check_all(x, flow, weights)
        for array in filter(None, (dy, y)):
            array.require_type(x.dtype)
            array.require_shape(x.shape, origin=x)
        return x, flow, weights

    def _forward(self) -> "AddAlongFlow":
        return AddAlongFlow(self.layout, self.padding_mode, self.deterministic, self.eps)

    def reference(
        self, dy: Array, x: Array, flow: Array, weights: Array | None = None, y: Array | None = None
    ) -> tuple[Array, Array, Array | None]:
        taps, (gradients, images) = self.widened(flow, dy, x)
        factors, results = np.ones((), images.dtype), [np.zeros((), images.dtype)] * 4
        if weights is not None:
            y = self._forward().reference(x, flow, weights).astype(x.dtype) if y is None else y
            factors, results = self.to_nhwc(weights, images.dtype), taps.read(self.to_nhwc(y, images.dtype))
            gradients = gradients / self.denominators(taps, factors)
        at_taps = taps.read(gradients)
        # How the loss follows a pixel's share of each tap, for each unit of its weight.
        pulls = [
            np.where(inside, (gradient * (images - result)).sum(axis=-1, keepdims=True), 0)
            for inside, gradient, result in zip(taps.inside, at_taps, results, strict=True)
        ]
        lands = np.any(taps.inside, axis=0)
        dx, dflow = (np.where(lands, factors * each, 0) for each in (taps.blend(at_taps), taps.slopes(pulls)))
        return self.from_nhwc(dx), self.from_nhwc(dflow), None if weights is None else self.from_nhwc(taps.blend(pulls))

    def plan(
        self,
        p: Planner,
        dy: Buffer,
        x: Buffer,
        flow: Buffer,
        weights: Buffer | None,
        y: Buffer | None,
        dx: Buffer | None,
        dflow: Buffer | None,
        dweights: Buffer | None,
    ) -> None:
        scatter, wide = Scatter(p, self, flow), accumulator_type(x.dtype)
        weighting, wants_pulls = self.weighting(p, scatter, x, weights), bool(dflow or dweights)
        if weights and wants_pulls and y is None:
            scatter.splat(x, y := p.scratch(x.shape, x.dtype), weighting)
        wide_dweights = p.scratch(dweights.shape, wide) if dweights and dweights.dtype != wide else dweights
        blocks, most_lanes = 5 if x.itemsize <= 4 else 2, _SECTOR_BYTES // x.itemsize
        tuning = whole_pixel_tuning(self.sizes(x)[1], self.is_planar, _CHANNELS_IN_FLIGHT, blocks, most_lanes)
        wants = {"WANTS_DX": dx is not None, "WANTS_PULLS": wants_pulls}
        code = self.source(p, "splat_backward", x, flow, tuning, WEIGHTED=weights is not None, **wants)
        common = weighting._asdict() | self.geometry(x, tuning)
        p.launch(
            code, "splat_backward", dy=dy, x=x, y=y, flow=flow, dx=dx, dflow=dflow, dweights=wide_dweights, **common
        )
        if dweights and wide_dweights and wide_dweights is not dweights:
            p.copy(wide_dweights, dweights)


@dataclass(frozen=True)
class AddAlongFlow(_Splatting):
    results = ("y",)
    gradient = SplatGradient
    adapts_layout = True

    def infer(self, x: ArraySpec, flow: ArraySpec, weights: ArraySpec | None = None) -> ArraySpec:
        self.check_all(x, flow, weights)
        return x

    def reference(self, x: Array, flow: Array, weights: Array | None = None) -> Array:
        taps, (images,) = self.widened(flow, x)
        if weights is None:
            return self.from_nhwc(taps.scatter(images))
        factors = self.to_nhwc(weights, images.dtype)
        return self.from_nhwc(taps.scatter(images * factors) / self.denominators(taps, factors))

    def plan(self, p: Planner, x: Buffer, flow: Buffer, weights: Buffer | None, y: Buffer) -> None:
        scatter = Scatter(p, self, flow)
        scatter.splat(x, y, self.weighting(p, scatter, x, weights))


class Splat(Layer[AddAlongFlow]):
    """Adds each pixel of `x` bilinearly at its place plus its flow. It is the transpose of `Warp`.

    `fprop(x, flow, weights=None)` takes u and v as two channels, in `layout`, which is "NCHW" or "NHWC". With `weights`
    of one channel it gives `splat(x * weights) / (splat(weights) + eps)`. `bprop(dy)` returns `(dx, dflow, dweights)`.
    The last bits may vary from run to run, unless it is `deterministic`.
    """

    def __init__(self, eps: float = 1e-7, *, layout: str = "NCHW", deterministic: bool = False) -> None:
        check = Checker(self)
        self.eps = check.magnitude("eps", eps)
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        self.deterministic = check.flag("deterministic", deterministic)
        super().__init__(AddAlongFlow(self.layout, "zeros", self.deterministic, self.eps))
