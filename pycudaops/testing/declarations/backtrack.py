"""Backtrack's cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration
from pycudaops.layers.backtrack import Backtrack
from pycudaops.layers.pyramid.level import Level
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.cases.volumes import below, benchmark_volumes, label, scores
from pycudaops.testing.checks.samples import RepeatedArray, sample_patches


def _case(layer: Backtrack, shape: Shape, text: str, make: Callable[..., Any], offset: int = 0) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        return [make(rng, Level.above(shape, layer.level).upper), make(rng, shape)]

    return Case(layer, "fprop", f"{text}{list(shape)}", inputs, {}, (offset, 3 * offset), exact=True, in_place=1)


def backtrack_case(
    layer: Backtrack, shape: Shape, dtype: str = "float32", data: str = "awkward", offset: int = 0
) -> Case:
    return _case(layer, shape, f"{data} {dtype}", partial(scores, dtype=dtype, data=data), offset)


def cases() -> Iterator[Case]:
    for exclude in (True, False):
        first, second, fourth = (Backtrack(level, exclude_borders=exclude) for level in (1, 2, 4))
        yield backtrack_case(first, (2, 3, 101, 203), "float16", offset=1)
        yield backtrack_case(second, (3, 4, 64, 256), "float16", "ties")
        yield backtrack_case(fourth, (5, 9, 12, 15))
        yield backtrack_case(second, (2, 3, 33, 20), "float64")
        for shape in ((2, 3, 1, 9), (2, 3, 9, 1), (2, 2, 2, 2), (2, 3, 0, 4), (0, 3, 4, 4)):
            yield backtrack_case(first, shape)
        # In tiles: a few large maps, and rows too wide for a block.
        yield backtrack_case(first, (1, 2, 259, 262))
        yield backtrack_case(first, (2, 1, 3, 4101), offset=1)
        yield backtrack_case(first, (1, 1, 33000, 2), "float16")
    yield backtrack_case(Backtrack(1), (2, 1, 35, 900), "bfloat16", offset=3)
    yield backtrack_case(Backtrack(70), (2, 2, 5, 5))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer = Backtrack(dice.size(5), exclude_borders=dice.flag())
    return backtrack_case(layer, dice.volume(), dice.dtype(), dice.choice(("ties", "awkward")), dice.offset())


_LOWER, _UPPER = np.ones((2, 3, 4, 5), np.float32), np.ones((3, 4, 2, 3), np.float32)


def _fprop(level: int, upper: Array, lower: Array = _LOWER) -> Callable[[Any], object]:
    return lambda put: Backtrack(level).fprop(put(upper), put(lower))


def _onto_itself(put: Any) -> None:
    volume = put(_LOWER[:, :, :1, :1])
    Backtrack(2).fprop(volume, volume)


BAD_CALLS = [
    BadCall(ValueError, "level is -1, but must be at least 1", lambda _: Backtrack(-1)),
    BadCall(TypeError, "exclude_borders is 0", lambda _: Backtrack(1, exclude_borders=0)),  # type: ignore[arg-type]
    BadCall(ValueError, r"upper has .* but must be \(2, 3, 2, 3\), as the level is 2", _fprop(2, _UPPER)),
    BadCall(ValueError, r"upper has shape \(3, 4, 2, 2\), but must be \(3, 4, 2, 3\)", _fprop(1, _UPPER[..., :2])),
    BadCall(TypeError, "upper has type float16, but must be float32", _fprop(1, _UPPER.astype(np.float16))),
    BadCall(ValueError, "lower has shape .* must be 4-D", _fprop(1, _UPPER, _LOWER[0])),
    BadCall(TypeError, "lower has type uint8", _fprop(1, _UPPER, _LOWER.astype(np.uint8))),
    BadCall(ValueError, "lower overlaps upper, but must be separate memory", _onto_itself),
]


def benchmark_for(level: int, shape: Shape, dtype: str) -> Benchmark:
    case = _case(Backtrack(level), shape, dtype, partial(RepeatedArray.random, dtype=dtype))
    return Benchmark(f"level {level} {label(shape, dtype)}", case, sampler=partial(sample_patches, 2 ** (level - 1)))


def benchmarks() -> Iterator[Benchmark]:
    for level_0, dtype in benchmark_volumes():
        yield benchmark_for(1, level_0, dtype)
        top, *rest = (benchmark_for(level, below(level, level_0), dtype) for level in range(7, 1, -1))
        yield replace(top, label=f"levels 7 to 2 above {label(level_0, dtype)}", following=rest)


DECLARATION = Declaration(
    Backtrack,
    cases,
    bad_calls=BAD_CALLS,
    random_case=random_case,
    benchmarks=benchmarks,
    tiny=[backtrack_case(Backtrack(2), (2, 2, 4, 4), data="ties")],
)
