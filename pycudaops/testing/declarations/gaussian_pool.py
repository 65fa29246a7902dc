"""GaussianPool's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, ceil_div
from pycudaops.extend.declarations import Peer
from pycudaops.layers.gaussian_pool import GaussianPool, gaussian_taps
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import both_passes, image_benchmarks, random_image_case
from pycudaops.testing.timing.peers import compiled, in_nchw

BENCHMARKS = [
    ((128, 64, 112, 112), 3, 2),
    ((128, 128, 56, 56), 5, 2),
    ((64, 64, 112, 112), 7, 1),
    ((32, 64, 224, 224), 9, 4),
]

# Lopsided weights, so that a mirrored or transposed filter cannot pass.
_pool = partial(GaussianPool, sigma=(1.7, 1.1), mean=(0.4, -0.3))


def cases() -> Iterator[Case]:
    # The benchmark's kernels: the same sides give the same alignments.
    for (_, _, side, _), window, stride in BENCHMARKS:
        for dtype in ("float32", "float16"):
            yield from both_passes(_pool(window, stride), (1, 3, 37, side), dtype)
            yield from both_passes(_pool(window, stride, layout="NHWC"), (2, 64, 21, 19), dtype)

    # Each padding mode, where windows are even, not square, or padded more on one side.
    for layout, channels in (("NCHW", 3), ("NHWC", 16)):
        pool, shape = partial(_pool, layout=layout), (2, channels, 23, 28)
        yield from both_passes(pool(3, 2, 1), shape, "bfloat16", special=(nan, inf))
        yield from both_passes(pool((5, 4), (2, 3), ((2, 1), (3, 0)), padding_mode="replicate"), shape, "float64")
        yield from both_passes(pool((7, 5), 1, (3, 2), padding_mode="reflect"), shape, "float16", alpha=0.7, beta=-0.3)
        yield from both_passes(pool(4, (2, 1), (2, 3), padding_mode="reflect"), shape, special=(nan, -inf))
        yield from both_passes(pool(5, 1, 2, padding_mode="reflect"), (3, channels, 2, 2))
        yield from both_passes(pool(2, (3, 5), normalize=None), shape, alpha=2.0, special=(nan,))

    # Odd widths, channel counts and addresses.
    yield from both_passes(_pool(3, 2, 1, padding_mode="reflect"), (5, 7, 19, 57), "float16")
    yield from both_passes(_pool(5, 1, 2), (1, 2, 40, 113))
    yield from both_passes(_pool(3, 2, 1, layout="NHWC"), (2, 3, 30, 44), "float16")
    yield from both_passes(_pool(5, 2, 2, padding_mode="replicate", layout="NHWC"), (1, 6, 17, 900))
    yield from both_passes(_pool(3, (2, 3), layout="CHWN"), (31, 2, 9, 12), "float16", alpha=-1.5, beta=1.0)
    yield from both_passes(_pool(7, 1, 3, layout="NHWC"), (1, 100, 15, 41), "float16")
    yield from both_passes(_pool(7, (2, 1), 3, padding_mode="reflect", layout="NHWC"), (1, 255, 9, 11))
    yield from both_passes(_pool(2, 1, 1), (2, 3, 12, 16))
    yield from both_passes(_pool(3, (4, 1), 1), (9, 31, 7, 7), "float16", offsets=(3, 5))
    yield from both_passes(_pool(3, 2, layout="CHWN"), (1025, 1, 5, 7))
    yield from both_passes(_pool(3, 2, 1, layout="CHWN", normalize="l2"), (1, 4, 1, 1))
    yield from both_passes(_pool(3, 2, 1), (1, 2, 16, 32), "float16", offsets=(1, 2))
    yield from both_passes(_pool(3, 2, 1, layout="NHWC"), (1, 32, 8, 8), offsets=(2, 1))
    yield from both_passes(GaussianPool(2, 1, 1, sigma=inf, layout="NHWC"), (1, 2, 4, 4))

    # Long axes: rows wider than a tile, and more than a grid's second dimension could count.
    yield from both_passes(_pool(3, 2, 1, padding_mode="reflect"), (1, 1, 3, 66_001))
    yield from both_passes(_pool(3, 2, 1), (1, 1, 66_000, 1))
    yield from both_passes(_pool(3, 2, 1), (66_000, 1, 1, 1))
    yield from both_passes(_pool(16, 16, sigma=5.0, layout="NHWC"), (1, 8, 33, 35), "float16")

    # Wide windows: both filters in one kernel for few channels, and one at a time for many.
    wide = partial(GaussianPool, sigma=(30.0, 9.0), mean=(4.0, -2.5))
    yield from both_passes(wide(17, 3, 8, layout="NHWC"), (2, 3, 20, 23), "float16", alpha=0.5, beta=2.0)
    yield from both_passes(wide(23, 1, 11, padding_mode="reflect"), (1, 2, 45, 600), special=(nan, inf))
    yield from both_passes(
        wide((3, 70), (1, 2), ((2, 2), (69, 5)), padding_mode="replicate"), (2, 1, 19, 71), "float64"
    )
    layer = wide((20, 2), (2, 5), ((9, 12), (1, 1)), padding_mode="reflect", layout="NHWC")
    yield from both_passes(layer, (2, 9, 70, 11), "bfloat16", alpha=-1.0, beta=0.5)

    # The general kernel.
    yield from both_passes(wide(131, 2, 65, padding_mode="reflect"), (1, 2, 40, 135))
    yield from both_passes(wide((300, 2), 1, (299, 1), padding_mode="replicate"), (1, 1, 9, 1), "float64")
    yield from both_passes(wide(17, 9, 8, layout="NHWC"), (2, 3, 20, 23), "float16", alpha=0.5, beta=2.0)
    yield from both_passes(wide(2, (10**12, 40), layout="CHWN"), (2, 3, 5, 90), "bfloat16", special=(nan,))

    # Signals, and volumes, whose depth takes a second pass unless it is left as it is.
    lopsided = partial(GaussianPool, sigma=1.4, mean=0.3)
    yield from both_passes(lopsided(5, 2, 2, padding_mode="reflect", layout="NCW"), (2, 3, 41))
    yield from both_passes(lopsided(19, 1, 9, layout="NWC"), (3, 8, 50), "float16")
    layer = lopsided((4, 3, 3), 2, ((1, 2), 1, 1), padding_mode="replicate", layout="NCDHW")
    yield from both_passes(layer, (2, 3, 9, 11, 16), "float16", alpha=0.7, beta=-0.3)
    yield from both_passes(lopsided((3, 2, 2), 1, 1, layout="NDHWC"), (1, 2, 5, 4, 4), special=(nan,))
    yield from both_passes(lopsided((1, 3, 3), layout="NCDHW"), (1, 2, 3, 7, 7))

    # Nothing to read, or nothing to write.
    yield from both_passes(_pool(3, 2, 2), (1, 2, 0, 5))
    yield from both_passes(_pool(3, 2), (0, 2, 5, 5))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layout = dice.layout()
    windows = (1, 2, 3, 3, 4, 5, 6, 7, 9, 18, 33)
    window: Any = [dice.choice(windows[:-1] if "D" in layout else windows) for _ in layout[2:]]
    stride: Any = [dice.size(5) for _ in window]
    padding: Any = [(dice.randrange(size), dice.randrange(size)) for size in window]
    layer = GaussianPool(
        window,
        stride,
        padding,
        sigma=dice.uniform(0.5, 3),
        mean=dice.uniform(-1, 1),
        normalize=dice.choice(("l1", "l2", None)),
        padding_mode=dice.choice(("zeros", "reflect", "replicate")),
        layout=layout,
    )
    count, channels, *sides = dice.image_shape(layout, 40, 70, 150, 600)
    least = (size - sum(ends) for size, ends in zip(window, padding, strict=True))
    return random_image_case(dice, layer, (count, channels, *map(max, sides, least)))


def _zeros(*shape: int, dtype: str = "float32") -> Any:
    return np.zeros(shape, dtype)


BAD_CALLS = [
    BadCall(ValueError, "window is 0, but must be at least 1", lambda _: GaussianPool(0)),
    BadCall(TypeError, "window is 2.5, but must be an integer", lambda _: _pool(2.5)),  # type: ignore[arg-type]
    BadCall(ValueError, "window .* one value or a pair", lambda _: _pool((3, 3, 3))),
    BadCall(ValueError, "window .* at most 1048576", lambda _: GaussianPool(10**12)),
    BadCall(ValueError, "stride is -1", lambda _: GaussianPool(3, (1, -1))),
    BadCall(ValueError, "padding .* less than the window", lambda _: GaussianPool(3, 1, ((0, 3), (0, 0)))),
    BadCall(ValueError, "sigma is 0, but must be positive", lambda _: GaussianPool(3, sigma=0)),
    BadCall(ValueError, "sigma is nan", lambda _: GaussianPool(3, sigma=nan)),
    BadCall(ValueError, "mean is inf, but must be finite", lambda _: GaussianPool(3, mean=inf)),
    BadCall(ValueError, "normalize is 'l3'", lambda _: GaussianPool(3, normalize="l3")),
    BadCall(ValueError, "padding_mode is 'wrap'", lambda _: GaussianPool(3, padding_mode="wrap")),
    BadCall(ValueError, "layout is 'HWC'", lambda _: GaussianPool(3, layout="HWC")),
    BadCall(ValueError, r"\(5, 5\).*\(4, 10\)", lambda put: GaussianPool(5, 1, 1).fprop(put(_zeros(1, 1, 2, 8)))),
    BadCall(TypeError, "x has type int32", lambda put: GaussianPool(2).fprop(put(_zeros(1, 1, 4, 4, dtype="int32")))),
    BadCall(ValueError, "needs the input's shape", lambda put: GaussianPool(2).bprop(put(_zeros(1, 1, 2, 2)))),
    BadCall(
        ValueError,
        r"dy has shape \(1, 1, 2, 2\), but must be \(1, 1, 3, 2\)",
        lambda put: GaussianPool(2).bprop(put(_zeros(1, 1, 2, 2)), input_shape=(1, 1, 6, 4)),
    ),
    BadCall(
        ValueError,
        "needs pixels to reflect",
        lambda put: GaussianPool(3, 1, 2, padding_mode="reflect").fprop(put(_zeros(1, 1, 0, 4))),
    ),
]


def _peers(layer: GaussianPool, nchw: Shape, method: str) -> dict[str, Peer]:
    """A depthwise convolution, and the operator written out with slices for `torch.compile`."""
    window, stride, side = layer.window[0], layer.stride[0], nchw[2]
    taps = gaussian_taps(window, 1.0, 0.0, "l1")
    weights = [(r, s, taps[r] * taps[s]) for r in range(window) for s in range(window)]
    span = (side - window) // stride * stride + 1

    def convolution(torch: Any, given: Any) -> Callable[[], Any]:
        kernel = given.new_tensor(np.outer(taps, taps)).repeat(nchw[1], 1, 1, 1)
        if method == "fprop":
            return lambda: torch.nn.functional.conv2d(given, kernel, stride=stride, groups=nchw[1])
        extra = side - span - window + 1
        return lambda: torch.nn.functional.conv_transpose2d(given, kernel, None, stride, 0, extra, nchw[1])

    def slices(torch: Any, given: Any) -> Callable[[], Any]:
        def forward(x: Any) -> Any:
            return sum(w * x[..., r : r + span : stride, s : s + span : stride] for r, s, w in weights)

        # The gradient is a gather, split by the phase of the stride: each cell of stride x stride pixels has its own
        # weights for each of the nearest windows.
        near, cells = ceil_div(window, stride), ceil_div(side, stride)
        by_phase = np.pad(taps, (0, near * stride - window)).reshape(near, stride)
        table = given.new_tensor(np.einsum("ua,vb->uvab", by_phase, by_phase))[:, :, :, None, :]

        def backward(dy: Any) -> Any:
            padded = torch.nn.functional.pad(dy, (near - 1, cells - dy.shape[-1]) * 2)
            terms = (
                table[near - 1 - u, near - 1 - v] * padded[..., u : u + cells, None, v : v + cells, None]
                for u in range(near)
                for v in range(near)
            )
            dx: Any = sum(terms)
            return dx.reshape(*nchw[:2], cells * stride, cells * stride)[..., :side, :side]

        return compiled(torch, forward if method == "fprop" else backward, given)

    peers = {"eager": in_nchw(layer.layout, convolution)} if layer.layout != "CHWN" else {}
    return peers | ({"compiled": slices} if layer.layout == "NCHW" else {})


def benchmarks() -> Iterator[Benchmark]:
    for nchw, window, stride in BENCHMARKS:
        for dtype in ("float32", "float16"):
            for layout in ("NCHW", "NHWC", "CHWN"):
                layer = GaussianPool(window, stride, layout=layout)
                label = f"{'x'.join(map(str, nchw))} {window}/{stride}"
                yield from image_benchmarks(layer, label, nchw, dtype, partial(_peers, layer, nchw))
    for dtype in ("float32", "float16"):
        for layout in ("NCDHW", "NDHWC"):
            blur = GaussianPool(7, 1, 3, layout=layout)
            yield from image_benchmarks(blur, "2x32x80x96x112 7/1", (2, 32, 80, 96, 112), dtype, lambda _: {})


DECLARATION = Declaration(
    GaussianPool,
    cases,
    bad_calls=BAD_CALLS,
    random_case=random_case,
    benchmarks=benchmarks,
    tiny=both_passes(GaussianPool(3, 2), (1, 2, 8, 8)),
)
