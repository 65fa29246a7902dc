"""PatchMatch on the seeds of one level. Seed (y, x) sits on pixel (2y, 2x).

Costs and weights are integers, so that every device and NumPy choose alike. `a` and `b` are descriptors, and a hint is
u and v in sixteenths of a pixel, its trust up to 256, and whether it beats standing still.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid
from pycudaops.flow.describe import BORDER

# A sample costs this for each bit of the census that differs, and 1 for each step of an orientation. A patch costs 16
# times the weighted mean of its samples, which is about _UNRELATED between unrelated patches.
_CENSUS = 51
_UNRELATED = 17952
_OUTSIDE = 2 * _UNRELATED
_LIKENESS = 216  # the sum of differences in colour from a patch's centre at which a sample has no weight
_SHEAR = BORDER - 4  # the most pixels by which a sample moves

_RADIUS = 7  # of the longer random step
_PRIOR_PULL, _PRIOR_REACH = 400, 400  # the most that leaving the prior costs, and at how many sixteenths of a pixel
_HINT_PULL, _HINT_REACH = 153, 224

# A hint is trusted as far as its patch fits better than one that stands still. The hint's cost, times _VET / 256 and
# plus _VET_FLOOR, is the cost of standing still at which the hint keeps half of its trust.
_VET, _VET_FLOOR = 74, 180

_SHARP = 1472  # the curvature of the cost that gives half the confidence
_COSTLY = 9515  # the cost at which confidence falls to 1 / e

_WARPS, _BLOCKS = 4, 2  # The second is for each multiprocessor, whose registers the patches fill.
_MACROS = {
    "BORDER": BORDER,
    "CENSUS": _CENSUS,
    "OUTSIDE": _OUTSIDE,
    "LIKENESS": _LIKENESS,
    "SHEAR": _SHEAR,
    "RADIUS": _RADIUS,
    "PRIOR_REACH": _PRIOR_REACH,
    "HINT_PULL": _HINT_PULL,
    "HINT_REACH": _HINT_REACH,
    "VET": _VET,
    "VET_FLOOR": _VET_FLOOR,
    "SHARP": _SHARP,
    "COSTLY": _COSTLY,
    "THREADS": 32 * _WARPS,
    "BLOCKS": _BLOCKS,
}

_DY, _DX = 2 * np.mgrid[-2:3, -2:3].reshape(2, 25, 1).astype(np.int32)
_CACHED_SEEDS = 2048


def _seeds_of(described: ArraySpec | Array) -> Shape:
    count, rows, columns, _ = described.shape
    return grid.halved((2 * count, rows - 2 * BORDER, columns - 2 * BORDER))


def _byte_distance(a: Array, b: Array) -> Array:
    """Return the sum of absolute differences between the bytes of each pair of words."""
    first, second, word = a.view(np.uint8), b.view(np.uint8), a.dtype.type
    apart, ones = (np.maximum(first, second) - np.minimum(first, second)).view(word), np.iinfo(word).max // 0xFFFF
    halves = (apart & word(0xFF * ones)) + (apart >> 8 & word(0xFF * ones))
    return np.asarray(halves * word(ones) >> 8 * a.itemsize - 16, np.uint32)


class _Frame:
    def __init__(self, described: Array) -> None:
        self.rows, self.columns, self.pitch = (
            len(described) - 2 * BORDER,
            described.shape[1] - 2 * BORDER,
            described.shape[1],
        )
        self.census, self.colours = described[..., 0].flatten(), described[..., 3].flatten()
        self.orientations = described[..., 1:3].copy().view(np.uint64).ravel()


class _Patches:
    """The patches of some seeds of one image. `Patch` in cuda/flow/search.cu describes one."""

    def __init__(self, own: _Frame, other: _Frame, y: Array, x: Array, slopes: Array) -> None:
        self.y, self.x, self._other = y, x, other
        centres = (2 * y + BORDER) * own.pitch + 2 * x + BORDER
        places = centres + (_DY * own.pitch + _DX)
        self._census, self._orientations, colours = (
            a.take(places) for a in (own.census, own.orientations, own.colours)
        )
        likeness = _LIKENESS - np.minimum(_byte_distance(colours, colours[12:13]), _LIKENESS)
        self._weights = np.square(np.square(likeness)) >> 23
        self._total = self._weights.sum(axis=0, dtype=np.uint32)
        dy, dx = _DY.astype(np.float32), _DX.astype(np.float32)
        across, down = (grid.nearest((slopes[n] * dx + slopes[n + 1] * dy).clip(-_SHEAR, _SHEAR)) for n in (0, 2))
        self._places = places + (down * own.pitch + across)

    def lands(self, u: Array, v: Array, margin: int = 0) -> Array:
        y, x, other = 2 * self.y + v, 2 * self.x + u, self._other
        return np.asarray((y >= margin) & (y < other.rows - margin) & (x >= margin) & (x < other.columns - margin))

    def cost(self, u: Array, v: Array) -> Array:
        inside = self.lands(u, v)
        places = self._places + (v * inside * self._other.pitch + u * inside)
        costs = _byte_distance(self._orientations, self._other.orientations.take(places))
        costs += np.bitwise_count(self._census ^ self._other.census.take(places)) * np.uint32(_CENSUS)
        sums = (costs * self._weights).sum(axis=0, dtype=np.uint32)
        return np.where(inside, 16 * sums // self._total, _OUTSIDE).astype(np.int32)


def _patches(a: Array, b: Array, priors: Array | None) -> Iterator[tuple[tuple[int, Array, Array], _Patches]]:
    """Give the index of a few seeds at a time, and their patches."""
    count, rows, columns = _seeds_of(a)
    for pair, frames in enumerate(zip(map(_Frame, a), map(_Frame, b), strict=True)):
        for image, (own, other) in ((pair, frames), (pair + count // 2, frames[::-1])):
            for first in range(0, rows * columns, _CACHED_SEEDS):
                y, x = np.divmod(np.arange(first, min(first + _CACHED_SEEDS, rows * columns)), columns)
                slopes = np.zeros((4, 1), np.float32) if priors is None else grid.channels(priors[image, y, x, 2:6])
                yield (image, y, x), _Patches(own, other, y, x, slopes)


def _launch(p: Planner, kernel: str, a: Buffer, b: Buffer, /, **arguments: Any) -> None:
    frames = {"a": a, "b": b, "size": {name: side - 2 * BORDER for name, side in grid.size(a.shape).items()}}
    grid.launch(p, grid.source(p, "search", _MACROS), kernel, _seeds_of(a), warps=_WARPS, frames=frames, **arguments)


@dataclass(frozen=True)
class VetHints(Op):
    """Gives each seed the hint of its cell, which counts for less where standing still explains the patch as well.

    `factor` is the full-size pixels in one of the matcher's positions.
    """

    level: int
    factor: int

    def infer(self, a: ArraySpec, b: ArraySpec, cells: ArraySpec | None = None) -> ArraySpec:
        return ArraySpec((*_seeds_of(a), 4), np.int32)

    def reference(self, a: Array, b: Array, cells: Array | None = None) -> Array:
        hints = np.zeros((*_seeds_of(a), 4), np.int32)
        if cells is not None:
            hints[...] = grid.clamped(cells, *((n << self.level) // self.factor for n in grid.coordinates(hints.shape)))
        for seeds, patches in _patches(a, b, None):
            (u, v), nearness = 16 * self.factor * hints[seeds].T[:2] >> self.level, hints[seeds].T[2]
            doubt = (_VET * patches.cost(u + 8 >> 4, v + 8 >> 4).astype(np.int64) >> 8) + _VET_FLOOR
            still = patches.cost(0 * u, 0 * v).astype(np.int64)
            hints[seeds] = np.stack([u, v, nearness * still**2 // (still**2 + doubt**2), doubt < still], axis=-1)
        return hints

    def plan(self, p: Planner, a: Buffer, b: Buffer, cells: Buffer | None, hints: Buffer) -> None:
        cell_grid = grid.size((cells or hints).shape)
        _launch(
            p, "vet_hints", a, b, cells=cells, hints=hints, cell_grid=cell_grid, factor=self.factor, level=self.level
        )


def _hash(n: Array) -> Array:
    n = (n ^ n >> 16) * np.uint32(0x7FEB352D)
    n = (n ^ n >> 15) * np.uint32(0x846CA68B)
    return np.asarray(n ^ n >> 16)


@dataclass(frozen=True)
class SearchRound(Op):
    """Improves a `field` of whole motions.

    Round 0 tries the prior and the hint. The others try the four neighbours `jump` seeds away, and two random steps.
    """

    round: int
    jump: int
    pulls_to_prior: bool

    def infer(self, a: ArraySpec, b: ArraySpec, priors: ArraySpec, hints: ArraySpec, field: ArraySpec) -> ArraySpec:
        return field

    def _candidate(
        self, number: int, best: Array, prior: Array, hint: Array, field: Array, y: Array, x: Array
    ) -> Array:
        if number == 0:
            return best
        if self.round == 0:
            return grid.nearest(prior[:2]) if number == 1 else hint[:2] + 8 >> 4
        if number <= 4:
            dx, dy = self.jump * ((number == 1) - (number == 2)), self.jump * ((number == 3) - (number == 4))
            other = field[(y + dy).clip(0, len(field) - 1), (x + dx).clip(0, field.shape[1] - 1)].T
            return np.asarray(other - grid.nearest(2 * (prior[2:6:2] * dx + prior[3:6:2] * dy)))
        bits = _hash(((y * 8191 + x) * 131 + 8 * self.round + number).astype(np.uint32))
        radius = _RADIUS if number == 5 else 1
        return np.asarray(
            best + (np.stack([bits & 0xFFFF, bits >> 16]) * (2 * radius + 1) >> 16).astype(np.int32) - radius
        )

    def reference(self, a: Array, b: Array, priors: Array, hints: Array, field: Array) -> Array:
        out, prior_pull = np.empty_like(field), _PRIOR_PULL * self.pulls_to_prior
        for seeds, patches in _patches(a, b, priors):
            prior, hint, best = (grid.channels(given[seeds]) for given in (priors, hints, field))
            least, expected = np.full(best.shape[1], 2**30), grid.nearest(16 * prior[:2])
            for number in range(7 if self.round else 3):
                motion = self._candidate(number, best, prior, hint, field[seeds[0]], *seeds[1:])
                from_prior = np.minimum(np.abs(16 * motion - expected).sum(axis=0), _PRIOR_REACH)
                from_hint = np.minimum(np.abs(16 * motion - hint[:2]).sum(axis=0), _HINT_REACH)
                energy = patches.cost(*motion) + prior_pull * from_prior // _PRIOR_REACH
                energy += _HINT_PULL * hint[2] * from_hint // (256 * _HINT_REACH)
                best, least = np.where(energy < least, motion, best), np.minimum(energy, least)
            out[seeds] = best.T
        return out

    def plan(self, p: Planner, a: Buffer, b: Buffer, priors: Buffer, hints: Buffer, field: Buffer, out: Buffer) -> None:
        settings = {"round": self.round, "jump": self.jump, "prior_pull": _PRIOR_PULL * self.pulls_to_prior}
        _launch(p, "search_round", a, b, priors=priors, hints=hints, in_=field, out=out, **settings)


@dataclass(frozen=True)
class PolishSeeds(Op):
    """Gives u, v, a confidence and 0. The fraction, in 64ths, and the confidence come from the costs either way."""

    def infer(self, a: ArraySpec, b: ArraySpec, priors: ArraySpec, field: ArraySpec) -> ArraySpec:
        return ArraySpec((*field.shape[:3], 4), np.float32)

    def reference(self, a: Array, b: Array, priors: Array, field: Array) -> Array:
        out = np.zeros((*field.shape[:3], 4), np.float32)
        for seeds, patches in _patches(a, b, priors):
            u, v = motion = grid.channels(field[seeds])
            centre = patches.cost(u, v)
            before, after = (np.stack([patches.cost(u + way, v), patches.cost(u, v + way)]) for way in (-1, 1))
            rise = np.maximum(before, after) - centre
            fraction = np.rint(np.divide(32 * (before - after), np.maximum(rise, 1), dtype=np.float32)).clip(-32, 32)
            sharpness = np.maximum(before + after - 2 * centre, 0).min(axis=0)
            confidence = patches.lands(u, v, margin=1) * sharpness / (sharpness + _SHARP) * np.exp(-centre / _COSTLY)
            out[*seeds, :3] = np.stack([*(motion + fraction * (rise > 0) * (centre > 0) / 64), confidence], axis=-1)
        return out

    def plan(self, p: Planner, a: Buffer, b: Buffer, priors: Buffer, field: Buffer, seeds: Buffer) -> None:
        _launch(p, "polish_seeds", a, b, priors=priors, field=field, seeds=seeds)
