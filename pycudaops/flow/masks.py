"""Which pixels are valid, and the results as callers get them. cuda/flow/masks.cu gives the reasons."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid

SET = 4096
"""A flag that is set, in an array that the pyramid's filter averages."""

NEAR_LEVEL, WIDE_LEVEL = 2, 4
"""How often the signs are halved, for windows of about 10 and 40 pixels."""

_NEVER = 0xFFFF
_RETURN, _RETURN_SHARE = 0.5, 0.01  # of the test of Sundaram, Brox and Keutzer, in squared pixels
_CLOSE = 1.0  # the pixels by which a close return may miss
_AGREES = 1.5  # the pixels of a seed's level by which its match may differ from the flow

# The evidence for a pixel, as the logarithm of odds. It has a share of each of the first two for the pixels around that
# return closely and that agree. It loses the logarithm of its difference in colour, over the noise plus _USUAL levels.
_CLOSE_WORTH, _AGREES_WORTH, _USUAL = 6.5, 3.2, 3.0
_ENOUGH = 5.82

_CUT = 0.03  # the overlap below which frames are unrelated

_MACROS = {
    "SET": SET,
    "NEAR_LEVEL": NEAR_LEVEL,
    "WIDE_LEVEL": WIDE_LEVEL,
    "RETURN": _RETURN,
    "RETURN_SHARE": _RETURN_SHARE,
    "CLOSE": _CLOSE,
    "AGREES": _AGREES,
    "CLOSE_WORTH": _CLOSE_WORTH,
    "AGREES_WORTH": _AGREES_WORTH,
    "USUAL": _USUAL,
    "ENOUGH": _ENOUGH,
    "CUT": _CUT,
}


@dataclass(frozen=True)
class JudgePixels(Op):
    """Gives the `signs` and the `greys` of `judge_pixels`, given the matches of the seeds on `seed_level`."""

    seed_level: int

    results = ("signs", "greys")

    def infer(
        self,
        a: ArraySpec,
        b: ArraySpec,
        unaligned: ArraySpec,
        a_known: ArraySpec,
        b_known: ArraySpec,
        flow: ArraySpec,
        seeds: ArraySpec,
    ) -> tuple[ArraySpec, ArraySpec]:
        return ArraySpec((*flow.shape[:3], 4), np.uint16), a

    def reference(
        self, a: Array, b: Array, unaligned: Array, a_known: Array, b_known: Array, flow: Array, seeds: Array
    ) -> tuple[Array, Array]:
        (y, x), (u, v) = grid.coordinates(flow.shape), grid.channels(flow)
        back_u, back_v = grid.channels(grid.bilinear(grid.opposite(flow), y, x, flow))
        miss = (u + back_u) ** 2 + (v + back_v) ** 2
        inside = np.concatenate([a_known, b_known]) & grid.is_set_at(np.concatenate([b_known, a_known]), flow)
        returns = inside & (miss < _RETURN_SHARE * (u * u + v * v + (back_u * back_u + back_v * back_v)) + _RETURN)

        matched = grid.clamped(seeds[..., :2], y >> self.seed_level + 1, x >> self.seed_level + 1)
        agrees = grid.squared_distance(matched, flow / 2**self.seed_level) < _AGREES**2
        landing = grid.nearest(grid.bilinear(np.concatenate([b, a]).astype(np.float32), y, x, flow))
        apart = sum(grid.channels(np.abs(landing - np.concatenate([a, b])))[:3]) // 3

        flags = (SET * flag for flag in (inside & (miss < _CLOSE**2), inside, agrees))
        signs = *flags, np.where(returns, np.minimum(apart, _NEVER - 1), _NEVER)
        greys = a[..., 3], landing[: len(a), ..., 3], unaligned[..., 3], SET * returns[: len(a)]
        return np.stack(signs, axis=-1), np.stack(greys, axis=-1)

    def plan(self, p: Planner, *buffers: Buffer) -> None:
        names = ("a", "b", "unaligned", "a_known", "b_known", "flow", "seeds", *self.results)
        arguments: dict[str, Any] = dict(zip(names, buffers, strict=True))
        arguments |= {"seed_grid": grid.size(arguments["seeds"].shape), "seed_level": self.seed_level}
        grid.launch(p, grid.source(p, "masks", _MACROS), "judge_pixels", arguments["flow"].shape, **arguments)


def _enlarged(shrunk: Array, level: int, shape: Shape) -> Array:
    """Return (images, rows, columns) at full size, bilinearly."""
    values = shrunk.astype(np.float32)
    for axis in (2, 1):
        place = (np.arange(shape[axis], dtype=np.float32) + 0.5) / 2**level - 0.5
        before, after = (values.take(np.floor(place).astype(int) + n, axis, mode="clip") for n in (0, 1))
        values = before + (place % 1).reshape(-1, *[1] * (2 - axis)) * (after - before)
    return values


@dataclass(frozen=True)
class FindValid(Op):
    """`near` and `wide` are the `signs` on NEAR_LEVEL and WIDE_LEVEL."""

    def infer(self, signs: ArraySpec, near: ArraySpec, wide: ArraySpec, noise: ArraySpec) -> ArraySpec:
        return ArraySpec(signs.shape[:3], bool)

    def reference(self, signs: Array, near: Array, wide: Array, noise: Array) -> Array:
        close, inside = (_enlarged(wide[..., n], WIDE_LEVEL, signs.shape) for n in (0, 1))
        agreeing, (levels, _) = _enlarged(near[..., 2], NEAR_LEVEL, signs.shape) / SET, grid.both_ways(noise)
        evidence = _CLOSE_WORTH * close / (inside + 1) + _AGREES_WORTH * agreeing
        evidence -= np.log((signs[..., 3] / np.float32(grid.STEPS) + 1) / (levels + _USUAL))
        return np.asarray((signs[..., 3] != _NEVER) & (evidence > _ENOUGH))

    def plan(self, p: Planner, signs: Buffer, near: Buffer, wide: Buffer, noise: Buffer, valid: Buffer) -> None:
        code = grid.source(p, "masks", _MACROS)
        grid.launch(p, code, "find_valid", valid.shape, signs=signs, near=near, wide=wide, noise=noise, valid=valid)


@dataclass(frozen=True)
class WriteMotion(Op):
    """Gives the fields of a `Motion`. `batch` is the shape of its `overlap`, and with `planar` u and v are apart."""

    batch: Shape
    planar: bool
    detect_cuts: bool

    results = ("forward", "backward", "forward_valid", "backward_valid", "overlaps", "cuts")

    def infer(self, flow: ArraySpec, valid: ArraySpec, shares: ArraySpec) -> tuple[ArraySpec, ...]:
        sides = flow.shape[1:3]
        motion = ArraySpec((*self.batch, *((2, *sides) if self.planar else (*sides, 2))), np.float32)
        mask = ArraySpec((*self.batch, *sides), bool)
        return motion, motion, mask, mask, ArraySpec(self.batch, np.float32), ArraySpec(self.batch, bool)

    def reference(self, flow: Array, valid: Array, shares: Array) -> tuple[Array, ...]:
        kept = np.tile((shares >= _CUT) | (not self.detect_cuts), 2)[:, None, None]
        motion = np.where(kept[..., None], flow, 0)
        results = *np.split(np.moveaxis(motion, 3, 1) if self.planar else motion, 2), *np.split(valid & kept, 2)
        return tuple(result.reshape(self.batch + result.shape[1:]) for result in (*results, shares, shares < _CUT))

    def plan(self, p: Planner, flow: Buffer, valid: Buffer, shares: Buffer, *results: Buffer) -> None:
        arguments: dict[str, Any] = {
            "flow": flow,
            "valid": valid,
            "shares": shares,
            "planar": self.planar,
            "detect_cuts": self.detect_cuts,
            **dict(zip(self.results, results, strict=True)),
        }
        grid.launch(p, grid.source(p, "masks", _MACROS), "write_motion", flow.shape, **arguments)
