"""Chooses a kernel and its tiling. scripts/tune_pool.py measures the alternatives."""

from math import gcd

from pycudaops.core.plan import ceil_div, round_up, vector_width
from pycudaops.layers.pooling.fast import Tiling, across_first, count_runs, tile_shape
from pycudaops.layers.pooling.problem import Problem


def fit_tile(problem: Problem, tiling: Tiling, budget: int, per_thread: int = 1) -> Tiling:
    """Choose the strip and the number of bands, for at most `budget` bytes of shared memory."""
    _, runs = count_runs(problem, tiling.run_y, tiling.run_x)
    step = tiling.run_x * problem.across.stride * problem.big.inner
    unit = tiling.flat_width // gcd(tiling.flat_width, step)  # Strips start at whole vectors.
    tiling = tiling._replace(strip_runs=runs)
    strips = ceil_div(tile_shape(problem, tiling).band_bytes, budget)
    if strips > 1:
        tiling = tiling._replace(strip_runs=round_up(ceil_div(runs, strips), unit))
    shape = tile_shape(problem, tiling)
    bands = min(budget // shape.band_bytes, per_thread * tiling.threads // shape.vectors)
    return tiling._replace(bands=max(bands, 1))


def choose(problem: Problem) -> Tiling:
    operands, inner = problem.operands, problem.big.inner
    itemsize = operands.dtype.itemsize
    channels = vector_width(itemsize, min(operands.alignments), inner, 4)
    if (inner >= 8 and channels > 1) or inner > 128:
        return Tiling(channels, 4, 1, 2, 128, 4)
    width = vector_width(
        itemsize,
        operands.alignments[across_first(problem)],
        (problem.result if across_first(problem) else problem.source).length,
        4,
    )
    channels = inner if inner <= 4 else 1
    if problem.result.length % 2 and problem.result.length < 500 and not operands.blend:
        return fit_tile(
            problem,
            Tiling(channels, 4, 2, 8, 128, 4, flat_width=4 if across_first(problem) else width, staged=True),
            60000,
        )
    return fit_tile(problem, Tiling(channels, 4, 2, 8, 128, 4, flat_width=width), 24000)
