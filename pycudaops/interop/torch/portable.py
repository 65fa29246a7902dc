"""Ops written in PyTorch's own operators, which is what an export to ONNX holds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.extend import Op
from pycudaops.layers.argsort import Sort
from pycudaops.layers.blur import Blur
from pycudaops.layers.channel_max_pool import PoolChannels
from pycudaops.layers.image import axes_from, axes_to
from pycudaops.layers.nearest_upsample import RepeatPixels
from pycudaops.layers.pooling import Pool
from pycudaops.layers.pooling.reference import PADDING_MODES
from pycudaops.layers.resize import Resample, pytorchs_mode
from pycudaops.layers.warp import Sample

_FAR = 2.0**22  # pixels of flow, which is beyond any image


def _in_nchw(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def permuting(op: Any, *images: Tensor) -> Tensor:
        if op.layout.startswith("NC"):
            return function(op, *images)
        return function(op, *(x.permute(axes_from(op.layout)) for x in images)).permute(axes_to(op.layout))

    return permuting


def _reflected(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Pad by reflection, as often as it takes. PyTorch's own padding reflects only once."""
    side = x.shape[dim]
    positions = torch.arange(-before, side + after, device=x.device)
    period = (positions[-1:] - after).mul(2).clamp(min=1)
    places = positions.abs() % period
    return x.index_select(dim, torch.minimum(places, period - places))


def _pool_in_nchw(op: Pool, x: Tensor) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # This imports SymPy, which is slow.

    if isinstance(x.shape[1], torch.SymInt):  # A convolution's groups are a constant, so free channels join the batch.
        return _pool_in_nchw(op, x.flatten(0, 1)[:, None])[:, 0].unflatten(0, x.shape[:2])
    channels, dims = int(x.shape[1]), range(2, x.ndim)
    for dim, axis in zip(dims, op.filters, strict=True):
        ends = axis.before, axis.after
        # Runtimes have a faster kernel for one reflection, which is enough where the side is longer than the padding.
        side = x.shape[dim] if isinstance(x.shape[dim], torch.SymInt) else int(x.shape[dim])
        if axis.mode == "reflect" and not statically_known_true(max(ends) < side):
            x = _reflected(x, dim, *ends)
        elif any(ends):
            mode = PADDING_MODES["zeros"] if axis.mode == "zeros" else axis.mode
            x = functional.pad(x, [end * (each == dim) for each in reversed(dims) for end in ends], mode)
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[len(dims) - 1]
    for dim, axis in zip(dims, op.filters, strict=True):
        taps = np.reshape([axis.taps] * channels, (channels, 1, *(-1 if each == dim else 1 for each in dims)))
        weights = torch.tensor(taps.tolist(), dtype=x.dtype, device=x.device)
        x = convolve(x, weights, stride=[axis.stride if each == dim else 1 for each in dims], groups=channels)
    return x


def _pool(op: Pool, x: Tensor) -> Tensor:
    return _in_nchw(_pool_in_nchw)(op.fitted_to(x.shape), x)


def _blur(op: Blur, x: Tensor, *, sigma_y: float, sigma_x: float) -> Tensor:
    return _pool(Pool(op.filters(sigma_y, sigma_x), op.layout), x)


def _repeat_pixels(op: RepeatPixels, x: Tensor) -> Tensor:
    if x.is_floating_point():
        return functional.interpolate(x, scale_factor=tuple(map(float, op.scale)))
    for dim, scale in enumerate(op.scale, 2):
        sizes = [scale if each == dim + 1 else -1 for each in range(x.ndim + 1)]
        x = x.unsqueeze(dim + 1).expand(sizes).flatten(dim, dim + 1)
    return x


def _resample(op: Resample, x: Tensor) -> Tensor:
    mode = pytorchs_mode(op.mode, x.ndim - 2)
    return functional.interpolate(x, op.size, op.scale, mode, op.align_corners or None, antialias=op.antialias)


def _sort(op: Sort, x: Tensor) -> tuple[Tensor, Tensor]:
    """ONNX's TopK puts the lower index first among equals, as we do. Runtimes have it for few integer types."""
    keys = x if x.is_floating_point() else x.long()
    values, indices = keys.sort(op.axis, op.descending) if op.k is None else keys.topk(op.k, op.axis, op.descending)
    return values.to(x.dtype), indices.to(getattr(torch, op.index_type))


def _warp(op: Sample, x: Tensor, flow: Tensor) -> Tensor:
    """ONNX's GridSample. Its grid runs from -1 to 1 between the outer edges of the pixels, so one pixel is enough."""
    wide = torch.promote_types(torch.promote_types(x.dtype, flow.dtype), torch.float32)
    # As in the kernel, NaN is far before the image. Runtimes convert positions to integers, so they are kept finite.
    u, v = flow.to(wide).masked_fill(flow.isnan(), -_FAR).clamp(-_FAR, _FAR).unbind(1)
    points = []
    for shift, dim in ((u, 2), (v, 1)):
        ones = torch.ones_like(shift)  # Counting these leaves the sides free, whichever tracer records this.
        points.append((2 * (ones.cumsum(dim) + shift) - 1) / ones.sum(dim, keepdim=True) - 1)
    padding_mode = "border" if op.padding_mode == "replicate" else "zeros"
    return functional.grid_sample(x.to(wide), torch.stack(points, -1), "bilinear", padding_mode, False).to(x.dtype)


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


PORTABLE: dict[type[Op], Callable[..., Any]] = {
    Sample: _in_nchw(_warp),
    Pool: _pool,
    Blur: _blur,
    PoolChannels: _pool_channels,
    RepeatPixels: _in_nchw(_repeat_pixels),
    Resample: _in_nchw(_resample),
    Sort: _sort,
}
