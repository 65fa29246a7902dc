"""Looks for small things that have moved far, where the flow of a coarse level leaves a bright residual."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid, patches
from pycudaops.flow.patches import Frame, Patches, byte_distance

TILE = 8
"""The pixels along the side of a tile, which are the seeds of the next finer level."""

NOWHERE = -(2**30)
"""The u of a tile in which nothing was found."""

_BRIGHT = 8  # the levels, beyond the noise, by which a seed must differ from where the flow takes it
_UNEXPLAINED = 5500  # what its patch must cost there
_COLOUR = 6  # what a level of one colour costs in the cross, beside the census and the orientations
_BETTER = 48  # 64ths of the flow's cost, which a find must beat
_MACROS = {
    "TILE": TILE,
    "NOWHERE": NOWHERE,
    "BRIGHT": _BRIGHT,
    "UNEXPLAINED": _UNEXPLAINED,
    "COLOUR": _COLOUR,
    "BETTER": _BETTER,
}

_CROSS = np.array([(0, 0), (0, 2), (0, -2), (2, 0), (-2, 0)])
_WINDOW = np.stack(np.divmod(np.arange(64 * 64), 64)[::-1]) - 32  # u and v of each place
_UNSHEARED = np.zeros((4, 1), np.float32)


def _brightest_seeds(own: Frame, other: Frame, flow: Array) -> tuple[Array, Array, Array]:
    """Return y, x and the residual of one seed for each tile. The last among equals wins."""
    (rows, columns), (down, across) = flow[::2, ::2].shape[:2], np.divmod(np.arange(16), 4)
    y = np.minimum(np.arange(0, rows, 4)[:, None, None] + down, rows - 1)
    y, x = np.broadcast_arrays(y, np.minimum(np.arange(0, columns, 4)[:, None] + across, columns - 1))
    u, v = grid.channels(grid.nearest(flow[2 * y, 2 * x]))
    inside, cross = other.has(2 * y + v, 2 * x + u), _CROSS @ (1, own.pitch)
    start, end = (own.places(2 * y + far * v, 2 * x + far * u)[..., None] + cross for far in (0, inside))
    residuals = inside * byte_distance(own.colours.take(start), other.colours.take(end)).sum(axis=-1)
    best = 15 - residuals[..., ::-1].argmax(axis=-1, keepdims=True)
    y, x, residual = (np.take_along_axis(each, best, axis=-1).ravel() for each in (y, x, residuals))
    return y, x, residual


def _search(own: Frame, other: Frame, y: int, x: int, known: Array) -> Array:
    """Return the best motion of one seed near `known`."""
    u, v = motions = known[:, None] + _WINDOW
    cross = (_CROSS @ (1, own.pitch))[:, None]
    start = own.places(np.array(2 * y), np.array(2 * x)) + cross.repeat(len(u), axis=1)
    ends = other.places((2 * y + v).clip(0, own.rows - 1), (2 * x + u).clip(0, own.columns - 1)) + cross
    costs = other.sample_costs(own.census.take(start), own.orientations.take(start), ends)
    costs += _COLOUR * byte_distance(own.colours.take(start), other.colours.take(ends))
    keys = (costs.sum(axis=0, dtype=np.int64) << 12 | np.arange(len(u))).reshape(-1, 32).min(axis=0)
    whole = Patches(own, other, np.full(32, y), np.full(32, x), _UNSHEARED).cost(motions[:, keys % len(u)])
    return np.asarray(motions[:, (keys + (whole.astype(np.int64) << 12)).min() % len(u)])


@dataclass(frozen=True)
class FindStrays(Op):
    """Gives each tile of one level a motion in half pixels, or NOWHERE. `a` and `b` are descriptors."""

    def infer(self, a: ArraySpec, b: ArraySpec, flow: ArraySpec, noise: ArraySpec) -> ArraySpec:
        return ArraySpec((flow.shape[0], *(ceil_div(side, TILE) for side in flow.shape[1:3]), 2), np.int32)

    def reference(self, a: Array, b: Array, flow: Array, noise: Array) -> Array:
        strays = np.zeros_like(flow[:, ::TILE, ::TILE], np.int32, order="C")
        strays[..., 0] = NOWHERE
        for image, (own, other) in enumerate(patches.frames_of(a, b)):
            y, x, residual = _brightest_seeds(own, other, flow[image])
            known = grid.nearest(flow[image, 2 * y, 2 * x].T)
            known_cost = Patches(own, other, y, x, _UNSHEARED).cost(known)
            is_bright = residual > 15 * (_BRIGHT + noise[image % len(a), 0])
            if not len(tiles := np.flatnonzero(is_bright & (known_cost >= _UNEXPLAINED))):
                continue
            found = np.stack([_search(own, other, y[n], x[n], known[:, n]) for n in tiles], axis=1)
            some, axes = Patches(own, other, y[tiles], x[tiles], _UNSHEARED), np.eye(2, dtype=int)[..., None]
            cost = some.cost(found)
            before, after = (np.stack([some.cost(found + way * axis) for axis in axes]) for way in (-1, 1))
            is_half = 2 * np.abs(before - after) > np.maximum(before, after) - cost
            halves = 2 * found + is_half * np.where(before > after, 1, -1)
            is_better = 64 * cost < _BETTER * known_cost[tiles]
            strays[image].reshape(-1, 2)[tiles[is_better]] = halves.T[is_better]
        return strays

    def plan(self, p: Planner, a: Buffer, b: Buffer, flow: Buffer, noise: Buffer, strays: Buffer) -> None:
        code, threads = patches.source(p, "strays", _MACROS), (*strays.shape[:2], 32 * strays.shape[2])
        arrays: dict[str, Any] = {"flow": flow, "noise": noise, "strays": strays}
        patches.launch(p, code, "find_strays", threads, a, b, **arrays)
