"""Times `CorrBlock` as RAFT calls it, and torchvision's RAFT before and after `convert`, by the wall clock."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from pycudaops.testing.cases.motion import flow_field, pixel_grid
from pycudaops.testing.checks.compare import Mismatch
from pycudaops.testing.timing.everyday import microseconds

_CALLS, _CHANNELS, _NOISE = 12, 256, 30  # The last is in pixels.
_LOOKUPS = [
    ((55, 128), "float32", "layered"),
    ((135, 240), "float32", "layered"),
    ((135, 240), "float16", "layered"),
    ((135, 240), "float32", "noise"),
    ((135, 240), "float16", "noise"),
    ((270, 480), "float32", "layered"),
]
_NETWORKS = [((440, 1024), False), ((440, 1024), True), ((1080, 1920), False), ((2160, 3840), False)]
"""The images' sides, and whether it is a training step."""

_LARGEST_VOLUME = 135 * 240  # pixels of the maps. Beyond it torchvision needs more memory than a card has.


def _measure(torch: Any, call: Callable[[], Any]) -> tuple[float, float]:
    """Return milliseconds, and the gigabytes that it takes at its peak."""
    (us,) = microseconds([call], torch.cuda.synchronize, rounds=3, seconds=0.02)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return us / 1000, (torch.cuda.max_memory_allocated() - before) / 1e9


def _row(torch: Any, label: str, ours: Callable[[], Any], theirs: Callable[[], Any] | None) -> dict[str, Any]:
    (ms, gigabytes), peer = _measure(torch, ours), _measure(torch, theirs) if theirs else (None, None)
    return {"row": label, "ms": ms, "gigabytes": gigabytes, "torchvision_ms": peer[0], "torchvision_gigabytes": peer[1]}


def _lookup_rows(torch: Any, ours: Any, raft: Any, sides: tuple[int, int], dtype: str, kind: str) -> Iterator[Any]:
    rng, shape = np.random.default_rng(0), (1, _CHANNELS, *sides)
    flow = rng.normal(0, _NOISE, (1, 2, *sides)) if kind == "noise" else flow_field(rng, shape, kind)
    moves = [pixel_grid(*sides) + flow * n / _CALLS for n in range(1, _CALLS + 1)]
    all_coords = [torch.tensor(each, dtype=torch.float32, device="cuda") for each in moves]
    maps = [torch.randn(shape, dtype=getattr(torch, dtype), device="cuda", requires_grad=True) for _ in "ab"]

    def torchvisions(a: Any, b: Any) -> Any:
        (block := raft.CorrBlock()).build_pyramid(a, b)
        return block.index_pyramid

    def forward(make: Any) -> Any:
        with torch.no_grad():
            block = make(*maps)
            for coords in all_coords:
                result = block(coords)
            return result

    def backward(make: Any) -> Callable[[], Any]:
        results = list(map(make(*maps), all_coords))
        return partial(torch.autograd.grad, results, maps, [torch.randn_like(results[0])] * _CALLS, retain_graph=True)

    has_peer = raft and (dtype, kind) == ("float32", "layered") and sides[0] * sides[1] <= _LARGEST_VOLUME
    label = f"{_CHANNELS}x{sides[0]}x{sides[1]} {dtype}{', on noise' * (kind == 'noise')}"
    if has_peer and not torch.allclose(forward(ours.CorrBlock), forward(torchvisions), atol=1e-3):
        raise Mismatch(f"{label}: torchvision computes something else")
    for name, call in (("forward", lambda make: partial(forward, make)), ("backward", backward)):
        yield _row(torch, f"{label}, {name}", call(ours.CorrBlock), call(torchvisions) if has_peer else None)


def _network_row(torch: Any, models: list[Any], sides: tuple[int, int], trains: bool) -> dict[str, Any]:
    images = torch.rand(2, 1, 3, *sides, device="cuda")

    def step(model: Any) -> None:
        with torch.set_grad_enabled(trains), torch.autocast("cuda"):
            flows = model.train(trains)(*images)
        if trains:
            torch.stack([flow.abs().mean() for flow in flows]).sum().backward()

    label = f"raft_large, {sides[1]}x{sides[0]}, under autocast{', a training step' * trains}"
    has_peer = sides[0] * sides[1] // 64 <= _LARGEST_VOLUME
    return _row(torch, label, partial(step, models[0]), partial(step, models[1]) if has_peer else None)


def timings(torch: Any) -> Iterator[dict[str, Any]]:
    """It needs the module `torch`. A lookup's row is the block's construction and 12 calls."""
    if not torch:
        return
    ours = import_module("pycudaops.interop.torch")
    raft = find_spec("torchvision") and import_module("torchvision.models.optical_flow.raft")
    for row in _LOOKUPS:
        yield from _lookup_rows(torch, ours, raft, *row)
    if raft:
        original = raft.raft_large().cuda()
        models = [ours.convert(copy.deepcopy(original)), original]
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):  # as PyTorch's default is
            yield from (_network_row(torch, models, *row) for row in _NETWORKS)
