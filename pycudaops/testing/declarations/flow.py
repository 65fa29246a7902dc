"""The cases of the flow's stages, and its bad calls. Its timings are in flow_timings.py.

Motions and slopes are multiples of a power of two, so that rounding cannot decide which pixel they land on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Case, Declaration, Op
from pycudaops.flow import Flow, colour, describe, fit, grid, hints, levels, overlap, refine, search, seeds
from pycudaops.matching.levels import count_bests
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.timing.flow_timings import timings


class _Scene:
    """Makes up the arrays of one level, for `pairs` of frames of `rows` and `columns`."""

    def __init__(self, rng: np.random.Generator, shape: Shape) -> None:
        self.rng, (pairs, *sides) = rng, shape
        self.pixel_grid, self.seed_grid = (2 * pairs, *sides), grid.halved((2 * pairs, *sides))
        noise = rng.integers(40 * grid.STEPS, size=(*shape, 4), dtype=np.uint16)
        self.a = describe.Filter((1, 6, 1), 1)(noise)
        self.b = np.roll(self.a, (1, 2), axis=(1, 2)) + rng.integers(8, size=self.a.shape, dtype=np.uint16)

    def _near(self, where: Shape, spread: float, strays: float = 0.1) -> Array:
        """Return motions that are mostly near the true one, which is (2, 1) forward."""
        true = np.repeat([[2, 1], [-2, -1]], where[0] // 2, axis=0)[:, None, None]
        scales = np.where(self.rng.random((*where, 1)) < strays, 12, spread)
        return np.asarray(np.rint(32 * (true + scales * self.rng.standard_normal((*where, 2)))) / 32, np.float32)

    def descriptors(self) -> list[Array]:
        return [describe.DescribeForSearch()(6 * frame) for frame in (self.a, self.b)]

    def guides(self) -> list[Array]:
        return [frame[:, ::2, ::2].copy() for frame in (self.a, self.b)]

    def flow(self, strays: float = 0.1) -> Array:
        return self._near(self.pixel_grid, 0.2, strays)

    def field(self) -> Array:
        return grid.nearest(self._near(self.seed_grid, 1))

    def seeds(self) -> Array:
        weights = self.rng.uniform(-0.1, 1, (*self.seed_grid, 1)).clip(0, 1) * (1, 0)
        return np.concatenate([self._near(self.seed_grid, 0.2), weights], axis=-1, dtype=np.float32)

    def models(self) -> Array:
        slopes = np.rint(self.rng.normal(0, 8, (*self.seed_grid, 4))) / 32
        weights = self.rng.random((*self.seed_grid, 1)) * (1, 0)
        return np.concatenate([self._near(self.seed_grid, 1), slopes, weights], axis=-1, dtype=np.float32)

    def hints(self, where: Shape | None = None, scale: int = 16) -> Array:
        where = where or self.seed_grid
        others = self.rng.integers((257, 2), size=(*where, 2))
        return np.concatenate([grid.nearest(scale * self._near(where, 2)), others], axis=-1, dtype=np.int32)

    def moments(self, passes: int) -> list[Array]:
        """Return moments after some passes, and the decays for the next. They are scaled to about 1."""
        moments, *decays, _ = fit.StartMoments()(self.seeds(), self.models(), *self.guides())
        decays = [np.sqrt(np.sqrt(each)) for each in decays]
        for n in range(passes):
            moments = fit.SpreadMoments()(moments, decays[n % 2]) / 8
        return [moments / 8, decays[passes % 2]]

    def linearised(self) -> list[Array]:
        flow = self.flow()
        return [self.a, self.b, refine.WarpTarget()(self.a, self.b, flow), flow, self.models()]

    def system(self) -> list[Array]:
        flow = (arrays := self.linearised())[3]
        return [refine.Linearise()(*arrays), flow]

    def overlapping(self) -> list[Array]:
        """Return the frames at half size, the second of which is partly unrelated, and a flow."""
        a, b = self.guides()
        a[:, :, : a.shape[2] // 3] //= 8
        a[:, :5, -6:] = 0
        b[...] = np.roll(a, 1, axis=2)
        b[:, b.shape[1] // 2 :] = self.guides()[1][:, b.shape[1] // 2 :]
        return [a, b, self.flow(strays=0.02) * np.array([1, 0.125], np.float32)]

    def counts(self) -> Array:
        return np.array([[[900, 3], [1000, 50]], [[9, 0], [1000, 0]], [[0, 0], [0, 0]]], np.int32)[: len(self.a)]


def _stage_cases(shape: Shape) -> Iterator[Case]:
    def case(op: Op, inputs: Callable[[_Scene], Sequence[Array]], exact: bool = False, note: str = "") -> Case:
        return Case(op, "__call__", f"{list(shape)}{note}", lambda rng: inputs(_Scene(rng, shape)), exact=exact)

    for taps, stride in (((1, 6, 1), 1), ((1, 3, 3, 1), 2), ((1, 4, 6, 4, 1), 2)):
        yield case(describe.Filter(taps, stride), lambda s: [100 * s.a], exact=True)
    yield case(describe.DescribeForSearch(), lambda s: [10 * s.a], exact=True)
    yield case(hints.DescribeForHints(2), lambda s: [s.a])

    yield case(search.VetHints(1, 6), lambda s: [*s.descriptors(), s.hints((2 * shape[0], 3, 4), 1)], exact=True)
    yield case(search.VetHints(0, 1), lambda s: s.descriptors(), exact=True)
    for round_ in (search.SearchRound(0, 0, True), search.SearchRound(1, 4, False), search.SearchRound(3, 1, True)):
        yield case(round_, lambda s: [*s.descriptors(), s.models(), s.hints(), s.field()], exact=True)
    yield case(search.PolishSeeds(), lambda s: [*s.descriptors(), s.models(), s.field()])

    yield case(seeds.StartPriors(), lambda s: [s.hints()])
    yield case(seeds.InheritPriors(), lambda s: [s.flow(), s.models(), s.seeds()], exact=True)
    yield case(seeds.WeighSeeds(), lambda s: [s.seeds()])

    yield case(fit.StartMoments(), lambda s: [s.seeds(), s.models(), *s.guides()])
    yield case(fit.StartMoments(), lambda s: [s.seeds(), s.models(), *s.guides(), s.models()], note=", again")
    for passes in (0, 3):
        yield case(fit.SpreadMoments(), partial(_Scene.moments, passes=passes), note=f", after {passes}")
    yield case(fit.SolveFits(), lambda s: [s.moments(2)[0], s.models(), s.seeds()[..., 2].copy()])
    yield case(fit.BlendFits(), lambda s: [s.models(), s.a, s.b])

    yield case(refine.WarpTarget(), lambda s: [s.a, s.b, s.flow()])
    yield case(refine.Linearise(), _Scene.linearised)
    for sweeps in (2, 10):
        yield case(refine.Relax(sweeps), _Scene.system)

    yield case(overlap.CountOverlap(), _Scene.overlapping, exact=True)
    for planar in (False, True):
        yield case(overlap.WriteMotion(shape[:1], planar, not planar), lambda s: [s.flow(), s.counts()], exact=True)


def _level_cases(
    dtype: str, shape: Shape, planar: bool, scale: float, offset: float, kind: str = "waves"
) -> Iterator[Case]:
    def inputs(rng: np.random.Generator) -> list[Array]:
        values = rng.random(shape)
        if kind != "noise":
            values = 0.05 * values + 0.95 * np.sin(np.indices(shape).sum(axis=0) / 9) ** 2
        if kind == "sparse":
            values *= rng.random(shape) < 0.002
        images = (offset + scale * values).astype(dtype)
        if kind == "holes":
            images.flat[::17], images.flat[::23] = np.nan, np.inf
        return [images]

    def with_brightness(rng: np.random.Generator) -> list[Array]:
        return [images := inputs(rng)[0], levels.MeasureBrightness(planar)(images)]

    text = f"{dtype}{list(shape)}, {kind} from {offset} by {scale}"
    yield Case(levels.MeasureBrightness(planar), "__call__", text, inputs, offsets=(1, 0))
    yield Case(levels.ToLevels(planar), "__call__", text, with_brightness, exact=True)


def _matches_case(level_0: Shape, found: float) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        count, blocks = count_bests(level_0)
        i, j = np.indices(level_0[:2]).reshape(2, 1, -1)
        y, x = (4 * n + 2 + rng.choice([0, 1, 3, 15], (2, count), p=[0.3, 0.3, 0.2, 0.2]) for n in (i, j))
        pairs = np.ravel_multi_index((i, j, y, x), level_0, mode="clip")
        return [np.pad(pairs, [(0, 0), (0, blocks)]), rng.random((2, count)) < found]

    return Case(hints.SpreadMatches(level_0), "__call__", f"{found} found", inputs, exact=True)


def _colour_case(shape: Shape, scale: float) -> Case:
    def inputs(rng: np.random.Generator) -> list[Array]:
        flow = rng.normal(0, 5, (*shape, 2)).astype(np.float32)
        for step, special in ((7, 0.0), (8, -0.0), (29, np.nan), (31, np.inf), (37, 1e10)):
            flow.flat[::step] = special
        return [flow, colour.wheel()]

    return Case(colour.COLOUR, "__call__", str(list(shape)), inputs, {"scale": scale}, offsets=(1, 1), exact=True)


def cases() -> Iterator[Case]:
    yield from _level_cases("uint8", (2, 40, 50, 3), False, 255, 0)
    yield from _level_cases("uint8", (4, 33, 47), True, 30, 200)
    yield from _level_cases("uint8", (20, 90), False, 6, 16, "noise")
    yield from _level_cases("uint16", (70, 60, 2), False, 4095, 0, "sparse")
    yield from _level_cases("float32", (2, 3, 20, 21), True, 4.4, -2, "holes")
    yield from _level_cases("float32", (30, 40), True, 0.02, 0, "noise")
    yield from _level_cases("float16", (30, 40, 1), False, 0.2, 0)
    yield from _level_cases("float64", (30, 40), False, 1e-9, 0.5)
    yield _colour_case((2, 37, 51), scale=7.3)
    yield _matches_case((7, 9, 30, 37), 0.7)
    yield _matches_case((2, 2, 9, 9), 0.1)
    yield from _stage_cases((1, 16, 17))
    yield from _stage_cases((3, 21, 38))
    yield from (case for case in _stage_cases((1, 75, 93)) if isinstance(case.layer, _TILED))


_TILED = fit.SpreadMoments | refine.Linearise | refine.Relax | overlap.CountOverlap


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    stage: Case = dice.choice(list(_stage_cases((dice.size(3), 15 + dice.size(70), 15 + dice.size(120)))))
    return stage


_IMAGE = np.zeros((20, 30, 3), np.uint8)


def _estimate(a: Array, b: Array | None = None, layout: str = "HWC") -> Callable[[Any], object]:
    return lambda put: Flow(layout=layout).estimate(put(a), put(a if b is None else b))


BAD_CALLS = [
    BadCall(ValueError, "quality is 'good'", lambda _: Flow(quality="good")),
    BadCall(ValueError, "layout is 'NCHW'", lambda _: Flow(layout="NCHW")),
    BadCall(TypeError, "detect_cuts is 1", lambda _: Flow(detect_cuts=1)),  # type: ignore[arg-type]
    BadCall(ValueError, "device is 'cuda'", lambda _: Flow(device="cuda")),
    BadCall(ValueError, r"b has shape \(19, 30, 3\), but must have that of a", _estimate(_IMAGE, _IMAGE[1:])),
    BadCall(ValueError, "a is 30 x 15, but must be at least 16 a side", _estimate(_IMAGE[:15])),
    BadCall(ValueError, 'a has shape .* Give layout="CHW"', _estimate(_IMAGE.reshape(3, 20, 30))),
    BadCall(ValueError, 'a has shape .* Give layout="HWC"', _estimate(_IMAGE, layout="CHW")),
    BadCall(ValueError, r"a has shape \(1800,\), but must be \(H, W\)", _estimate(_IMAGE.ravel())),
    BadCall(TypeError, "a has type complex64", _estimate(_IMAGE.astype(np.complex64))),
    BadCall(ValueError, "at most 100 megapixels", lambda _: Flow().estimate(*[np.broadcast_to(0, (10001, 10000))] * 2)),
    BadCall(ValueError, "b holds NaN", lambda _: Flow().estimate(_IMAGE, _IMAGE * np.nan)),
]

DECLARATION = Declaration(Flow, cases, bad_calls=BAD_CALLS, random_case=random_case, timings=timings)
