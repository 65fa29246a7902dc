"""How much of two frames looks alike after warping, which tells a cut. cuda/flow/overlap.cu gives the reasons."""

from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid
from pycudaops.flow.masks import SET

# Mean squared differences of grey levels across 2 pixels. The first is any texture at all, and the second is more than
# a good camera's noise. The measured noise, times _GRAIN and shrunk with the frames, is squared and added to that.
_FAINT_TEXTURE, _STRONG_TEXTURE, _GRAIN = 0.002, 4.0, 2.5
_NEGLIGIBLE = 0.02  # of a window's texture, for one of its axes or one of its cells
_STILL = 0.6  # the correlation without warping above which a window stands still

_ZONES = 4  # along each side
_SPARSE = 16  # A zone is left out if the fullest has this many times its texture.
_STILL_PART = 4  # A zone stands still if more than one part in this many of its texture does.
_SPREAD = 7  # of 16 zones that must stand still

# The share that looks alike by chance rises to the first as the flat share goes from the second to the third.
_CHANCE, _SOME_FLAT, _MOSTLY_FLAT = 0.45, 0.4, 0.7

_THREADS = 1024
_MACROS = {
    "SET": SET,
    "FAINT_TEXTURE": _FAINT_TEXTURE,
    "STRONG_TEXTURE": _STRONG_TEXTURE,
    "GRAIN": _GRAIN,
    "NEGLIGIBLE": _NEGLIGIBLE,
    "STILL": _STILL,
    "ZONES": _ZONES,
    "SPARSE": _SPARSE,
    "STILL_PART": _STILL_PART,
    "SPREAD": _SPREAD,
    "CHANCE": _CHANCE,
    "SOME_FLAT": _SOME_FLAT,
    "MOSTLY_FLAT": _MOSTLY_FLAT,
    "THREADS": _THREADS,
}


def _sobel(bordered: Array) -> Array:
    """Return the gradients with x and with y, in levels."""
    across, down = bordered[:, :, 2:] - bordered[:, :, :-2], bordered[:, 2:] - bordered[:, :-2]
    with_x = across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]
    with_y = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return np.stack([with_x / (4 * grid.STEPS), with_y / (4 * grid.STEPS)])


def _cell_means(values: Array) -> Array:
    down = np.asarray(sum(values[..., n::4, :] for n in range(4)))
    return np.asarray(sum(down[..., n::4] for n in range(4)) / 16)


def _around(cells: Array) -> Array:
    """Return means under a binomial window of 5 x 5."""
    taps = np.array([1, 4, 6, 4, 1], np.float32) / 16
    others = grid.neighbours(cells.reshape(-1, *cells.shape[-2:]), 5)
    return np.reshape(sum(map(np.multiply, np.outer(taps, taps).flat, others)), cells.shape)


@dataclass(frozen=True)
class CountAlike(Op):
    """Takes `JudgePixels`' greys, halved `level` times, to the `Counts` of each zone, for faint and strong texture.

    A window looks alike if its gradients have more than this `correlation` after warping. With the weighed `seeds`
    of that level, one of a cell's own must have a weight too.
    """

    level: int
    correlation: float

    def infer(self, greys: ArraySpec, noise: ArraySpec, seeds: ArraySpec | None = None) -> ArraySpec:
        return ArraySpec((greys.shape[0], 2, _ZONES**2, 4), np.int32)

    def reference(self, greys: Array, noise: Array, seeds: Array | None = None) -> Array:
        ends = [(1, 1 + -side % 4) for side in greys.shape[1:3]]
        *bordered, returns = grid.channels(np.pad(greys, [(0, 0), *ends, (0, 0)], mode="edge").astype(np.float32))
        a, w, b = map(_sobel, bordered)
        cells = [_cell_means(first * second) for first, second in ((a, a), (w, w), (a, w), (b, b), (a, b))]
        aa, ww, aw, bb, ab = map(_around, cells)
        texture, flattest = (
            np.maximum(aa, ww).max(axis=0),
            reduce(np.minimum, grid.neighbours(np.max(cells[:2], (0, 1)), 5)),
        )
        is_blank = np.maximum(aa, ww) < _NEGLIGIBLE * texture
        is_lone_edge = is_blank.any(axis=0) & (flattest < _NEGLIGIBLE * texture)
        alike = (is_blank | (aw > self.correlation * np.sqrt(aa * ww))).all(axis=0)
        still = sum(ab) > _STILL * np.sqrt(sum(aa) * sum(bb))
        returning = (16 * _cell_means(returns[:, 1:-1, 1:-1]) // SET).astype(np.int32)
        if seeds is not None:
            (i, j), weights = grid.coordinates(returning.shape), seeds[: len(greys), ..., 2]
            returning *= sum(grid.clamped(weights, 2 * i + r, 2 * j + s) for r, s in product((0, 1), repeat=2)) > 0

        worth, seen = alike * returning, np.where(2 * returning >= 16, texture, aa.max(axis=0))
        grain = _GRAIN * noise[:, 0, None, None] / 2**self.level
        tiers = np.stack([seen > _FAINT_TEXTURE, seen > _STRONG_TEXTURE + grain**2], axis=1)
        kinds = np.stack([np.full_like(worth, 16), worth * ~still, worth * still], axis=-1) * ~is_lone_edge[..., None]
        is_flat = np.stack([~tiers[:, 0], np.zeros_like(still)], axis=1)
        each = np.concatenate([tiers[..., None] * kinds[:, None], 16 * is_flat[..., None]], axis=-1)
        down, across = (np.arange(side) * _ZONES // side == np.arange(_ZONES)[:, None] for side in worth.shape[1:])
        counts = np.einsum("iy,jx,ntyxk->ntijk", down, across, each, optimize=True)
        return np.asarray(counts.reshape(len(greys), 2, -1, 4))

    def plan(self, p: Planner, greys: Buffer, noise: Buffer, seeds: Buffer | None, counts: Buffer) -> None:
        code, (count, rows, columns, _) = grid.source(p, "overlap", _MACROS), greys.shape
        cells = count, ceil_div(rows, 4), ceil_div(columns, 4)
        arrays: dict[str, Any] = {"cells": p.scratch((*cells, 8), np.float32), "returns": p.scratch(cells, np.int32)}
        grid.launch(
            p, code, "sum_cells", cells, warps=2, greys=greys, seeds=seeds, **arrays, size=grid.size(greys.shape)
        )
        p.launch(
            code,
            "count_alike",
            grid=(_ZONES**2, count),
            block=_THREADS,
            **arrays,
            noise=noise,
            counts=counts,
            size=grid.size(cells),
            level=self.level,
            correlation=self.correlation,
        )


@dataclass(frozen=True)
class JudgeOverlap(Op):
    """Takes the counts on two levels to each pair's overlap. Noise and blur spare one, and fine patterns the other."""

    def infer(self, fine: ArraySpec, coarse: ArraySpec) -> ArraySpec:
        return ArraySpec(fine.shape[:1], np.float32)

    def reference(self, fine: Array, coarse: Array) -> Array:
        textured, moving, still, flat = grid.channels(np.concatenate([fine, coarse], axis=1))
        counted = textured > textured.max(axis=2, keepdims=True) // _SPARSE
        is_spread = 16 * (counted & (_STILL_PART * still > textured)).sum(axis=2) >= _SPREAD * counted.sum(axis=2)
        alike = moving.sum(axis=2) + is_spread * still.sum(axis=2)
        shares = np.divide(alike, np.maximum(textured.sum(axis=2), 1), dtype=np.float32)
        flatness = flat[:, 0].sum(axis=1) / np.maximum((flat + textured)[:, 0].sum(axis=1), 1)
        chance = np.interp(flatness, (_SOME_FLAT, _MOSTLY_FLAT), (0, _CHANCE))
        return np.where(textured.any(axis=(1, 2)), np.maximum(shares.max(axis=1) - chance, 0) / (1 - chance), 1)

    def plan(self, p: Planner, fine: Buffer, coarse: Buffer, shares: Buffer) -> None:
        p.launch(
            grid.source(p, "overlap", _MACROS),
            "judge_overlap",
            grid=ceil_div(shares.size, 32),
            block=32,
            fine=fine,
            coarse=coarse,
            shares=shares,
            pairs=shares.size,
        )
