"""The heart of the matcher: correlation, both passes of the pyramid, and the reciprocal test.

Level 0 is three quarters of the pyramid, so it is never stored. It is made in pieces on the way up, and again on the
way down.
"""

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
from pycudaops.matching.level_0 import Reach
from pycudaops.matching.levels import NORM, POWER, count_bests, levels_above


def _level_0_shape(patches: ArraySpec | Array, positions: ArraySpec | Array) -> Shape:
    return *patches.shape[:2], *positions.shape[:2]


@dataclass(frozen=True)
class FirstLevel(Op):
    """Takes descriptors to level 1 and its weights. Positions beyond `radius` from a patch score 0."""

    radius: float | None
    small: bool = False

    results = ("volume", "weights")

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        shape = levels_above(_level_0_shape(patches, positions))[0].upper
        return ArraySpec(shape, patches.dtype), ArraySpec(shape[:2], np.float32)

    def reference(self, patches: Array, positions: Array) -> tuple[Array, Array]:
        level = levels_above(_level_0_shape(patches, positions))[0]
        values, reach = np.zeros((*patches.shape[:2], *level.valued), patches.dtype), Reach(level.lower, self.radius)
        for i, j, maps in level_0.maps_of(patches, positions, reach):
            band, top = Level.above(maps.shape, 1), reach.rows(i).start // 2
            for start, stop, piece in level_0.pieces(j, maps):
                pooled = reference.child_values(band, reach.mask(i, start, piece, 0))
                values[i, start:stop, top : top + band.valued[0]] = level_0.rectify(pooled)
        volume, weights = reference.average(level, NORM, values, None)
        return level_0.rectify_volume(volume), weights

    def plan(self, p: Planner, patches: Buffer, positions: Buffer, volume: Buffer, weights: Buffer) -> None:
        """Work in strips of patch rows. A strip's first row lacks two children, and the next strip replaces it."""
        level, *above = levels_above(_level_0_shape(patches, positions))
        down, across = level.lower[:2]
        # A strip takes the room that the levels above will need later, so it adds nothing to the peak.
        room = sum(round_up(prod(later.upper) * volume.itemsize, 256) for later in above)
        most_rows = max(down if self.small else room // (across * prod(level.valued) * volume.itemsize), 2)
        values = p.scratch((most_rows, across, *level.valued), volume.dtype)
        strips = max(ceil_div(down - 1, most_rows - 1), 1)
        for number in reversed(range(strips)):
            first, last = (n * (down - 1) // strips for n in (number, number + 1))
            some, pooled = range(first * across, (last + 1) * across), values[: last + 1 - first]
            arrays = {"patches": patches, "positions": positions, "pooled": pooled}
            sweep.launch(p, "correlate_up", level, some, level.valued, self.radius, self.small, **arrays)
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

    Only positions within `radius` of a patch compete for it. Where none does, the score is 0 and the index is -1.
    With `small`, the plan spends memory and arithmetic to have fewer and shorter launches.
    """

    radius: float | None = None
    small: bool = False

    results = ("scores", "pairs", "mutual")

    def infer(self, patches: ArraySpec, positions: ArraySpec) -> tuple[ArraySpec, ...]:
        count, blocks = count_bests(_level_0_shape(patches, positions))
        return (
            ArraySpec((count + blocks,), patches.dtype),
            ArraySpec((count + blocks,), np.int64),
            ArraySpec((count,), bool),
        )

    def reference(self, patches: Array, positions: Array) -> tuple[Array, Array, Array]:
        shape, columns = _level_0_shape(patches, positions), positions.shape[1]
        first_level, reach = FirstLevel(self.radius), Reach(shape, self.radius)
        upper = RoundTrip(levels_above(shape)[1:], number=2).reference(*first_level.reference(patches, positions))
        count, blocks = count_bests(shape)
        scores, pairs = np.full(count + blocks, -np.inf, np.float32), np.full(count + blocks, -1, np.int64)
        for i, j, maps in level_0.maps_of(patches, positions, reach):
            patch, top, (_, some, rows, _) = i * shape[1] + j, reach.rows(i).start, maps.shape
            for start, stop, piece in level_0.pieces(j, maps):
                parents = upper[i : i + 2, start : stop + 1, top // 2 : (top + rows + 1) // 2]
                lower = reach.mask(i, start, level_0.rectify(piece), -np.inf)
                PassDown(1, margin=1).reference(parents.astype(np.float32, copy=False), lower)

            # The bests of these maps, for their patches and for their blocks, compete with those so far.
            own = np.arange(some) * rows * columns + maps.reshape(some, -1).argmax(axis=1)
            of_blocks = PoolChannels(4, stride=4).reference(maps)[1].ravel() if rows >= 4 else own[:0]
            for first, places in ((patch, own), (count + top // 4 * (columns // 4), of_blocks)):
                better = np.flatnonzero(maps.flat[places] > scores[first : first + len(places)])
                number, place = np.divmod(places[better], rows * columns)
                scores[first + better] = maps.flat[places[better]]
                pairs[first + better] = ((patch + number) * shape[2] + top) * columns + place
        return np.maximum(scores, 0), pairs, np.isin(pairs[:count], pairs[count:]) & (pairs[:count] >= 0)

    def plan(
        self, p: Planner, patches: Buffer, positions: Buffer, scores: Buffer, pairs: Buffer, mutual: Buffer
    ) -> None:
        level, *above = levels_above(_level_0_shape(patches, positions))
        volume, weights = p.scratch(level.upper, patches.dtype), p.scratch(level.upper[:2], np.float32)
        bests, blocks = p.scratch(scores.size, np.uint64), ceil_div(scores.size, 256)
        code = sweep.source_of(p, "correlate_down", level, self.radius, depth=patches.shape[2])

        p.launch(code, "clear_bests", grid=blocks, block=256, bests=bests, count=bests.size)
        p.call(FirstLevel(self.radius, self.small), patches, positions, volume, weights)
        p.call(RoundTrip(tuple(above), number=2), volume, weights)
        arrays = {"patches": patches, "positions": positions, "upper": volume, "bests": bests}
        sweep.launch(p, "correlate_down", level, range(mutual.size), level.upper[2:], self.radius, self.small, **arrays)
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
