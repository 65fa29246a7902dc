"""Our pooling, upsampling and sorting, written in PyTorch's own operators. These are what an export to ONNX holds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.extend import Op
from pycudaops.layers.argsort import Sort
from pycudaops.layers.channel_max_pool import PoolChannels
from pycudaops.layers.nearest_upsample import RepeatPixels
from pycudaops.layers.pooling import Pool
from pycudaops.layers.pooling.reference import PADDING_MODES
from pycudaops.layers.resize import Enlarge


def _in_nchw(function: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    def permuting(op: Any, x: Tensor) -> Tensor:
        if op.layout == "NCHW":
            return function(op, x)
        y = function(op, x.permute([op.layout.index(axis) for axis in "NCHW"]))
        return y.permute(["NCHW".index(axis) for axis in op.layout])

    return permuting


def _pool(op: Pool, x: Tensor) -> Tensor:
    channels, down, across = int(x.shape[1]), op.down, op.across
    for dim, axis in ((2, down), (3, across)):
        side, ends = x.shape[dim], (axis.before, axis.after)
        if axis.mode == "reflect" and not isinstance(side, torch.SymInt) and max(ends) >= int(side):
            # PyTorch's padding does not reflect a second time.
            x = x.index_select(dim, torch.from_numpy(np.pad(np.arange(int(side)), ends, "reflect")).to(x.device))
        elif any(ends):
            mode = PADDING_MODES["zeros"] if axis.mode == "zeros" else axis.mode
            x = functional.pad(x, (0, 0, *ends) if dim == 2 else (*ends, 0, 0), mode)
    for taps, strides in (([[tap] for tap in down.taps], (down.stride, 1)), ([across.taps], (1, across.stride))):
        weights = torch.tensor([[taps]] * channels, dtype=x.dtype, device=x.device)
        x = functional.conv2d(x, weights, stride=strides, groups=channels)
    return x


def _repeat_pixels(op: RepeatPixels, x: Tensor) -> Tensor:
    if x.is_floating_point():
        return functional.interpolate(x, scale_factor=tuple(map(float, op.scale)))
    return x[:, :, :, None, :, None].expand(-1, -1, -1, op.scale[0], -1, op.scale[1]).flatten(4).flatten(2, 3)


def _enlarge(op: Enlarge, x: Tensor) -> Tensor:
    """ONNX's own Resize rounds in another way, and picks other pixels."""
    for dim, side in ((3, op.across), (2, op.down)):
        x = x.index_select(dim, torch.from_numpy(side.sources(int(x.shape[dim]))).to(x.device))
    return x


def first_k(x: Tensor, k: int | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """ONNX's TopK puts the lower index first among equals, as we do. Runtimes have it for few integer types."""
    keys = x if x.is_floating_point() else x.long()
    values, indices = keys.sort(dim, descending) if k is None else keys.topk(k, dim, descending)
    return values.to(x.dtype), indices


def _sort(op: Sort, x: Tensor) -> tuple[Tensor, Tensor]:
    values, indices = first_k(x, op.k, op.axis, op.descending)
    return values, indices.to(getattr(torch, op.index_type))


def _pool_channels(op: PoolChannels, x: Tensor) -> tuple[Tensor, Tensor]:
    best, channels = x.max(1)
    rows, columns = x.shape[2:]
    indices = channels * (rows * columns) + torch.arange(rows * columns, device=x.device).view(rows, columns)
    # Axis 1 goes through the pixels of a window.
    ends = [(side - op.kernel_size) // op.stride * op.stride + 1 for side in (rows, columns)]
    spans = [[slice(start, start + end, op.stride) for start in range(op.kernel_size)] for end in ends]
    best, indices = (torch.stack([t[:, y, x] for y in spans[0] for x in spans[1]], 1) for t in (best, indices))
    maxima = best.amax(1, keepdim=True)
    return maxima[:, 0], torch.where(best == maxima, indices, x.shape[1] * rows * columns).amin(1)


PORTABLE: dict[type[Op], Callable[[Any, Tensor], Any]] = {
    Enlarge: _in_nchw(_enlarge),
    Pool: _in_nchw(_pool),
    PoolChannels: _pool_channels,
    RepeatPixels: _in_nchw(_repeat_pixels),
    Sort: _sort,
}
