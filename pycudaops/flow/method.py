"""The order of the flow's stages, and how much of each a size and a quality get. Both directions are found together.

The matcher first runs on shrunken frames, which bounds its quadratic cost, and its matches are hints of large motion.
Then each level of a pyramid is worked on, from the coarsest, with a seed on every second pixel:

1. search.py: PatchMatch (Barnes et al., SIGGRAPH 2009) tries the coarser level's answer, the hint, the caller's guess,
   the neighbours' motions and random steps. Its patches are sheared by the slopes of the coarser flow.
2. repeats.py: seeds vote on whether the picture repeats. If so, the least motion that fits replaces their matches.
3. seeds.py: a seed is trusted if the other direction comes back to it, its minimum is sharp, and its neighbours agree.
4. noise.py: what matching patches do not share is the level's noise, which covers blur too. The more there is, the
   less faint matches and edges count, and the more the coarser level does.
5. fit.py: every seed gets an affine motion, fitted to trusted seeds with weights that fall across edges. Later fits
   discount outliers, but keep a small thing's own good matches.
6. refine.py: red-black over-relaxation lowers a robust variational energy, in which hidden pixels have no data term.
7. strays.py: where warping leaves a bright residual, every motion within 32 pixels is tried. What is found is a
   candidate on the next level.

Last, masks.py judges each pixel, and overlap.py judges the pair. It measures on two levels and takes the best, so that
no one kind of damage makes a cut: half size keeps fine patterns, and the top level is spared by noise and blur.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, count
from math import ceil, sqrt
from typing import Any, NamedTuple

from pycudaops.extend import Stages
from pycudaops.flow import fit, hints, masks, overlap, refine, repeats, search, seeds, strays
from pycudaops.flow.describe import DescribeForSearch, Filter
from pycudaops.flow.levels import MeasureBrightness, ToLevels
from pycudaops.flow.noise import MeasureNoise
from pycudaops.matching.descriptors import DescribePixels
from pycudaops.matching.levels import level_0_shape
from pycudaops.matching.search import MIN_SIDE

REVISION = 1
"""Raise it with any change to the results, so that the command makes its stored outputs again."""


class Effort(NamedTuple):
    hint_positions: int  # the most that the matcher gets, whose time grows with their square
    finest_search: int  # the level
    jumps: tuple[int, ...]  # of the rounds of a level's search. The top level has them twice.
    fits: int  # on each coarse level
    warps: int  # at full size. Each coarser level has one.
    sweeps: int  # in one warp


QUALITIES = {
    "best": Effort(hint_positions=33_000, finest_search=0, jumps=(4, 2, 1), fits=3, warps=3, sweeps=15),
    "fast": Effort(hint_positions=8_250, finest_search=1, jumps=(4, 1), fits=2, warps=1, sweeps=5),
}

_TOP_SIDE = 96  # Frames are halved until a side is shorter.
_FULL_SIZE_FITS = 2  # They cost most there, and the priors are best.
_PASSES = 2  # of the moments, along columns and rows

# Gradients that look alike correlate this well. The top level asks less, since it is what noise and blur leave.
_FINE_CORRELATION, _TOP_CORRELATION = 0.8, 0.6

_SMOOTH, _HALVE, _AT_SEEDS = (
    Filter((1, 6, 1), stride=1),
    Filter((1, 3, 3, 1), stride=2),
    Filter((1, 4, 6, 4, 1), stride=2),
)

Description = Mapping[tuple[str, int], Any]
"""All that is worked out from one frame alone, by its name and level."""


def _pyramid(run: Stages, pixels: Any, top: int) -> list[Any]:
    return list(accumulate(range(top), lambda finer, _: run(_HALVE, finer), initial=pixels))


def shrink_grey(run: Stages, frame: Description, pixel: float) -> Any:
    """Return a frame's grey levels, with pixels of that side."""
    level = int(pixel).bit_length() - 1
    kept = max(n for name, n in frame if name == "pixels" and n <= level)
    return run(hints.ShrinkGrey(pixel / 2**level), _pyramid(run, frame["pixels", kept], level - kept)[-1])


@dataclass(frozen=True)
class Method:
    rows: int
    columns: int
    effort: Effort

    @property
    def _top(self) -> int:
        return next(n for n in count() if min(self.rows, self.columns) <= (_TOP_SIDE - 1) << n)

    @property
    def _finest_search(self) -> int:
        return min(self.effort.finest_search, self._top)

    def matcher_pixel(self, positions: int, finest: int = 2) -> float | None:
        """Return the side of the pixels with which the matcher has at most so many positions, of 2 x 2 pixels each.

        It is in whole 32nds, and under `finest` only for small frames. It is None if a side would be too short.
        """
        affordable = ceil(16 * sqrt(self.rows * self.columns / positions)) / 32
        largest = min(self.rows, self.columns) / (2 * MIN_SIDE)
        return max(affordable, min(finest, largest)) if affordable <= largest else None

    def read(self, run: Stages, images: Any, planar: bool) -> tuple[Any, Any]:
        """Return the pixels of level 0, and which of them are known."""
        pixels, known = run(ToLevels(planar), images, run(MeasureBrightness(planar), images))
        return run(_SMOOTH, pixels), known

    def describe(self, run: Stages, pixels: Any, known: Any) -> Description:
        frame = {("pixels", level): each for level, each in enumerate(_pyramid(run, pixels, self._top))}
        for level in range(self._finest_search, self._top + 1):
            frame["descriptors", level] = run(DescribeForSearch(), frame["pixels", level])
            frame["guide", level] = run(_AT_SEEDS, frame["pixels", level])
        if pixel := self.matcher_pixel(self.effort.hint_positions):
            frame["for hints", 0] = run(DescribePixels(downscale=2), shrink_grey(run, frame, pixel))
        return {**frame, ("known", 0): known}

    def compare(self, run: Stages, a: Description, b: Description, guess: Any, unaligned: Any) -> tuple[Any, Any, Any]:
        """Return the flow and the valid pixels in both directions, and each pair's overlap.

        `unaligned` is b's level 0 before any alignment, which shows what stands still.
        """

        def both(name: str, level: int) -> tuple[Any, Any]:
            return a[name, level], b[name, level]

        cells, position = None, int(32 * (self.matcher_pixel(self.effort.hint_positions) or 0))
        if position:
            described = both("for hints", 0)
            level_0 = level_0_shape(described[0].shape[1:], described[1].shape[1:], downscale=1)
            cells = run(hints.SpreadMatches(level_0), *run.each(hints.MatchForHints(), *described))

        flow = fits = matches = top_matches = found = None
        for level in range(self._top, -1, -1):
            pixels, is_top = both("pixels", level), level == self._top
            where = {"level": level, "depth": self._top - level, "position": position}
            if is_top:
                priors, field = run(seeds.StartPriors(**where), pixels[0], cells, guess)
            else:
                priors, field = run(seeds.InheritPriors(), flow, fits, matches)
            if level < self._finest_search:
                fits, noise = priors, run(MeasureNoise(scale=2), *pixels, matches)
            else:
                descriptors = both("descriptors", level)
                for turn, jump in enumerate((0, *self.effort.jumps * (1 + is_top))):
                    round_ = search.SearchRound(**where, round=turn, jump=jump)
                    field = run(round_, *descriptors, priors, field, cells, guess, found)
                offsets = run(repeats.FindOffsets(**where), *pixels, guess) if is_top else None
                priors, field = run(repeats.PreferOrigins(**where), *pixels, priors, field, guess, offsets)
                matches = run(seeds.WeighSeeds(), run(search.PolishSeeds(), *descriptors, priors, field))
                top_matches = matches if is_top else top_matches
                noise = run(MeasureNoise(scale=1), *pixels, matches)
                fits = self._fit(run, level, matches, priors, both("guide", level), noise)
            flow = run(fit.BlendFits(), fits, *pixels)
            for _ in range(1 if level else self.effort.warps):
                system = run(refine.Linearise(), *pixels, run(refine.WarpTarget(), *pixels, flow), flow, fits, noise)
                flow = run(refine.Relax(self.effort.sweeps), system, flow)
            if level > self._finest_search:
                found = run(strays.FindStrays(), *descriptors, flow, noise)

        judge = masks.JudgePixels(seed_level=self._finest_search)
        signs, greys = run(judge, *pixels, unaligned, *both("known", 0), flow, matches)
        return flow, self._valid(run, signs, noise), self._overlap(run, greys, noise, top_matches)

    def _fit(self, run: Stages, level: int, matches: Any, priors: Any, guides: tuple[Any, Any], noise: Any) -> Any:
        fits = None
        for _ in range(self.effort.fits if level or not self._top else _FULL_SIZE_FITS):
            moments, down, across, weights = run(fit.StartMoments(), matches, priors, *guides, noise, fits)
            for decays in (down, across) * _PASSES:
                moments = run(fit.SpreadMoments(), moments, decays)
            fits = run(fit.SolveFits(), moments, matches, priors, weights)
        return fits

    def _valid(self, run: Stages, signs: Any, noise: Any) -> Any:
        shrunk = _pyramid(run, signs, masks.WIDE_LEVEL)
        return run(masks.FindValid(), signs, shrunk[masks.NEAR_LEVEL], shrunk[masks.WIDE_LEVEL], noise)

    def _overlap(self, run: Stages, greys: Any, noise: Any, top_matches: Any) -> Any:
        shrunk, fine = _pyramid(run, greys, self._top), min(1, self._top)
        return run(
            overlap.JudgeOverlap(),
            run(overlap.CountAlike(fine, _FINE_CORRELATION), shrunk[fine], noise),
            run(overlap.CountAlike(self._top, _TOP_CORRELATION), shrunk[self._top], noise, top_matches),
        )
