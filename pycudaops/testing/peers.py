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
