"""PatchMatch on the seeds of one level. `a` and `b` are descriptors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid, patches
from pycudaops.flow.leads import LevelOp
from pycudaops.flow.patches import UNRELATED, Patches
from pycudaops.flow.strays import NOWHERE, TILE

_RADIUS = 7  # of the longer random step
_PRIOR_PULL = 400  # Leaving the prior costs 1 for each sixteenth of a pixel, up to this.
_NEVER = 2**30  # the energy of a motion that is not tried

_RIDGE = 0.01  # the share of the cost's curvature that holds a fraction back along a valley
_FURTHEST = 45  # the largest fraction, in 64ths of a pixel
_DIAGONALS = 48  # 64ths of the curvature along a diagonal, whose step is longer, that count
_ONE_AXIS = 0.003  # the share of the sharpest direction that counts beside the flattest
_SHARP = 1200  # the curvature of the cost that gives half the confidence
_COSTLY = 11000  # the cost at which confidence falls to 1 / e

_MACROS = {
    "TILE": TILE,
    "NOWHERE": NOWHERE,
    "RADIUS": _RADIUS,
    "PRIOR_PULL": _PRIOR_PULL,
    "RIDGE": _RIDGE,
    "FURTHEST": _FURTHEST,
    "DIAGONALS": _DIAGONALS,
    "ONE_AXIS": _ONE_AXIS,
    "SHARP": _SHARP,
    "COSTLY": _COSTLY,
}


def _hash(n: Array) -> Array:
    n = (n ^ n >> 16) * np.uint32(0x7FEB352D)
    n = (n ^ n >> 15) * np.uint32(0x846CA68B)
    return np.asarray(n ^ n >> 16)


@dataclass(frozen=True)
class SearchRound(LevelOp):
    """Improves a `field` of whole motions.

    Round 0 tries the prior, the hint, the guess, and the `strays` of the four nearest tiles of the coarser level. The
    others try the four neighbours `jump` seeds away, and two random steps.
    """

    round: int
    jump: int

    def infer(
        self,
        a: ArraySpec,
        b: ArraySpec,
        priors: ArraySpec,
        field: ArraySpec,
        cells: ArraySpec | None = None,
        guess: ArraySpec | None = None,
        strays: ArraySpec | None = None,
    ) -> ArraySpec:
        return field

    def _first_candidates(
        self, seeds: grid.Some, best: Array, prior: Array, hint: Array, guess: Array | None, strays: Array | None
    ) -> Iterator[Array]:
        """The caller improves `best` in place between candidates."""
        image, y, x = seeds
        yield grid.nearest(prior[:2])
        yield hint
        yield self.guessed(guess, seeds, otherwise=best)
        if strays is not None:
            for r, s in product((0, 1), repeat=2):
                tiles = (y + TILE // 2) // TILE - r, (x + TILE // 2) // TILE - s
                stray = grid.clamped(strays[image : image + 1], *tiles)[0, 0].T
                yield np.where(stray[0] == NOWHERE, best, stray)

    def _later_candidates(self, seeds: grid.Some, best: Array, prior: Array, field: Array) -> Iterator[Array]:
        image, y, x = seeds
        for dx, dy in ((self.jump, 0), (-self.jump, 0), (0, self.jump), (0, -self.jump)):
            other = image, (y + dy).clip(0, field.shape[1] - 1), (x + dx).clip(0, field.shape[2] - 1)
            yield field[other].T - grid.nearest(2 * (prior[2:6:2] * dx + prior[3:6:2] * dy))
        for number, radius in ((5, _RADIUS), (6, 1)):
            bits = _hash(((y * 8191 + x) * 131 + 8 * self.round + number).astype(np.uint32))
            yield best + (np.stack([bits & 0xFFFF, bits >> 16]) * (2 * radius + 1) >> 16).astype(np.int32) - radius

    def _energy(self, some: Patches, motion: Array, prior: Array, is_new: Array | bool = True) -> Array:
        is_tried = is_new & ((prior[7] == 0) | (np.abs(motion - grid.nearest(prior[:2])).max(axis=0) <= 1))
        if not is_tried.any():
            return np.asarray(_NEVER)
        from_prior = np.abs(16 * motion - grid.nearest(16 * prior[:2])).sum(axis=0)
        pull = (not self.is_top) * np.minimum(from_prior, _PRIOR_PULL)
        return np.where(is_tried, some.cost(motion, wanted=is_tried) + pull, _NEVER)

    def reference(
        self,
        a: Array,
        b: Array,
        priors: Array,
        field: Array,
        cells: Array | None = None,
        guess: Array | None = None,
        strays: Array | None = None,
    ) -> Array:
        out, hints = np.empty_like(field), self.hints(cells, field.shape)
        for seeds, some in patches.patches_of(a, b, priors):
            prior, hint, best = (grid.channels(given[seeds]) for given in (priors, hints, field))
            least = self._energy(some, best, prior)
            for motion in (
                self._later_candidates(seeds, best, prior, field)
                if self.round
                else self._first_candidates(seeds, best, prior, hint, guess, strays)
            ):
                energy = self._energy(some, motion, prior, is_new=(motion != best).any(axis=0))
                best[...], least = np.where(energy < least, motion, best), np.minimum(energy, least)
            out[seeds] = best.T
        return out

    def plan(self, p: Planner, a: Buffer, b: Buffer, *buffers: Any) -> None:
        priors, field, cells, guess, strays, out = buffers
        arguments: dict[str, Any] = {
            "priors": priors,
            "hints": self.hints_argument(cells),
            "guess": self.guess_argument(guess),
            "strays": {"motions": strays, "size": grid.size_if_any(strays)},
            "in_": field,
            "out": out,
            "round": self.round,
            "jump": self.jump,
            "pulls_to_prior": not self.is_top,
        }
        patches.launch(p, patches.source(p, "search", _MACROS), "search_round", field.shape, a, b, **arguments)


def _fractions(costs: Array) -> Array:
    """Return the lowest point of the squares of each seed's 3 x 3 costs, by one Newton step on Sobel's derivatives."""
    smooth, slope, bend = (1, 2, 1), (-1, 0, 1), (2, -4, 2)
    taps = [np.outer(*pair).ravel() for pair in ((smooth, slope), (slope, smooth), (smooth, bend), (bend, smooth))]
    gx, gy, xx, yy, xy = np.array([*taps, 2 * np.outer(slope, slope).ravel()]) @ costs.astype(np.float64) ** 2
    xx, yy = np.maximum(xx, 0), np.maximum(yy, 0)
    xy, ridge = xy.clip(-np.sqrt(xx * yy), np.sqrt(xx * yy)), _RIDGE * (xx + yy) + 1
    xx, yy = xx + ridge, yy + ridge
    steps = np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) * (64 * (costs[4] > 0) / (xx * yy - xy * xy))
    return np.asarray(np.rint(steps.astype(np.float32)).clip(-_FURTHEST, _FURTHEST) / 64)


@dataclass(frozen=True)
class PolishSeeds(Op):
    """Gives u and v to a fraction of a pixel, a confidence and a merit.

    The merit is 1 if the prior bears the match out, and otherwise by how much it fits better than that.
    """

    def infer(self, a: ArraySpec, b: ArraySpec, priors: ArraySpec, field: ArraySpec) -> ArraySpec:
        return ArraySpec((*field.shape[:3], 4), np.float32)

    def reference(self, a: Array, b: Array, priors: Array, field: Array) -> Array:
        out = np.zeros((*field.shape[:3], 4), np.float32)
        for seeds, some in patches.patches_of(a, b, priors):
            u, v = motion = grid.channels(field[seeds])
            costs = np.stack([some.cost(np.stack([u + dx, v + dy])) for dy, dx in product((-1, 0, 1), repeat=2)])
            bends = np.maximum(costs[:4] + costs[:4:-1] - 2 * costs[4], 0)
            bends[::2] = bends[::2] * _DIAGONALS // 64
            sharpness = bends.min(axis=0) + _ONE_AXIS * bends.max(axis=0)
            inside = some.other.has(2 * some.y + v, 2 * some.x + u, margin=1)
            confidence = inside * sharpness / (sharpness + _SHARP) * np.exp(-costs[4] / _COSTLY)
            expected = grid.nearest(priors[*seeds, :2].T)
            leaves = np.abs(motion - expected).max(axis=0) > 1
            gain = np.maximum(some.cost(expected, leaves).clip(max=UNRELATED) - costs[4], 0) / UNRELATED
            out[seeds] = np.stack([*(motion + _fractions(costs)), confidence, np.where(leaves, gain, 1)], axis=-1)
        return out

    def plan(self, p: Planner, a: Buffer, b: Buffer, priors: Buffer, field: Buffer, seeds: Buffer) -> None:
        arrays: dict[str, Any] = {"priors": priors, "field": field, "seeds": seeds}
        patches.launch(p, patches.source(p, "search", _MACROS), "polish_seeds", field.shape, a, b, **arrays)
