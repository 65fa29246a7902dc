"""RadialMask's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration, random_array
from pycudaops.layers.radial_mask import RadialMask
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.volumes import benchmark_volumes, label
from pycudaops.testing.checks.samples import RepeatedArray, sample_patches


def _targets(rng: np.random.Generator, shape: Shape) -> Array:
    """Half are whole numbers, which puts positions exactly on a whole radius. A few are NaN or infinite."""
    targets = rng.uniform(-2, np.array(shape[:1:-1]) + 2, (*shape[:2], 2))
    targets = np.where(rng.random((*shape[:2], 1)) < 0.5, targets.round(), targets)
    special = rng.choice([np.nan, np.inf], size=targets.shape)
    return np.where(rng.random(targets.shape) < 0.1, special, targets).astype(np.float32)


def _case(
    layer: RadialMask, method: str, text: str, inputs: Any, in_place: bool, offset: int = 0, **keywords: Any
) -> Case:
    keywords |= {"inference": True} if method == "fprop" else {}
    text += ", in place" * in_place
    return Case(
        layer, method, text, inputs, keywords, (offset, offset), named=("targets",), in_place=0 if in_place else None
    )


def mask_case(
    layer: RadialMask, method: str, shape: Shape, dtype: str = "float32", in_place: bool = False, **options: Any
) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        return [random_array(rng, shape, dtype), _targets(rng, shape)]

    return _case(layer, method, f"{dtype}{list(shape)}", inputs, in_place, **options)


def cases() -> Iterator[Case]:
    weak, strong = RadialMask(2.5, strength=0.5), RadialMask(5, strength=1.6)
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        yield mask_case(strong, "fprop", (3, 5, 13, 17), dtype, in_place=True)
        yield mask_case(weak, "bprop", (4, 5, 16, 24), dtype)
    yield mask_case(strong, "fprop", (5, 7, 1, 9), "float16")
    yield mask_case(weak, "fprop", (3, 4, 9, 3), "float16", in_place=True, offset=2)
    yield mask_case(strong, "bprop", (3, 4, 9, 11), in_place=True, alpha=0.7, beta=-0.3)
    for layer in (RadialMask(0), RadialMask(3, strength=0), RadialMask(1e30, strength=2)):
        yield mask_case(layer, "fprop", (4, 4, 7, 9))
    for shape in ((66000, 1, 1, 1), (2, 3, 0, 4), (0, 3, 4, 4)):
        yield mask_case(weak, "fprop", shape)


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer = RadialMask(dice.size(40) / 2, strength=dice.uniform(0, 2))
    return mask_case(
        layer, dice.method(), dice.volume(), dice.dtype(), dice.flag(), offset=dice.offset(), **dice.blend()
    )


_CORR, _TARGETS = np.ones((2, 3, 4, 5), np.float32), np.ones((2, 3, 2), np.float32)


def _fprop(corr: Array, targets: Array) -> Callable[[Any], object]:
    return lambda put: RadialMask(2).fprop(put(corr), put(targets))


BAD_CALLS = [
    BadCall(ValueError, "radius is -1, but must be finite and not negative", lambda _: RadialMask(-1)),
    BadCall(ValueError, "strength is inf", lambda _: RadialMask(1, strength=np.inf)),
    BadCall(ValueError, "corr has shape .* must be 4-D", _fprop(_CORR[0], _TARGETS)),
    BadCall(TypeError, "corr has type int64", _fprop(_CORR.astype(np.int64), _TARGETS)),
    BadCall(TypeError, "targets has type int64", _fprop(_CORR, _TARGETS.astype(np.int64))),
    BadCall(ValueError, r"targets has shape \(2, 3\), but must be \(2, 3, 2\)", _fprop(_CORR, _TARGETS[..., 0])),
    BadCall(ValueError, "bprop needs targets", lambda put: RadialMask(2).bprop(put(_CORR))),
    BadCall(
        ValueError,
        r"input_shape is \(2, 3, 4, 4\), but must be \(2, 3, 4, 5\)",
        lambda put: RadialMask(2).bprop(put(_CORR), targets=put(_TARGETS), input_shape=(2, 3, 4, 4)),
    ),
]


def benchmarks_for(shape: Shape, dtype: str) -> Iterator[Benchmark]:
    def inputs(rng: np.random.Generator) -> list[RepeatedArray]:
        return [RepeatedArray.random(rng, shape, dtype), RepeatedArray.of(_targets(rng, shape))]

    layer, sampler = RadialMask(20, strength=0.1), partial(sample_patches, 0)  # Weak, so that repeats leave no zeros.
    for method, name in (("fprop", "fprop in place"), ("bprop", "bprop")):
        case = _case(layer, method, f"{dtype}{list(shape)}", inputs, in_place=method == "fprop")
        yield Benchmark(f"{label(shape, dtype)} {name}", case, sampler=sampler)


def benchmarks() -> Iterator[Benchmark]:
    for shape, dtype in benchmark_volumes():
        yield from benchmarks_for(shape, dtype)


TINY = [mask_case(RadialMask(2), method, (2, 2, 4, 4)) for method in ("fprop", "bprop")]
DECLARATION = Declaration(
    RadialMask, cases, bad_calls=BAD_CALLS, random_case=random_case, benchmarks=benchmarks, tiny=TINY
)
