"""Times calls as people write them, by the wall clock and beside what they would call instead."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from pycudaops import Argsort, GaussianPool, KernelRegistry, NearestUpsample
from pycudaops.core.source import Source
from pycudaops.extend.caller import KEPT_SHAPES
from pycudaops.runtime.compile.compiler import compile_for_card
from pycudaops.runtime.cuda import driver
from pycudaops.runtime.gpu import Gpu
from pycudaops.testing.checks.compare import Mismatch
from pycudaops.testing.timing.peers import graph_of, separable_blur

Call = Callable[[], Any]

_ROUNDS, _ROUND_SECONDS = 7, 0.03
_SCALE = 'extern "C" __global__ void scale(float* x, float factor, int count) { x[threadIdx.x % count] *= factor; }'


class Row(NamedTuple):
    label: str
    ours: Call
    peer: str
    theirs: Call
    calls: int = 1  # that each of the two makes
    is_checked: bool = True  # whether the two give the same tensor


def microseconds(calls: list[Call], wait: Call, rounds: int = _ROUNDS, seconds: float = _ROUND_SECONDS) -> list[float]:
    """Return the median time of each call in a loop. They take turns, since the host's speed drifts."""

    def mean(call: Call, count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = [int(seconds / min(mean(call, 3), mean(call, 3))) + 1 for call in calls]
    times = [list(map(mean, calls, counts)) for _ in range(rounds)]
    return [1e6 * median(column) for column in zip(*times, strict=True)]


def _gpuarray_rows() -> Iterator[Row]:
    gpu, pool, rng = Gpu.default(), GaussianPool(3, 2, 1), np.random.default_rng(0)
    for count, *sample in ((8, 64, 56, 56), (128, 64, 112, 112)):
        x = gpu.upload(rng.random((1, *sample), np.float32), count)
        label, given = f"GaussianPool on a GPUArray of {x.shape}", partial(pool.fprop, x, out=pool.fprop(x))
        yield Row(label, partial(pool.fprop, x), "with out=", given, is_checked=False)

    x, kernel = gpu.upload(np.ones(32, np.float32)), KernelRegistry().kernel_from_source(_SCALE, "scale")
    image = compile_for_card(
        Source.of(Path("scale"), {}, (), (), code=_SCALE), gpu.context.architecture, named=False
    ).image
    prepared = driver.load().module_from_buffer(image).get_function("scale").prepare("Pfi")
    yield Row(
        "a launch of a registry's kernel",
        lambda: kernel(x, 1.0, 32, grid=1, block=32),
        "prepared_call",
        lambda: prepared.prepared_call((1, 1), (32, 1, 1), x.gpudata, 1.0, 32),
        is_checked=False,
    )


def _module_rows(torch: Any, ours: Any) -> Iterator[Row]:
    x = torch.randn(1, 256, 32, 32, device="cuda", dtype=torch.bfloat16)
    mine, theirs = ours.NearestUpsample(2), torch.nn.Upsample(scale_factor=2)
    yield Row(f"NearestUpsample, {tuple(x.shape)} bfloat16", partial(mine, x), "nn.Upsample", partial(theirs, x))
    leaf, dy = x.clone().requires_grad_(), theirs(x)

    def both_passes(module: Any) -> Any:
        return torch.autograd.grad(module(leaf), leaf, dy)[0]

    yield Row("the same, and its gradient", partial(both_passes, mine), "nn.Upsample", partial(both_passes, theirs))


def _changing_shape_rows(torch: Any, ours: Any) -> Iterator[Row]:
    x, module = torch.randn(4 * KEPT_SHAPES, 1, 4, 8, device="cuda"), ours.NearestUpsample(2)

    def row(label: str, call: Callable[[Any], Any], shapes: int) -> Row:
        """The peer goes round as many tensors, which all have one shape."""
        counts = np.random.default_rng(0).permutation(shapes) + 1
        changing, fixed = ([x[:count] for count in each] for each in (counts, [shapes // 2] * shapes))
        for tensor in (*changing, *fixed):
            call(tensor)
        mine, theirs = itertools.cycle(changing), itertools.cycle(fixed)
        return Row(label, lambda: call(next(mine)), "a fixed shape", lambda: call(next(theirs)), is_checked=False)

    for name, call in (("layer", partial(NearestUpsample(2).fprop, inference=True)), ("module", module)):
        yield row(f"NearestUpsample {name}, a shape seen before among 4,000", call, shapes=4000)
        yield row(f"NearestUpsample {name}, a new shape at each call", call, shapes=len(x))


def _sorting_rows(torch: Any, ours: Any) -> Iterator[Row]:
    def top(label: str, k: int, given: Call, is_checked: bool = True) -> Row:
        def values(topk: Any) -> Any:
            return topk(given(), k)[0]

        return Row(label, partial(values, ours.topk), "torch.topk", partial(values, torch.topk), 1, is_checked)

    def sort(x: Any) -> Row:
        layer = Argsort()
        return Row(
            f"sort of {tuple(x.shape)}", lambda: layer.fprop(x, inference=True)[0], "torch.sort", lambda: x.sort()[0]
        )

    x = torch.randn(4096, 64, device="cuda", dtype=torch.bfloat16)
    yield top("top 2 of (4096, 64) bfloat16", 2, lambda: x)
    x = torch.randn(2 * KEPT_SHAPES, 256, device="cuda")
    views = itertools.cycle([x[:count] for count in np.random.default_rng(0).permutation(len(x)) + 1])
    yield top("top 8 of 256, with a new row count at each call", 8, partial(next, views), is_checked=False)
    x = torch.randn(1, 2**26, device="cuda")
    yield top(f"top 671088 of {tuple(x.shape)}", 671_088, lambda: x)
    yield sort(x)
    yield sort(x.view(64, -1))
    row, calls = sort(torch.randn(1, 128256, device="cuda")), 10
    graphs = graph_of(torch, row.ours, calls), graph_of(torch, row.theirs, calls)
    yield Row(f"{row.label}, in a CUDA graph", graphs[0], row.peer, graphs[1], calls)
    x = torch.randn(8, 128256)
    yield top(f"top 50 of {tuple(x.shape)}, on the CPU", 50, lambda: x)


def _blurring_rows(torch: Any, ours: Any) -> Iterator[Row]:
    def blur(shape: tuple[int, ...], window: int, sigma: Call, peer: str, note: str = "") -> Row:
        x = torch.rand(shape, device="cuda")
        return Row(
            f"blur of {shape}, window {window}{note}",
            lambda: ours.gaussian_blur(x, window, sigma()),
            peer,
            lambda: peers[peer](x, window, sigma()),
            is_checked=not note,
        )

    peers: dict[str, Any] = {"two conv2d": partial(separable_blur, torch)}
    if find_spec("torchvision"):
        peers["torchvision"] = import_module("torchvision.transforms.v2.functional").gaussian_blur
    for shape, window in (*(((1, 3, 1080, 1920), window) for window in (15, 17, 61)), ((256, 3, 224, 224), 23)):
        yield blur(shape, window, partial(float, window / 6), peer="two conv2d")
    new_sigma = partial(np.random.default_rng(0).uniform, 0.1, 2)
    for count, window in ((1, 3), (1, 5), (1, 15), (1, 23), (64, 23)):
        yield blur((count, 3, 224, 224), window, new_sigma, list(peers)[-1], ", with a new sigma each time")


def timings(torch: Any) -> Iterator[dict[str, Any]]:
    """Use it with a context current. Rows are left out if they need PyCUDA or the module `torch`, and lack it."""
    groups = [_gpuarray_rows()] if driver.has_pycuda() else []
    if torch:
        ours = import_module("pycudaops.interop.torch")
        groups += [rows(torch, ours) for rows in (_module_rows, _changing_shape_rows, _sorting_rows, _blurring_rows)]
    for row in itertools.chain(*groups):
        if row.is_checked and not torch.allclose(row.ours(), row.theirs(), rtol=0.01, atol=0.002):
            raise Mismatch(f"{row.label}: {row.peer} computes something else")
        us, peer_us = (
            each / row.calls for each in microseconds([row.ours, row.theirs], partial(Gpu.default().wait, 0))
        )
        yield {"row": row.label, "us": us, "peer": row.peer, "peer_us": peer_us, "ratio": us / peer_us}
