"""The maximum over all channels and a square window, and its gradient."""

from dataclasses import dataclass

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.spec import surely
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner
from pycudaops.layers.channel_max_pool import reference
from pycudaops.layers.channel_max_pool.plan import plan_backward, plan_forward
from pycudaops.layers.selection import Selection, Windows, require_routable


@dataclass(frozen=True)
class _ChannelPooling(Op):
    """What both passes share."""

    kernel_size: int
    stride: int

    def pooled_shape(self, x: ArraySpec) -> Shape:
        x.require_axes("B", "C", "H", "W")
        batch, channels, rows, columns = x.shape
        if surely(channels == 0):
            raise ValueError(f"{x.name} has shape {x.shape}, but must have at least one channel")
        if surely(self.kernel_size > rows) or surely(self.kernel_size > columns):
            rule = f"at most the sides of {x.name}, {rows} x {columns}"
            raise ValueError(f"kernel_size is {self.kernel_size}, but must be {rule}")
        return batch, *Windows(channels, rows, columns, self.kernel_size, self.stride).cells

    def windows(self, shape: Shape) -> Windows:
        _, channels, rows, columns = shape
        stride = min(self.stride, max(rows, columns))  # Any longer stride also leaves one window.
        return Windows(channels, rows, columns, self.kernel_size, stride)


@dataclass(frozen=True)
class Unpool(_ChannelPooling):
    """It skips any index that is outside its window."""

    input_shape: Shape

    def infer(self, dy: ArraySpec, indices: ArraySpec) -> ArraySpec:
        dx = ArraySpec(self.input_shape, dy.dtype, "input_shape")
        require_routable(dy, indices, self.pooled_shape(dx), dx)
        return dx

    def reference(self, dy: Array, indices: Array) -> Array:
        return reference.unpool(self.windows(self.input_shape), dy, indices)

    def plan(self, p: Planner, dy: Buffer, indices: Buffer, dx: Buffer) -> None:
        plan_backward(p, self.windows(dx.shape), dy, indices, dx)


@dataclass(frozen=True)
class PoolChannels(_ChannelPooling):
    results = ("maxima", "indices")
    gradient = Unpool

    def infer(self, x: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        x.require_float()
        shape = self.pooled_shape(x)
        return ArraySpec(shape, x.dtype), ArraySpec(shape, np.int64)

    def reference(self, x: Array) -> tuple[Array, Array]:
        return reference.pool(self.windows(x.shape), x)

    def plan(self, p: Planner, x: Buffer, maxima: Buffer, indices: Buffer) -> None:
        plan_forward(p, self.windows(x.shape), x, maxima, indices)


class ChannelMaxPool(Selection[PoolChannels]):
    """Pools (B, C, H, W) to (B, OH, OW). `stride` is by default `kernel_size`.

    Indices are int64, `(c * H + y) * W + x`. The lowest wins among equals, and NaN beats everything. `bprop` sums where
    windows overlap.
    """

    def __init__(self, kernel_size: int, stride: int | None = None) -> None:
        check = Checker(self)
        self.kernel_size = check.integer("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else check.integer("stride", stride)
        super().__init__(PoolChannels(self.kernel_size, self.stride))

    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        windows = PoolChannels(self.kernel_size, self.stride).windows(shape)
        return windows, f"in its own window of the input, which is {shape}"
