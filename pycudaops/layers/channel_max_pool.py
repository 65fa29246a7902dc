"""The maximum over all channels and a square window, and its gradient."""

from functools import partial

import numpy as np

from pycudaops.core.elements import Array, Shape, sum_type
from pycudaops.layers.base import Result, Task
from pycudaops.layers.channel_max_pool_plans import plan_backward, plan_forward
from pycudaops.layers.pyramid.definition import slabs
from pycudaops.layers.selection import Selection, Windows
from pycudaops.runtime.arrays import Form


def _pool(windows: Windows, x: Array) -> tuple[Array, Array]:
    # Only the positions that hold their window's maximum are searched for its channel.
    size, stride, columns = windows.size, windows.stride, x.shape[3]
    wide = sum_type(x.dtype)
    best = np.lib.stride_tricks.sliding_window_view(x.max(axis=1).astype(wide), (size, size), (1, 2))[
        :, ::stride, ::stride
    ]
    b, row, column, r, s = np.nonzero((best == best.max(axis=(3, 4), keepdims=True)) | np.isnan(best))
    y, left = row * stride + r, column * stride + s
    indices = np.full(best.shape[:3], np.iinfo(np.int64).max)
    for some in slabs((len(b), windows.channels)):
        channel = x[b[some], :, y[some], left[some]].astype(wide, copy=False).argmax(axis=1)  # the first NaN or maximum
        np.minimum.at(
            indices, (b[some], row[some], column[some]), (channel * x.shape[2] + y[some]) * columns + left[some]
        )
    channel, position = np.divmod(indices, x[0, 0].size)
    return x[np.arange(len(x))[:, None, None], channel, position // columns, position % columns], indices


def _unpool(windows: Windows, dy: Array, indices: Array) -> Array:
    dx = np.zeros((len(dy), *windows[:3]), sum_type(dy.dtype))
    held = windows.hold(indices)
    np.add.at(dx.reshape(len(dy), -1), (held.nonzero()[0], indices[held]), dy[held].astype(dx.dtype))
    return dx


class ChannelMaxPool(Selection):
    """Pools (B, C, H, W) to (B, OH, OW). `stride` is by default `kernel_size`.

    Indices are int64, `(c * H + y) * W + x`. The lowest wins among equals, and NaN beats everything. `bprop` sums where
    windows overlap.
    """

    def __init__(self, kernel_size: int, stride: int | None = None) -> None:
        super().__init__()
        self.kernel_size = self._check.integer("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else self._check.integer("stride", stride)

    def _windows(self, name: str, shape: Shape) -> Windows:
        self._require_axes(name, shape, "B", "C", "H", "W")
        _, channels, rows, columns = shape
        if not channels:
            raise ValueError(f"{self._name}: {name} has shape {shape}, but must have at least one channel")
        if self.kernel_size > min(rows, columns):
            rule = f"at most the sides of {name}, {rows} x {columns}"
            raise ValueError(self._check.complaint("kernel_size", self.kernel_size, rule))
        return Windows(channels, rows, columns, self.kernel_size, min(self.stride, max(rows, columns)))

    def _select(self, x: Form) -> Task:
        windows = self._windows("x", x.shape)
        shape = (x.shape[0], *windows.cells)
        results = Result(shape, x.dtype), Result(shape, np.dtype(np.int64))
        return Task({"x": x}, results, partial(_pool, windows), partial(plan_forward, windows))

    def _route(self, origin: tuple[str, Shape], dy: Form, indices: Form) -> Task:
        windows, shape = self._windows(*origin), origin[1]
        self._require_shape("dy", dy, (shape[0], *windows.cells), origin)
        inputs, results = {"dy": dy, "indices": indices}, (Result(shape, dy.dtype),)
        return Task(inputs, results, partial(_unpool, windows), partial(plan_backward, windows, indices.dtype))

    def _index_rule(self, shape: Shape) -> tuple[Windows, str]:
        return self._windows("the input", shape), f"in its own window of the input, which is {shape}"
