"""Splat's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.splat import Splat
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import in_layout
from pycudaops.testing.cases.motion import as_given, flow_field, mixed_tolerance
from pycudaops.testing.timing.peers import scatter_add_splat


def splat_case(
    layer: Splat,
    method: str,
    nchw: Shape,
    dtype: str = "float32",
    kind: str = "smooth",
    other_type: str = "float32",
    weighted: bool = True,
    **keywords: Any,
) -> Case:
    """`other_type` is that of the flow and the weights."""
    shape, backward = in_layout(layer.layout, nchw), method == "bprop"

    def inputs(rng: np.random.Generator) -> list[Any]:
        x, flow = random_array(rng, shape, dtype), as_given(flow_field(rng, nchw, kind), layer.layout, other_type)
        weights = as_given(np.exp(rng.normal(size=(nchw[0], 1, *nchw[2:]))), layer.layout, other_type)
        given = [x, flow, weights if weighted else None]
        if not backward:
            return given
        return [random_array(rng, shape, dtype), *given, layer.fprop(*given, inference=True) if weighted else None]

    description = f"{dtype}{list(shape)}, {kind} {other_type}{', weighted' * weighted}"
    return Case(
        layer,
        method,
        description,
        inputs,
        keywords,
        offsets=keywords.pop("offsets", (0, 0)),
        named=("x", "flow", "weights", "y") if backward else (),
        repeatable=layer.deterministic,
        tolerance=mixed_tolerance(dtype, other_type) if backward else None,
    )


def cases() -> Iterator[Case]:
    planar, packed, ordered = Splat(), Splat(0.01, layout="NHWC"), Splat(0.0, deterministic=True)
    for method in ("fprop", "bprop"):
        for dtype in FLOAT_TYPES:
            yield splat_case(planar, method, (2, 3, 13, 70), dtype, other_type=dtype)
        yield splat_case(planar, method, (1, 9, 9, 11), kind="wild", weighted=False, offsets=(1, 1))
        yield splat_case(packed, method, (2, 3, 17, 22), kind="wild")
        yield splat_case(packed, method, (2, 40, 11, 14), "float16", "layered")
        yield splat_case(planar, method, (2, 0, 3, 4))
        yield splat_case(planar, method, (2, 3, 13, 70), alpha=0.7, beta=-0.3)
        yield splat_case(ordered, method, (2, 11, 9, 12), kind="converging")
    yield splat_case(Splat(layout="NHWC", deterministic=True), "fprop", (2, 3, 9, 12), "bfloat16", "wild")
    for wanted in ("x", "weights"):
        yield splat_case(planar, "bprop", (2, 3, 9, 22), wanted=(wanted,))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer = Splat(dice.choice((1e-7, 0.1)), layout=dice.choice(("NCHW", "NHWC")), deterministic=dice.flag())
    shape, kind = dice.shape(4, 40, 30, 90, elements=30_000), dice.choice(("smooth", "layered", "wild", "converging"))
    dtype = dice.dtype()
    return splat_case(layer, dice.method(), shape, dtype, kind, dice.choice((dtype, "float32")), dice.flag())


_X, _FLOW = np.ones((1, 3, 4, 5), np.float32), np.ones((1, 2, 4, 5), np.float32)


def _fprop(*arrays: Array) -> Callable[[Any], object]:
    return lambda put: Splat().fprop(*map(put, arrays))


BAD_CALLS = [
    BadCall(ValueError, "eps is -1", lambda _: Splat(-1)),
    BadCall(TypeError, "deterministic is 1", lambda _: Splat(deterministic=1)),  # type: ignore[arg-type]
    BadCall(TypeError, "x has type uint8", _fprop(_X.astype(np.uint8), _FLOW)),
    BadCall(ValueError, r"flow has shape \(1, 4, 5, 2\)", _fprop(_X, _FLOW.reshape(1, 4, 5, 2))),
    BadCall(ValueError, r"weights has shape \(1, 3, 4, 5\), but must be \(1, 1, 4, 5\)", _fprop(_X, _FLOW, _X)),
]


def benchmarks() -> Iterator[Benchmark]:
    for count, *chw in ((1, 3, 1080, 1920), (4, 64, 256, 448)):
        for dtype, layer in (
            ("float32", Splat()),
            ("float32", Splat(deterministic=True)),
            ("float32", Splat(layout="NHWC")),
            ("float16", Splat()),
        ):
            for method in ("fprop", "bprop"):
                label = f"{count}x{'x'.join(map(str, chw))} {dtype} {layer.layout} {method}"
                has_peer = (dtype, layer.layout, layer.deterministic) == ("float32", "NCHW", False)
                peers = {"eager": scatter_add_splat(method)} if has_peer else {}
                case = splat_case(layer, method, (1, *chw), dtype, "layered")
                yield Benchmark(label + ", deterministic" * layer.deterministic, case, count, peers)


TINY = [splat_case(Splat(), method, (1, 2, 8, 8)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(Splat, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY)
