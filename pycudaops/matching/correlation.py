"""The heart of the matcher, as a layer: correlation, both passes of the pyramid, and the reciprocal test."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.layers.backtrack import Backtrack
from pycudaops.layers.base import Layer, Result, Task
from pycudaops.layers.channel_max_pool import ChannelMaxPool
from pycudaops.layers.pyramid import definition
from pycudaops.matching import correlation_plans
from pycudaops.matching.levels import NORM, POWER, count_bests, levels_above
from pycudaops.runtime.arrays import Form, view

PRODUCT_ELEMENTS = 2**24  # of level 0, made at once
_CACHED_ELEMENTS = 2**18  # and worked on at once


def _rectify(scores: Array) -> Array:
    """Work in place."""
    np.maximum(scores, 0, out=scores)
    np.log(scores, out=scores)  # This is several times as fast as `np.power`.
    scores *= POWER
    return np.exp(scores, out=scores)


def _rectify_volume(volume: Array) -> Array:
    for rows in definition.slabs(volume.shape):
        volume[rows] = _rectify(volume[rows].astype(np.float32, copy=False))
    return volume


def _level_0(patches: Array, positions: Array) -> Iterator[tuple[int, int, Array]]:
    """Give the row and first column of a few patches at a time, and their maps, which are not yet rectified."""
    rows, columns, depth = positions.shape
    flat = positions.reshape(-1, depth).astype(np.float32, copy=False).T
    step = max(PRODUCT_ELEMENTS // (rows * columns), 1)
    for i, row in enumerate(patches.astype(np.float32, copy=False)):
        for j in range(0, len(row), step):
            yield i, j, (row[j : j + step] @ flat).reshape(1, -1, rows, columns)


def _pieces(first: int, maps: Array) -> Iterator[tuple[int, int, Array]]:
    """Cut maps that start at column `first` into pieces that fit in the cache, and give the columns of each."""
    step = max(_CACHED_ELEMENTS // maps[0, 0].size, 1)
    for start in range(0, maps.shape[1], step):
        piece = maps[:, start : start + step]
        yield first + start, first + start + piece.shape[1], piece


def _level_1(patches: Array, positions: Array) -> Array:
    """Return level 1, after the passes up from level 0 and back down."""
    levels = levels_above((*patches.shape[:2], *positions.shape[:2]))
    values = np.empty((*patches.shape[:2], *levels[0].valued), patches.dtype)
    for i, j, maps in _level_0(patches, positions):
        for start, stop, piece in _pieces(j, maps):
            values[i, start:stop] = _rectify(definition.child_values(levels[0], piece))
    upper, weights = definition.average(levels[0], NORM, values, None)
    del values
    volumes = [_rectify_volume(upper)]
    for level in levels[1:]:
        upper, weights = definition.aggregate(level, NORM, volumes[-1], weights)
        volumes.append(_rectify_volume(upper))
    for level in levels[:0:-1]:
        definition.backtrack(level, 1, volumes.pop(), volumes[-1])
    return volumes[0]


def _correlate(patches: Array, positions: Array) -> tuple[Array, Array, Array]:
    (rows, columns, _), size, across = positions.shape, prod(positions.shape[:2]), patches.shape[1]
    count, blocks = count_bests((*patches.shape[:2], rows, columns))
    scores, pairs = np.full(count + blocks, -np.inf, np.float32), np.zeros(count + blocks, np.int64)
    upper, backtrack, pool = _level_1(patches, positions), Backtrack(1), ChannelMaxPool(4)
    for i, j, maps in _level_0(patches, positions):
        first, some = i * across + j, maps.shape[1]
        for start, stop, piece in _pieces(j, maps):
            backtrack.fprop(upper[i : i + 2, start : stop + 1].astype(np.float32, copy=False), _rectify(piece))
        best = np.arange(some) * size + maps.reshape(some, size).argmax(axis=1)
        scores[first : first + some], pairs[first : first + some] = maps.flat[best], first * size + best
        maxima, indices = (result.ravel() for result in pool.fprop(maps, inference=True))
        better = maxima > scores[count:]
        scores[count:][better], pairs[count:][better] = maxima[better], first * size + indices[better]
    return scores, pairs, np.isin(pairs[:count], pairs[count:])


class Correlate(Layer):
    """Takes the descriptors of (H1, W1) patches and (H2, W2) positions to three flat arrays.

    They are the best score of each patch and then of each 4 x 4 block of positions; the flat index in level 0 of each
    of those; and for each patch, whether its best is also its block's. On a device, descriptors must be packed.
    """

    def fprop(self, patches: Any, positions: Any, *, out: tuple[Any, ...] = (None,) * 3) -> tuple[Any, ...]:
        views = view(patches, self._name, "patches"), view(positions, self._name, "positions")
        return self._call(Correlate._forward, None, views, out)

    def _forward(self, _: None, blend: bool, patches: Form, positions: Form) -> Task:
        count, blocks = count_bests((*patches.shape[:2], *positions.shape[:2]))
        bests = (count + blocks,)
        results = Result(bests, patches.dtype), Result(bests, np.dtype(np.int64)), Result((count,), np.dtype(bool))
        return Task({"patches": patches, "positions": positions}, results, _correlate, correlation_plans.plan)
