"""Helpers for timing PyTorch beside our layers. Nothing here imports it."""

from collections.abc import Callable
from typing import Any

from pycudaops.extend.declarations import Peer


def in_nchw(layout: str, peer: Peer) -> Peer:
    """Give `peer` its tensor in PyTorch's order of axes. Memory stays as it is, so NHWC is `channels_last`."""

    def permuted(torch: Any, given: Any) -> Callable[[], Any]:
        work = peer(torch, given.permute([layout.index(axis) for axis in "NCHW"]))
        return lambda: work().permute(["NCHW".index(axis) for axis in layout])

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
