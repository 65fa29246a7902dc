"""Which pixels are valid, how much of two frames looks alike after warping, and the results as callers get them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div
from pycudaops.flow import grid

_RETURN, _RETURN_SHARE = 0.5, 0.01  # of the test of Sundaram, Brox and Keutzer, in squared pixels
_RIM = 0.1  # pixels outside the image that count as inside, so that a still border is valid

# Mean squared differences of grey levels across 4 pixels. The first is any texture at all, and the second is more than
# a camera's noise, so that a small thing in a noisy dark is not outvoted.
_TEXTURES = 0.002, 4.0
_CORRELATION = 0.8
_CUT = 0.03

_MACROS = {
    "RETURN": _RETURN,
    "RETURN_SHARE": _RETURN_SHARE,
    "RIM": _RIM,
    "FAINT_TEXTURE": _TEXTURES[0],
    "STRONG_TEXTURE": _TEXTURES[1],
    "CORRELATION": _CORRELATION,
    "CUT": _CUT,
}


def _bilinear(images: Array, y: Array, x: Array, motion: Array) -> Array:
    """Return (images, rows, columns, channels) at a motion from each (y, x), or else at the nearest pixel."""
    whole = np.floor(motion)
    (s, r), (dx, dy) = grid.channels(motion - whole)[..., None], grid.channels(whole.astype(np.int32))
    a, b, c, d = (grid.clamped(images, y + dy + down, x + dx + across) for down in (0, 1) for across in (0, 1))
    top, bottom = a + s * (b - a), c + s * (d - c)
    return np.asarray(top + r * (bottom - top))


def _is_valid(flow: Array, opposite: Array, stride: int = 1) -> Array:
    y, x = (n[::stride] for n in grid.coordinates(flow.shape))
    f = flow[:, ::stride, ::stride]
    (u, v), (back_u, back_v) = grid.channels(f), grid.channels(_bilinear(opposite, y, x, f))
    row, column = y.astype(np.float32) + v, x.astype(np.float32) + u
    inside = (
        (row >= -_RIM) & (row <= flow.shape[1] - 1 + _RIM) & (column >= -_RIM) & (column <= flow.shape[2] - 1 + _RIM)
    )
    allowed = _RETURN_SHARE * (u * u + v * v + back_u * back_u + back_v * back_v) + _RETURN
    return np.asarray(inside & ((u + back_u) ** 2 + (v + back_v) ** 2 < allowed))


def _sobel(grey: Array) -> Array:
    bordered = grid.with_border(grey, 1)
    across, down = bordered[:, :, 2:] - bordered[:, :, :-2], bordered[:, 2:] - bordered[:, :-2]
    with_x = across[:, :-2] + 2 * across[:, 1:-1] + across[:, 2:]
    with_y = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return np.stack([with_x / 4, with_y / 4])


def _cell_sums(values: Array) -> Array:
    down = np.add.reduceat(values, np.arange(0, values.shape[-2], 4), axis=-2, dtype=np.float32)
    return np.add.reduceat(down, np.arange(0, values.shape[-1], 4), axis=-1)


def _around(cells: Array) -> Array:
    """Return sums under a binomial window of 5 x 5."""
    bordered, (rows, columns) = np.pad(cells, [(0, 0)] * (cells.ndim - 2) + [(2, 2)] * 2, mode="edge"), cells.shape[-2:]
    taps = list(enumerate((1, 4, 6, 4, 1)))
    down = np.asarray(sum(tap * bordered[..., n : n + rows, :] for n, tap in taps))
    return np.asarray(sum(tap * down[..., n : n + columns] for n, tap in taps))


@dataclass(frozen=True)
class CountOverlap(Op):
    """Counts the pixels that look alike after warping, and then those with texture, for each of _TEXTURES.

    `a` and `b` are the frames at half size. Gradients must have texture, and must correlate, on both axes, and nothing
    near may be flat in both frames. So the edges and corners of black bars, which survive a cut, count for nothing.
    """

    def infer(self, a: ArraySpec, b: ArraySpec, flow: ArraySpec) -> ArraySpec:
        return ArraySpec((a.shape[0], 2, len(_TEXTURES)), np.int32)

    def reference(self, a: Array, b: Array, flow: Array) -> Array:
        (forward, backward), steps = np.split(flow, 2), np.float32(grid.STEPS)
        warped = _bilinear(b[..., 3:] / steps, *grid.coordinates(b.shape), forward[:, ::2, ::2] / 2)[..., 0]
        first, second, pixels = _sobel(a[..., 3] / steps), _sobel(warped), np.ones_like(warped)
        aa, bb, ab = (_around(_cell_sums(product)) for product in (first * first, second * second, first * second))
        texture = np.maximum(aa, bb).min(axis=0) / _around(_cell_sums(pixels))
        is_flat = _cell_sums(first * first + second * second).sum(axis=0) <= _TEXTURES[0] * _cell_sums(pixels)
        texture[_around(is_flat.astype(np.float32)) > 0] = 0
        alike = _cell_sums(_is_valid(forward, backward, stride=2)) * (ab > _CORRELATION * np.sqrt(aa * bb)).all(axis=0)
        counts = [
            [(cells * (texture > least)).sum(axis=(1, 2), dtype=np.int32) for least in _TEXTURES]
            for cells in (alike, _cell_sums(pixels))
        ]
        return np.moveaxis(np.array(counts), -1, 0)

    def plan(self, p: Planner, a: Buffer, b: Buffer, flow: Buffer, counts: Buffer) -> None:
        code, (count, rows, columns, _) = grid.source(p, "overlap", _MACROS), a.shape
        warped = p.scratch((count, rows, columns, 2), np.float32)
        cells = p.scratch((count, ceil_div(rows, 4), ceil_div(columns, 4), 8), np.float32)
        grid.launch(
            p, code, "warp_grey", a.shape, b=b, flow=flow, warped=warped, counts=counts, full=grid.size(flow.shape)
        )
        grid.launch(
            p, code, "sum_cells", cells.shape, warps=2, a=a, warped=warped, cells=cells, half=grid.size(a.shape)
        )
        grid.launch(p, code, "count_alike", cells.shape, warps=2, cells=cells, counts=counts)


@dataclass(frozen=True)
class WriteMotion(Op):
    """Gives the fields of a `Motion`. `batch` is the shape of its `overlap`, and with `planar` u and v are apart."""

    batch: Shape
    planar: bool
    detect_cuts: bool

    results = ("forward", "backward", "forward_valid", "backward_valid", "overlaps", "cuts")

    def infer(self, flow: ArraySpec, counts: ArraySpec) -> tuple[ArraySpec, ...]:
        sides = flow.shape[1:3]
        motion = ArraySpec((*self.batch, *((2, *sides) if self.planar else (*sides, 2))), np.float32)
        valid = ArraySpec((*self.batch, *sides), bool)
        return motion, motion, valid, valid, ArraySpec(self.batch, np.float32), ArraySpec(self.batch, bool)

    def reference(self, flow: Array, counts: Array) -> tuple[Array, ...]:
        shares = np.divide(counts[:, 0], np.maximum(counts[:, 1], 1), dtype=np.float32)
        overlap = np.where(counts[:, 1, 0] > 0, shares.max(axis=1), 1)
        kept = np.tile((overlap >= _CUT) | (not self.detect_cuts), 2)[:, None, None]
        valid, motion = _is_valid(flow, grid.opposite(flow)) & kept, np.where(kept[..., None], flow, 0)
        results = *np.split(np.moveaxis(motion, 3, 1) if self.planar else motion, 2), *np.split(valid, 2)
        return tuple(result.reshape(self.batch + result.shape[1:]) for result in (*results, overlap, overlap < _CUT))

    def plan(self, p: Planner, flow: Buffer, counts: Buffer, *results: Buffer) -> None:
        arguments: dict[str, Any] = {
            "planar": self.planar,
            "detect_cuts": self.detect_cuts,
            **dict(zip(self.results, results, strict=True)),
        }
        grid.launch(
            p, grid.source(p, "overlap", _MACROS), "write_motion", flow.shape, flow=flow, counts=counts, **arguments
        )
