"""The cases of the flow's stages, and its bad calls. Its timings are in flow_timings.py.

Motions and slopes are multiples of a power of two, so that rounding cannot decide which pixel they land on.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import BadCall, Case, Declaration, Op
from pycudaops.flow import (
    Flow,
    align,
    colour,
    describe,
    fit,
    grid,
    guess,
    hints,
    levels,
    masks,
    noise,
    overlap,
    refine,
    repeats,
    search,
    seeds,
    strays,
)
from pycudaops.matching.levels import count_bests
from pycudaops.testing.cases.dice import Dice
from pycudaops.testing.timing.flow_timings import timings


class _Scene:
    """Makes up the arrays of one level, for `pairs` of frames of `rows` and `columns`."""

    def __init__(self, rng: np.random.Generator, shape: Shape) -> None:
        self.rng, (pairs, *sides) = rng, shape
        self.pixel_grid, self.seed_grid = (2 * pairs, *sides), grid.halved((2 * pairs, *sides))
        grains = rng.integers(40 * grid.STEPS, size=(*shape, 4), dtype=np.uint16)
        self.a = describe.Filter((1, 6, 1), 1)(grains)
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
        others = self.rng.uniform(-0.1, 1, (*self.seed_grid, 2)).clip(0, 1) * (1, 0.5)
        return np.concatenate([self._near(self.seed_grid, 0.2), others], axis=-1, dtype=np.float32)

    def models(self) -> Array:
        slopes = np.rint(self.rng.normal(0, 8, (*self.seed_grid, 4))) / 32
        weights, settled = self.rng.random((2, *self.seed_grid, 1))
        return np.concatenate([self._near(self.seed_grid, 1), slopes, weights, settled < 0.3], axis=-1, dtype="float32")

    def noise(self) -> Array:
        return np.asarray(self.rng.integers(8, size=(len(self.a), 2)) / (2, 16), np.float32)

    def cells(self) -> Array:
        return grid.nearest(self._near((2 * len(self.a), 3, 4), 2))

    def guess(self) -> Array:
        """Return one for the seeds of the next finer level."""
        return np.where(self.rng.random((*self.pixel_grid, 1)) < 0.3, np.nan, 2 * self.flow())

    def tiles(self, missing: float = 0) -> Array:
        """Return a motion for each tile of 8 x 8 pixels, or else NOWHERE."""
        motions = grid.nearest(self.flow())[:, ::8, ::8]
        return np.where(self.rng.random((*motions.shape[:3], 1)) < missing, np.int32(strays.NOWHERE), motions)

    def pattern(self) -> list[Array]:
        """Return frames that repeat on the left, priors, and a field in which many have matched the next repeat."""
        y, x = np.indices(self.a.shape[1:3])[..., None]
        waves = (np.sin((x - u) * np.pi / 3) * np.sin((y - v) * np.pi / 3) for u, v in ((0, 0), (2, 1)))
        a, b = (
            (4 * own + (x < 0.7 * x.max()) * 800 * (1 + wave))
            for own, wave in zip((self.a, self.b), waves, strict=True)
        )
        field = grid.nearest(self._near(self.seed_grid, 0.2)) + 6 * self.rng.integers(2, size=(*self.seed_grid, 2))
        return [a.astype(np.uint16), b.astype(np.uint16), self.models(), field.astype(np.int32)]

    def known(self, where: Shape | None = None) -> Array:
        return self.rng.random(where or self.a.shape[:3]) < 0.95

    def alignments(self) -> Array:
        """Each has an area that is a power of two."""
        kinds = [(3, -2, 0, 1, -1, 0, 0, 0), (-4, -7, 1, 0, 0, 1, 0, 0), (0,) * 8, (2, 9, -1, 0.5, -0.5, -1, 0, 0)]
        return np.asarray(self.rng.permutation(kinds)[: len(self.a)], np.float32)

    def given_guess(self, planar: bool, dtype: str) -> Array:
        """Return a caller's guess that is near to an alignment, with holes."""
        motions = align.motion_at(self.alignments(), *grid.coordinates(self.a.shape))
        motions += np.split(self.flow(strays=0), 2)[0]
        motions.flat[::17], motions.flat[::43] = np.nan, np.inf
        return np.moveaxis(motions, 3, 1 if planar else 3).astype(dtype, order="C")

    def moments(self, passes: int) -> list[Array]:
        """Return moments after some passes, and the decays for the next. They are scaled to about 1."""
        moments, *decays, _ = fit.StartMoments()(self.seeds(), self.models(), *self.guides(), 0 * self.noise())
        decays = [np.sqrt(np.sqrt(each)) for each in decays]
        for n in range(passes):
            moments = fit.SpreadMoments()(moments, decays[n % 2]) / 8
        return [moments / 8, decays[passes % 2]]

    def linearised(self) -> list[Array]:
        flow = self.flow()
        return [self.a, self.b, refine.WarpTarget()(self.a, self.b, flow), flow, self.models(), self.noise()]

    def system(self) -> list[Array]:
        flow = (arrays := self.linearised())[3]
        return [refine.Linearise()(*arrays), flow]

    def judged(self) -> list[Array]:
        return [self.a, self.b, self.b // 2, self.known(), self.known(), self.flow(), self.seeds()]

    def signs(self) -> list[Array]:
        shrunk = [masks.JudgePixels(0)(*self.judged())[0]]
        for _ in range(masks.WIDE_LEVEL):
            shrunk.append(describe.Filter((1, 3, 3, 1), 2)(shrunk[-1]))
        return [shrunk[0], shrunk[masks.NEAR_LEVEL], shrunk[-1], self.noise()]

    def greys(self) -> list[Array]:
        """Some parts are flat, faint, striped, unrelated or still."""
        greys, (rows, columns) = self.a.copy(), self.a.shape[1:3]
        greys[:, : rows // 2, :, 1] = greys[:, : rows // 2, :, 0]
        greys[:, :, : columns // 2, 2] = greys[:, :, : columns // 2, 0]
        greys[:, : rows // 3, : columns // 3] = greys[:, :1, : columns // 3]
        greys[:, :, -columns // 3 :] //= 8
        greys[:, -rows // 3 :, -columns // 3 :] = 0
        greys[..., 3] = masks.SET * self.known()
        return [greys, self.noise()]

    def counts(self) -> list[Array]:
        """The third pair, if there is one, has no texture."""
        shape = 2, len(self.a), 2, 16, 4
        counts = self.rng.integers((900, 200, 400, 3000), size=shape) * (self.rng.random(shape) < 0.7)
        counts[:, 2:] = 0
        return list(counts.astype(np.int32))


def _stage_cases(shape: Shape) -> Iterator[Case]:
    def case(op: Op, inputs: Callable[[_Scene], Sequence[Array]], exact: bool = False, note: str = "") -> Case:
        return Case(op, "__call__", f"{list(shape)}{note}", lambda rng: inputs(_Scene(rng, shape)), exact=exact)

    for taps, stride in (((1, 6, 1), 1), ((1, 3, 3, 1), 2), ((1, 4, 6, 4, 1), 2)):
        yield case(describe.Filter(taps, stride), lambda s: [100 * s.a], exact=True)
    yield case(describe.DescribeForSearch(), lambda s: [10 * s.a], exact=True)
    yield case(hints.ShrinkGrey(1.3125), lambda s: [s.a])

    top, lower = (1, 0, 70), (1, 1, 64)  # the fields of a `LevelOp`
    for round_ in (search.SearchRound(*top, 0, 0), search.SearchRound(*top, 1, 4), search.SearchRound(*lower, 3, 1)):
        yield case(round_, lambda s: [*s.descriptors(), s.models(), s.field()], exact=True)
    yield case(
        search.SearchRound(*lower, 0, 0),
        lambda s: [*s.descriptors(), s.models(), s.field(), s.cells(), s.guess(), s.tiles(missing=0.5)],
        exact=True,
    )
    yield case(search.PolishSeeds(), lambda s: [*s.descriptors(), s.models(), s.field()])
    yield case(strays.FindStrays(), lambda s: [*s.descriptors(), 3 * s.flow(), s.noise()], exact=True)

    yield case(repeats.FindOffsets(*top), lambda s: [*s.pattern()[:2], s.guess()], exact=True)
    yield case(repeats.PreferOrigins(*top), lambda s: [*s.pattern(), s.guess(), s.tiles() // 2], exact=True)
    yield case(repeats.PreferOrigins(*lower), _Scene.pattern, exact=True)

    yield case(noise.MeasureNoise(scale=1), lambda s: [s.a, s.b, s.seeds()])
    yield case(noise.MeasureNoise(scale=2), lambda s: [s.a, s.b, s.seeds()[:, ::2, ::2].copy()])

    yield case(seeds.StartPriors(*top), lambda s: [s.a, s.cells(), s.guess()], exact=True)
    yield case(seeds.InheritPriors(), lambda s: [s.flow(), s.models(), s.seeds()], exact=True)
    yield case(seeds.WeighSeeds(), lambda s: [s.seeds()])

    yield case(fit.StartMoments(), lambda s: [s.seeds(), s.models(), *s.guides(), s.noise()])
    yield case(
        fit.StartMoments(), lambda s: [s.seeds(), s.models(), *s.guides(), s.noise(), s.models()], note=", again"
    )
    for passes in (0, 3):
        yield case(fit.SpreadMoments(), partial(_Scene.moments, passes=passes), note=f", after {passes}")
    yield case(fit.SolveFits(), lambda s: [s.moments(2)[0], s.seeds(), s.models(), s.seeds()[..., 2].copy()])
    yield case(fit.BlendFits(), lambda s: [s.models(), s.a, s.b])

    yield case(refine.WarpTarget(), lambda s: [s.a, s.b, s.flow()])
    yield case(refine.Linearise(), _Scene.linearised)
    for sweeps in (2, 10):
        yield case(refine.Relax(sweeps), _Scene.system)

    for seed_level in (0, 1):
        yield case(masks.JudgePixels(seed_level), _Scene.judged, exact=True)
    yield case(masks.FindValid(), _Scene.signs, exact=True)
    yield case(overlap.CountAlike(1, correlation=0.8), _Scene.greys, exact=True)
    yield case(overlap.CountAlike(2, correlation=0.6), lambda s: [*s.greys(), (s.seeds() - 0.7).clip(0)], exact=True)
    yield case(overlap.JudgeOverlap(), _Scene.counts)

    yield case(align.AlignFrame(), lambda s: [s.a, s.known(), s.alignments()], exact=True)
    yield case(align.UndoAlignment(), lambda s: [s.flow(), s.known(s.pixel_grid), s.alignments()])

    def guess_cases(planar: bool, dtype: str) -> Iterator[Case]:
        yield case(guess.FitGuess(planar), lambda s: [s.given_guess(planar, dtype)], note=f" {dtype}")
        yield case(
            guess.SpreadGuess(planar), lambda s: [s.given_guess(planar, dtype), s.alignments()], note=f" {dtype}"
        )

    for planar, dtype in ((False, "float32"), (True, "float16")):
        yield from guess_cases(planar, dtype)
        yield case(
            masks.WriteMotion(shape[:1], planar, not planar),
            lambda s: [s.flow(), s.known(s.pixel_grid), np.array([0.9, 0.01, 1], np.float32)[: len(s.a)]],
            exact=True,
        )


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


_TILED = fit.SpreadMoments | refine.Linearise | refine.Relax | overlap.CountAlike | strays.FindStrays


def random_case(seed: int) -> Case:
    dice = Dice(seed)
    stage: Case = dice.choice(list(_stage_cases((dice.size(3), 15 + dice.size(70), 15 + dice.size(120)))))
    return stage


_IMAGE = np.zeros((20, 30, 3), np.uint8)


def _guess(flow: Array) -> Callable[[Any], object]:
    return lambda put: Flow().estimate(put(_IMAGE), put(_IMAGE), guess=put(flow))


def _estimate(a: Array, b: Array | None = None, layout: str = "HWC") -> Callable[[Any], object]:
    return lambda put: Flow(layout=layout).estimate(put(a), put(a if b is None else b))


BAD_CALLS = [
    BadCall(ValueError, "quality is 'good'", lambda _: Flow(quality="good")),
    BadCall(ValueError, "layout is 'NCHW'", lambda _: Flow(layout="NCHW")),
    BadCall(TypeError, "detect_cuts is 1", lambda _: Flow(detect_cuts=1)),  # type: ignore[arg-type]
    BadCall(ValueError, "max_scale is 0.5, but must be from 1 to 8", lambda _: Flow(max_scale=0.5)),
    BadCall(ValueError, "max_rotation is -1", lambda _: Flow(max_rotation=-1)),
    BadCall(ValueError, r"guess has shape \(2, 20, 30\), but must be \(20, 30, 2\)", _guess(np.zeros((2, 20, 30)))),
    BadCall(TypeError, "guess has type int64", _guess(np.zeros((20, 30, 2), np.int64))),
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
