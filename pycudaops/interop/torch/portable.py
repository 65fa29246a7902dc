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


def _warp_batch(op: Sample, x: Tensor, flow: Tensor) -> Tensor:
    wide = torch.promote_types(torch.promote_types(x.dtype, flow.dtype), torch.float32)
    # As in the kernel, NaN is far before the image. Runtimes convert positions to integers, so they are kept finite.
    u, v = flow.to(wide).masked_fill(flow.isnan(), -_FAR).clamp(-_FAR, _FAR).unbind(1)
    ones = torch.ones_like(u)  # Counting these leaves the sides free, whichever tracer records this.
    axes = [(shift, ones.cumsum(dim), ones.sum(dim, keepdim=True)) for shift, dim in ((u, 2), (v, 1))]
    if op.is_nearest:  # A gather keeps labels of any size, which GridSample's floats would round.
        across, down = ((count - 1 + shift.double()).round().long() for shift, count, _ in axes)
        columns, rows = (side.long() for _, _, side in axes)
        column, row = across.clamp(min=0).minimum(columns - 1), down.clamp(min=0).minimum(rows - 1)
        y = x.flatten(2).gather(2, (row * columns + column).flatten(1)[:, None].expand_as(x.flatten(2))).view_as(x)
        is_outside = (column != across) | (row != down)
        return y if op.padding_mode == "replicate" else torch.where(is_outside[:, None], torch.zeros_like(y), y)
    # GridSample's grid runs from -1 to 1 between the outer edges of the pixels, so one pixel is enough.
    points = torch.stack([(2 * (count + shift) - 1) / side - 1 for shift, count, side in axes], -1)
    padding_mode = "border" if op.padding_mode == "replicate" else "zeros"
    y = functional.grid_sample(x.to(wide), points, "bilinear", padding_mode, False)
    return (y if x.is_floating_point() else y.round()).to(x.dtype)


def _warp(op: Sample, x: Tensor, flow: Tensor) -> Tensor:
    if x.ndim < flow.ndim:
        return _warp(op, x.unsqueeze(op.channel_axis), flow).squeeze(op.channel_axis)
    if x.ndim == 4:
        return _in_nchw(_warp_batch)(op, x, flow)
    return _warp(op, x[None].flatten(0, -4), flow[None].flatten(0, -4)).reshape_as(x)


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
    Sample: _warp,
    Pool: _pool,
    Blur: _blur,
    PoolChannels: _pool_channels,
    RepeatPixels: _in_nchw(_repeat_pixels),
    Resample: _in_nchw(_resample),
    Sort: _sort,
}
