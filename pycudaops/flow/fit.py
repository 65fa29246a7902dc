"""Fits an affine motion to every seed, with weights that fall across edges, and blends those fits into a flow.

Moments are (images, 3, rows, columns, 4), which hold the twelve sums that `Moments` in cuda/flow/fit.cu lists.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid

# A seed's own weight.
_DROWNS = 3.0  # It is halved where the contrast across 8 pixels is this many times the noise.
_CARRY, _DISTRUST_CARRY = 0.01, 4.0  # the share of the prior's weight that counts beside it, and more for distrust
_TOLERANCE, _CARRY_TOLERANCE = 1.1, 0.85  # the pixels from the first fit that halve each of those in the second
_FLOOR = 1e-14  # Every seed has its prior at least, but a match that is several strong edges away must outweigh that.

# The length of a step between seeds, over which weights fall by e.
_REACH = 16  # steps on flat ground
_EDGE, _EDGE_POWER = 7, 1.9  # levels of colour
_JUMP_FREE, _JUMP = 3, 1.7  # pixels between their matches that cost nothing, and those that cost 1
_FIT_JUMP = 2  # pixels between their first fits
_LONGEST_STEP = 6
_DISTRUST_LOOSENS, _NOISE_LOOSENS = 2.5, 0.06  # how much each adds to a factor of 1 on the lengths and levels above

_STIFFNESS, _KEEP = 0.8, 0.95  # how firmly slopes are held, and to what share of the prior's
_FASTEST = 2**22  # pixels, so that no index can overflow
_LIKE, _EXPLAINS = 6.2, 85  # the levels between a pixel and a seed, or where that seed takes it, for a fall by e

# A match with this weight and this merit stands against a fit that is these pixels away.
_STAND_WEIGHT, _STAND_MERIT, _OUTVOTED = 0.2, 0.4, 2.0

_LINES, _SEGMENTS = 8, 32
_MACROS = {
    "CARRY": _CARRY,
    "TOLERANCE": _TOLERANCE,
    "CARRY_TOLERANCE": _CARRY_TOLERANCE,
    "FLOOR": _FLOOR,
    "DISTRUST_CARRY": _DISTRUST_CARRY,
    "DROWNS": _DROWNS,
    "DISTRUST_LOOSENS": _DISTRUST_LOOSENS,
    "NOISE_LOOSENS": _NOISE_LOOSENS,
    "REACH": _REACH,
    "EDGE": _EDGE,
    "EDGE_POWER": _EDGE_POWER,
    "JUMP_FREE": _JUMP_FREE,
    "JUMP": _JUMP,
    "FIT_JUMP": _FIT_JUMP,
    "LONGEST_STEP": _LONGEST_STEP,
    "STIFFNESS": _STIFFNESS,
    "STAND_WEIGHT": _STAND_WEIGHT,
    "OUTVOTED": _OUTVOTED,
    "STAND_MERIT": _STAND_MERIT,
    "KEEP": _KEEP,
    "FASTEST": _FASTEST,
    "LIKE": _LIKE,
    "EXPLAINS": _EXPLAINS,
    "LINES": _LINES,
    "SEGMENTS": _SEGMENTS,
}

_WEIGHT, _A, _C, _AC, _AA, _CC, _U, _V, _UA, _UC, _VA, _VC = range(12)
_TRANSPOSED = [_WEIGHT, _C, _A, _AC, _CC, _AA, _U, _V, _UC, _UA, _VC, _VA]


def _unpacked(moments: Array) -> Array:
    """Return (12, images, rows, columns)."""
    return moments.transpose(1, 4, 0, 2, 3).reshape(12, len(moments), *moments.shape[2:4])


def _packed(sums: Array) -> Array:
    return np.ascontiguousarray(sums.reshape(3, 4, *sums.shape[1:]).transpose(2, 0, 3, 4, 1))


@dataclass(frozen=True)
class StartMoments(Op):
    """Gives each seed's own moments and weight, and the decays from the seeds above it and, transposed, to its left.

    `a` and `b` are the frames' colours at the seeds. Matches that are far from earlier `fits` count for less.
    """

    results = ("moments", "decays_down", "decays_across", "weights")

    def infer(
        self,
        seeds: ArraySpec,
        priors: ArraySpec,
        a: ArraySpec,
        b: ArraySpec,
        noise: ArraySpec,
        fits: ArraySpec | None = None,
    ) -> tuple[ArraySpec, ...]:
        count, rows, columns, _ = seeds.shape
        shapes = (count, 3, rows, columns, 4), (count, rows, columns), (count, columns, rows), (count, rows, columns)
        return tuple(ArraySpec(shape, np.float32) for shape in shapes)

    def reference(
        self, seeds: Array, priors: Array, a: Array, b: Array, noise: Array, fits: Array | None = None
    ) -> tuple[Array, ...]:
        (y, x), guide, (levels, distrust) = grid.coordinates(seeds.shape), np.concatenate([a, b]), grid.both_ways(noise)
        loosened, contrast = 1 + _DISTRUST_LOOSENS * distrust + _NOISE_LOOSENS * levels, np.ones_like(seeds[..., 2])
        for r, s in ((0, 2), (2, 0)):
            contrast += grid.colour_distance(grid.clamped(guide, y - r, x - s), grid.clamped(guide, y + r, x + s)) ** 2
        own = seeds[..., 2] * contrast / (contrast + (_DROWNS * levels) ** 2)
        carried = (_CARRY + _DISTRUST_CARRY * distrust**2) * priors[..., 6]
        if fits is not None:
            own /= 1 + grid.squared_distance(seeds, fits) / _TOLERANCE**2
            carried /= 1 + grid.squared_distance(priors, fits) / _CARRY_TOLERANCE**2
        sums, of_prior = np.zeros((12, *own.shape), np.float32), carried + _FLOOR
        sums[_WEIGHT] = own + of_prior
        sums[_U], sums[_V] = (own * seeds[..., n] + of_prior * priors[..., n] for n in (0, 1))

        decays = []
        for before in ((y - 1, x), (y, x - 1)):
            other = grid.clamped(seeds, *before)
            edge = grid.colour_distance(guide, grid.clamped(guide, *before)) / (_EDGE * loosened + levels)
            jump = np.maximum(np.sqrt(grid.squared_distance(seeds, other)) - _JUMP_FREE, 0) / _JUMP
            distance = 1 / _REACH + jump * (seeds[..., 2] > 0) * (other[..., 2] > 0)
            if fits is not None:
                distance += np.sqrt(grid.squared_distance(fits, grid.clamped(fits, *before))) / _FIT_JUMP
            decays.append(np.exp(-np.minimum(distance / loosened + edge**_EDGE_POWER, _LONGEST_STEP)))
        return _packed(sums), decays[0], decays[1].swapaxes(1, 2), own + carried

    def plan(
        self,
        p: Planner,
        seeds: Buffer,
        priors: Buffer,
        a: Buffer,
        b: Buffer,
        noise: Buffer,
        fits: Any,
        *results: Buffer,
    ) -> None:
        arrays = {
            "seeds": seeds,
            "priors": priors,
            "a": a,
            "b": b,
            "noise": noise,
            "fits": fits,
            **dict(zip(self.results, results, strict=True)),
        }
        grid.launch(p, grid.source(p, "fit", _MACROS), "start_moments", seeds.shape, **arrays)


def _move(sums: Array, steps: int) -> Array:
    """Make `sums` be about the seed `steps` further along, in place."""
    sums[_AA] += steps * (steps * sums[_WEIGHT] - 2 * sums[_A])
    sums[[_A, _AC, _UA, _VA]] -= steps * sums[[_WEIGHT, _C, _U, _V]]
    return sums


@dataclass(frozen=True)
class SpreadMoments(Op):
    """Gives each seed the sum of its column's moments, moved to it and decayed. The result is transposed."""

    def infer(self, moments: ArraySpec, decays: ArraySpec) -> ArraySpec:
        count, planes, rows, columns, floats = moments.shape
        return ArraySpec((count, planes, columns, rows, floats), np.float32)

    def reference(self, moments: Array, decays: Array) -> Array:
        rows = np.ascontiguousarray(np.moveaxis(_unpacked(moments), 2, 0))
        out, down, up = np.empty_like(rows), np.zeros_like(rows[0]), np.zeros_like(rows[0])
        for y, own in enumerate(rows):
            out[y] = down = _move(down, 1) * decays[:, y] + own
        for y in reversed(range(len(rows))):
            out[y] += up
            up = _move(up + rows[y], -1) * decays[:, y]
        return _packed(np.moveaxis(out, 0, -1)[_TRANSPOSED])

    def plan(self, p: Planner, moments: Buffer, decays: Buffer, out: Buffer) -> None:
        p.launch(
            grid.source(p, "fit", _MACROS),
            "spread_moments",
            grid=(ceil_div(decays.shape[2], _LINES), decays.shape[0]),
            block=(_LINES, _SEGMENTS),
            in_=moments,
            decays=decays,
            from_above=p.scratch(moments.shape, np.float32),
            out=out,
            size=grid.size(decays.shape),
        )


@dataclass(frozen=True)
class SolveFits(Op):
    """Gives each seed's affine motion. Its slopes are held towards the prior's. A small thing keeps its own matches."""

    def infer(self, moments: ArraySpec, seeds: ArraySpec, priors: ArraySpec, weights: ArraySpec) -> ArraySpec:
        return priors

    def reference(self, moments: Array, seeds: Array, priors: Array, weights: Array) -> Array:
        sums = _unpacked(moments)
        m, fits = sums / sums[_WEIGHT], np.zeros_like(priors)
        xx, yy = (np.maximum(m[square] - m[mean] ** 2, 0) + _STIFFNESS for square, mean in ((_CC, _C), (_AA, _A)))
        xy, hold = m[_AC] - m[_A] * m[_C], 2 * _STIFFNESS * _KEEP  # Seeds are 2 pixels apart.
        determinant = np.maximum(xx * yy - xy * xy, _STIFFNESS**2)
        for n, (mean, with_x, with_y) in enumerate(((m[_U], m[_UC], m[_UA]), (m[_V], m[_VC], m[_VA]))):
            bx = with_x - mean * m[_C] + hold * priors[..., 2 + 2 * n]
            by = with_y - mean * m[_A] + hold * priors[..., 3 + 2 * n]
            gx, gy = ((yy * bx - xy * by) / determinant).clip(-2, 2), ((xx * by - xy * bx) / determinant).clip(-2, 2)
            fits[..., n] = (mean - gx * m[_C] - gy * m[_A]).clip(-_FASTEST, _FASTEST)
            fits[..., 2 + 2 * n], fits[..., 3 + 2 * n] = gx / 2, gy / 2
        is_outvoted = grid.squared_distance(seeds, fits) > _OUTVOTED**2
        stands = is_outvoted & (seeds[..., 2] > _STAND_WEIGHT) & (seeds[..., 3] > _STAND_MERIT)
        fits[stands, :2], fits[stands, 2:6] = seeds[stands, :2], 0
        fits[..., 6], fits[..., 7] = weights, priors[..., 7]
        return fits

    def plan(self, p: Planner, moments: Buffer, seeds: Buffer, priors: Buffer, weights: Buffer, fits: Buffer) -> None:
        code = grid.source(p, "fit", _MACROS)
        grid.launch(
            p, code, "solve_fits", fits.shape, moments=moments, seeds=seeds, priors=priors, weights=weights, fits=fits
        )


@dataclass(frozen=True)
class BlendFits(Op):
    """Gives each pixel a blend of the fits of the 3 x 3 seeds around it, by colour and by how well each explains it."""

    def infer(self, fits: ArraySpec, a: ArraySpec, b: ArraySpec) -> ArraySpec:
        return ArraySpec((fits.shape[0], *a.shape[1:3], 2), np.float32)

    def reference(self, fits: Array, a: Array, b: Array) -> Array:
        (y, x), source, target = grid.coordinates(a.shape), np.concatenate([a, b]), np.concatenate([b, a])
        planes, sums = grid.channels(fits[..., :6]), np.zeros((3, *source.shape[:3]), np.float32)
        for r, s in product((-1, 0, 1), repeat=2):
            row, column = (y // 2 + r).clip(0, fits.shape[1] - 1), (x // 2 + s).clip(0, fits.shape[2] - 1)
            dy, dx = (y - 2 * row).astype(np.float32), (x - 2 * column).astype(np.float32)
            u, v, u_x, u_y, v_x, v_y = planes.take(row[:, 0], axis=2).take(column, axis=3)
            u, v = u + u_x * dx + u_y * dy, v + v_x * dx + v_y * dy
            unlike = grid.colour_distance(source, grid.clamped(source, 2 * row, 2 * column)) / _LIKE
            reached = grid.clamped(target, y + grid.nearest(v), x + grid.nearest(u))
            distance = unlike + grid.colour_distance(source, reached) / _EXPLAINS + (dx * dx + dy * dy) / 8
            weight = np.exp(-np.minimum(distance, 60))
            sums += weight * u, weight * v, weight
        return np.stack(sums[:2] / sums[2], axis=-1)

    def plan(self, p: Planner, fits: Buffer, a: Buffer, b: Buffer, flow: Buffer) -> None:
        grid.launch(p, grid.source(p, "fit", _MACROS), "blend_fits", flow.shape, fits=fits, a=a, b=b, flow=flow)
