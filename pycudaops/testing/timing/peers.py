"""Helpers for timing PyTorch beside our layers. Nothing here imports it."""

from collections.abc import Callable
from itertools import product
from typing import Any

from pycudaops.extend.declarations import Peer
from pycudaops.layers.image import axes_from, axes_to


def in_nchw(layout: str, peer: Peer) -> Peer:
    """Give `peer` its tensor in PyTorch's order of axes. Memory stays as it is, so NHWC is `channels_last`."""

    def permuted(torch: Any, given: Any) -> Callable[[], Any]:
        work = peer(torch, given.permute(axes_from(layout)))
        return lambda: work().permute(axes_to(layout))

    return permuted


def compiled(torch: Any, function: Callable[[Any], Any], given: Any) -> Callable[[], Any]:
    """Return a call of `function` under `torch.compile`, specialised for `given`."""
    torch.compiler.reset()  # Rows share their functions' code, and would reach the limit on recompiling it.
    fused = torch.compile(function, dynamic=False, fullgraph=True)
    return lambda: fused(given)


def graph_of(torch: Any, call: Callable[[], Any], count: int) -> Callable[[], Any]:
    """Return a replay of `count` calls as one CUDA graph, which leaves out the host's time."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(count):
            result = call()

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def separable_blur(torch: Any, x: Any, window: int, sigma: float) -> Any:
    """A Gaussian blur with reflected borders, as two depthwise convolutions."""
    functional, channels = torch.nn.functional, x.shape[1]
    distances = torch.arange(-(window // 2), window // 2 + 1, device=x.device)
    taps = torch.softmax(-0.5 * (distances / sigma) ** 2, 0).to(x.dtype).expand(channels, 1, 1, -1)
    across = functional.conv2d(functional.pad(x, [window // 2] * 4, "reflect"), taps, groups=channels)
    return functional.conv2d(across, taps.mT, groups=channels)


def _with_gradients(method: str, count: int, function: Callable[..., Any]) -> Peer:
    """Return the peer for either pass of `function(torch, *inputs)`, which has `count` inputs."""

    def peer(torch: Any, *tensors: Any) -> Callable[[], Any]:
        if method == "fprop":
            return lambda: function(torch, *tensors)
        leaves = [tensor.requires_grad_() for tensor in tensors[1 : 1 + count]]
        result = function(torch, *leaves)
        return lambda: torch.autograd.grad(result, leaves, tensors[0], retain_graph=True)[0]

    return peer


def sliced_correlation(layer: Any, method: str) -> Peer:
    """The loop over shifts that networks fall back on when their extension does not build."""
    (down, across), (step_y, step_x) = layer.radius, layer.dilation

    def correlate(torch: Any, a: Any, b: Any) -> Any:
        padded = torch.nn.functional.pad(b, [across * step_x] * 2 + [down * step_y] * 2)
        corners = product(range(0, 2 * down * step_y + 1, step_y), range(0, 2 * across * step_x + 1, step_x))
        return torch.stack([(a * padded[..., y : y + a.shape[2], x : x + a.shape[3]]).mean(1) for y, x in corners], 1)

    return _with_gradients(method, 2, correlate)


def scatter_add_splat(method: str) -> Peer:
    """A weighted splat, by one `scatter_add` for each tap."""

    def splat(torch: Any, x: Any, flow: Any, weights: Any) -> Any:
        rows, columns = x.shape[2:]
        terms, whole = torch.cat([x * weights, weights], 1), flow.detach().floor()
        sums, (across, down) = torch.zeros_like(terms).flatten(2), (flow - whole).split(1, dim=1)
        top = whole[:, 1:].long() + torch.arange(rows, device=x.device)[:, None]
        left = whole[:, :1].long() + torch.arange(columns, device=x.device)
        for (y, share_y), (at, share_x) in product(
            ((top, 1 - down), (top + 1, down)), ((left, 1 - across), (left + 1, across))
        ):
            share = share_y * share_x * ((y >= 0) & (y < rows) & (at >= 0) & (at < columns))
            places = (y.clamp(0, rows - 1) * columns + at.clamp(0, columns - 1)).flatten(2)
            sums = sums.scatter_add(2, places.expand_as(sums), (terms * share).flatten(2))
        return (sums[:, :-1] / (sums[:, -1:] + 1e-7)).view_as(x)

    return _with_gradients(method, 3, splat)
