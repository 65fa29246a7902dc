"""One warp of a robust variational energy: the other frame is warped, the energy is linearised, and that is relaxed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid

# A pixel is probably hidden in the other image if the flow there and the flow back do not return to it. If they miss
# by this many pixels, its data term has half the weight.
_SEEN = 0.9

# The data term asks for constant colour and constant gradients, each over its own gradient's square plus zeta's.
# The noise is added to each zeta.
_COLOUR_WEIGHT, _COLOUR_ZETA, _GRADIENT_ZETA = 0.18, 10, 1.2
_DATA_EPSILON, _DATA_POWER = 0.2, 0.66
_DISTRUST = 9.0  # how its weight falls with the square of the distrust

# The ties between pixels.
_SLOPE = 0.6  # the share of a fit's slope that costs nothing
_SMOOTH_EDGE, _LEAST_TIE = 20, 0.01  # the levels of colour for a fall by e, and what is left across any edge
_NOISE_EDGE = 3.0  # The noise times this is added to those levels.
_SMOOTH_EPSILON, _SMOOTH_POWER = 0.007, 0.6

_OMEGA = 1.8
_LONGEST_STEP = 1.5  # pixels in one warp

_LINEARISE_ROWS, _RELAX_ROWS, _RELAX_COLUMNS = 16, 64, 64  # of a block's pixels
_RELAX_WARPS = 32
_SWEEPS = 5  # in one launch
_MACROS = {
    "SEEN": _SEEN,
    "DISTRUST": _DISTRUST,
    "NOISE_EDGE": _NOISE_EDGE,
    "COLOUR_WEIGHT": _COLOUR_WEIGHT,
    "COLOUR_ZETA": _COLOUR_ZETA,
    "GRADIENT_ZETA": _GRADIENT_ZETA,
    "DATA_EPSILON": _DATA_EPSILON,
    "DATA_POWER": _DATA_POWER,
    "SLOPE": _SLOPE,
    "SMOOTH_EDGE": _SMOOTH_EDGE,
    "LEAST_TIE": _LEAST_TIE,
    "SMOOTH_EPSILON": _SMOOTH_EPSILON,
    "SMOOTH_POWER": _SMOOTH_POWER,
    "OMEGA": _OMEGA,
    "LONGEST_STEP": _LONGEST_STEP,
    "LINEARISE_ROWS": _LINEARISE_ROWS,
    "RELAX_ROWS": _RELAX_ROWS,
    "RELAX_COLUMNS": _RELAX_COLUMNS,
    "RELAX_WARPS": _RELAX_WARPS,
    "SWEEPS": _SWEEPS,
}


def _cubic_taps(start: Array, step: Array, count: int) -> tuple[Array, list[Array], Array]:
    """Return the first of four pixels along one axis, their weights, and whether the step stays inside."""
    kept = step.clip(-start.astype(np.float32), (count - 1 - start).astype(np.float32))
    t = kept - np.floor(kept)
    taps = [
        ((2 - t) * t - 1) * t / 2,
        ((3 * t - 5) * t * t + 2) / 2,
        ((4 - 3 * t) * t + 1) * t / 2,
        (t - 1) * t * t / 2,
    ]
    return start + np.floor(kept).astype(np.int32) - 1, taps, kept == step


@dataclass(frozen=True)
class WarpTarget(Op):
    """Gives the other frame's colour where each pixel lands, by Catmull-Rom's cubic, and how far it is seen there."""

    def infer(self, a: ArraySpec, b: ArraySpec, flow: ArraySpec) -> ArraySpec:
        return ArraySpec((*flow.shape[:3], 4), np.float32)

    def reference(self, a: Array, b: Array, flow: Array) -> Array:
        (y, x), (u, v), target = grid.coordinates(flow.shape), grid.channels(flow), np.concatenate([b, a])
        (top, down, inside), (left, across, beside) = _cubic_taps(y, v, len(y)), _cubic_taps(x, u, len(x))
        warped = np.zeros((4, *u.shape), np.float32)
        for r, s in product(range(4), repeat=2):
            warped[:3] += down[r] * across[s] * np.moveaxis(grid.clamped(target, top + r, left + s), -1, 0)[:3]
        warped /= grid.STEPS
        back = grid.clamped(grid.opposite(flow), y + grid.nearest(v), x + grid.nearest(u))
        warped[3] = (inside & beside) / (1 + ((u + back[..., 0]) ** 2 + (v + back[..., 1]) ** 2) / _SEEN**2)
        return np.moveaxis(warped, 0, -1)

    def plan(self, p: Planner, a: Buffer, b: Buffer, flow: Buffer, warped: Buffer) -> None:
        grid.launch(p, grid.source(p, "refine", _MACROS), "warp_target", flow.shape, a=a, b=b, flow=flow, warped=warped)


def _derivatives(images: Array) -> tuple[Array, Array]:
    """Return those with x and with y."""
    bordered, (rows, columns) = grid.with_border(images, 2), images.shape[1:]
    across = [bordered[:, 2:-2, n : n + columns] for n in range(5)]
    down = [bordered[:, n : n + rows, 2:-2] for n in range(5)]
    with_x, with_y = ((8 * (at[3] - at[1]) - at[4] + at[0]) / 12 for at in (across, down))
    return with_x, with_y


def _term(gx: Array, gy: Array, gt: Array, zeta: Array) -> Array:
    """Return the normal equations of one constancy term, as xx, xy, yy, x and y, and its squared residual."""
    return np.asarray(
        np.stack([gx * gx, gx * gy, gy * gy, -gx * gt, -gy * gt, gt * gt]) / (gx * gx + gy * gy + zeta**2)
    )


def _data_term(source: Array, warped: Array, levels: Array, distrust: Array) -> Array:
    colour, gradient = np.zeros((2, 6, *source.shape[:3]), np.float32)
    for own, moved in zip(grid.channels(source)[:3] / np.float32(grid.STEPS), grid.channels(warped), strict=False):
        (x, y), (xt, yt) = _derivatives((moved + own) / 2), _derivatives(moved - own)
        (xx, xy), yy = _derivatives(x), _derivatives(y)[1]
        colour += _term(x, y, moved - own, _COLOUR_ZETA + levels)
        gradient += _term(xx, xy, xt, _GRADIENT_ZETA + levels) + _term(xy, yy, yt, _GRADIENT_ZETA + levels)
    robust = [term[:5] * (term[5] + _DATA_EPSILON**2) ** -_DATA_POWER for term in (colour, gradient)]
    return np.asarray(warped[..., 3] * (1 / (1 + _DISTRUST * distrust**2)) * (_COLOUR_WEIGHT * robust[0] + robust[1]))


def _links(source: Array, flow: Array, fits: Array, levels: Array) -> Iterator[Array]:
    """Give each pixel's tie to the next across and then down, and the tie times the flow's unforeseen change."""
    y, x = grid.coordinates(flow.shape)
    slopes, motion = grid.channels(grid.clamped(fits[..., 2:6], y // 2, x // 2)), grid.channels(flow)
    for down, after in enumerate(((y, x + 1), (y + 1, x))):
        du, dv = grid.channels(grid.clamped(flow, *after)) - motion - _SLOPE * slopes[down::2]
        edge = np.exp(
            -grid.colour_distance(source, grid.clamped(source, *after)) / (_SMOOTH_EDGE + _NOISE_EDGE * levels)
        )
        tie = (edge + _LEAST_TIE) * (du * du + dv * dv + _SMOOTH_EPSILON**2) ** -_SMOOTH_POWER
        tie *= (after[0] < len(y)) & (after[1] < len(x))
        yield np.stack([tie, tie * du, tie * dv])


@dataclass(frozen=True)
class Linearise(Op):
    """Gives two planes for each image, of (images, 2, rows, columns, 4).

    The first has the inverse of a pixel's 2 x 2 matrix, as xx, xy and yy, and its tie to the pixel on the right. The
    second has the right-hand side, its tie to the pixel below, and 0.
    """

    def infer(
        self, a: ArraySpec, b: ArraySpec, warped: ArraySpec, flow: ArraySpec, fits: ArraySpec, noise: ArraySpec
    ) -> ArraySpec:
        return ArraySpec((flow.shape[0], 2, *flow.shape[1:3], 4), np.float32)

    def reference(self, a: Array, b: Array, warped: Array, flow: Array, fits: Array, noise: Array) -> Array:
        source, (levels, distrust) = np.concatenate([a, b]), grid.both_ways(noise)
        xx, xy, yy, x, y = _data_term(source, warped, levels, distrust)
        right, below = _links(source, flow, fits, levels)
        before, above = np.roll(right, 1, axis=3), np.roll(below, 1, axis=2)  # What wraps round is 0.
        ties, (pull_x, pull_y) = right[0] + below[0] + before[0] + above[0], (right + below - before - above)[1:]
        xx, yy = xx + ties, yy + ties
        inverse = 1 / np.maximum(xx * yy - xy * xy, ties * ties + 1e-30)
        planes = (yy * inverse, -xy * inverse, xx * inverse, right[0]), (x + pull_x, y + pull_y, below[0], 0 * ties)
        return np.stack([np.stack(plane, axis=-1) for plane in planes], axis=1)

    def plan(
        self,
        p: Planner,
        a: Buffer,
        b: Buffer,
        warped: Buffer,
        flow: Buffer,
        fits: Buffer,
        noise: Buffer,
        system: Buffer,
    ) -> None:
        arrays: dict[str, Any] = {
            "a": a,
            "b": b,
            "warped": warped,
            "flow": flow,
            "fits": fits,
            "noise": noise,
            "system": system,
        }
        grid.launch(p, grid.source(p, "refine", _MACROS), "linearise", flow.shape, tile=(_LINEARISE_ROWS, 32), **arrays)


@dataclass(frozen=True)
class Relax(Op):
    """Adds to the flow what `sweeps` of red-black over-relaxation find, up to a limit."""

    sweeps: int

    def infer(self, system: ArraySpec, flow: ArraySpec) -> ArraySpec:
        return flow

    def reference(self, system: Array, flow: Array) -> Array:
        (xx, xy, yy, right), (x, y, below, _) = grid.channels(system[:, 0]), grid.channels(system[:, 1])
        terms = np.stack([xx, xy, yy, x, y, right, below, np.roll(right, 1, axis=2), np.roll(below, 1, axis=1)])
        (count, rows, columns), red_then_black = x.shape, ((0, 0), (1, 1), (0, 1), (1, 0))
        equations = {(r, s): np.ascontiguousarray(terms[..., r::2, s::2]) for r, s in red_then_black}
        change = np.zeros((2, count, rows + 2, columns + 2), np.float32)
        for r, s in red_then_black * self.sweeps:
            own, *others = (
                change[..., 1 + r + dy : 1 + rows + dy : 2, 1 + s + dx : 1 + columns + dx : 2]
                for dy, dx in ((0, 0), (0, 1), (1, 0), (0, -1), (-1, 0))
            )
            e = equations[r, s]
            side = sum((tie * other for tie, other in zip(e[5:], others, strict=True)), e[3:5])
            own += _OMEGA * (e[:2] * side[0] + e[1:3] * side[1] - own)
        return np.asarray(flow + np.moveaxis(change[..., 1:-1, 1:-1], 0, -1).clip(-_LONGEST_STEP, _LONGEST_STEP))

    def plan(self, p: Planner, system: Buffer, flow: Buffer, out: Buffer) -> None:
        launches, change = ceil_div(self.sweeps, _SWEEPS), None
        for n in range(launches):
            is_last = n == launches - 1
            result = out if is_last else p.scratch(flow.shape, np.float32)
            grid.launch(
                p,
                grid.source(p, "refine", _MACROS),
                "relax",
                flow.shape,
                warps=_RELAX_WARPS,
                tile=(_RELAX_ROWS - 4 * _SWEEPS, _RELAX_COLUMNS - 4 * _SWEEPS),
                system=system,
                in_=change,
                flow=flow if is_last else None,
                out=result,
                sweeps=min(self.sweeps - n * _SWEEPS, _SWEEPS),
            )
            change = result
