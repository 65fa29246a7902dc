"""Samples images at each pixel plus its flow."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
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
class _Warping(FlowOp):
    """The flow may have any number of axes in front of one image's, or none. `x` may lack the axis of its channels."""

    mode: str = "bilinear"

    batch_axis = "leading"  # type: ignore[assignment]

    @property
    def is_nearest(self) -> bool:
        return self.mode == "nearest"

    @property
    def channel_axis(self) -> int:
        return -3 if self.is_planar else -1

    def _replace_channels(self, shape: Shape, *channels: int) -> Shape:
        axis = len(shape) + self.channel_axis
        return *shape[:axis], *channels, *shape[axis + 1 :]

    def check(self, x: ArraySpec, flow: ArraySpec) -> None:
        flow.require_float()
        if len(flow.shape) < 3:
            raise ValueError(f"flow has shape {flow.shape}, but must be ({', '.join(self.layout[1:])}) or a batch")
        if len(x.shape) == len(flow.shape):
            flow.require_shape(self._replace_channels(x.shape, 2), origin=x)
        else:
            flow.require_shape(self._replace_channels(flow.shape, 2))
            x.require_shape(self._replace_channels(flow.shape), origin=flow)

    def batch_shape(self, shape: Shape, flow: Shape) -> Shape:
        """Return the four axes of an array that goes with a flow of the shape `flow`."""
        one = shape[-3:] if len(shape) == len(flow) else self._replace_channels(flow[-3:], 1)
        return prod(flow[:-3]), *one

    def _as_batches(self, flow: Array, *images: Array) -> list[Array]:
        return [array.reshape(self.batch_shape(array.shape, flow.shape)) for array in (flow, *images)]

    def _viewed_as_batches(self, flow: Buffer, *arrays: Buffer | None) -> list[Any]:
        return [array and array.view(self.batch_shape(array.shape, flow.shape)) for array in (flow, *arrays)]


@dataclass(frozen=True)
class SampleGradient(_Warping):
    results = optional_results = ("dx", "dflow")

    def infer(self, dy: ArraySpec, x: ArraySpec, flow: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        x.require_float()
        self.check(x, flow)
        dy.require_type(x.dtype)
        dy.require_shape(x.shape, origin=x)
        return x, flow

    def reference(self, dy: Array, x: Array, flow: Array) -> tuple[Array, Array]:
        taps, (gradients, images) = self.widened(*self._as_batches(flow, dy, x))
        dx, dflow = taps.scatter(gradients), taps.slopes(taps.read(images), gradients)
        return self.from_nhwc(dx).reshape(x.shape), self.from_nhwc(dflow).reshape(flow.shape)

    def plan(self, p: Planner, dy: Buffer, x: Buffer, flow: Buffer, dx: Buffer | None, dflow: Buffer | None) -> None:
        flow, *others = self._viewed_as_batches(flow, dy, x, dx, dflow)
        Scatter(p, self, flow).warp_gradient(*others)


@dataclass(frozen=True)
class Sample(_Warping):
    gradient = SampleGradient

    def infer(self, x: ArraySpec, flow: ArraySpec) -> ArraySpec:
        if x.dtype.kind not in "biu" or not x.dtype.isnative:
            x.require_float()
        elif not self.is_nearest and x.dtype not in (np.uint8, np.uint16):
            raise TypeError(
                f'x has type {x.dtype}, but must be uint8, uint16 or a floating type. For labels, give mode="nearest"'
            )
        self.check(x, flow)
        return x

    def reference(self, x: Array, flow: Array) -> Array:
        flow, images = self._as_batches(flow, x)
        taps, (widened,) = self.widened(flow, images)
        if self.is_nearest:  # Labels are copied, since float32 would round the large ones.
            y = taps.read(self.to_nhwc(images, x.dtype))[0]
        else:
            y = taps.blend(taps.read(widened))
            if x.dtype.kind == "u":
                y += 0.5  # The conversion to the result's type rounds down.
        return self.from_nhwc(y).reshape(x.shape)

    def plan(self, p: Planner, x: Buffer, flow: Buffer, y: Buffer) -> None:
        flow, x, y = self._viewed_as_batches(flow, x, y)
        channels = self.sizes(x)[1]
        widest = vector_width(x.itemsize, min(x.alignment, y.alignment), channels)
        tuning = forward_tuning(channels, self.is_planar, widest, x.itemsize)
        macros = {"BLEND": p.blends, "IS_INTEGER": x.dtype.kind in "biu"}
        code = self.source(p, "sample", x, flow, tuning, widest_shares=self.is_nearest, **macros)
        p.launch(code, "warp_forward", x=x, flow=flow, y=y, blend=p.blend, **self.geometry(x, tuning))


class Warp(Layer[Sample]):
    """Samples `x` at each pixel plus its flow, as PyTorch's `grid_sample` does with `align_corners=True`.

    `mode` is "bilinear", which takes floats, uint8 and uint16, or "nearest", which takes any type and so moves labels.
    Outside the image are "zeros", or with "replicate" the nearest pixel. `layout` is "NCHW" or "NHWC". One image needs
    no batch axis, and a grey one no channels.

    `fprop(x, flow)` takes u and v as two channels in the same layout, of any floating type. `bprop(dy)` returns
    `(dx, dflow)`. The last bits of `dx` may vary from run to run, unless it is `deterministic`.
    """

    def __init__(
        self, *, mode: str = "bilinear", padding_mode: str = "zeros", layout: str = "NCHW", deterministic: bool = False
    ) -> None:
        check = Checker(self)
        self.mode = check.choice("mode", mode, ("bilinear", "nearest"))
        self.padding_mode = check.choice("padding_mode", padding_mode, ("zeros", "replicate"))
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        self.deterministic = check.flag("deterministic", deterministic)
        super().__init__(Sample(self.layout, self.padding_mode, self.deterministic, self.mode))
