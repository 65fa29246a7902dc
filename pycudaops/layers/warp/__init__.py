"""Samples images at each pixel plus its flow."""

from dataclasses import dataclass

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Planner, vector_width
from pycudaops.layers.warp.scatter import Scatter
from pycudaops.layers.warp.taps import FEW_CHANNELS, FlowOp, WarpTuning


def forward_tuning(channels: int, planar: bool, widest: int, itemsize: int) -> WarpTuning:
    """`widest` is the most channels that one access can move in NHWC."""
    width = 1 if planar else widest
    lanes = 1 if planar or channels < FEW_CHANNELS else channels // width
    batch = 1 if lanes > 1 else min(channels // width, 8)
    blocks = 8 if batch * max(width * itemsize, 4) <= 16 else 4
    return WarpTuning(lanes, width, batch, channels_each=min(channels, 16) if planar else channels, blocks=blocks)


@dataclass(frozen=True)
class SampleGradient(FlowOp):
    results = optional_results = ("dx", "dflow")

    def infer(self, dy: ArraySpec, x: ArraySpec, flow: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        self.check(x, flow)
        dy.require_type(x.dtype)
        dy.require_shape(x.shape, origin=x)
        return x, flow

    def reference(self, dy: Array, x: Array, flow: Array) -> tuple[Array, Array]:
        taps, (gradients, images) = self.widened(flow, dy, x)
        return self.from_nhwc(taps.scatter(gradients)), self.from_nhwc(taps.slopes(taps.read(images), gradients))

    def plan(self, p: Planner, dy: Buffer, x: Buffer, flow: Buffer, dx: Buffer | None, dflow: Buffer | None) -> None:
        Scatter(p, self, flow).warp_gradient(dy, x, dx, dflow)


@dataclass(frozen=True)
class Sample(FlowOp):
    gradient = SampleGradient

    def infer(self, x: ArraySpec, flow: ArraySpec) -> ArraySpec:
        self.check(x, flow)
        return x

    def reference(self, x: Array, flow: Array) -> Array:
        taps, (images,) = self.widened(flow, x)
        return self.from_nhwc(taps.blend(taps.read(images)))

    def plan(self, p: Planner, x: Buffer, flow: Buffer, y: Buffer) -> None:
        channels = self.sizes(x)[1]
        widest = vector_width(x.itemsize, min(x.alignment, y.alignment), channels)
        tuning = forward_tuning(channels, self.is_planar, widest, x.itemsize)
        code = self.source(p, "sample", x, flow, tuning, widest_shares=False, BLEND=p.blends)
        p.launch(code, "warp_forward", x=x, flow=flow, y=y, blend=p.blend, **self.geometry(x, tuning))


class Warp(Layer[Sample]):
    """Samples `x` bilinearly at each pixel plus its flow, as PyTorch's `grid_sample` does with `align_corners=True`.

    Outside the image are "zeros", or with "replicate" the nearest pixel. `layout` is "NCHW" or "NHWC".

    `fprop(x, flow)` takes u and v as two channels in the same layout, of any floating type. `bprop(dy)` returns
    `(dx, dflow)`. The last bits of `dx` may vary from run to run, unless it is `deterministic`.
    """

    def __init__(self, *, padding_mode: str = "zeros", layout: str = "NCHW", deterministic: bool = False) -> None:
        check = Checker(self)
        self.padding_mode = check.choice("padding_mode", padding_mode, ("zeros", "replicate"))
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        self.deterministic = check.flag("deterministic", deterministic)
        super().__init__(Sample(self.layout, self.padding_mode, self.deterministic))
