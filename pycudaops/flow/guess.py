"""Reads a caller's guess at the forward flow, which has the shape of a result and any floating type."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.source import Source
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import align, grid
from pycudaops.flow.levels import as_batch

_FURTHEST = 2**22  # pixels. A longer motion is no guess.
_SAMPLES, _FEWEST = 1024, 64  # pixels that an alignment is fitted to, and how many of them must have a guess
_EXPLAINED = 0.9  # the share of the guess's variance that an alignment must account for
_RIDGE = 1e-3  # squared pixels, so that samples along one line have a fit too
_MACROS = {
    "FURTHEST": _FURTHEST,
    "SAMPLES": _SAMPLES,
    "FEWEST": _FEWEST,
    "EXPLAINED": _EXPLAINED,
    "RIDGE": _RIDGE,
    "LEAST_SLOPE": align.LEAST_SLOPE,
    "MOST_ZOOM": align.MOST_ZOOM,
}


def _bounded(motions: Array) -> Array:
    return np.where((np.abs(motions) < _FURTHEST).all(axis=-1, keepdims=True), motions, np.nan)


@dataclass(frozen=True)
class _Reading(Op):
    planar: bool

    def _pixels(self, guess: ArraySpec | Array) -> Shape:
        return as_batch(guess.shape, self.planar)[:3]

    def _motions(self, guess: Array) -> Array:
        packed = np.moveaxis(guess, -3, -1) if self.planar else guess
        with np.errstate(over="ignore"):
            return _bounded(packed.reshape(*self._pixels(guess), 2).astype(np.float32))

    def _kernels(self, p: Planner, guess: Buffer) -> tuple[Source, dict[str, Any]]:
        """Return the source, and the argument for a `Given`."""
        given = {"values": guess, "size": grid.size(self._pixels(guess)), "planar": self.planar}
        return grid.source(p, "guess", {"ELEMENT": guess.dtype, **_MACROS}), given


@dataclass(frozen=True)
class FitGuess(_Reading):
    """Gives each pair's alignment, if its guess is mostly one large turn or zoom."""

    def infer(self, guess: ArraySpec) -> ArraySpec:
        return ArraySpec((self._pixels(guess)[0], grid.MODEL), np.float32)

    def reference(self, guess: Array) -> Array:
        y, x = grid.sampled_places(self._pixels(guess), _SAMPLES)
        alignments = np.zeros((self._pixels(guess)[0], grid.MODEL))
        for alignment, sampled in zip(alignments, self._motions(guess)[:, y, x], strict=True):
            if (is_known := ~np.isnan(sampled[:, 0])).sum() < _FEWEST:
                continue
            samples = np.column_stack([x, y, sampled])[is_known]
            means, covariance = samples.mean(axis=0), np.cov(samples.T, bias=True)
            slopes = np.linalg.solve(covariance[:2, :2] + _RIDGE * np.eye(2), covariance[:2, 2:]).T
            is_most = (slopes * covariance[2:, :2]).sum() > _EXPLAINED * np.trace(covariance[2:, 2:])
            if is_most and align.is_wanted(slopes):
                alignment[:6] = *(means[2:] - slopes @ means[:2]), *slopes.flat
        return alignments

    def plan(self, p: Planner, guess: Buffer, alignments: Buffer) -> None:
        code, given = self._kernels(p, guess)
        count = alignments.shape[0]
        p.launch(code, "fit_guess", grid=count, block=_SAMPLES, guess=given, alignments=alignments)


@dataclass(frozen=True)
class SpreadGuess(_Reading):
    """Gives the seeds of level 0, in both directions, what the alignments leave of the guess. NaN is none."""

    def infer(self, guess: ArraySpec, alignments: ArraySpec) -> ArraySpec:
        count, rows, columns = grid.halved(self._pixels(guess))
        return ArraySpec((2 * count, rows, columns, 2), np.float32)

    def reference(self, guess: Array, alignments: Array) -> Array:
        given = self._motions(guess)[:, ::2, ::2]
        y, x = grid.coordinates(given.shape)
        forward = _bounded(align.aligned_steps(alignments, given - align.motion_at(alignments, 2 * y, 2 * x)))
        pair, row, column = starts = np.nonzero(~np.isnan(forward[..., 0]))
        motions, claims = forward[starts], np.zeros(given.shape[:3], np.int64)
        row, column = row + grid.nearest(motions[:, 1] / 2), column + grid.nearest(motions[:, 0] / 2)
        lands = (row >= 0) & (row < len(y)) & (column >= 0) & (column < len(x))
        keys = np.abs(grid.nearest(motions)).sum(axis=1) + 1 << 32 | starts[1] * len(x) + starts[2]
        np.maximum.at(claims, (pair[lands], row[lands], column[lands]), keys[lands])
        claimed = grid.clamped(forward, *np.divmod(claims & 0xFFFFFFFF, len(x)))
        return np.concatenate([forward, np.where(claims[..., None] > 0, -claimed, np.nan)])

    def plan(self, p: Planner, guess: Buffer, alignments: Buffer, motions: Buffer) -> None:
        (code, given), seeds = self._kernels(p, guess), grid.halved(self._pixels(guess))
        arrays: dict[str, Any] = {"motions": motions, "claims": p.scratch(seeds, np.uint64)}
        grid.launch(p, code, "read_guess", seeds, guess=given, alignments=alignments, **arrays)
        grid.launch(p, code, "claim_landings", seeds, **arrays)
        grid.launch(p, code, "turn_guess_round", seeds, **arrays)
