"""Among equally good matches, as in a repeating pattern, the least motion wins: see cuda/flow/repeats.cu.

The origin of a seed is the caller's guess, or else no motion.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Planner, ceil_div
from pycudaops.flow import grid
from pycudaops.flow.leads import LevelOp

# A cost is about 10 times a variance in grey levels. Its bend is its second difference.
_LEAST_GAIN = 16  # A step must gain one part in this many of the bend.
_EXPLAINED = 16  # 64ths of the bend, under which a floor explains the pixels
_SCATTER, _TIE = 10, 12  # 64ths of the match's floor and of the bend, by which the origin's may be higher
_FAINT = 8  # a cost too small to show anything

# A voter shows a repeat if its match and its origin both explain it. That counts 1 along an edge or a stripe, and
# _ACROSS where more than _RIDGE 64ths of the whole bend lie between the two. One that only its match explains takes
# _VETO off.
_RIDGE, _ACROSS, _VETO = 16, 4, 16
_REPEATS = 16  # what the 49 voters must count

_WALK = 2  # the most steps
_GAP = 3  # the top level's seeds between voters

_RADIUS, _REACH = 6, 10  # the pixels of the longest offset, and from the middle of its window to the edge
_TOLL = 20  # 256ths of the mean cost of all offsets, for each pixel of one's length
_THREADS = 192
_MACROS = {
    "LEAST_GAIN": _LEAST_GAIN,
    "EXPLAINED": _EXPLAINED,
    "SCATTER": _SCATTER,
    "TIE": _TIE,
    "RIDGE": _RIDGE,
    "REPEATS": _REPEATS,
    "FAINT": _FAINT,
    "WALK": _WALK,
    "ACROSS": _ACROSS,
    "VETO": _VETO,
    "RADIUS": _RADIUS,
    "REACH": _REACH,
    "TOLL": _TOLL,
    "THREADS": _THREADS,
}


def _greys(a: Array, b: Array) -> Array:
    """Return a's and then b's, in quarters of a level, so that no sum of their squares overflows."""
    return np.asarray(np.minimum(np.concatenate([a[..., 3], b[..., 3]]) // 4, 1023), np.int32)


def _windows(source: Array, target: Array, seeds: Array, at: Array, reach: int, more: int) -> tuple[Array, Array]:
    """Return (rows, columns, seeds) of one grey frame around `seeds`, and `more` of the other around where they land.

    `seeds` and their motions `at` are x and y. Windows are moved in from the edges of both frames, if they can be.
    """
    last = np.array(source.shape[::-1])[:, None] - 1
    landing = np.maximum(np.minimum(2 * seeds + at, last - reach - more), reach + more)
    centres = np.maximum(np.minimum(landing - at, last - reach), reach)

    def window(frame: Array, middle: Array, half: int) -> Array:
        offsets = np.arange(-half, half + 1)[:, None]
        return grid.clamped(frame[None], (middle[1] + offsets)[:, None], middle[0] + offsets)

    return window(source, centres, reach), window(target, centres + at, reach + more)


def _sums(own: Array, other: Array) -> tuple[Array, Array]:
    """Return the sums of the differences and of their squares, at each place of `own` within `other`, row by row."""
    side, places = len(own), product(range(len(other) - len(own) + 1), repeat=2)
    differences = (other[r : r + side, s : s + side] - own for r, s in places)
    sums, squares = zip(*((d.sum(axis=(0, 1)), np.einsum("ijn,ijn->n", d, d)) for d in differences), strict=True)
    return np.array(sums, np.int64), np.array(squares, np.int64)


@dataclass(frozen=True)
class FindOffsets(LevelOp):
    """Gives each tile of 4 x 4 seeds the short offset from its origin that fits a large window."""

    def infer(self, a: ArraySpec, b: ArraySpec, guess: ArraySpec | None = None) -> ArraySpec:
        return ArraySpec((2 * a.shape[0], *(ceil_div(side, 8) for side in a.shape[1:3]), 2), np.int32)

    def reference(self, a: Array, b: Array, guess: Array | None = None) -> Array:
        greys, tried = _greys(a, b), np.mgrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1][::-1].reshape(2, -1)
        offsets = np.empty((*greys[:, ::8, ::8].shape, 2), np.int32)
        for image, i, j in grid.few_at_a_time(offsets.shape):
            x, y = seeds = 4 * np.stack([j, i]) + 2
            origin = self.guessed(guess, (image, y, x), otherwise=0 * seeds)
            sums, squares = _sums(*_windows(greys[image], greys[image - len(a)], seeds, origin, _REACH, _RADIUS))
            costs = squares - sums**2 // (2 * _REACH + 1) ** 2
            toll = costs.sum(axis=0) // len(costs) * _TOLL // 256 + 1
            offsets[image, i, j] = tried.T[(costs + toll * np.abs(tried).sum(axis=0)[:, None]).argmin(axis=0)]
        return offsets

    def plan(self, p: Planner, a: Buffer, b: Buffer, guess: Buffer | None, offsets: Buffer) -> None:
        p.launch(
            grid.source(p, "repeats", _MACROS),
            "find_offsets",
            grid=(offsets.shape[1] * offsets.shape[2], offsets.shape[0]),
            block=_THREADS,
            a=a,
            b=b,
            guess=self.guess_argument(guess),
            offsets=offsets,
            size=grid.size(a.shape),
            tiles=grid.size(offsets.shape),
        )


class _Minimum(NamedTuple):
    at: Array
    floor: Array
    xx: Array
    yy: Array
    xy: Array

    @property
    def misfit(self) -> Array:
        return np.asarray(self.floor - _EXPLAINED * (self.xx + self.yy) // 64)


def _descend(source: Array, target: Array, seeds: Array, start: Array, steps: int) -> _Minimum:
    at, walking = start.copy(), np.arange(start.shape[1])
    costs = np.empty((9, len(walking)), np.int64)
    for left in range(steps, -1, -1):
        sums, squares = _sums(*_windows(source, target, seeds[:, walking], at[:, walking], reach=2, more=1))
        costs[:, walking] = here = 25 * squares - sums**2 >> 10
        ways, bend = here[[3, 5, 1, 7]], np.maximum(here[[3, 1]] + here[[5, 7]] - 2 * here[4], 0).sum(axis=0)
        goes = (left > 0) & (_LEAST_GAIN * (here[4] - ways.min(axis=0)) > bend)
        walking = walking[goes]
        at[:, walking] += np.array([(-1, 1, 0, 0), (0, 0, -1, 1)])[:, ways.argmin(axis=0)[goes]]
    before, after = costs[[3, 1]], costs[[5, 7]]
    slopes, bends = np.abs(before - after), np.maximum(before + after - 2 * costs[4], 0)
    falls = np.where(slopes >= bends, (2 * slopes - bends) // 8, slopes**2 // np.maximum(8 * bends, 1))
    xy = costs[0] + costs[8] - costs[2] - costs[6] >> 2
    return _Minimum(at, np.maximum(costs[4] - falls.sum(axis=0), 0), bends[0], bends[1], xy)


class _Probe(NamedTuple):
    origin: Array  # x and y of the minimum that is nearest to it
    excess: Array
    misfit: Array
    match_misfit: Array
    repeats: Array


def _probe(frames: tuple[Array, Array], seeds: Array, matches: Array, origins: Array) -> _Probe:
    match, origin = _descend(*frames, seeds, matches, steps=0), _descend(*frames, seeds, origins, steps=_WALK)
    dx, dy = (match.at - origin.at).clip(-4096, 4096).astype(np.int64)
    apart, whole = dx * dx + dy * dy, origin.xx + origin.yy
    towards = np.maximum(origin.xx * dx * dx + 2 * origin.xy * dx * dy + origin.yy * dy * dy, 0)
    has_ridge = 64 * towards > _RIDGE * whole * apart
    bend = np.where((apart <= 2) | has_ridge, whole, towards // np.maximum(apart, 1))
    excess = origin.floor - match.floor - (_SCATTER * match.floor + _TIE * bend) // 64
    repeats = (origin.misfit < -_FAINT) * np.where(has_ridge, _ACROSS, 1)
    repeats = ((apart > 2) & (match.misfit < -_FAINT)) * (repeats - _VETO * (origin.misfit > _FAINT))
    return _Probe(origin.at, excess, origin.misfit, match.misfit, repeats)


@dataclass(frozen=True)
class PreferOrigins(LevelOp):
    """Puts the origin in the place of `priors` and `field` where it wins a vote, and marks the settled seeds.

    `a` and `b` are pixels. Only the top level has `offsets`.
    """

    results = ("new_priors", "new_field")

    @property
    def _gap(self) -> int:
        return _GAP << self.depth

    def infer(
        self,
        a: ArraySpec,
        b: ArraySpec,
        priors: ArraySpec,
        field: ArraySpec,
        guess: ArraySpec | None = None,
        offsets: ArraySpec | None = None,
    ) -> tuple[ArraySpec, ArraySpec]:
        return priors, field

    def reference(
        self, a: Array, b: Array, priors: Array, field: Array, guess: Array | None = None, offsets: Array | None = None
    ) -> tuple[Array, Array]:
        greys, gap, (_, rows, columns, _) = _greys(a, b), self._gap, field.shape

        def probe(image: int, y: Array, x: Array) -> _Probe:
            seeds, offset = np.stack([x, y]), 0 if offsets is None else offsets[image, y // 4, x // 4].T
            origins = self.guessed(guess, (image, y, x), otherwise=0 * seeds) + offset
            return _probe((greys[image], greys[image - len(a)]), seeds, field[image, y, x].T, origins)

        votes = np.empty((*field[:, ::gap, ::gap].shape[:3], 4), np.int64)
        for image, i, j in grid.few_at_a_time(votes.shape):
            vote = probe(image, np.minimum(gap * i + gap // 2, rows - 1), np.minimum(gap * j + gap // 2, columns - 1))
            votes[image, i, j] = np.stack([vote.excess, vote.misfit, vote.repeats, np.abs(vote.misfit)], axis=-1)
        top, left = (np.maximum(np.minimum(n - 3, n.size - 7), 0) for n in grid.coordinates(votes.shape))
        nearest = (grid.clamped(votes, top + r, left + s) for r, s in product(range(7), repeat=2))
        excess, misfit, repeats, magnitude = grid.channels(np.asarray(sum(nearest)))
        has_won, far_worse = (excess <= 0) & (misfit < 0) & (repeats >= _REPEATS), _FAINT + magnitude // 49

        new_priors, new_field = priors.copy(), field.copy()
        for image, y, x in grid.few_at_a_time(field.shape):
            if not (matters := has_won[image, y // gap, x // gap] | (priors[image, y, x, 7] != 0)).any():
                continue
            y, x = y[matters], x[matters]
            own, voter = probe(image, y, x), (image, y // gap, x // gap)
            new_priors[image, y, x, 7] *= own.match_misfit <= far_worse[voter]
            takes = has_won[voter] & (own.excess <= far_worse[voter])
            seeds, origins = (image, y[takes], x[takes]), own.origin.T[takes]
            new_priors[seeds] = 0
            new_priors[*seeds, 7], new_priors[*seeds, :2], new_field[seeds] = 1, origins, origins
        return new_priors, new_field

    def plan(self, p: Planner, a: Buffer, b: Buffer, *buffers: Any) -> None:
        priors, field, guess, offsets, new_priors, new_field = buffers
        code, guessed = grid.source(p, "repeats", _MACROS), self.guess_argument(guess)
        evidence = {"a": a, "b": b, "field": field, "offsets": offsets, "guess": guessed, "size": grid.size(a.shape)}
        voters = field.shape[0], *(ceil_div(side, self._gap) for side in field.shape[1:3])
        votes, tallies = p.scratch((*voters, 4), np.int32), p.scratch((*voters, 2), np.int32)
        grid.launch(p, code, "probe_voters", voters, warps=1, evidence=evidence, votes=votes, gap=self._gap)
        grid.launch(p, code, "count_votes", voters, warps=1, votes=votes, tallies=tallies)
        grid.launch(
            p,
            code,
            "prefer_origins",
            field.shape,
            warps=4,
            evidence=evidence,
            tallies=tallies,
            priors=priors,
            new_priors=new_priors,
            new_field=new_field,
            voters=grid.size(voters),
            gap=self._gap,
        )
