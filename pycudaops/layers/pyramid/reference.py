"""The pyramid's mathematics in NumPy. Volumes are worked through in slabs of patch rows, to keep temporaries small."""

from collections.abc import Iterator
from math import prod

import numpy as np

from pycudaops.core.elements import Array, DType, Shape
from pycudaops.extend import accumulator_type
from pycudaops.layers.pyramid.level import Level

_SLAB_ELEMENTS = 2**20


def slabs(shape: Shape) -> Iterator[slice]:
    step = max(_SLAB_ELEMENTS // max(prod(shape[1:]), 1), 1)
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def _relatives(array: Array, steps: Shape, rows: slice, shape: Shape) -> Array:
    """Return `array[index + steps]` for each index in `rows` of `shape`, and 0 where that is outside `array`."""
    result = np.zeros((rows.stop - rows.start, *shape[1 : array.ndim]), array.dtype)
    source, target = [], []
    for step, size, length in zip((steps[0] + rows.start, *steps[1:]), array.shape, result.shape, strict=False):
        start = max(-step, 0)
        stop = max(min(length, size - step), start)
        source.append(slice(start + step, stop + step))
        target.append(slice(start, stop))
    result[tuple(target)] = array[tuple(source)]
    return result


def _pad(maps: Array, cells: Shape) -> Array:
    """Return `maps` inside a border that makes the windows of `cells` whole."""
    padded = np.full((*maps.shape[:2], 2 * cells[0] + 1, 2 * cells[1] + 1), -np.inf, accumulator_type(maps.dtype))
    _unpad(padded, maps.shape)[...] = maps
    return padded


def _unpad(padded: Array, shape: Shape) -> Array:
    return padded[..., 1 : shape[2] + 1, 1 : shape[3] + 1]


_TAPS = slice(0, -2, 2), slice(1, -1, 2), slice(2, None, 2)


def _maxima(padded: Array) -> Array:
    top, middle, bottom = (padded[..., tap, :] for tap in _TAPS)
    rows = np.maximum(np.maximum(top, middle), bottom)
    left, centre, right = (rows[..., tap] for tap in _TAPS)
    maxima: Array = np.maximum(np.maximum(left, centre), right)
    return maxima


def _first_greatest(first: Array, second: Array, third: Array) -> tuple[Array, Array]:
    """Return the greatest of three, and which of them is the first to equal it. NaN is greater than everything."""
    greatest = np.maximum(np.maximum(first, second), third)
    passed = [(scores != greatest) & (scores == scores) for scores in (first, second)]
    return greatest, passed[0].view(np.uint8) + (passed[0] & passed[1])


def _winners(padded: Array) -> tuple[Array, Array]:
    """Return the maximum of each window, and its flat index in `padded`."""
    across, column = _first_greatest(*(np.ascontiguousarray(padded[..., tap]) for tap in _TAPS))
    maxima, row = _first_greatest(*(across[..., tap, :] for tap in _TAPS))
    rows, width = padded.shape[2:]
    corners = np.add.outer(np.arange(0, rows - 1, 2) * width, np.arange(0, width - 1, 2))
    places = np.add.outer(np.arange(0, padded.size, rows * width), corners).reshape(maxima.shape)
    places += row * np.intp(width)
    places += sum((row == r) * column[..., tap, :] for r, tap in enumerate(_TAPS))
    return maxima, places


def child_values(level: Level, maps: Array) -> Array:
    """Return the values that some of the lower maps give their parents."""
    return _maxima(_pad(maps, level.valued)) if level.pool else maps


def _all_child_values(level: Level, lower: Array) -> Array:
    if not level.pool:
        return lower
    values = np.empty((*lower.shape[:2], *level.valued), lower.dtype)
    for rows in slabs(lower.shape):
        values[rows] = child_values(level, lower[rows])
    return values


def at_winners(level: Level, lower: Array, other: Array) -> Array:
    """Return the `child_values` that `other` would have if the winner of each window were that of `lower`."""
    maxima, places = _winners(_pad(lower, level.valued))
    return np.where(maxima == -np.inf, maxima, _pad(other, level.valued).take(places))


def _child_weights(level: Level, weights: Array | None, rows: slice, dtype: DType) -> list[Array]:
    given = np.broadcast_to(np.float32(1), level.lower[:2]) if weights is None else weights.astype(np.float32)
    return [_relatives(given, child, rows, level.upper).astype(dtype)[..., None, None] for child in level.children]


def _divide(sums: Array, norm: float, weights: list[Array], has_value: list[Array]) -> Array:
    """Return `sums` over the divisors of their cells, given each child's weight and whether it has a value."""
    total = np.broadcast_to(sum(weights), sums.shape)
    present = np.sum([weight * has for weight, has in zip(weights, has_value, strict=True)], axis=0)
    divisor, partial = total.copy(), present < total
    divisor[partial] *= (present[partial] / total[partial]) ** sums.dtype.type(norm)
    quotients: Array = np.divide(sums, divisor, out=np.zeros_like(sums), where=divisor != 0)
    return quotients


def _have_values(level: Level, values: Array | None) -> Array:
    return values != -np.inf if level.pool and values is not None else np.broadcast_to(True, level.lower)


def average(level: Level, norm: float, values: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return the upper volume and its weights, from `child_values` of the whole lower volume."""
    upper, totals = np.empty(level.upper, values.dtype), np.empty(level.upper[:2], np.float32)
    valued, wide = _have_values(level, values), accumulator_type(values.dtype)
    for rows in slabs(level.upper):
        each = _child_weights(level, weights, rows, wide)
        has_value = [_relatives(valued, child, rows, level.upper) for child in level.children]
        sums = np.zeros(has_value[0].shape, wide)
        for child, weight, has in zip(level.children, each, has_value, strict=True):
            np.add(sums, weight * _relatives(values, child, rows, level.upper), out=sums, where=has)
        upper[rows], totals[rows] = _divide(sums, norm, each, has_value), np.sum(each, axis=0)[..., 0, 0]
    return upper, totals


def aggregate(level: Level, norm: float, lower: Array, weights: Array | None = None) -> tuple[Array, Array]:
    return average(level, norm, _all_child_values(level, lower), weights)


def aggregate_gradient(level: Level, norm: float, dupper: Array, lower: Array | None, weights: Array | None) -> Array:
    """`lower` is needed only with pooling."""
    wide = accumulator_type(dupper.dtype)
    valued = _have_values(level, None if lower is None else _all_child_values(level, lower))
    dsums, dlower = np.empty(level.upper, wide), np.zeros(level.lower, wide)
    for rows in slabs(level.upper):
        has_value = [_relatives(valued, child, rows, level.upper) for child in level.children]
        each = _child_weights(level, weights, rows, wide)
        dsums[rows] = _divide(dupper[rows].astype(wide), norm, each, has_value)

    cells = (*level.lower[:2], *level.valued)
    for rows in slabs(level.lower):
        dvalues = np.sum([_relatives(dsums, parent, rows, cells) for parent in level.parents], axis=0)
        if weights is not None:
            dvalues *= weights[rows, :, None, None].astype(np.float32)
        if lower is None:
            dlower[rows] = dvalues
            continue
        padded = _pad(lower[rows], level.valued)
        dpadded, (maxima, places) = np.zeros_like(padded), _winners(padded)
        np.add.at(dpadded.reshape(-1), places.reshape(-1), np.where(maxima != -np.inf, dvalues, 0).reshape(-1))
        dlower[rows] = _unpad(dpadded, level.lower)
    return dlower


def backtrack(level: Level, margin: int, upper: Array, lower: Array) -> Array:
    """Pass scores down to `lower`, in place. The last `margin` rows and columns of its maps are in no window."""
    cells = (*level.lower[:2], *level.upper[2:])
    for rows in slabs(level.lower):
        searched = lower[rows, :, : lower.shape[2] - margin, : lower.shape[3] - margin]
        padded = _pad(searched, cells[2:])
        if (missing := np.isnan(padded)).any():
            padded[missing] = -np.inf
        maxima, places = _winners(padded)
        scores = np.zeros_like(maxima)
        for parent in level.parents:
            np.fmax(scores, _relatives(upper, parent, rows, cells), out=scores)
        scores += maxima
        scores[maxima == -np.inf] = -np.inf
        np.maximum.at(padded.reshape(-1), places.reshape(-1), scores.reshape(-1))
        kept = _unpad(missing, searched.shape)
        np.copyto(searched, _unpad(padded, searched.shape), casting="unsafe", where=~kept if kept.any() else True)
    return lower
