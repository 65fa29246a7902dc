"""The order of the flow's stages, and how much of each a size and a quality get."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, product
from typing import Any, NamedTuple

from pycudaops.extend import Op, Stages, ceil_div
from pycudaops.flow import fit, hints, refine, search, seeds
from pycudaops.flow.describe import DescribeForSearch, Filter
from pycudaops.flow.levels import MeasureBrightness, ToLevels
from pycudaops.flow.overlap import CountOverlap
from pycudaops.matching.levels import level_0_shape
from pycudaops.matching.search import MIN_SIDE


class Effort(NamedTuple):
    hint_positions: int  # the most that the matcher gets, whose time grows with their square
    top_side: int  # Frames are halved until a side is shorter.
    finest_search: int  # the level
    fits: int
    warps: int
    sweeps: int


QUALITIES = {
    "best": Effort(hint_positions=33_000, top_side=192, finest_search=0, fits=3, warps=3, sweeps=10),
    "fast": Effort(hint_positions=8_250, top_side=96, finest_search=1, fits=2, warps=1, sweeps=10),
}

_JUMPS = (4, 2, 1)
_PASSES = 2  # of the moments, along columns and rows

_SMOOTH, _HALVE, _AT_SEEDS = (
    Filter((1, 6, 1), stride=1),
    Filter((1, 3, 3, 1), stride=2),
    Filter((1, 4, 6, 4, 1), stride=2),
)

Description = Mapping[tuple[str, int], Any]
"""All that is worked out from one frame alone, by its name and level."""


@dataclass(frozen=True)
class Method:
    rows: int
    columns: int
    effort: Effort

    @property
    def _levels(self) -> range:
        """From the top down."""
        return range(
            next(n for n in count() if min(self.rows, self.columns) <= (self.effort.top_side - 1) << n), -1, -1
        )

    def _is_searched(self, level: int) -> bool:
        return level >= self.effort.finest_search or level == self._levels[0]

    @property
    def _hint_scale(self) -> tuple[int, int] | None:
        """Return the level that the matcher gets, and its downscale. Frames that are too long and thin get no hints."""
        # A downscale of 1 is for small frames only.
        for level, downscale in (*product(range(1, 12), (2, 3)), (1, 1)):
            down, across = (ceil_div(side, 2**level) // downscale for side in (self.rows, self.columns))
            if min(down, across) >= MIN_SIDE and down * across <= self.effort.hint_positions:
                return level, downscale
        return None

    def describe(self, run: Stages, images: Any, planar: bool) -> Description:
        pixels = run(_SMOOTH, run(ToLevels(planar), images, run(MeasureBrightness(planar), images)))
        frame, scale = {("pixels", 0): pixels}, self._hint_scale
        for level in range(1, max(self._levels[0], scale[0] if scale else 1) + 1):
            frame["pixels", level] = pixels = run(_HALVE, pixels)
        for level in filter(self._is_searched, self._levels):
            frame["descriptors", level] = run(DescribeForSearch(), frame["pixels", level])
            frame["guide", level] = run(_AT_SEEDS, frame["pixels", level])
        if scale:
            frame["for hints", scale[0]] = run(hints.DescribeForHints(scale[1]), frame["pixels", scale[0]])
        return frame

    def compare(self, run: Stages, a: Description, b: Description, write: Op) -> Any:
        """Return what `write` makes of the flow and its counts of overlap."""

        def both(name: str, level: int) -> tuple[Any, Any]:
            return a[name, level], b[name, level]

        cells, factor = None, 1
        if scale := self._hint_scale:
            described, factor = both("for hints", scale[0]), scale[1] << scale[0]
            level_0 = level_0_shape(described[0].shape[1:], described[1].shape[1:], downscale=1)
            cells = run(hints.SpreadMatches(level_0), *run.each(hints.MatchForHints(), *described))

        flow = fits = matches = None
        for level in self._levels:
            if not self._is_searched(level):
                fits, _ = run(seeds.InheritPriors(), flow, fits, matches)
            else:
                descriptors, is_top = both("descriptors", level), flow is None
                vetted = run(search.VetHints(level, factor), *descriptors, cells)
                priors, field = (
                    run(seeds.StartPriors(), vetted) if is_top else run(seeds.InheritPriors(), flow, fits, matches)
                )
                for number, jump in enumerate((0, *_JUMPS * (1 + is_top))):
                    field = run(search.SearchRound(number, jump, not is_top), *descriptors, priors, vetted, field)
                matches = run(seeds.WeighSeeds(), run(search.PolishSeeds(), *descriptors, priors, field))
                fits = self._fit(run, matches, priors, both("guide", level))
            flow = run(fit.BlendFits(), fits, *both("pixels", level))

        for _ in range(self.effort.warps):
            warped = run(refine.WarpTarget(), *both("pixels", 0), flow)
            flow = run(
                refine.Relax(self.effort.sweeps), run(refine.Linearise(), *both("pixels", 0), warped, flow, fits), flow
            )
        return run(write, flow, run(CountOverlap(), *both("pixels", 1), flow))

    def _fit(self, run: Stages, matches: Any, priors: Any, guides: tuple[Any, Any]) -> Any:
        fits = None
        for _ in range(self.effort.fits):
            moments, down, across, weights = run(fit.StartMoments(), matches, priors, *guides, fits)
            for decays in (down, across) * _PASSES:
                moments = run(fit.SpreadMoments(), moments, decays)
            fits = run(fit.SolveFits(), moments, priors, weights)
        return fits
