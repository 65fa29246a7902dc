"""Correlation's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, Shape
from pycudaops.extend import ArraySpec, BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.correlation.shifts import Correlation
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import in_layout
from pycudaops.testing.timing.peers import sliced_correlation


def correlation_case(layer: Correlation, method: str, nchw: Shape, dtype: str = "float32", **keywords: Any) -> Case:
    spec, backward = ArraySpec(in_layout(layer.layout, nchw), dtype), method == "bprop"

    def inputs(rng: np.random.Generator) -> list[Array]:
        return [random_array(rng, each.shape, dtype) for each in (*[layer.op.volume(spec)] * backward, spec, spec)]

    offsets, named = keywords.pop("offsets", (0, 0)), ("a", "b") if backward else ()
    return Case(layer, method, f"{dtype}{list(spec.shape)}", inputs, keywords, offsets, named=named)


def cases() -> Iterator[Case]:
    pwc = Correlation()
    for method in ("fprop", "bprop"):
        for dtype in FLOAT_TYPES:
            yield correlation_case(pwc, method, (1, 19, 6, 10), dtype)
        yield correlation_case(Correlation(1, layout="NHWC"), method, (2, 136, 5, 6), "float16")
        yield correlation_case(Correlation(10, dilation=2), method, (1, 3, 9, 13), offsets=(1, 1))
        yield correlation_case(Correlation((0, 48), mean=False, layout="NHWC"), method, (1, 5, 2, 53))
        yield correlation_case(Correlation((2, 1), dilation=(3, 2), stride=(2, 3)), method, (2, 4, 11, 37))
        yield correlation_case(pwc, method, (2, 0, 3, 4))
        yield correlation_case(pwc, method, (3, 2, 1, 1), alpha=0.7, beta=-0.3)
    yield correlation_case(pwc, "fprop", (2, 14, 9, 68))
    yield correlation_case(Correlation((3, 1)), "fprop", (1, 5, 7, 35), offsets=(1, 3))
    yield correlation_case(pwc, "fprop", (1, 130, 5, 6))
    for wanted in ("a", "b"):
        yield correlation_case(pwc, "bprop", (1, 19, 3, 35), wanted=(wanted,))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    radius = dice.choice((1, 3, 4, (0, 20), (6, 0), (dice.randrange(8), dice.randrange(8))))
    steps = {name: dice.choice((1, 1, 2, (dice.size(5), dice.size(40)))) for name in ("dilation", "stride")}
    layer = Correlation(radius, mean=dice.flag(), layout=dice.choice(("NCHW", "NHWC")), **steps)
    shape, offsets = dice.shape(3, 300, 24, 70, elements=20_000), (dice.offset(), dice.offset())
    return correlation_case(layer, dice.method(), shape, dice.dtype(), offsets=offsets)


_A = np.ones((1, 3, 40, 50), np.float32)


def _fprop(a: Array, b: Array, radius: int = 4) -> Callable[[Any], object]:
    return lambda put: Correlation(radius).fprop(put(a), put(b))


BAD_CALLS = [
    BadCall(ValueError, "radius is -1", lambda _: Correlation(-1)),
    BadCall(ValueError, "dilation is 0", lambda _: Correlation(dilation=(1, 0))),
    BadCall(ValueError, "stride is 5000, but must be at most 4096", lambda _: Correlation(stride=5000)),
    BadCall(ValueError, "a has shape .* must be 4-D", _fprop(_A[0], _A[0])),
    BadCall(ValueError, r"b has shape \(1, 3, 50, 40\)", _fprop(_A, _A.reshape(1, 3, 50, 40))),
    BadCall(TypeError, "b has type float16, but must be float32", _fprop(_A, _A.astype(np.float16))),
    BadCall(ValueError, r"radius is \(4000, 4000\), but must be smaller: .* 512 GB", _fprop(_A, _A, radius=4000)),
]


def benchmarks() -> Iterator[Benchmark]:
    for name, arguments, (count, *chw), dtypes in (
        ("radius 4", {}, (8, 64, 96, 128), ("float32", "float16")),
        ("radius 4", {"layout": "NHWC"}, (8, 64, 96, 128), ("float16",)),
        ("radius 4", {}, (1, 64, 270, 480), ("float32",)),
        ("radius 4", {}, (8, 196, 12, 16), ("float32",)),
        ("radius 10 dilation 2", {"radius": 10, "dilation": 2}, (8, 256, 48, 64), ("float32", "float16")),
        ("radius (0, 48)", {"radius": (0, 48)}, (4, 32, 96, 312), ("float16",)),
    ):
        layer = Correlation(**arguments)
        for dtype in dtypes:
            for method in ("fprop", "bprop"):
                label = f"{name}, {count}x{'x'.join(map(str, chw))} {dtype} {layer.layout} {method}"
                peers = {"eager": sliced_correlation(layer, method)} if layer.layout == "NCHW" else {}
                yield Benchmark(label, correlation_case(layer, method, (1, *chw), dtype), count, peers)


TINY = [correlation_case(Correlation(), method, (1, 2, 8, 8)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(
    Correlation, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY
)
