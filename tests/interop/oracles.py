"""Correlation, the lookup and splatting in plain PyTorch, from their mathematics. Autograd gives the gradients."""

import torch
import torch.nn.functional as F
from torch.nn.modules.utils import _pair


def _take(image, y, x):
    """image (N, C, H, W) at whole positions y, x (N, ...), and zero outside. Returns (N, C, ...)."""
    n, c, h, w = image.shape
    inside = (y >= 0) & (y < h) & (x >= 0) & (x < w)
    at = (y.clamp(0, h - 1) * w + x.clamp(0, w - 1)).reshape(n, 1, -1).expand(n, c, -1)
    return torch.where(inside[:, None], image.flatten(2).gather(2, at).reshape(n, c, *y.shape[1:]), 0)


def _bilinear(image, y, x):
    y0, x0 = y.floor(), x.floor()
    return sum(
        _take(image, y0.long() + i, x0.long() + j) * (wy * wx)[:, None]
        for i, wy in ((0, 1 - (y - y0)), (1, y - y0))
        for j, wx in ((0, 1 - (x - x0)), (1, x - x0))
    )


def spatial_correlation_sample(
    input1, input2, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1
):
    """(N, Ph, Pw, Ho, Wo): dy first, a plain sum. Even patches are centred as its CPU forward centres them."""
    k, p, s, pad, d, dp = map(_pair, (kernel_size, patch_size, stride, padding, dilation, dilation_patch))
    n, _, h, w = input1.shape
    y, x = (t.expand(n, h, w) for t in torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij"))
    y, x = y.to(input1.device), x.to(input1.device)
    products = torch.stack(
        [
            (input1 * _take(input2, y + (i - (p[0] - 1) // 2) * dp[0], x + (j - (p[1] - 1) // 2) * dp[1])).sum(1)
            for i in range(p[0])
            for j in range(p[1])
        ],
        1,
    )
    out = F.conv2d(products, products.new_ones(p[0] * p[1], 1, *k), None, s, pad, d, p[0] * p[1])
    return out.unflatten(1, p)


def flownet2_correlation(a, b, pad_size=0, kernel_size=1, max_displacement=0, stride1=1, stride2=2):
    """(N, D*D, Ho, Wo), divided by C. With a kernel_size above 1, the original reads outside its buffers."""
    assert kernel_size == 1
    m, (a, b) = max_displacement, (F.pad(t, [pad_size] * 4) for t in (a, b))
    out = spatial_correlation_sample(a, b, patch_size=2 * (m // stride2) + 1, dilation_patch=stride2).flatten(1, 2)
    return out[..., m : a.shape[2] - m : stride1, m : a.shape[3] - m : stride1] / a.shape[1]


def _grid(flow):
    y, x = torch.meshgrid(*(torch.arange(n, device=flow.device) for n in flow.shape[2:]), indexing="ij")
    return y + flow[:, 1], x + flow[:, 0]


def resample2d(image, flow):
    """flownet2's, with kernel_size 1 and bilinear: pycudaops' Warp(padding_mode="replicate")."""
    (y, x), (h, w) = _grid(flow), image.shape[2:]
    return _bilinear(image, y.clamp(0, h - 1), x.clamp(0, w - 1))


def lookup(f1, f2, coords, r):
    """coords is (N, 2, H, W), as absolute (x, y). The result is (N, (2r+1)^2, H, W), with dx first, unscaled."""
    x, y = torch.where(coords.isfinite(), coords.clamp(-1e6, 1e6), -1e6).unbind(1)
    return torch.stack(
        [(f1 * _bilinear(f2, y + dy, x + dx)).sum(1) for dx in range(-r, r + 1) for dy in range(-r, r + 1)], 1
    )


def raft_corr_block(fmap1, fmap2, coords, num_levels=4, radius=4):
    """CorrBlock(fmap1, fmap2)(coords), RAFT's or torchvision's. No half-pixel shift between levels."""
    out = []
    for level in range(num_levels):
        if level:  # A level with no pixels is all outside.
            fmap2 = F.avg_pool2d(fmap2, 2) if min(fmap2.shape[2:]) > 1 else torch.zeros_like(fmap2)
        out.append(lookup(fmap1, fmap2, coords / 2**level, radius))
    return torch.cat(out, 1) / fmap1.shape[1] ** 0.5


def splat(image, flow):
    """The transpose of warping with zeros. A pixel whose flow is not finite is dropped."""
    n, c, h, w = image.shape
    finite = flow.isfinite().all(1)
    y, x = _grid(torch.where(finite[:, None], flow, 0))
    y0, x0, out = y.floor(), x.floor(), torch.zeros_like(image).flatten(2)
    for row, wy in ((y0, 1 - (y - y0)), (y0 + 1, y - y0)):
        for column, wx in ((x0, 1 - (x - x0)), (x0 + 1, x - x0)):
            inside = finite & (row >= 0) & (row < h) & (column >= 0) & (column < w)
            at = torch.where(inside, row.long() * w + column.long(), 0).reshape(n, 1, -1).expand(n, c, -1)
            out = out.scatter_add(2, at, torch.where(inside[:, None], image * (wy * wx)[:, None], 0).flatten(2))
    return out.reshape(n, c, h, w)


def softsplat(tenIn, tenFlow, tenMetric, strMode):
    kind, _, guard = strMode.partition("-")
    if kind == "sum":
        return splat(tenIn, tenFlow)
    weight = torch.ones_like(tenIn[:, :1]) if kind == "avg" else tenMetric if kind == "linear" else tenMetric.exp()
    total = splat(weight, tenFlow)
    total = {"zeroeps": torch.where(total == 0, 1, total), "clipeps": total.clamp(min=1e-7)}.get(guard, total + 1e-7)
    return splat(tenIn * weight, tenFlow) / total
