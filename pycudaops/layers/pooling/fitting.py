"""What is legal for the tiled kernel of cuda/pooling/gaussian_pool.cu, and the legal block that wastes least.

- A tile's bands must fit in the budget of shared memory.
- A strip starts at a whole vector, and a tile that is staged holds whole rows.
- A block has at most 256 threads, as the kernel's launch bounds say.
"""

from math import gcd

from pycudaops.extend import ceil_div, round_up
from pycudaops.layers.pooling.fast import Tiling, count_runs, tile_shape
from pycudaops.layers.pooling.problem import Problem

_MAX_THREADS = 256


def _strip_runs(problem: Problem, tiling: Tiling, budget: int) -> int:
    """Return the runs across a tile: a whole row if each thread then has one vector, else equal strips that do."""
    _, runs = count_runs(problem, tiling.run_y, tiling.run_x)

    def fits(strip_runs: int) -> bool:
        shape = tile_shape(problem, tiling._replace(strip_runs=strip_runs))
        return shape.band_bytes <= budget and shape.vectors <= _MAX_THREADS

    if tiling.staged_in or tiling.staged_out or fits(runs):
        return runs
    step = tiling.run_x * problem.across.stride * (tiling.slice or problem.big.inner)
    unit = tiling.flat_width // gcd(tiling.flat_width, step)
    # A strip of fewer windows would mostly read its overlap with its neighbours.
    most = round_up(ceil_div(2 * ceil_div(len(problem.across.taps), problem.across.stride), tiling.run_x), unit)
    while fits(most + unit):
        most += unit
    return round_up(ceil_div(runs, ceil_div(runs, most)), unit)


def fit(problem: Problem, tiling: Tiling, budget: int) -> Tiling | None:
    """Fill in the strip, bands and threads of `tiling`, or return None if not even one band is legal."""
    budget = min(budget, problem.shared_bytes)
    tiling = tiling._replace(strip_runs=_strip_runs(problem, tiling, budget))
    shape = tile_shape(problem, tiling)
    legal_bands = range(1, min(budget // shape.band_bytes, max(_MAX_THREADS // shape.vectors, 1)) + 1)

    def threads(bands: int) -> int:
        vectors = bands * shape.vectors
        return round_up(ceil_div(vectors, ceil_div(vectors, _MAX_THREADS)), 32)

    def merit(bands: int) -> float:
        busy = bands * shape.vectors / round_up(bands * shape.vectors, max(threads(bands), 96))
        return busy - threads(bands) / 2000  # Smaller blocks wait less at their barriers.

    bands = max(legal_bands, key=merit, default=0)
    return tiling._replace(bands=bands, threads=threads(bands)) if bands else None
