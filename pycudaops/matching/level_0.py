"""Level 0 in NumPy. It is too large to store, so it is made a few patches at a time, once for each pass."""

from collections.abc import Iterator
from math import isqrt, prod

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import round_up
from pycudaops.layers.pyramid.reference import slabs
from pycudaops.matching.levels import POWER, squared_reach

PRODUCT_ELEMENTS = 2**24  # of level 0, made at once
_CACHED_ELEMENTS = 2**18  # and worked on at once


def rectify(scores: Array) -> Array:
    """Work in place."""
    np.maximum(scores, 0, out=scores)
    np.log(scores, out=scores)  # This is several times as fast as `np.power`.
    scores *= POWER
    return np.exp(scores, out=scores)


def rectify_volume(volume: Array) -> Array:
    for rows in slabs(volume.shape):
        volume[rows] = rectify(volume[rows].astype(np.float32, copy=False))
    return volume


class Reach:
    """The positions within `radius` of each patch of `level_0`. A radius of None is all of them."""

    def __init__(self, level_0: Shape, radius: float | None) -> None:
        self._rows, self._columns = level_0[2:]
        self.squared = squared_reach(level_0, radius)

    def rows(self, i: int) -> range:
        """Return the rows of positions that row `i` of the patches needs: whole blocks, with a margin for windows."""
        if self.squared is None:
            return range(self._rows)
        furthest = isqrt(self.squared) + 4
        return range(max(4 * i + 2 - furthest, 0) // 4 * 4, min(round_up(4 * i + 2 + furthest, 4), self._rows))

    def mask(self, i: int, j: int, maps: Array, value: float) -> Array:
        """Set what is out of reach to `value`, in place. `maps` hold those rows, for the patches from (i, j) on."""
        if self.squared is not None:
            spare = self.squared - (np.array(self.rows(i)) - 4 * i - 2) ** 2
            across = np.arange(self._columns) - 4 * np.arange(j, j + maps.shape[1])[:, None, None] - 2
            np.copyto(maps, value, where=across**2 > spare[:, None])
        return maps


def maps_of(patches: Array, positions: Array, reach: Reach) -> Iterator[tuple[int, int, Array]]:
    """Give the row and first column of a few patches at a time, and `reach.rows` of their maps, not yet rectified."""
    columns, depth = positions.shape[1:]
    wide, step = positions.astype(np.float32, copy=False), max(PRODUCT_ELEMENTS // prod(positions.shape[:2]), 1)
    for i, row in enumerate(patches.astype(np.float32, copy=False)):
        rows = reach.rows(i)
        flat = wide[rows.start : rows.stop].reshape(-1, depth).T
        for j in range(0, len(row) if rows else 0, step):
            yield i, j, (row[j : j + step] @ flat).reshape(1, -1, len(rows), columns)


def pieces(first: int, maps: Array) -> Iterator[tuple[int, int, Array]]:
    """Cut maps that start at column `first` into pieces that fit in the cache, and give the columns of each."""
    step = max(_CACHED_ELEMENTS // maps[0, 0].size, 1)
    for start in range(0, maps.shape[1], step):
        piece = maps[:, start : start + step]
        yield first + start, first + start + piece.shape[1], piece
