"""The cases of the matcher's stages, and its bad calls. Its timings are in matcher_timings.py."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Case, Declaration, Op, random_array
from pycudaops.matching import Matcher
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import DEPTH, CutPatches, DescribePixels, PackDescriptors
from pycudaops.matching.stillness import ScoreStandingStill
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.timing.matcher_timings import timings


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def correlation_case(sides: Shape, depth: int, radius: float | None = None, small: bool = False) -> Case:
    """Each patch is planted, with noise, in a block of its own, so that rounding cannot change what is best."""
    grid = sides[0] // 4, sides[1] // 4

    def inputs(rng: np.random.Generator) -> list[Array]:
        patches, positions = (unit(rng.standard_normal((*shape, depth))) for shape in (grid, sides))
        y, x = 4 * np.indices(grid) + rng.integers(1, 3, size=(2, *grid))
        positions[y, x] = unit(patches + rng.uniform(0, 0.4, (*grid, 1)) * positions[y, x])
        return [patches.astype(np.float16), positions.astype(np.float16)]

    return Case(Correlate(radius, small), "__call__", f"{list(grid)} in {list(sides)} of length {depth}", inputs)


def _image_case(downscale: int, shape: Shape, dtype: str) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        return [rng.uniform(0, 60, shape).astype(dtype)]

    return Case(DescribePixels(downscale), "__call__", f"{dtype}{list(shape)}", inputs, {"gain": 1.5}, offsets=(1, 1))


def _normal_case(op: Op, shape: Shape, dtype: str) -> Case:
    return Case(op, "__call__", f"{dtype}{list(shape)}", lambda rng: [random_array(rng, shape, dtype)], offsets=(1, 0))


def _still_case(grid: Shape, sides: Shape) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        return [unit(rng.random((*shape, DEPTH)) ** 3).astype(np.float16) for shape in (grid, sides)]

    return Case(ScoreStandingStill(), "__call__", f"{list(grid)} in {list(sides)}", inputs)


def cases() -> Iterator[Case]:
    yield _image_case(2, (37, 70, 3), "uint8")
    yield _image_case(1, (8, 9, 4), "uint8")
    yield _image_case(3, (65, 32, 2), "uint8")
    yield _image_case(2, (33, 20, 1), "float32")
    for dense in (False, True):
        yield _normal_case(CutPatches(dense, half=True), (13, 22, 8), "float32")
    for dtype, depth in (("float32", 128), ("float16", 48), ("float64", 3)):
        yield _normal_case(PackDescriptors(), (5, 7, depth), dtype)
    for sides, depth in (((13, 18), 144), ((25, 67), 48), ((30, 27), 48), ((6, 7), 48), ((9, 12), 176)):
        yield correlation_case(sides, depth)
    for sides, depth, radius in (((13, 18), 144, 2), ((41, 139), 48, 9.5), ((30, 70), 48, 66), ((29, 12), 176, 5)):
        yield correlation_case(sides, depth, radius)
    yield correlation_case((25, 67), 144, small=True)
    yield _still_case((15, 19), (62, 77))
    yield _still_case((5, 7), (10, 15))


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    downscale = dice.size(4)
    rows, columns = (8 * downscale + dice.size(120) for _ in "yx")
    if dice.flag():
        return _image_case(downscale, (rows, columns, dice.size(4)), dice.choice(("uint8", "float32")))
    return _normal_case(CutPatches(dense=dice.flag(), half=True), (rows, columns, 8), "float32")


_IMAGE, _PATCHES, _POSITIONS = np.zeros((20, 30), np.uint8), np.ones((2, 2, 4)), np.ones((8, 8, 4))


def _match(a: Any) -> Callable[[Any], object]:
    return lambda _: Matcher().match(a, _IMAGE)


def _descriptors(d1: Array, d2: Array) -> Callable[[Any], object]:
    return lambda put: Matcher().match_descriptors(put(d1), put(d2))


BAD_CALLS = [
    BadCall(ValueError, "downscale is 0, but must be at least 1", lambda _: Matcher(downscale=0)),
    BadCall(TypeError, "downscale is 1.5", lambda _: Matcher(downscale=1.5)),  # type: ignore[arg-type]
    BadCall(ValueError, "max_scale is 0.5, but must be finite and at least 1", lambda _: Matcher(max_scale=0.5)),
    BadCall(ValueError, "max_rotation is -45", lambda _: Matcher(max_rotation=-45)),
    BadCall(ValueError, "max_motion is 0, but must be finite and positive", lambda _: Matcher(max_motion=0)),
    BadCall(ValueError, "max_motion is 9, .* None in a search", lambda _: Matcher(max_motion=9, max_rotation=45)),
    BadCall(ValueError, "device is 'cuda'", lambda _: Matcher(device="cuda")),
    BadCall(TypeError, "a is a str, but must be a NumPy array", _match("a.png")),
    BadCall(ValueError, r"a has shape \(3, 20, 30\), .* Move the channels last", _match(np.stack([_IMAGE] * 3))),
    BadCall(ValueError, "at most 100 megapixels", _match(np.broadcast_to(_IMAGE[0, 0], (10001, 10000)))),
    BadCall(TypeError, "a has type complex64", _match(_IMAGE.astype(np.complex64))),
    BadCall(ValueError, "a holds NaN", _match(_IMAGE * np.nan)),
    BadCall(ValueError, "a holds an infinity", _match(_IMAGE + np.inf)),
    BadCall(ValueError, "a is 30 x 15, but must be at least 16 a side. .* --downscale 1", _match(_IMAGE[:15])),
    BadCall(TypeError, "d1 has type int64", _descriptors(_PATCHES.astype(np.int64), _POSITIONS)),
    BadCall(ValueError, r"d2 has shape \(5, 8, 4\), .* at least 6 a side", _descriptors(_PATCHES, _POSITIONS[:5])),
    BadCall(ValueError, "d2 has length 3, but must have that of d1, 4", _descriptors(_PATCHES, _POSITIONS[..., :3])),
]

DECLARATION = Declaration(Matcher, cases, bad_calls=BAD_CALLS, random_case=random_case, timings=timings)
