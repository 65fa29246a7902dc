"""CorrelationLookup's cases and bad calls. It is timed as networks call it, in timing/lookups.py."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, Shape
from pycudaops.extend import BadCall, Case, Declaration, random_array
from pycudaops.layers.correlation.lookup import CorrelationLookup
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.images import in_layout
from pycudaops.testing.cases.motion import as_given, flow_field, mixed_tolerance, pixel_grid


def lookup_case(
    layer: CorrelationLookup,
    method: str,
    nchw: Shape,
    dtype: str = "float32",
    kind: str = "smooth",
    coords_type: str = "float32",
    **keywords: Any,
) -> Case:
    shape, backward = in_layout(layer.layout, nchw), method == "bprop"
    result = layer.op.with_channels(shape, layer.levels * (2 * layer.radius + 1) ** 2)

    def inputs(rng: np.random.Generator) -> list[Array]:
        coords = as_given(flow_field(rng, nchw, kind) + pixel_grid(*nchw[2:]), layer.layout, coords_type)
        return [*(random_array(rng, each, dtype) for each in (*[result] * backward, shape, shape)), coords]

    return Case(
        layer,
        method,
        f"{dtype}{list(shape)}, {kind} {coords_type}",
        inputs,
        keywords,
        offsets=keywords.pop("offsets", (0, 0)),
        named=("a", "b", "coords") if backward else (),
        tolerance=mixed_tolerance(dtype, coords_type) if backward else None,
    )


def cases() -> Iterator[Case]:
    raft, small = CorrelationLookup(), CorrelationLookup(1, 2)
    for method in ("fprop", "bprop"):
        for dtype in FLOAT_TYPES:
            yield lookup_case(small, method, (1, 19, 6, 10), dtype, coords_type=dtype)
        yield lookup_case(raft, method, (2, 5, 9, 19), kind="wild", offsets=(1, 1))
        yield lookup_case(CorrelationLookup(2, 3, layout="NHWC"), method, (1, 136, 5, 7), "float16", "wild")
        yield lookup_case(small, method, (2, 3, 7, 35), kind="converging", coords_type="float64")
        yield lookup_case(raft, method, (2, 0, 3, 4))
        yield lookup_case(raft, method, (3, 2, 1, 1), alpha=0.7, beta=-0.3)
    for wanted in ("a", "b", "coords"):
        yield lookup_case(small, "bprop", (1, 19, 6, 10), wanted=(wanted,))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer = CorrelationLookup(dice.choice((0, 1, 3, 4, 4, 7)), dice.size(5), layout=dice.choice(("NCHW", "NHWC")))
    shape, kind = dice.shape(3, 300, 24, 70, elements=12_000), dice.choice(("smooth", "layered", "wild", "converging"))
    dtype, offsets = dice.dtype(), (dice.offset(), dice.offset())
    return lookup_case(layer, dice.method(), shape, dtype, kind, dice.choice((dtype, "float32")), offsets=offsets)


_A, _COORDS = np.ones((1, 3, 4, 5), np.float32), np.ones((1, 2, 4, 5), np.float32)


def _fprop(*arrays: Array) -> Callable[[Any], object]:
    return lambda put: CorrelationLookup().fprop(*map(put, arrays))


BAD_CALLS = [
    BadCall(ValueError, "radius is 1000, but must be at most 64", lambda _: CorrelationLookup(1000)),
    BadCall(ValueError, "levels is 0", lambda _: CorrelationLookup(levels=0)),
    BadCall(ValueError, r"b has shape \(1, 2, 4, 5\)", _fprop(_A, _COORDS, _COORDS)),
    BadCall(TypeError, "b has type float64", _fprop(_A, _A.astype(np.float64), _COORDS)),
    BadCall(TypeError, "coords has type int64", _fprop(_A, _A, _COORDS.astype(np.int64))),
    BadCall(
        ValueError,
        r"coords has shape \(1, 4, 5, 2\), but must be \(1, 2, 4, 5\)",
        _fprop(_A, _A, _COORDS.reshape(1, 4, 5, 2)),
    ),
]

TINY = [lookup_case(CorrelationLookup(), method, (1, 2, 8, 8)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(CorrelationLookup, cases, bad_calls=BAD_CALLS, random_case=random_case, tiny=TINY)
