"""What the flow's stages share. cuda/flow/grid.cuh says how their arrays are laid out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.core.source import Source
from pycudaops.extend import Planner, ceil_div, divisor

STEPS = 16
"""A pyramid holds uint16 red, green, blue and their mean, with this many steps to a level."""

MODEL = 8
"""The floats of a seed's affine motion: u, v, du/dx, du/dy, dv/dx, dv/dy, the weight behind it, and one unused."""


def source(p: Planner, name: str, macros: Mapping[str, Any]) -> Source:
    return p.source(f"flow/{name}.cu", STEPS=STEPS, **macros)


def size(shape: Shape) -> dict[str, int]:
    """Return the `Size` of an array of (images, rows, columns, ...)."""
    return {"rows": shape[1], "columns": shape[2]}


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


def clamped(images: Array, y: Array, x: Array) -> Array:
    """Return each image at (y, x), or at its nearest pixel."""
    count, rows, columns = images.shape[:3]
    places = np.arange(count)[:, None, None] * (rows * columns) + (
        y.clip(0, rows - 1) * columns + x.clip(0, columns - 1)
    )
    return np.asarray(images.reshape(-1, *images.shape[3:]).take(places, axis=0))


def with_border(images: Array, width: int) -> Array:
    return np.pad(images, [(0, 0), (width, width), (width, width), *[(0, 0)] * (images.ndim - 3)], mode="edge")


def opposite(both_ways: Array) -> Array:
    return np.roll(both_ways, len(both_ways) // 2, axis=0)


def channels(images: Array) -> Array:
    """Return the last axis first and apart in memory, where NumPy works on it faster."""
    return np.ascontiguousarray(np.moveaxis(images, -1, 0))


def nearest(values: Array) -> Array:
    return np.asarray(np.rint(values), np.int32)


def length(u: Array, v: Array) -> Array:
    return np.asarray(np.sqrt(u * u + v * v))


def colour_distance(a: Array, b: Array) -> Array:
    """Return the mean difference of two pyramids' colours, in levels."""
    apart = np.maximum(a, b) - np.minimum(a, b)
    return np.asarray((apart[..., 0].astype(np.float32) + apart[..., 1] + apart[..., 2]) / (3 * STEPS))
