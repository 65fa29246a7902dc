"""Scratch space that kernels count in."""

from math import prod

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import Buffer, Planner, ceil_div, round_up


def cleared(p: Planner, *shapes: Shape) -> list[Buffer]:
    """Return arrays of uint32 that hold zeros. One launch clears them all."""
    sizes = [round_up(prod(shape), VECTOR_BYTES // 4) for shape in shapes]
    counters, arrays = p.scratch(sum(sizes), np.uint32), []
    code, vectors = p.source("argsort/clear.cu"), counters.nbytes // VECTOR_BYTES
    p.launch(code, "clear", grid=ceil_div(vectors, 256), block=256, counters=counters, vectors=vectors)
    for shape, size in zip(shapes, sizes, strict=True):
        arrays.append(counters.view(shape))
        counters = counters[size:]
    return arrays
