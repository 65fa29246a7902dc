"""MergeMatches' cases, bad calls and benchmarks."""

from collections.abc import Callable, Iterator
from math import cos, radians, sin
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Benchmark, Case, Declaration
from pycudaops.layers.merge_matches import MergeMatches
from pycudaops.testing.cases.dice import Dice


def merge_case(layer: MergeMatches, blocks: Shape, cells: Shape, scale: float = 1, degrees: float = 0) -> Case:
    """The transformed image is turned about its centre, onto the accumulator's. Points and scores tie often."""
    c, s = (round(scale * part(radians(degrees)), 6) for part in (cos, sin))
    turn = np.array([[c, -s], [s, c]])
    shift = np.array(cells[::-1]) * layer.step / 2 - turn @ np.array(blocks[::-1]) * 2
    rot = [*np.column_stack([turn, shift]).tolist(), [0, 0, 1]]

    def inputs(rng: np.random.Generator) -> list[Array]:
        corres, merged = (rng.integers(20, size=(*shape, 6)).astype(np.float32) for shape in (blocks, cells))
        points = 4 * np.moveaxis(np.indices(blocks)[::-1], 0, -1) + rng.integers(-3, 8, size=(*blocks, 2))
        corres[..., layer.offset : layer.offset + 2] = points @ turn.T + shift
        corres[rng.random(corres.shape) < 0.02] = np.nan
        return [corres, merged]

    text = f"{list(blocks)} onto {list(cells)}"
    return Case(layer, "fprop", text, inputs, {"rot": rot}, (1, 1), exact=True, named=("merged",), in_place=1)


def cases() -> Iterator[Case]:
    for offset, step in ((0, 4), (2, 2), (2, 3)):
        for scale, degrees in ((1, 0), (2, 90), (2**0.5, 45), (0.5, 200)):
            yield merge_case(MergeMatches(offset, step), (13, 17), (30, 23), scale, degrees)
    for blocks, cells in (((1, 1), (3, 3)), ((0, 4), (3, 3)), ((3, 3), (0, 5)), ((1, 66000), (1, 66000))):
        yield merge_case(MergeMatches(0, 4), blocks, cells)
    yield merge_case(MergeMatches(0, 2**30), (3, 3), (2, 2), scale=1e-6)


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    layer, scale = MergeMatches(dice.choice((0, 2)), dice.size(8)), 2 ** dice.uniform(-1.5, 1.5)
    return merge_case(layer, dice.shape(60, 90), dice.shape(60, 90), scale, dice.uniform(0, 360))


_RECORDS = np.ones((2, 3, 6), np.float32)


def _fprop(rot: Any, corres: Array = _RECORDS, merged: Array = _RECORDS) -> Callable[[Any], object]:
    return lambda put: MergeMatches(0, 4).fprop(put(corres), rot, put(merged))


BAD_CALLS = [
    BadCall(ValueError, "offset is 1, but must be 0 or 2", lambda _: MergeMatches(1, 4)),
    BadCall(ValueError, "step is 0, but must be at least 1", lambda _: MergeMatches(0, 0)),
    BadCall(ValueError, r"step is 2147483648, but must be below 2\^31", lambda _: MergeMatches(0, 2**31)),
    BadCall(ValueError, "the determinant of rot is 0.0, but must be positive", _fprop(np.diag([1, 0, 1]))),
    BadCall(ValueError, "the determinant of rot is -2.0, but must be positive", _fprop(np.diag([-1, 2, 1]))),
    BadCall(ValueError, r"last row of rot is \[1.0, 1.0, 1.0\]", _fprop(np.tri(3))),
    BadCall(ValueError, "rot is .*nan.* must be finite", _fprop(np.diag([1, np.nan, 1]))),
    BadCall(ValueError, r"rot has shape \(2, 3\), but must be \(3, 3\)", _fprop(np.eye(2, 3))),
    BadCall(TypeError, "rot has type object", _fprop(None)),
    BadCall(TypeError, "corres has type float64, but must be float32", _fprop(np.eye(3), _RECORDS.astype(float))),
    BadCall(ValueError, r"merged has shape \(2, 3, 5\), but must be", _fprop(np.eye(3), merged=_RECORDS[..., :5])),
]


def benchmarks() -> Iterator[Benchmark]:
    for blocks, cells in (((96, 128), (136, 181)), ((764, 1018), (1080, 1440))):
        case = merge_case(MergeMatches(0, 4), blocks, cells, scale=2**0.5, degrees=45)
        yield Benchmark(f"{blocks[0]}x{blocks[1]} onto {cells[0]}x{cells[1]}", case)


DECLARATION = Declaration(
    MergeMatches,
    cases,
    bad_calls=BAD_CALLS,
    random_case=random_case,
    benchmarks=benchmarks,
    tiny=[merge_case(MergeMatches(0, 4), (2, 2), (2, 2))],
)
