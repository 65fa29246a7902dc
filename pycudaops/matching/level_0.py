"""Level 0 in NumPy. It is too large to store, so it is made a few patches at a time, once for each pass."""

from collections.abc import Iterator

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.layers.pyramid.reference import slabs
from pycudaops.matching.levels import POWER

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


def maps_of(patches: Array, positions: Array) -> Iterator[tuple[int, int, Array]]:
    """Give the row and first column of a few patches at a time, and their maps, which are not yet rectified."""
    rows, columns, depth = positions.shape
    flat = positions.reshape(-1, depth).astype(np.float32, copy=False).T
    step = max(PRODUCT_ELEMENTS // (rows * columns), 1)
    for i, row in enumerate(patches.astype(np.float32, copy=False)):
        for j in range(0, len(row), step):
            yield i, j, (row[j : j + step] @ flat).reshape(1, -1, rows, columns)


def pieces(first: int, maps: Array) -> Iterator[tuple[int, int, Array]]:
    """Cut maps that start at column `first` into pieces that fit in the cache, and give the columns of each."""
    step = max(_CACHED_ELEMENTS // maps[0, 0].size, 1)
    for start in range(0, maps.shape[1], step):
        piece = maps[:, start : start + step]
        yield first + start, first + start + piece.shape[1], piece
