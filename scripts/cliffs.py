"""Times seeded random calls beside PyTorch's on the same tensors, from a few kilobytes to gigabytes.

    python scripts/cliffs.py [COUNT [FIRST_SEED [FUNCTION]]]

A call's time is by the wall clock in a loop. Its kernels' time is that of a CUDA graph of it. Results are compared
first. It lists the calls whose kernels are slower than PyTorch's, or that take twice as long as a whole. FUNCTION keeps
the calls to one of the table's functions.
"""

import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from random import Random
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pycudaops.core.cores import core_count
from pycudaops.interop import torch as ours
from pycudaops.layers.gaussian_pool import gaussian_taps
from pycudaops.layers.resize import MODES, NEAREST_MODES, SMOOTH_MODES, pytorchs_mode
from pycudaops.testing.timing.everyday import microseconds
from pycudaops.testing.timing.peers import graph_of, separable_blur

FLOATS = torch.float32, torch.float32, torch.float16, torch.bfloat16
Function = Callable[[Tensor], Tensor]


class Call(NamedTuple):
    kind: str
    arguments: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    ours: Function
    theirs: Function
    channels_last: bool = False
    gradient: bool = False

    def __str__(self) -> str:
        notes = " channels_last" * self.channels_last + " with its gradient" * self.gradient
        return f"{self.kind}({self.arguments}) of {self.shape} {str(self.dtype).removeprefix('torch.')}{notes}"


def log_uniform(dice: Random, least: float, most: float) -> int:
    return round(least * math.pow(most / least, dice.random()))


def usual(dice: Random, least: int, most: int) -> int:
    """Half of the sizes that people use are powers of two."""
    size = log_uniform(dice, least, most)
    return max(1 << size.bit_length() - 1, least) if dice.random() < 0.5 else size


def sorting(dice: Random, elements: int) -> Call:
    width = usual(dice, 4, elements)
    inner = usual(dice, 2, elements // width) if elements > 4 * width and dice.random() < 0.35 else 1
    shape = (elements // (width * inner), width, inner)[: 2 + (inner > 1)]
    dtype = dice.choice([*FLOATS, torch.float32, torch.float64, torch.int32, torch.int64])
    if dice.random() < 0.5:
        return Call("sort", "dim=1", shape, dtype, lambda x: ours.sort(x, 1)[0], lambda x: x.sort(1)[0])
    k = usual(dice, 1, width // 2)
    return Call("topk", f"{k}, dim=1", shape, dtype, lambda x: ours.topk(x, k, 1)[0], lambda x: x.topk(k, 1)[0])


def image_call(dice: Random, elements: int, least_side: int, kind: str, arguments: str, *both: Function) -> Call:
    channels = dice.choice([1, 3, 3, 16, 64, 96, 256])
    most_side = max(min(int((elements / channels) ** 0.5), 4096), least_side)
    rows = usual(dice, max(least_side, most_side // 16), most_side)
    columns = dice.choice([rows, rows, round(rows * dice.uniform(1, 1.8))])
    shape = max(elements // (channels * rows * columns), 1), channels, rows, columns
    mine, theirs = both
    is_last, gradient = channels > 1 and dice.random() < 0.4, dice.random() < 0.4
    return Call(kind, arguments, shape, dice.choice(FLOATS), mine, theirs, is_last, gradient)


def resizing(dice: Random, elements: int) -> Call:
    """`elements` are those of the larger of the input and the result."""
    rank, mode = dice.choice([1, 2, 2, 2, 2, 3]), dice.choice([*MODES, "linear", "linear", "linear"])
    rank, widest = 2 if mode == "cubic" else rank, 4 if rank == 3 else 8
    factor = dice.choice([2, 2, 0.5, dice.randint(3, widest), *(widest ** dice.uniform(-1, 1) for _ in range(4))])
    keywords: dict[str, Any] = {"scale_factor": round(factor, 3), "mode": pytorchs_mode(mode, rank)}
    if mode in SMOOTH_MODES:
        keywords |= {
            "align_corners": dice.random() < 0.3,
            "antialias": rank == 2 and factor < 1 and dice.random() < 0.5,
        }
    channels, pixels = dice.choice([1, 3, 3, 16, 21, 64, 96, 256]), elements / max(factor, 1) ** rank
    least_side = math.ceil(2.1 / min(factor, 1))
    most_side = max(min(int((pixels / channels) ** (1 / rank)), 2**16 if rank == 1 else 4096), least_side)
    side = usual(dice, max(least_side, most_side // 16), most_side)
    sides = *[side] * (rank - 1), dice.choice([side, side, round(side * dice.uniform(1, 1.8))])
    shape = max(round(pixels / channels / math.prod(sides)), 1), channels, *sides
    mine, theirs = (partial(module.interpolate, **keywords) for module in (ours, functional))
    is_last = rank > 1 and channels > 1 and dice.random() < 0.4
    # At a factor that is not whole, PyTorch's nearest gradient can differ from the true one.
    gradient = dice.random() < 0.5 and (mode not in NEAREST_MODES or factor % 1 == 0)
    arguments = ", ".join(f"{name}={value!r}" for name, value in keywords.items() if value)
    return Call("interpolate", arguments, shape, dice.choice(FLOATS), mine, theirs, is_last, gradient)


def blurring(dice: Random, elements: int) -> Call:
    window = log_uniform(dice, 3, 63) | 1
    mine = partial(ours.gaussian_blur, kernel_size=window, sigma=window / 6)
    theirs = partial(separable_blur, torch, window=window, sigma=window / 6)
    return image_call(dice, elements // 2, window, "gaussian_blur", str(window), mine, theirs)


def pooling(dice: Random, elements: int) -> Call:
    stride = dice.choice([1, 2, 2, 2, 3, 4, 8, 16])
    window = max(stride + dice.choice([0, 1, 1, 2, stride, 3 * stride]), 2)
    module, weights = ours.GaussianPool(window, stride, (window - 1) // 2), dict[Any, Tensor]()
    taps = torch.tensor(gaussian_taps(window, sigma=1.0, mean=0.0, normalize="l1"))

    def convolve(x: Tensor) -> Tensor:
        if not weights:
            weights[None] = taps.outer(taps).to(x).repeat(x.shape[1], 1, 1, 1)
        return functional.conv2d(x, weights[None], None, stride, (window - 1) // 2, groups=x.shape[1])

    return image_call(dice, elements, window + 2, "GaussianPool", f"{window}, {stride}", module, convolve)


def draw(seed: int) -> Call:
    dice = Random(seed)
    return dice.choice([sorting, sorting, resizing, blurring, pooling])(dice, log_uniform(dice, 2**10, 2**29))


def bound(call: Call) -> list[Callable[[], Tensor]]:
    """Return our call and PyTorch's on one new tensor, and then PyTorch's as it is compared with ours."""
    x = torch.empty(call.shape, dtype=call.dtype, device="cuda")
    x = x.normal_() if x.is_floating_point() else x.random_(-(10**9), 10**9)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if call.channels_last else x
    # PyTorch's gradient of a resize rounds each of its many partial sums to the element type.
    functions = (
        call.ours,
        call.theirs,
        (lambda x: call.theirs(x.float()).to(x.dtype)) if call.kind == "interpolate" else call.theirs,
    )
    if not call.gradient:
        return [partial(function, x) for function in functions]
    dy = torch.randn_like(call.ours(x))

    def both_passes(function: Function) -> Tensor:
        return torch.autograd.grad(function(leaf := x.detach().requires_grad_()), leaf, dy)[0]

    return [partial(both_passes, function) for function in functions]


def measure(call: Call) -> tuple[list[float], list[float]]:
    """Return our microseconds and PyTorch's, for the whole call and for its kernels."""
    *both, expected = bound(call)
    mine, theirs = both[0](), expected()
    # PyTorch rounds its weights and partial sums to the element type.
    if (mine - theirs).abs().max() > (0 if call.kind in ("sort", "topk") else 0.04 * theirs.abs().max()):
        raise SystemExit(f"{call} differs from PyTorch's")
    del mine, theirs
    timed = partial(microseconds, wait=torch.cuda.synchronize, rounds=3, seconds=0.004)
    whole, count = timed(both), 10 if math.prod(call.shape) < 2**22 else 1
    return whole, [each / count for each in timed([graph_of(torch, each, count) for each in both])]


def main(count: int = 300, first_seed: int = 0, function: str | None = None) -> None:
    drawn = ((seed, draw(seed)) for seed in range(first_seed, first_seed + 100 * count))
    calls = dict(islice(((seed, call) for seed, call in drawn if function in (None, call.kind)), count))
    with ThreadPoolExecutor(core_count()) as pool:  # This compiles the kernels side by side.
        list(pool.map(lambda call: bound(call)[0]().shape, calls.values()))
    ratios: dict[str, list[tuple[float, float]]] = {}
    for seed, call in calls.items():
        whole, kernels = measure(call)
        ratios.setdefault(call.kind, []).append((whole[0] / whole[1], kernels[0] / kernels[1]))
        if kernels[0] > kernels[1] or whole[0] >= 2 * whole[1]:
            times = "whole {:.0f} us and PyTorch's {:.0f}, kernels {:.1f} and {:.1f}".format(*whole, *kernels)
            print(f"seed {seed}: {call}: {times}", flush=True)
    print("Our time over PyTorch's:\n| function | calls | whole call, mean | worst | kernels, mean | worst |")
    for kind, found in sorted(ratios.items()):
        cells = (f"{geometric_mean(column):.2f} | {max(column):.2f}" for column in zip(*found, strict=True))
        print(f"| {kind} | {len(found)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])  # type: ignore[arg-type]
