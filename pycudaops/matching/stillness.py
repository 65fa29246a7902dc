"""Gives no motion to the matches that standing still explains as well.

A flat or repeating patch fits many places equally, and the pyramid's maxima then take the first. So the pyramid is also
built at zero motion alone, where each map is one number, and its scores are set against those of the matches.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.matching.levels import POWER, levels_above

_MARGIN = 0.01  # by which a match must win, for each level. It is more than rounding, or noise of one level, gives.
_THREADS = 256


def _relatives(grid: Array, ahead: int, behind: int, shape: Shape, combine: np.ufunc) -> Array:
    """Combine `grid[n + ahead]` and `grid[n - behind]` along both axes, for each n in `shape`. Outside `grid` is 0."""
    rows, columns = shape[:2]
    padded = np.zeros((rows + ahead + behind, columns + ahead + behind), np.float32)
    padded[behind : behind + grid.shape[0], behind : behind + grid.shape[1]] = grid
    down = combine(padded[:rows], padded[-rows:])
    return np.asarray(combine(down[:, :columns], down[:, -columns:]))


@dataclass(frozen=True)
class ScoreStandingStill(Op):
    """Takes descriptors to what each patch would score if nothing had moved, or 0 if it would be outside the image."""

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> ArraySpec:
        return ArraySpec(patches.shape[:2], np.float32)

    def reference(self, patches: Array, positions: Array) -> Array:
        levels = levels_above((*patches.shape[:2], *positions.shape[:2]))
        own = positions[2::4, 2::4][: patches.shape[0], : patches.shape[1]]
        inside = np.s_[: own.shape[0], : own.shape[1]]
        scores: list[Array] = [np.zeros(patches.shape[:2], np.float32)]
        weights = np.ones_like(scores[0])
        scores[0][inside] = np.maximum(np.einsum("ijk,ijk->ij", patches[inside], own, dtype=np.float32), 0) ** POWER
        for level in levels:
            sums = _relatives(weights * scores[-1], level.a, level.b, level.upper, np.add)
            weights = _relatives(weights, level.a, level.b, level.upper, np.add)
            scores.append((sums / np.maximum(weights, 1)) ** POWER)
        for level in reversed(levels):
            gains = _relatives(scores.pop(), level.b, level.a, level.lower, np.maximum)
            scores[-1] += gains * (scores[-1] > 0)
        return scores[0]

    def plan(self, p: Planner, patches: Buffer, positions: Buffer, out: Buffer) -> None:
        code = p.source("matching/standing_still.cu", POWER=POWER)
        levels = levels_above((*patches.shape[:2], *positions.shape[:2]))
        scores = [out, *(p.scratch(level.upper[:2], np.float32) for level in levels)]
        weights = [p.scratch(grid.shape, np.float32) for grid in scores]
        p.launch(
            code,
            "correlate_in_place",
            grid=ceil_div(16 * out.size, _THREADS),
            block=_THREADS,
            patches=patches,
            positions=positions,
            scores=out,
            weights=weights[0],
            volume=levels[0].struct()["lower"],
            depth=patches.shape[2],
        )
        for n, level in enumerate(levels):
            p.launch(
                code,
                "average_in_place",
                grid=ceil_div(prod(level.upper[:2]), _THREADS),
                block=_THREADS,
                lower=scores[n],
                lower_weights=weights[n],
                upper=scores[n + 1],
                upper_weights=weights[n + 1],
                level=level.struct(),
            )
        for n, level in reversed(list(enumerate(levels))):
            p.launch(
                code,
                "backtrack_in_place",
                grid=ceil_div(prod(level.lower[:2]), _THREADS),
                block=_THREADS,
                upper=scores[n + 1],
                lower=scores[n],
                level=level.struct(),
            )


def prefer_standing_still(records: Array, still: Array, level_count: int) -> None:
    """Change `records` in place. They begin `x1 y1 x2 y2 score`, in downscaled pixels."""
    i, j = (records[:, axis].astype(np.intp) >> 2 for axis in (1, 0))
    scores = still.take(np.ravel_multi_index((i, j), still.shape, mode="clip"))
    chosen = np.flatnonzero((scores >= records[:, 4] - _MARGIN * level_count) & (scores > 0))
    records[chosen, 2:4] = records[chosen, :2]
