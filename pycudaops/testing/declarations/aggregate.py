"""Aggregate's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.aggregate import Aggregate, AverageTangent
from pycudaops.layers.pyramid.level import Level
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.volumes import below, benchmark_volumes, label, scores
from pycudaops.testing.checks.samples import RepeatedArray, sample_patches


def _weights(rng: np.random.Generator, shape: Shape) -> Array:
    """Some are 0, and so are some whole sets of children."""
    return (rng.uniform(0.1, 3, shape[:2]) * (rng.random(shape[:2]) < 0.7)).astype(np.float32)


def _case(layer: Aggregate, method: str, shape: Shape, text: str, make: Callable[..., Any], **options: Any) -> Case:
    """`make(rng, name, shape)` gives each array. `options` are `weighted`, `offset` and the call's keywords."""
    weighted, offset = options.pop("weighted"), options.pop("offset", 0)
    shapes = {"lower": shape} if method == "fprop" or layer.pool else {}
    if method == "bprop":
        shapes = {"dupper": Level.above(shape, layer.level, layer.pool).upper, **shapes}
    shapes |= {"weights": shape[:2]} if weighted else {}
    options |= {"inference": True} if method == "fprop" else {"input_shape": shape}

    def inputs(rng: np.random.Generator) -> list[Any]:
        return [make(rng, *entry) for entry in shapes.items()]

    text = f"{text}{list(shape)}{', weights' * weighted}"
    return Case(layer, method, text, inputs, options, (offset, 3 * offset), named=tuple(shapes)[1:])


def aggregate_case(
    layer: Aggregate, method: str, shape: Shape, dtype: str = "float32", data: str = "ties", **options: Any
) -> Case:
    def make(rng: np.random.Generator, name: str, shape: Shape) -> Array:
        if name == "weights":
            return _weights(rng, shape)
        return scores(rng, shape, dtype, data) if name == "lower" else random_array(rng, shape, dtype)

    return _case(layer, method, shape, f"{data} {dtype}", make, **{"weighted": True, **options})


def tangent_case(pool: bool, shape: Shape, dtype: str) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        return [random_array(rng, shape, dtype), scores(rng, shape, dtype, "awkward"), _weights(rng, shape)]

    return Case(AverageTangent(2, 0.9, pool), "__call__", f"{dtype}{list(shape)}", inputs)


def cases() -> Iterator[Case]:
    def both(layer: Aggregate, shape: Shape, *arguments: str, **options: Any) -> list[Case]:
        return [aggregate_case(layer, method, shape, *arguments, **options) for method in ("fprop", "bprop")]

    for pool in (True, False):
        yield from both(Aggregate(1, pool=pool), (5, 3, 37, 41), "float16", weighted=False, offset=1)
        yield from both(Aggregate(2, pool=pool), (11, 37, 6, 8), "float16")
        yield from both(Aggregate(1, norm=0.5, pool=pool), (2, 3, 70, 128), "float32", "awkward")
        yield from both(Aggregate(3, norm=0, pool=pool), (5, 7, 9, 11), "float32", "awkward")
        yield from both(Aggregate(4, norm=1, pool=pool), (3, 6, 8, 7))
        yield from both(Aggregate(70, pool=pool), (3, 2, 4, 5))
        yield from both(Aggregate(2, pool=pool), (3, 3, 5, 6), "float64", "awkward")
        yield from both(Aggregate(1, pool=pool), (1, 2, 3, 2051), "float32", "awkward")  # too wide for a block
        for shape in ((2, 3, 1, 9), (2, 3, 9, 2), (2, 2, 1, 1), (2, 3, 0, 4), (0, 3, 4, 4)):
            yield from both(Aggregate(1, pool=pool), shape)
        for data in ("ties", "awkward"):
            yield aggregate_case(Aggregate(2, pool=pool), "bprop", (3, 4, 10, 9), data=data, alpha=0.7, beta=-0.3)
    for level, data in ((1, "ties"), (2, "awkward")):
        yield from both(Aggregate(level, pool=False), (2, 3, 11, 1025), "float16", data, offset=1)
    yield aggregate_case(Aggregate(2, pool=False), "bprop", (3, 2, 7, 1100), alpha=0.7, beta=-0.3)
    yield from both(Aggregate(1), (2, 2, 35, 900), "bfloat16", offset=3)
    yield tangent_case(True, (3, 4, 8, 7), "float16")
    yield tangent_case(True, (3, 4, 5, 6), "float64")
    yield tangent_case(False, (3, 4, 8, 7), "float32")


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer = Aggregate(dice.size(5), norm=dice.choice((0, 0.9, 1)), pool=dice.flag())
    method, data = dice.method(), dice.choice(("ties", "awkward"))
    options = {"weighted": dice.flag(), "offset": dice.offset(), **(dice.blend() if method == "bprop" else {})}
    return aggregate_case(layer, method, dice.volume(), dice.dtype(), data, **options)


_LOWER, _WEIGHTS = np.ones((2, 3, 4, 5), np.float32), np.ones((2, 3), np.float32)
_UPPER = np.ones((3, 4, 2, 3), np.float32)


def _fprop(*arrays: Array) -> Callable[[Any], object]:
    return lambda put: Aggregate(1).fprop(*map(put, arrays))


def _bprop(level: int, dupper: Array, **keywords: Any) -> Callable[[Any], object]:
    return lambda put: Aggregate(level).bprop(put(dupper), lower=put(_LOWER), **keywords)


BAD_CALLS = [
    BadCall(ValueError, "level is 0, but must be at least 1", lambda _: Aggregate(0)),
    BadCall(ValueError, "norm is nan, but must be finite and not negative", lambda _: Aggregate(1, norm=np.nan)),
    BadCall(TypeError, "pool is 1", lambda _: Aggregate(1, pool=1)),  # type: ignore[arg-type]
    BadCall(ValueError, r"lower has shape \(3, 4, 5\), but must be 4-D", _fprop(_LOWER[0])),
    BadCall(TypeError, "lower has type int32", _fprop(_LOWER.astype(np.int32))),
    BadCall(TypeError, "weights has type int64", _fprop(_LOWER, _WEIGHTS.astype(np.int64))),
    BadCall(ValueError, r"weights has shape \(3, 2\), but must be \(2, 3\)", _fprop(_LOWER, _WEIGHTS.T)),
    BadCall(
        ValueError,
        r"out\[1\] has shape \(2, 3\), but must be \(3, 4\)",
        lambda put: Aggregate(1).fprop(put(_LOWER), out=(put(_UPPER), put(_WEIGHTS))),
    ),
    BadCall(ValueError, "bprop needs lower", lambda put: Aggregate(1).bprop(put(_UPPER))),
    BadCall(ValueError, "bprop needs the input's shape", lambda put: Aggregate(1, pool=False).bprop(put(_UPPER))),
    BadCall(ValueError, r"dupper has shape \(3, 4, 2, 3\), but must be \(2, 3, 2, 3\)", _bprop(2, _UPPER)),
    BadCall(TypeError, "dupper has type float16, but must be float32", _bprop(1, _UPPER.astype(np.float16))),
    BadCall(ValueError, r"lower has .* must be \(2, 3, 3, 5\)", _bprop(1, _UPPER, input_shape=(2, 3, 3, 5))),
]


def benchmarks_for(layer: Aggregate, shape: Shape, dtype: str) -> Iterator[Benchmark]:
    def make(rng: np.random.Generator, name: str, shape: Shape) -> RepeatedArray:
        return (
            RepeatedArray.of(_weights(rng, shape) + 0.5)
            if name == "weights"
            else RepeatedArray.random(rng, shape, dtype)
        )

    sampler = partial(sample_patches, 2 ** (layer.level - 1))
    for method in ("fprop", "bprop"):
        case = _case(layer, method, shape, dtype, make, weighted=layer.level > 1)
        yield Benchmark(
            f"level {layer.level}{'' if layer.pool else ' unpooled'} {label(shape, dtype)} {method}",
            case,
            sampler=sampler,
        )


def benchmarks() -> Iterator[Benchmark]:
    for level_0, dtype in benchmark_volumes():
        yield from benchmarks_for(Aggregate(1), level_0, dtype)
        yield from benchmarks_for(Aggregate(2), below(2, level_0), dtype)
        yield from benchmarks_for(Aggregate(2, pool=False), below(3, level_0), dtype)


TINY = [aggregate_case(Aggregate(2), method, (2, 2, 4, 4)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(
    Aggregate, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY
)
