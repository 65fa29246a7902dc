"""Flow fields for the cases of layers that follow a flow."""

import numpy as np

from pycudaops.core.elements import Array, Shape
from pycudaops.testing.checks.compare import TOLERANCES

_THINGS = 12


def flow_field(rng: np.random.Generator, nchw: Shape, kind: str) -> Array:
    """Return NCHW, for images of that shape.

    | kind | has |
    |---|---|
    | "smooth" | waves of a few pixels |
    | "layered" | those, and discs that move apart from them, with the boundaries of real motion |
    | "wild" | noise, with whole, huge and missing values |
    | "converging" | every pixel landing near one point |
    """
    count, _, rows, columns = nchw
    y, x = np.arange(rows)[:, None], np.arange(columns)
    phases = rng.uniform(0, 2 * np.pi, (2, count, 2, 1, 1))
    flow = 4 * np.sin(y / 50 + phases[0]) + 4 * np.sin(x / 70 + phases[1])
    if kind == "layered":
        for down, across, size, *motion in rng.random((_THINGS, 5)):
            is_inside = np.hypot(y - down * rows, x - across * columns) < size * rows / 4
            flow += is_inside * (np.reshape(motion, (2, 1, 1)) - 0.5) * columns / 10
    elif kind == "wild":
        flow = np.where(rng.random(flow.shape) < 0.3, flow.round(), rng.normal(0, 3, flow.shape))
        strange = rng.choice([np.nan, np.inf, -np.inf, 3e9, -1e30], flow.shape)
        flow = np.where(rng.random(flow.shape) < 0.05, strange, flow)
    elif kind == "converging":
        flow = rng.random(flow.shape) - pixel_grid(rows, columns) + np.reshape([columns // 2, rows // 2], (2, 1, 1))
    return np.asarray(flow)


def pixel_grid(rows: int, columns: int) -> Array:
    """Return each pixel's (x, y), as two channels."""
    return np.indices((rows, columns))[::-1]


def as_given(nchw: Array, layout: str, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        return np.moveaxis(nchw, 1, layout.index("C")).astype(dtype, order="C")


def mixed_tolerance(dtype: str, other_type: str) -> float | None:
    """A float64 gradient of an input beside narrower images is only as exact as float32."""
    return TOLERANCES[dtype] if other_type == "float64" and dtype != "float64" else None
