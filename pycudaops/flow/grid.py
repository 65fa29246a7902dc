"""What the flow's stages share. cuda/flow/grid.cuh says how their arrays are laid out."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner, ceil_div, divisor
from pycudaops.images.brightness import GOLDEN_STEP

STEPS = 16
"""A pyramid holds uint16 red, green, blue and their mean, with this many steps to a level."""

MODEL = 8
"""The floats of a seed's affine motion: u, v, du/dx, du/dy, dv/dx, dv/dy, the weight behind it, and `settled`."""

Some = tuple[int, Array, Array]
"""The index of some pixels or seeds of one image: its number, y and x."""

_CACHED = 2048
_RIM = 0.1  # pixels outside the image that count as inside


def source(p: Planner, name: str, macros: Mapping[str, Any]) -> Source:
    return p.source(f"flow/{name}.cu", STEPS=STEPS, RIM=_RIM, GOLDEN_STEP=GOLDEN_STEP, **macros)


def size(shape: Shape) -> dict[str, int]:
    """Return the `Size` of an array of (images, rows, columns, ...)."""
    return {"rows": shape[1], "columns": shape[2]}


def size_if_any(array: Buffer | None) -> dict[str, int]:
    return size(array.shape if array else (0, 0, 0))


def halved(shape: Shape) -> Shape:
    return shape[0], ceil_div(shape[1], 2), ceil_div(shape[2], 2)


def launch(
    p: Planner,
    code: Source,
    kernel: str,
    over: Shape,
    /,
    *,
    warps: int = 8,
    tile: tuple[int, int] | None = None,
    **arguments: Any,
) -> None:
    """Cover (images, rows, columns) with tiles of these rows and columns. By default a thread has one pixel."""
    tile_rows, tile_columns = tile or (warps, 32)
    across = ceil_div(over[2], tile_columns)
    p.launch(
        code,
        kernel,
        grid=(ceil_div(over[1], tile_rows) * across, over[0]),
        block=(32, warps),
        grid_={"size": size(over), "tiles_across": divisor(across)},
        **arguments,
    )


def coordinates(shape: Shape) -> tuple[Array, Array]:
    """Return y and x for (images, rows, columns), ready to broadcast."""
    return np.arange(shape[1], dtype=np.int32)[:, None], np.arange(shape[2], dtype=np.int32)


def few_at_a_time(shape: Shape) -> Iterator[Some]:
    """Go through (images, rows, columns) in parts whose work stays in the cache."""
    count, rows, columns = shape[:3]
    for image, first in product(range(count), range(0, rows * columns, _CACHED)):
        yield image, *np.divmod(np.arange(first, min(first + _CACHED, rows * columns)), columns)


def clamped(images: Array, y: Array, x: Array) -> Array:
    """Return each image at (y, x), or at its nearest pixel."""
    count, rows, columns = images.shape[:3]
    places = np.arange(count)[:, None, None] * (rows * columns) + (
        y.clip(0, rows - 1) * columns + x.clip(0, columns - 1)
    )
    return np.asarray(images.reshape(-1, *images.shape[3:]).take(places, axis=0))


def bilinear(images: Array, y: Array, x: Array, motion: Array) -> Array:
    """Return (images, rows, columns, channels) at a motion from each (y, x), or else at the nearest pixel."""
    whole = np.floor(motion)
    (s, r), (dx, dy) = channels(motion - whole)[..., None], channels(whole.astype(np.int32))
    a, b, c, d = (clamped(images, y + dy + down, x + dx + across) for down in (0, 1) for across in (0, 1))
    top, bottom = a + s * (b - a), c + s * (d - c)
    return np.asarray(top + r * (bottom - top))


def with_border(images: Array, width: int) -> Array:
    return np.pad(images, [(0, 0), (width, width), (width, width), *[(0, 0)] * (images.ndim - 3)], mode="edge")


def neighbours(images: Array, side: int, gap: int = 1) -> Iterator[Array]:
    """Give the images moved to each of `side` x `side` pixels, `gap` apart, row by row. Their edges repeat."""
    bordered, (rows, columns) = with_border(images, side // 2 * gap), images.shape[1:3]
    return (bordered[:, r : r + rows, s : s + columns] for r, s in product(range(0, side * gap, gap), repeat=2))


def opposite(both_ways: Array) -> Array:
    return np.roll(both_ways, len(both_ways) // 2, axis=0)


def both_ways(noise: Array) -> Array:
    """Return the fields of each pair's `Noise`, ready to broadcast over arrays about motion."""
    return np.tile(noise, (2, 1)).T[..., None, None]


def is_set_at(masks: Array, motion: Array) -> Array:
    """Return whether each pixel's motion lands inside its mask, and nearest to a pixel that is set."""
    (y, x), (u, v) = coordinates(masks.shape), channels(motion)
    row, column = y.astype(np.float32) + v, x.astype(np.float32) + u
    inside = (row >= -_RIM) & (row <= len(y) - 1 + _RIM) & (column >= -_RIM) & (column <= len(x) - 1 + _RIM)
    return np.asarray(inside & clamped(masks, y + nearest(v), x + nearest(u)))


def sampled_places(shape: Shape, count: int) -> tuple[Array, Array]:
    """Return y and x of `count` places that are spread evenly over (images, rows, columns), as `sampled_place` does."""
    return np.divmod(np.arange(count) * GOLDEN_STEP % 2**32 * (shape[1] * shape[2]) >> 32, shape[2])


def channels(images: Array) -> Array:
    """Return the last axis first and apart in memory, where NumPy works on it faster."""
    return np.ascontiguousarray(np.moveaxis(images, -1, 0))


def nearest(values: Array) -> Array:
    return np.asarray(np.rint(values), np.int32)


def length(u: Array, v: Array) -> Array:
    return np.asarray(np.sqrt(u * u + v * v))


def squared_distance(first: Array, second: Array) -> Array:
    """Return it between the motions that are first along the last axis of each."""
    return np.asarray((first[..., 0] - second[..., 0]) ** 2 + (first[..., 1] - second[..., 1]) ** 2)


def colour_distance(a: Array, b: Array) -> Array:
    """Return the mean difference of two pyramids' colours, in levels."""
    apart = np.maximum(a, b) - np.minimum(a, b)
    return np.asarray((apart[..., 0].astype(np.float32) + apart[..., 1] + apart[..., 2]) / (3 * STEPS))
