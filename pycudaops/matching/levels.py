"""The levels of the matcher's pyramid, which follow from the shape of level 0 alone."""

from functools import lru_cache
from itertools import count
from math import hypot

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.layers.pyramid.level import Level

NORM, POWER = 0.9, 1.4
TOP_SIDE = 5
"""Maps are pooled again while both their sides are longer."""


def level_0_shape(a: Shape, b: Shape, downscale: int) -> Shape:
    """Return the grid of patches in an image of shape `a`, and then that of positions in one of shape `b`."""
    return *(side // downscale // 4 for side in a[:2]), *(side // downscale + 1 for side in b[:2])


def _with_weight(level: Level, axis: int, below: Array) -> Array:
    """Given the patches along one axis that have any weight, return those of the level above."""
    patches = np.arange(level.upper[axis])
    return np.flatnonzero(np.isin(patches + level.a, below) | np.isin(patches - level.b, below))


@lru_cache(maxsize=1024)
def levels_above(level_0: Shape) -> tuple[Level, ...]:
    """Return levels 1 and up. They end before the first whose patches would all be too large to have a child."""
    levels: list[Level] = []
    shape, weighted = level_0, [np.arange(patches) for patches in level_0[:2]]
    for number in count(1):
        level = Level.above(shape, number)
        weighted = [_with_weight(level, axis, below) for axis, below in enumerate(weighted)]
        if min(shape[2:]) <= TOP_SIDE or not all(map(len, weighted)):
            break
        levels.append(level)
        shape = level.upper
    return tuple(levels)


def squared_reach(level_0: Shape, radius: float | None) -> int | None:
    """Return the greatest squared distance from a patch to a position that may match it, or None if all may."""
    extent = (max(4 * patches - 2, positions - 3) for patches, positions in zip(level_0[:2], level_0[2:], strict=True))
    return None if radius is None or radius >= hypot(*extent) else int(round(radius**2, 9))


def count_bests(level_0: Shape) -> tuple[int, int]:
    """Return the patches, and the 4 x 4 blocks of positions."""
    return level_0[0] * level_0[1], (level_0[2] // 4) * (level_0[3] // 4)
