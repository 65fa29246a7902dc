"""Data and shapes that the pyramid's declarations share."""

from collections.abc import Iterator

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.extend import random_array
from pycudaops.layers.pyramid.level import Level

LEVEL_0 = (96, 128, 384, 512)
ODD_LEVEL_0 = (96, 128, 385, 513)


def benchmark_volumes() -> Iterator[tuple[Shape, str]]:
    for dtype in ("float16", "float32"):
        for shape in (LEVEL_0, ODD_LEVEL_0):
            yield shape, dtype


def below(level: int, level_0: Shape) -> Shape:
    """Return the shape of the volume under `level`."""
    return level_0 if level == 1 else Level.above(below(level - 1, level_0), level - 1).upper


def label(shape: Shape, dtype: str) -> str:
    return f"{'x'.join(map(str, shape))} {dtype}"


def scores(rng: np.random.Generator, shape: Shape, dtype: str, data: str = "ties") -> Array:
    """Scores of either sign, with many ties. "awkward" ones add NaN and infinities, and whole windows of them."""
    x = random_array(rng, shape, dtype)
    tied = rng.random(shape) < 0.5
    x[tied] = rng.integers(-1, 3, size=shape)[tied]
    if data == "awkward":
        x[rng.random(shape) < 0.1] = -np.inf
        for special in (np.nan, np.inf):
            x[rng.random(shape) < 0.01] = special
        for special in (-np.inf, -np.inf, np.nan):
            y, left = (rng.integers(max(side, 1)) for side in shape[2:])
            x[rng.random(shape[:2]) < 0.4, max(y - 2, 0) : y + 3, max(left - 2, 0) : left + 3] = special
    return x
