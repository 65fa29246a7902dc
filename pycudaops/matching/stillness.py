"""Gives no motion to the matches that standing still explains as well.

A flat or repeating patch fits many places equally, and the pyramid's maxima then take the first. So the pyramid is also
built at zero motion alone, where each map is one number, and its scores are set against those of the matches.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.layers.pyramid.level import Level
from pycudaops.matching.descriptors import patch_kernels
from pycudaops.matching.levels import POWER, levels_above

_MARGIN = 0.01  # by which a match must win, for each level. It is more than rounding, or noise of one level, gives.


@dataclass(frozen=True)
class CorrelateInPlace(Op):
    """Takes descriptors to the float32 product of each patch with the position where it stands, or else 0."""

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> ArraySpec:
        return ArraySpec(patches.shape[:2], np.float32)

    def reference(self, patches: Array, positions: Array) -> Array:
        own = positions[2::4, 2::4][: patches.shape[0], : patches.shape[1]]
        shared = np.s_[: own.shape[0], : own.shape[1]]
        products = np.zeros(patches.shape[:2], np.float32)
        products[shared] = np.einsum("ijk,ijk->ij", patches[shared], own, dtype=np.float32)
        return products

    def plan(self, p: Planner, patches: Buffer, positions: Buffer, products: Buffer) -> None:
        p.launch(
            patch_kernels(p, np.dtype(np.float32)),
            "correlate_in_place",
            grid=ceil_div(products.size, 16),
            block=256,
            patches=patches,
            positions=positions,
            products=products,
            count=products.size,
            across=patches.shape[1],
            rows=positions.shape[0],
            columns=positions.shape[1],
        )


def _relatives(grid: Array, ahead: int, behind: int, shape: Shape, combine: np.ufunc) -> Array:
    """Combine `grid[n + ahead]` and `grid[n - behind]` along both axes, for each n in `shape`. Outside `grid` is 0."""
    rows, columns = shape[:2]
    padded = np.zeros((rows + ahead + behind, columns + ahead + behind), np.float32)
    padded[behind : behind + grid.shape[0], behind : behind + grid.shape[1]] = grid
    down = combine(padded[:rows], padded[-rows:])
    return np.asarray(combine(down[:, :columns], down[:, -columns:]))


def _sum_children(level: Level, lower: Array) -> Array:
    return _relatives(lower, level.a, level.b, level.upper, np.add)


@lru_cache(maxsize=16)
def _weights(level_0: Shape) -> list[Array]:
    """Return the number of level 0's patches under each patch of each level."""
    weights: list[Array] = [np.ones(level_0[:2], np.float32)]
    for level in levels_above(level_0):
        weights.append(_sum_children(level, weights[-1]))
    return weights


def _still_scores(level_0: Shape, products: Array) -> Array:
    """Return what each patch would score if nothing had moved: its own part, and that of its best line of parents."""
    levels, weights, scores = levels_above(level_0), _weights(level_0), [np.maximum(products, 0) ** POWER]
    for level, below, above in zip(levels, weights, weights[1:], strict=False):
        scores.append((_sum_children(level, below * scores[-1]) / np.maximum(above, 1)) ** POWER)
    total = scores.pop()
    for level in reversed(levels):
        total = scores.pop() + _relatives(total, level.b, level.a, level.lower, np.maximum)
    return total


def prefer_standing_still(records: Array, level_0: Shape, products: Array) -> Array:
    """Return `records`, which begin `x1 y1 x2 y2 score` in downscaled pixels, with those changes."""
    i, j = (np.minimum(records[:, axis].astype(np.intp) // 4, level_0[1 - axis] - 1) for axis in (1, 0))
    margin = _MARGIN * (1 + len(levels_above(level_0)))
    still = (_still_scores(level_0, products)[i, j] >= records[:, 4] - margin) & (products[i, j] > 0)
    records[still, 2:4] = records[still, :2]
    return records
