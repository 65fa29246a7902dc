"""Chooses a kernel of cuda/gaussian_pool.cu and its tiling, by rules fitted to timings on an H100.

The rules look at windows, strides and alignment, and at sides only to avoid part-filled runs and blocks. That keeps
the number of compilations small when shapes change. scripts/sweep.py times them on many shapes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from math import gcd

from pycudaops.core.plan import ceil_div, round_up, vector_width
from pycudaops.layers.pooling import weights
from pycudaops.layers.pooling.fast import Tiling, across_first, count_runs, inputs_per_run, tile_shape
from pycudaops.layers.pooling.problem import Problem

_SECTOR_BYTES = 32
_SLICE = 32  # channels
_MAX_THREADS = 256


def choose(problem: Problem) -> Tiling:
    itemsize, inner = problem.operands.dtype.itemsize, problem.big.inner
    vectors = inner >= 8 and _channel_width(problem) * itemsize >= 8
    if across_first(problem):
        # The direct kernel is the faster if a warp's stores fill whole sectors of memory.
        whole_sectors = vectors and inner * itemsize % _SECTOR_BYTES == 0
        return (None if whole_sectors else _tiled(problem)) or _direct(problem)
    # The direct kernel loads a pixel once for each window across that holds it, and the tiled one only once.
    if vectors and (_overlap(problem) <= 2 or max(map(weights.tap_count, (problem.down, problem.across))) <= 3):
        return _direct(problem)
    whole = None if vectors and inner > _SLICE else _tiled(problem)
    return whole or (_sliced(problem) if inner > 4 else None) or _direct(problem)


def _channel_width(problem: Problem) -> int:
    operands = problem.operands
    return vector_width(operands.dtype.itemsize, min(operands.alignments), problem.big.inner, 4)


def _overlap(problem: Problem) -> float:
    """Return how many windows hold each pixel, along the axis where it is more."""
    return max(weights.tap_count(axis) / axis.stride for axis in (problem.down, problem.across))


def _run_y(problem: Problem, by_stride: Sequence[Sequence[int]]) -> int:
    """Pick from the runs for a stride of 1, of 2, up to 4, and beyond: the one that goes through the fewest rows."""
    down = problem.down

    def rows(run: int) -> int:
        setting_up = 4
        each = inputs_per_run(down, run, problem.backward) + run * down.stride + setting_up
        return count_runs(problem, run, 1)[0] * each

    return min(by_stride[bisect_right((2, 3, 5), down.stride)], key=rows)


def _direct(problem: Problem) -> Tiling:
    overlap, channels, stride = _overlap(problem), _channel_width(problem), problem.down.stride
    run_x = 2 if problem.across.stride == 1 or (channels == 1 and problem.across.stride <= 4) else 1
    if stride == 1:
        run_y = 4 if overlap <= 3 else 8
    elif problem.backward:
        run_y = 2 if overlap > 2.5 or (stride == 2 and overlap > 1.5) else 1
    else:
        run_y = 1 if stride > 4 else 4 if stride == 2 and overlap > 1.5 else 2
    # The loads in flight are in registers, and wide elements under large windows need more than 128 of them.
    row_bytes = inputs_per_run(problem.across, run_x, problem.backward) * channels * problem.operands.dtype.itemsize
    ahead = 1 if stride == 1 and overlap > 3 else 3
    return Tiling(channels, run_y, run_x, ahead, resident_blocks=1 if row_bytes > 80 else 2)


def _sliced(problem: Problem) -> Tiling | None:
    inner, width, itemsize = problem.big.inner, _channel_width(problem), problem.operands.dtype.itemsize
    depth = round_up(ceil_div(inner, ceil_div(inner, _SLICE)), 4)
    run_x = 4 // width if problem.across.stride > 1 else 2 if width == 4 else 4
    run_y = _run_y(problem, [(8, 14) if itemsize == 2 else (8,), (4, 7), (4,), (1,)])
    tiling = Tiling(width, run_y, run_x, ahead=12, resident_blocks=3, flat_width=width, slice=depth)
    return _fit(problem, tiling, budget=72 * 1024)


def _tiled(problem: Problem) -> Tiling | None:
    """Return a tiling that holds all the channels, or None if no useful one fits in shared memory."""
    operands, inner, stride = problem.operands, problem.big.inner, problem.across.stride
    itemsize = operands.dtype.itemsize
    in_width, out_width = (
        vector_width(itemsize, alignment, images.length, 4)
        for alignment, images in zip(operands.alignments, (problem.source, problem.result), strict=True)
    )

    def attempt(staged: bool) -> Tiling | None:
        flat_width = in_width if not across_first(problem) else 4 if staged else out_width
        wide_stores = staged or out_width > 1
        channels = inner if inner <= 4 and wide_stores and flat_width > 1 else _channel_width(problem)
        if stride > 4:
            run_x = 1
        elif across_first(problem):
            run_x = max(4 // gcd(4, stride * channels), 2 if stride == 2 else 1)
        elif inner == 1:
            run_x = 1 if stride > 2 else 4 if stride == 1 and (staged or out_width == 4) else 2
        else:
            run_x = 2 if stride <= 2 and (wide_stores or inner > 8) else 1
        if channels == 1 and inner > 8:
            run_x *= 2

        if flat_width == 1:  # Narrow accesses need more rows to make up for the index arithmetic.
            run_y = _run_y(problem, [(7, 10, 14), (4, 7, 10, 14), (2, 4, 7), (2,)] if inner <= 4 else [(8,), (7,), (4,), (1,)])
        elif inner > 4:  # Room in the tile is better spent on columns.
            run_y = _run_y(problem, [(8,), (4,), (2,), (1,)])
        else:
            run_y = _run_y(problem, [(4, 8) if _overlap(problem) <= 3 else (7, 8), (4, 7), (2, 4), (1,)])

        ahead = 6 if across_first(problem) else 12 if flat_width > 1 else 24
        roomy = channels > 1 or itemsize == 8 or weights.reach(problem.down) > 0
        resident_blocks = 2 if roomy else 4 if _overlap(problem) <= 2 or flat_width == 1 else 3
        tiling = Tiling(channels, run_y, run_x, ahead, resident_blocks, flat_width=flat_width, staged=staged)
        return _fit(problem, tiling, budget=48 * 1024)

    # Staging costs a pass through shared memory, which pays only where stores of part sectors are much of the work.
    row_bytes = problem.result.length * itemsize
    if across_first(problem):
        ragged = row_bytes % _SECTOR_BYTES != 0 and (itemsize > 2 or out_width < 4 or row_bytes < 100)
    else:
        ragged = stride == 1 and out_width == 1 < in_width
    return (attempt(staged=True) if ragged and not operands.blend else None) or attempt(staged=False)


def _fit(problem: Problem, tiling: Tiling, budget: int) -> Tiling | None:
    """Choose the strip, bands and threads, so that each thread has one vector to filter down and few are idle."""
    budget = min(budget, problem.operands.limits.shared_bytes)
    _, runs = count_runs(problem, tiling.run_y, tiling.run_x)

    def fits(strip_runs: int) -> bool:
        shape = tile_shape(problem, tiling._replace(strip_runs=strip_runs))
        return shape.band_bytes <= budget and shape.vectors <= _MAX_THREADS

    strip_runs = runs
    if not (tiling.staged or fits(runs)):
        step = tiling.run_x * problem.across.stride * (tiling.slice or problem.big.inner)
        unit = tiling.flat_width // gcd(tiling.flat_width, step)  # Strips start at whole vectors.
        # A strip of fewer windows would mostly read its overlap with its neighbours.
        most = round_up(ceil_div(2 * ceil_div(len(problem.across.taps), problem.across.stride), tiling.run_x), unit)
        while fits(most + unit):
            most += unit
        strip_runs = round_up(ceil_div(runs, ceil_div(runs, most)), unit)
    tiling = tiling._replace(strip_runs=strip_runs)
    shape = tile_shape(problem, tiling)
    if shape.band_bytes > budget:
        return None

    def threads(bands: int) -> int:
        vectors = bands * shape.vectors
        return round_up(ceil_div(vectors, ceil_div(vectors, _MAX_THREADS)), 32)

    def merit(bands: int) -> float:
        busy = bands * shape.vectors / round_up(bands * shape.vectors, max(threads(bands), 96))
        return busy - threads(bands) / 2000  # Smaller blocks wait less at their barriers.

    bands = max(range(1, min(budget // shape.band_bytes, max(_MAX_THREADS // shape.vectors, 1)) + 1), key=merit)
    return tiling._replace(bands=bands, threads=threads(bands))
