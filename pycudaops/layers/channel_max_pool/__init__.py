"""The maximum over all channels and a square window, and its gradient."""

from dataclasses import dataclass
from math import prod

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Checker, Op, Planner, surely
from pycudaops.layers.channel_max_pool import reference
from pycudaops.layers.channel_max_pool.plan import plan_backward, plan_forward
from pycudaops.layers.index_check import CheckIndices, Windows, index_check
from pycudaops.layers.selection import Selection, plan_gather, require_routable


@dataclass(frozen=True)
class _ChannelPooling(Op):
    """What both passes share."""

    kernel_size: int
    stride: int

    batch_axis = 0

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
class GatherWinners(_ChannelPooling):
    """The transpose of `Unpool`, for indices that are in their windows."""

    def infer(self, dx: ArraySpec, indices: ArraySpec) -> ArraySpec:
        indices.require_type(np.int32, np.int64)
        indices.require_shape(self.pooled_shape(dx), origin=dx)
        return ArraySpec(indices.shape, dx.dtype)

    def reference(self, dx: Array, indices: Array) -> Array:
        return np.take_along_axis(dx.reshape(len(dx), -1), indices.reshape(len(dx), -1), 1).reshape(indices.shape)

    def plan(self, p: Planner, dx: Buffer, indices: Buffer, out: Buffer) -> None:
        plan_gather(p, *(array.view((dx.shape[0], prod(array.shape[1:]), 1)) for array in (dx, indices, out)))


@dataclass(frozen=True)
class PoolChannels(_ChannelPooling):
    results = ("maxima", "indices")
    constant_results = ("indices",)
    gradient = Unpool
    tangent = GatherWinners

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

    def _index_rule(self, dy: ArraySpec, indices: ArraySpec, input_shape: Shape) -> tuple[CheckIndices, str]:
        Unpool(self.kernel_size, self.stride, input_shape).infer(dy, indices)
        return index_check(self.op.windows(input_shape)), f"in its own window of the input, which is {input_shape}"
