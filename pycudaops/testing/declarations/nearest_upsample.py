"""NearestUpsample's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration
from pycudaops.extend.declarations import Peer
from pycudaops.layers.nearest_upsample import NearestUpsample
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import both_passes, image_benchmarks, image_case, in_layout, random_image_case
from pycudaops.testing.timing.peers import compiled, in_nchw


def _passes(scale: Any, layout: str, nchw: Shape, dtype: str = "float32", **options: Any) -> Iterator[Case]:
    layer, shape = NearestUpsample(scale, layout=layout), in_layout(layout, nchw)
    yield image_case(layer, "fprop", shape, dtype, exact=True, **options)
    yield image_case(layer, "bprop", shape, dtype, **options)


def cases() -> Iterator[Case]:
    for dtype in ("float32", "float16", "bfloat16", "float64"):
        yield from _passes(2, "NCHW", (2, 3, 7, 40), dtype, special=(nan, inf, -0.0))
        yield from _passes(2, "NHWC", (2, 16, 5, 7), dtype)
    yield from _passes(2, "NCHW", (2, 3, 5, 13), "float16")
    yield from _passes(2, "NHWC", (2, 3, 5, 12), "float16")
    yield from _passes((2, 3), "CHWN", (31, 2, 3, 5))
    yield from _passes(3, "NCHW", (1, 2, 5, 16))
    yield from _passes((1, 4), "NCHW", (1, 2, 5, 6), "float16")
    yield from _passes((19, 24), "NCHW", (1, 2, 2, 3))
    yield from _passes(1, "NCHW", (1, 2, 3, 8))
    yield from _passes(2, "NCHW", (1, 2, 4, 16), offsets=(1, 2))
    yield from _passes(2, "NHWC", (1, 8, 4, 4), "float16", offsets=(2, 1))
    yield from _passes((2, 3, 2), "NCDHW", (2, 3, 4, 5, 7), "float16")
    yield from _passes((3, 1, 2), "NDHWC", (2, 8, 3, 2, 5))
    yield from _passes(2, "NCW", (2, 3, 40))
    yield from _passes(2, "NCHW", (65536, 1, 1, 1))
    yield from _passes(2, "NCHW", (1, 1, 65536, 1))
    yield from _passes(2, "NCHW", (2, 0, 3, 3))
    yield from both_passes(NearestUpsample(), (2, 3, 4, 8), "float16", alpha=0.7, beta=-0.3)
    yield from both_passes(NearestUpsample((3, 2), layout="NHWC"), (2, 4, 3, 5), "float64", alpha=-2.0)
    for dtype in ("bool", "uint8", "int16", "int64"):
        yield image_case(NearestUpsample(), "fprop", (1, 2, 5, 24), dtype, exact=True)

    block = np.array([[[[2048, 1], [1, 1]]]], np.float16)  # Rounded once this is 2052, and at every step 2048.
    yield Case(NearestUpsample(), "bprop", str(block.tolist()), lambda _: [block], exact=True)


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layout = dice.layout()
    layer = NearestUpsample(tuple(dice.size(5) for _ in layout[2:]), layout=layout)
    return random_image_case(dice, layer, dice.image_shape(layout, 40, 70, 60, 300, elements=30_000))


_MASK = np.zeros((1, 1, 2, 2), np.uint8)

BAD_CALLS = [
    BadCall(ValueError, "scale is 0, but must be at least 1", lambda _: NearestUpsample((2, 0))),
    BadCall(TypeError, "scale is 1.5, but must be an integer", lambda _: NearestUpsample(1.5)),
    BadCall(TypeError, "x has type uint8", lambda put: NearestUpsample().fprop(put(_MASK), alpha=2)),
    BadCall(TypeError, "x has type complex64", lambda put: NearestUpsample().fprop(put(_MASK.astype("complex64")))),
    BadCall(TypeError, "dy has type uint8", lambda put: NearestUpsample().bprop(put(_MASK))),
    BadCall(ValueError, r"\(4, 5\).* multiples of", lambda put: NearestUpsample().bprop(put(np.zeros((1, 1, 4, 5))))),
]


def _peers(layout: str, nchw: Shape, method: str) -> dict[str, Peer]:
    """PyTorch's own kernels, and the operator written out for `torch.compile`."""
    n, c, h, w = nchw

    def built_in(torch: Any, given: Any) -> Callable[[], Any]:
        if method == "fprop":
            return lambda: torch.nn.functional.interpolate(given, scale_factor=2)
        return lambda: torch.ops.aten.upsample_nearest2d_backward(given, (2 * h, 2 * w), nchw)

    def forward(x: Any) -> Any:
        return x[:, :, :, None, :, None].expand(n, c, h, 2, w, 2).reshape(n, c, 2 * h, 2 * w)

    def backward(dy: Any) -> Any:
        return dy[..., ::2, ::2] + dy[..., ::2, 1::2] + dy[..., 1::2, ::2] + dy[..., 1::2, 1::2]

    def written_out(torch: Any, given: Any) -> Callable[[], Any]:
        return compiled(torch, forward if method == "fprop" else backward, given)

    return {"eager": in_nchw(layout, built_in)} | ({"compiled": written_out} if layout == "NCHW" else {})


def benchmarks() -> Iterator[Benchmark]:
    for nchw in ((1, 512, 256, 256), (32, 256, 40, 40)):
        for dtype in ("float32", "float16"):
            for layout in ("NCHW", "NHWC"):
                layer, label = NearestUpsample(layout=layout), "x".join(map(str, nchw))
                yield from image_benchmarks(layer, label, nchw, dtype, partial(_peers, layout, nchw))


DECLARATION = Declaration(
    NearestUpsample,
    cases,
    bad_calls=BAD_CALLS,
    random_case=random_case,
    benchmarks=benchmarks,
    tiny=both_passes(NearestUpsample(), (1, 2, 8, 8)),
)
