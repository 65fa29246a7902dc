"""What seeds take from the coarser level, and how far their matches are trusted."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid
from pycudaops.flow.leads import LevelOp

_RETURN, _RETURN_SHARE = 0.6, 0.05  # by how much the other direction may miss: pixels, plus a share of the motion
_ALIKE = 9  # pixels between motions
_CROWD, _CROWD_POWER = 16, 1.2  # of the 49 seeds around one, how many must move alike, and how their share weighs
# A match with this merit needs only so many of the 25 nearest seeds to move within these pixels.
_MERIT, _CLOSE_CROWD, _CLOSE_ALIKE = 0.25, 12, 2.0
_MACROS = {
    "RETURN": _RETURN,
    "RETURN_SHARE": _RETURN_SHARE,
    "ALIKE": _ALIKE,
    "CROWD": _CROWD,
    "MERIT": _MERIT,
    "CLOSE_ALIKE": _CLOSE_ALIKE,
    "CLOSE_CROWD": _CLOSE_CROWD,
    "CROWD_POWER": _CROWD_POWER,
}


@dataclass(frozen=True)
class StartPriors(LevelOp):
    """Gives the top level's priors and first field. Without a guess, they are the hints and zeros.

    The pixels `a` give only the shape.
    """

    results = ("priors", "field")

    def infer(
        self, a: ArraySpec, cells: ArraySpec | None = None, guess: ArraySpec | None = None
    ) -> tuple[ArraySpec, ArraySpec]:
        seeds = grid.halved((2 * a.shape[0], *a.shape[1:]))
        return ArraySpec((*seeds, grid.MODEL), np.float32), ArraySpec((*seeds, 2), np.int32)

    def reference(self, a: Array, cells: Array | None = None, guess: Array | None = None) -> tuple[Array, Array]:
        hints = self.hints(cells, grid.halved((2 * len(a), *a.shape[1:])))
        priors, field = np.zeros((*hints.shape[:3], grid.MODEL), np.float32), np.zeros_like(hints)
        for seeds in grid.few_at_a_time(hints.shape):
            priors[*seeds, :2] = self.guessed(guess, seeds, otherwise=hints[seeds].T).T
            field[seeds] = self.guessed(guess, seeds, otherwise=field[seeds].T).T
        return priors, field

    def plan(
        self, p: Planner, a: Buffer, cells: Buffer | None, guess: Buffer | None, priors: Buffer, field: Buffer
    ) -> None:
        leads: dict[str, Any] = {"hints": self.hints_argument(cells), "guess": self.guess_argument(guess)}
        grid.launch(
            p, grid.source(p, "seeds", _MACROS), "start_priors", priors.shape, priors=priors, field=field, **leads
        )


@dataclass(frozen=True)
class InheritPriors(Op):
    """Gives a level's priors and first field, from the results of the coarser level, whose pixels are its seeds."""

    results = ("priors", "field")

    def infer(self, flow: ArraySpec, fits: ArraySpec, seeds: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        return ArraySpec((*flow.shape[:3], grid.MODEL), np.float32), ArraySpec((*flow.shape[:3], 2), np.int32)

    def reference(self, flow: Array, fits: Array, seeds: Array) -> tuple[Array, Array]:
        y, x = (n // 2 for n in grid.coordinates(flow.shape))
        priors = grid.clamped(fits, y, x)
        priors[..., :2] = 2 * flow
        return priors, grid.nearest(2 * grid.clamped(seeds, y, x)[..., :2])

    def plan(self, p: Planner, flow: Buffer, fits: Buffer, seeds: Buffer, priors: Buffer, field: Buffer) -> None:
        coarse: dict[str, Any] = {"coarse_flow": flow, "coarse_fits": fits, "coarse_seeds": seeds}
        grid.launch(
            p, grid.source(p, "seeds", _MACROS), "inherit_priors", flow.shape, priors=priors, field=field, **coarse
        )


def _crowd(u: Array, v: Array, side: int, gap: int, within: float, fewest: int) -> Array:
    """Return the share of the seeds around each that move alike, or 0 if they are too few. NaN is like no motion."""
    alike = np.zeros(u.shape, np.uint8)
    for other_u, other_v in zip(grid.neighbours(u, side, gap), grid.neighbours(v, side, gap), strict=True):
        alike += (other_u - u) ** 2 + (other_v - v) ** 2 < within**2
    return np.asarray((alike >= fewest) * alike / np.float32(side**2))


@dataclass(frozen=True)
class WeighSeeds(Op):
    """Turns confidence into weight: a seed counts if the other direction comes back, and as its neighbours agree."""

    def infer(self, seeds: ArraySpec) -> ArraySpec:
        return seeds

    def reference(self, seeds: Array) -> Array:
        (u, v, confidence, merit), (y, x) = grid.channels(seeds), grid.coordinates(seeds.shape)
        landing = (grid.nearest(start.astype(np.float32) + step / 2) for start, step in ((y, v), (x, u)))
        back = grid.clamped(grid.opposite(seeds), *landing)
        missed = grid.length(u + back[..., 0], v + back[..., 1])
        returns = (confidence > 0) & (missed < _RETURN + _RETURN_SHARE * grid.length(u, v))
        checked = [np.where(returns, (own - back[..., n]) / 2, np.nan) for n, own in enumerate((u, v))]
        close = _crowd(checked[0], checked[1], 5, 1, _CLOSE_ALIKE, _CLOSE_CROWD)
        wide = _crowd(checked[0], checked[1], 7, 2, _ALIKE, _CROWD)
        share = np.where(wide > 0, wide, close * (merit > _MERIT))
        return np.stack([*np.where(returns, checked, (u, v)), confidence * share**_CROWD_POWER, merit], axis=-1)

    def plan(self, p: Planner, seeds: Buffer, weighed: Buffer) -> None:
        code, checked = grid.source(p, "seeds", _MACROS), p.scratch((*seeds.shape[:3], 2), np.float32)
        grid.launch(p, code, "check_returns", seeds.shape, seeds=seeds, checked=checked)
        grid.launch(p, code, "weigh_seeds", seeds.shape, seeds=seeds, checked=checked, weighed=weighed)
