"""What seeds take from the coarser level, and how far their matches are trusted."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid

_RETURN, _RETURN_SHARE = 0.5, 0.05  # by how much the other direction may miss: pixels, plus a share of the motion
_ALIKE = 9  # pixels between motions
_CROWD, _CROWD_POWER = 16, 1.2  # of the 49 seeds around one, how many must move alike, and how their share weighs
_MACROS = {
    "RETURN": _RETURN,
    "RETURN_SHARE": _RETURN_SHARE,
    "ALIKE": _ALIKE,
    "CROWD": _CROWD,
    "CROWD_POWER": _CROWD_POWER,
}


@dataclass(frozen=True)
class StartPriors(Op):
    """Gives the top level's priors, which are the hints that beat standing still, and a field of zeros."""

    results = ("priors", "field")

    def infer(self, hints: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        return ArraySpec((*hints.shape[:3], grid.MODEL), np.float32), ArraySpec((*hints.shape[:3], 2), np.int32)

    def reference(self, hints: Array) -> tuple[Array, Array]:
        priors = np.zeros((*hints.shape[:3], grid.MODEL), np.float32)
        priors[..., :2] = hints[..., :2] * hints[..., 3:] / 16
        return priors, np.zeros_like(hints[..., :2])

    def plan(self, p: Planner, hints: Buffer, priors: Buffer, field: Buffer) -> None:
        grid.launch(
            p, grid.source(p, "seeds", _MACROS), "start_priors", hints.shape, hints=hints, priors=priors, field=field
        )


@dataclass(frozen=True)
class InheritPriors(Op):
    """Gives a level's priors and first field, from the results of the coarser level, whose pixels are its seeds."""

    results = ("priors", "field")

    def infer(self, flow: ArraySpec, fits: ArraySpec, seeds: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        return StartPriors().infer(flow)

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


@dataclass(frozen=True)
class WeighSeeds(Op):
    """Turns confidence into weight: a seed counts if the other direction comes back, and as its neighbours agree."""

    def infer(self, seeds: ArraySpec) -> ArraySpec:
        return seeds

    def reference(self, seeds: Array) -> Array:
        (u, v, confidence, _), (y, x) = grid.channels(seeds), grid.coordinates(seeds.shape)
        landing = (grid.nearest(start.astype(np.float32) + step / 2) for start, step in ((y, v), (x, u)))
        back = grid.clamped(grid.opposite(seeds), *landing)
        missed = grid.length(u + back[..., 0], v + back[..., 1])
        returns = (confidence > 0) & (missed < _RETURN + _RETURN_SHARE * grid.length(u, v))
        other_u, other_v = grid.with_border(np.where(returns, u, np.inf), 6), grid.with_border(v, 6)
        alike = np.zeros(u.shape, np.uint8)
        for r, s in product(range(0, 13, 2), repeat=2):
            window = np.s_[:, r : r + u.shape[1], s : s + u.shape[2]]
            alike += (other_u[window] - u) ** 2 + (other_v[window] - v) ** 2 < _ALIKE**2
        weighed = seeds.copy()
        weighed[..., 2] *= returns * (alike >= _CROWD) * (alike / np.float32(49)) ** _CROWD_POWER
        return weighed

    def plan(self, p: Planner, seeds: Buffer, weighed: Buffer) -> None:
        code, checked = grid.source(p, "seeds", _MACROS), p.scratch((*seeds.shape[:3], 2), np.float32)
        grid.launch(p, code, "check_returns", seeds.shape, seeds=seeds, checked=checked)
        grid.launch(p, code, "weigh_seeds", seeds.shape, seeds=seeds, checked=checked, weighed=weighed)
