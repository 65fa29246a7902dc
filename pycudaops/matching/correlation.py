"""The heart of the matcher: correlation, both passes of the pyramid, and the reciprocal test."""

from dataclasses import dataclass
from math import prod

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import ArraySpec, Buffer, Op, Planner, ceil_div, round_up
from pycudaops.layers.aggregate.plan import Averaging
from pycudaops.layers.backtrack import PassDown
from pycudaops.layers.channel_max_pool import PoolChannels
from pycudaops.layers.pyramid import reference
from pycudaops.layers.pyramid.level import Level
from pycudaops.matching import level_0, sweep
from pycudaops.matching.levels import NORM, POWER, count_bests, levels_above


def _level_0_shape(patches: ArraySpec | Array, positions: ArraySpec | Array) -> Shape:
    return *patches.shape[:2], *positions.shape[:2]


@dataclass(frozen=True)
class FirstLevel(Op):
    """Takes descriptors to level 1 and its weights."""

    results = ("volume", "weights")

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        shape = levels_above(_level_0_shape(patches, positions))[0].upper
        return ArraySpec(shape, patches.dtype), ArraySpec(shape[:2], np.float32)

    def reference(self, patches: Array, positions: Array) -> tuple[Array, Array]:
        level = levels_above(_level_0_shape(patches, positions))[0]
        values = np.empty((*patches.shape[:2], *level.valued), patches.dtype)
        for i, j, maps in level_0.maps_of(patches, positions):
            for start, stop, piece in level_0.pieces(j, maps):
                values[i, start:stop] = level_0.rectify(reference.child_values(level, piece))
        volume, weights = reference.average(level, NORM, values, None)
        return level_0.rectify_volume(volume), weights

    def plan(self, p: Planner, patches: Buffer, positions: Buffer, volume: Buffer, weights: Buffer) -> None:
        """Work in strips of patch rows. A strip's first row lacks two children, and the next strip replaces it."""
        level, *above = levels_above(_level_0_shape(patches, positions))
        down, across = level.lower[:2]
        # A strip takes the room that the levels above will need later, so it adds nothing to the peak.
        room = sum(round_up(prod(later.upper) * volume.itemsize, 256) for later in above)
        most_rows = max(room // (across * prod(level.valued) * volume.itemsize), 2)
        values = p.scratch((most_rows, across, *level.valued), volume.dtype)
        strips = max(ceil_div(down - 1, most_rows - 1), 1)
        for number in reversed(range(strips)):
            first, last = (n * (down - 1) // strips for n in (number, number + 1))
            some, pooled = range(first * across, (last + 1) * across), values[: last + 1 - first]
            sweep.launch(
                p, "correlate_up", level, some, level.valued, patches=patches, positions=positions, pooled=pooled
            )
            rows = slice(first, None if number == strips - 1 else last + 1)
            strip = level._replace(lower=pooled.shape, upper=volume[rows].shape, pool=False)
            Averaging(p, strip, NORM, pooled, None, volume[rows], POWER).forward(weights[rows])


@dataclass(frozen=True)
class RoundTrip(Op):
    """Builds `levels` above a volume, of which the first is level `number`, and passes their scores back down to it."""

    levels: tuple[Level, ...]
    number: int

    results = ("lower",)

    def infer(self, lower: ArraySpec, weights: ArraySpec) -> ArraySpec:
        return lower

    def reference(self, lower: Array, weights: Array) -> Array:
        if not self.levels:
            return lower
        upper, upper_weights = reference.aggregate(self.levels[0], NORM, lower, weights)
        self._rest.reference(level_0.rectify_volume(upper), upper_weights)
        return PassDown(self.number, margin=1).reference(upper, lower)

    def plan(self, p: Planner, lower: Buffer, weights: Buffer) -> None:
        if not self.levels:
            return
        level = self.levels[0]
        upper, upper_weights = p.scratch(level.upper, lower.dtype), p.scratch(level.upper[:2], np.float32)
        Averaging(p, level, NORM, lower, weights, upper, POWER).forward(upper_weights)
        p.call(self._rest, upper, upper_weights)
        p.call(PassDown(self.number, margin=1), upper, lower)

    @property
    def _rest(self) -> "RoundTrip":
        return RoundTrip(self.levels[1:], self.number + 1)


@dataclass(frozen=True)
class Correlate(Op):
    """Takes the descriptors of (H1, W1) patches and (H2, W2) positions to three flat arrays.

    They are the best score of each patch and then of each 4 x 4 block of positions; the flat index in level 0 of each
    of those; and for each patch, whether its best is also its block's. On a device, descriptors must be packed.
    """

    results = ("scores", "pairs", "mutual")

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> tuple[ArraySpec, ...]:
        count, blocks = count_bests(_level_0_shape(patches, positions))
        return (
            ArraySpec((count + blocks,), patches.dtype),
            ArraySpec((count + blocks,), np.int64),
            ArraySpec((count,), bool),
        )

    def reference(self, patches: Array, positions: Array) -> tuple[Array, Array, Array]:
        shape, size, across = _level_0_shape(patches, positions), prod(positions.shape[:2]), patches.shape[1]
        upper = RoundTrip(levels_above(shape)[1:], number=2).reference(*FirstLevel().reference(patches, positions))
        count, blocks = count_bests(shape)
        scores, pairs = np.full(count + blocks, -np.inf, np.float32), np.zeros(count + blocks, np.int64)
        for i, j, maps in level_0.maps_of(patches, positions):
            first, some = i * across + j, maps.shape[1]
            for start, stop, piece in level_0.pieces(j, maps):
                parents = upper[i : i + 2, start : stop + 1].astype(np.float32, copy=False)
                PassDown(1, margin=1).reference(parents, level_0.rectify(piece))
            best = np.arange(some) * size + maps.reshape(some, size).argmax(axis=1)
            scores[first : first + some], pairs[first : first + some] = maps.flat[best], first * size + best
            maxima, indices = (result.ravel() for result in PoolChannels(4, stride=4).reference(maps))
            better = maxima > scores[count:]
            scores[count:][better], pairs[count:][better] = maxima[better], first * size + indices[better]
        return scores, pairs, np.isin(pairs[:count], pairs[count:])

    def plan(
        self, p: Planner, patches: Buffer, positions: Buffer, scores: Buffer, pairs: Buffer, mutual: Buffer
    ) -> None:
        level, *above = levels_above(_level_0_shape(patches, positions))
        volume, weights = p.scratch(level.upper, patches.dtype), p.scratch(level.upper[:2], np.float32)
        bests, blocks = p.scratch(scores.size, np.uint64), ceil_div(scores.size, 256)
        code = sweep.source_of(p, "correlate_down", depth=patches.shape[2])

        p.launch(code, "clear_bests", grid=blocks, block=256, bests=bests, count=bests.size)
        p.call(FirstLevel(), patches, positions, volume, weights)
        p.call(RoundTrip(tuple(above), number=2), volume, weights)
        arrays = {"patches": patches, "positions": positions, "upper": volume, "bests": bests}
        sweep.launch(p, "correlate_down", level, range(mutual.size), level.upper[2:], **arrays)
        p.launch(
            code,
            "read_bests",
            grid=blocks,
            block=256,
            bests=bests,
            scores=scores,
            pairs=pairs,
            mutual=mutual,
            count=bests.size,
            level=level.struct(),
        )
