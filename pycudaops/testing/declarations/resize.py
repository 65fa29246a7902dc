"""Resize's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from math import inf, nan, prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration
from pycudaops.extend.declarations import Peer
from pycudaops.layers.image import axes_from
from pycudaops.layers.resize import MODES, SMOOTH_MODES, Resize, pytorchs_mode
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import both_passes, image_benchmarks, image_case, in_layout, random_image_case
from pycudaops.testing.timing.peers import in_nchw


def cases() -> Iterator[Case]:
    # The sides give whole vectors or none, and one tile or several. Only a large enough forward pass has tiles, unless
    # its taps grow with the step.
    yield from both_passes(Resize(scale=2), (2, 3, 41, 280), "float16", special=(nan, inf))
    yield from both_passes(Resize((21, 33), align_corners=True), (5, 1, 11, 17), "float16", offsets=(1, 3))
    yield from both_passes(Resize(scale=(0.7, 1.3)), (3, 11, 9, 8), "float16")
    yield from both_passes(Resize((30, 20)), (2, 2, 1, 1), "float16")
    yield from both_passes(Resize((5, 7)), (1, 4, 11, 14), "float16")
    layer = Resize(scale=(1.5, 0.8), antialias=True, layout="NHWC")
    yield from both_passes(layer, (2, 136, 13, 9), "bfloat16", alpha=0.7, beta=-0.3)
    yield from both_passes(Resize((5, 28), mode="cubic", layout="NHWC"), (3, 3, 3, 12), special=(nan, -inf))
    yield from both_passes(Resize((13, 15), mode="cubic", layout="NHWC"), (3, 135, 5, 7))
    yield from both_passes(Resize(scale=0.23, mode="cubic", antialias=True), (1, 2, 60, 300), "float64")
    yield from both_passes(Resize((37, 10), mode="area", layout="CHWN"), (8, 2, 23, 7), special=(nan,))
    yield from both_passes(Resize(scale=(2, 0.6, 1.7), layout="NCDHW"), (1, 5, 17, 39, 20), special=(nan,))
    yield from both_passes(Resize(77, antialias=True, layout="NCW"), (2, 6, 700))
    yield from both_passes(Resize(scale=2.6, mode="nearest-exact"), (3, 5, 9, 31), special=(-0.0, nan))
    yield from both_passes(Resize((7, 9), mode="nearest"), (2, 2, 5, 6), "float64")  # Its positions are float32.
    layer = Resize(scale=(5.3, 2.25), mode="nearest", layout="NHWC")
    yield image_case(layer, "fprop", (4, 58, 128, 3), "uint8")

    # A whole scale is NearestUpsample's.
    yield from both_passes(Resize(scale=2, mode="nearest"), (2, 3, 7, 40), "float16", alpha=0.7, beta=-0.3)

    # Results that skip most sources, and results with more taps than a table holds.
    yield from both_passes(Resize((3, 4), layout="NHWC"), (2, 8, 50, 70), "bfloat16", alpha=0.7, beta=-0.3)
    yield from both_passes(Resize((1, 1, 2), mode="area", layout="NCDHW"), (1, 2, 2, 1, 60_000), "float64")
    yield image_case(Resize(60_000, layout="NCW"), "bprop", (1, 1, 2), "float32")

    yield from both_passes(Resize(5), (0, 2, 3, 3))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layout, mode = dice.layout(), dice.choice(MODES)
    shape = dice.image_shape(layout, 10, 70, 100, 900, elements=30_000)
    while (
        prod(scale := [max(dice.choice((1, 2, 3, 0.5, 12 ** dice.uniform(-1, 1))), 1.01 / n) for n in shape[2:]]) > 20
    ):
        pass
    sizing: Any = (
        {"scale": scale} if dice.flag() else {"size": [int(n * f) for n, f in zip(shape[2:], scale, strict=True)]}
    )
    align_corners, antialias = (mode in SMOOTH_MODES and dice.flag() for _ in range(2))
    layer = Resize(**sizing, mode=mode, align_corners=align_corners, antialias=antialias, layout=layout)
    return random_image_case(dice, layer, shape)


_IMAGE = np.zeros((1, 1, 4, 4), np.float32)
_loosely: Any = Resize  # for arguments of the wrong types

BAD_CALLS = [
    BadCall(ValueError, "size is None and scale is None, but exactly one", lambda _: Resize()),
    BadCall(ValueError, "size is 4 and scale is 2, but exactly one", lambda _: Resize(4, 2)),
    BadCall(ValueError, "size is 0, but must be at least 1", lambda _: Resize((4, 0))),
    BadCall(TypeError, "size is 2.5, but must be an integer", lambda _: _loosely(2.5)),
    BadCall(ValueError, "size .* one value or three, as the layout is NCDHW", lambda _: Resize((4, 4), layout="NCDHW")),
    BadCall(ValueError, "scale is nan, but must be positive", lambda _: Resize(scale=nan)),
    BadCall(ValueError, "scale is inf, but must be positive, and at most", lambda _: Resize(scale=inf)),
    BadCall(ValueError, "mode is 'bilinear', but must be one of", lambda _: Resize(4, mode="bilinear")),
    BadCall(ValueError, "align_corners is True, .* 'area'", lambda _: Resize(4, mode="area", align_corners=True)),
    BadCall(ValueError, "antialias is True, .* 'nearest'", lambda _: Resize(4, mode="nearest", antialias=True)),
    BadCall(TypeError, "antialias is 1, but must be True or False", lambda _: _loosely(4, antialias=1)),
    BadCall(ValueError, r"scale .* makes \(4, 4\) into \(0, 0\)", lambda put: Resize(scale=0.2).fprop(put(_IMAGE))),
    BadCall(ValueError, r"x has sides \(0, 4\)", lambda put: Resize(4).fprop(put(_IMAGE[:, :, :0]))),
    BadCall(ValueError, "x has shape .* must be 3-D", lambda put: Resize(4, layout="NCW").fprop(put(_IMAGE))),
    BadCall(TypeError, "x has type uint8", lambda put: Resize(4).fprop(put(_IMAGE.astype("uint8")))),
    BadCall(ValueError, "needs the input's shape", lambda put: Resize(4).bprop(put(_IMAGE))),
]

_MAPS, _FRAMES, _VOLUMES = (16, 64, 128, 128), (8, 3, 1080, 1920), (2, 32, 40, 48, 56)

BENCHMARKS = [
    ("linear by 2", _MAPS, Resize(scale=2)),
    ("linear by 2", _MAPS, Resize(scale=2, layout="NHWC")),
    ("linear by 2, corners aligned", _MAPS, Resize(scale=2, align_corners=True)),
    ("linear by 1.5", _MAPS, Resize(scale=1.5)),
    ("linear by 0.75", (16, 64, 256, 256), Resize(scale=0.75, layout="NHWC")),
    ("linear to 257, corners aligned", (16, 64, 129, 129), Resize(257, align_corners=True)),
    ("cubic by 2", _MAPS, Resize(scale=2, mode="cubic")),
    ("antialiased linear by 0.25", _FRAMES, Resize(scale=0.25, antialias=True)),
    ("antialiased cubic by 0.25", _FRAMES, Resize(scale=0.25, mode="cubic", antialias=True)),
    ("nearest by 1.5", _MAPS, Resize(scale=1.5, mode="nearest")),
    ("linear by 2", _VOLUMES, Resize(scale=2, layout="NCDHW")),
    ("linear by 2", _VOLUMES, Resize(scale=2, layout="NDHWC")),
    ("nearest by 2", _VOLUMES, Resize(scale=2, mode="nearest", layout="NCDHW")),
]


def _peers(layer: Resize, shape: Shape, method: str) -> dict[str, Peer]:
    def interpolation(torch: Any, given: Any) -> Callable[[], Any]:
        mode, corners = pytorchs_mode(layer.mode, len(shape) - 2), layer.align_corners or None
        resize = partial(torch.nn.functional.interpolate, size=layer.size, scale_factor=layer.scale, mode=mode)
        resize = partial(resize, align_corners=corners, antialias=layer.antialias)
        if method == "fprop":
            return lambda: resize(given)
        x = given.new_zeros(in_layout(layer.layout, shape)).permute(axes_from(layer.layout)).requires_grad_()
        y = resize(x)
        return lambda: torch.autograd.grad(y, x, given, retain_graph=True)[0]

    return {"eager": in_nchw(layer.layout, interpolation)}


def benchmarks() -> Iterator[Benchmark]:
    for name, shape, layer in BENCHMARKS:
        for dtype in ("float32", "float16"):
            label = f"{'x'.join(map(str, shape))} {name}"
            yield from image_benchmarks(layer, label, shape, dtype, partial(_peers, layer, shape))


DECLARATION = Declaration(
    Resize,
    cases,
    bad_calls=BAD_CALLS,
    random_case=random_case,
    benchmarks=benchmarks,
    tiny=both_passes(Resize(scale=2), (1, 2, 8, 8)),
)
