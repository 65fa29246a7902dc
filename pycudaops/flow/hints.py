"""Hints of large motion, from the matcher on shrunken frames. Lengths here are in the matcher's positions."""

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Pipeline, Planner, Stages, ceil_div
from pycudaops.flow import grid
from pycudaops.matching.correlation import Correlate
from pycudaops.matching.descriptors import CutPatches

_ALIKE = 10  # the most by which two matches' motions may differ, summed over both axes
_FEWEST = 5  # matches in 5 x 5 patches that must move alike, itself included
_NOWHERE = -30_000  # the x of a match that is dropped, which is further than any other
_SHARERS = 8  # threads that search for one cell
_MACROS = {"SHARERS": _SHARERS, "ALIKE": _ALIKE, "FEWEST": _FEWEST, "NOWHERE": _NOWHERE}


@dataclass(frozen=True)
class ShrinkGrey(Op):
    """Takes a level of the pyramid to float32 grey levels, whose pixels are each `step` of its own, from 1 to 2."""

    step: float

    def infer(self, pixels: ArraySpec) -> ArraySpec:
        count, rows, columns, _ = pixels.shape
        return ArraySpec((count, int(rows / self.step), int(columns / self.step), 1), np.float32)

    def reference(self, pixels: Array) -> Array:
        y, x = grid.coordinates(self.infer(ArraySpec(pixels.shape, pixels.dtype)).shape)
        offsets = (np.stack(np.broadcast_arrays(x, y), axis=-1) + 0.5) * (self.step - 1)
        return grid.bilinear(pixels[..., 3:] / np.float32(grid.STEPS), y, x, offsets.astype(np.float32)[None])

    def plan(self, p: Planner, pixels: Buffer, out: Buffer) -> None:
        code, size = grid.source(p, "hints", _MACROS), grid.size(pixels.shape)
        grid.launch(p, code, "shrink_grey", out.shape, in_=pixels, out=out, size=size, excess=self.step - 1)


@dataclass(frozen=True)
class MatchForHints(Pipeline):
    """Gives `Correlate`'s indices and reciprocal tests for one pair."""

    results = ("pairs", "mutual")

    def stages(self, run: Stages, a: Any, b: Any) -> tuple[Any, Any]:
        half = not run.on_host  # Tensor cores need float16, and NumPy is far faster in float32.
        patches, positions = run(CutPatches(dense=False, half=half), a), run(CutPatches(dense=True, half=half), b)
        _, pairs, mutual = run(Correlate(small=True), patches, positions)
        return pairs, mutual


@dataclass(frozen=True)
class SpreadMatches(Op):
    """Gives each cell of 2 x 2 positions, in both directions, the motion of the nearest consistent match."""

    level_0: Shape

    def _cells(self, count: int) -> Shape:
        return 2 * count, *(ceil_div(side, 2) for side in self.level_0[2:])

    def infer(self, pairs: ArraySpec, mutual: ArraySpec) -> ArraySpec:
        return ArraySpec((*self._cells(pairs.shape[0]), 2), np.int32)

    def _consistent(self, pairs: Array, mutual: Array) -> tuple[Array, Array]:
        """Return both ends of one pair's matches, as (x, y)."""
        (down, across), found = self.level_0[:2], mutual.reshape(self.level_0[:2])
        i, j, y, x = np.unravel_index(pairs[: found.size].reshape(found.shape), self.level_0)
        starts, ends = np.stack([4 * j + 2, 4 * i + 2], axis=-1), np.stack([x, y], axis=-1)
        motions, others = np.pad(ends - starts, [(2, 2), (2, 2), (0, 0)]), np.pad(found, 2)
        around, alike = np.zeros((2, down, across), int)
        for r, s in product(range(5), repeat=2):
            window = np.s_[r : r + down, s : s + across]
            around += others[window]
            alike += others[window] & (np.abs(motions[window] - (ends - starts)).sum(axis=-1) <= _ALIKE)
        kept = found & (alike >= _FEWEST) & (3 * alike >= around)
        return starts[kept], ends[kept]

    def reference(self, pairs: Array, mutual: Array) -> Array:
        hints = np.zeros((2, len(pairs), *self._cells(1)[1:], 2), np.int32)
        for n, ends in enumerate(map(self._consistent, pairs, mutual)):
            for cells, (start, end) in zip(hints[:, n], (ends, ends[::-1]), strict=True):
                across = (start[:, 0] - 2 * np.arange(cells.shape[1])[:, None] - 1) ** 2
                for y, row in enumerate(cells if len(start) else ()):
                    distances = across + (start[:, 1] - 2 * y - 1) ** 2
                    row[...] = (end - start)[distances.argmin(axis=1)]
        return hints.reshape(-1, *hints.shape[2:])

    def plan(self, p: Planner, pairs: Buffer, mutual: Buffer, hints: Buffer) -> None:
        code, patches = grid.source(p, "hints", _MACROS), (pairs.shape[0], *self.level_0[:2])
        ends = p.scratch((2, prod(patches), 2), np.int32)
        grid.launch(
            p,
            code,
            "keep_consistent",
            patches,
            warps=2,
            pairs=pairs,
            mutual=mutual,
            ends=ends,
            stride=pairs.shape[1],
            positions=grid.size(self.level_0[1:]),
        )
        threads = *hints.shape[:2], hints.shape[2] * _SHARERS
        grid.launch(p, code, "nearest_match", threads, ends=ends, hints=hints, patches=grid.size(patches))
