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
_SMALL_MAP = 5  # windows down a map that makes one band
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
    runs: list[tuple[int, ...]]
    run_x = 4 // width if problem.across.stride > 1 else 2 if width == 4 else 4
    if itemsize == 2 and problem.down.stride > 1 and inner % (2 * _SLICE) == 0 and problem.operands.alignments[0] == 16:
        depth, flat_width, runs = 2 * _SLICE, 8, [(8,), (4,), (4,), (1,)]  # Whole cache lines, where the tile has room.
    else:
        depth, flat_width = round_up(ceil_div(inner, ceil_div(inner, _SLICE)), 4), width
        runs = [(8, 14) if itemsize == 2 else (8,), (4, 7), (4,), (1,)]
    run_y = _run_y(problem, runs)
    tiling = Tiling(width, run_y, run_x, ahead=12, resident_blocks=3, flat_width=flat_width, slice=depth)
    return _fit(problem, tiling, budget=72 * 1024)


def _tiled(problem: Problem) -> Tiling | None:
    """Return a tiling that holds all the channels, or None if no useful one fits in shared memory."""
    # Staging costs a pass through shared memory, which pays only where narrow accesses are much of the work.
    (in_width, out_width), itemsize = problem.access_widths(4, 4), problem.operands.dtype.itemsize
    unit_stride, row_bytes = problem.across.stride == 1, problem.result.length * itemsize
    stage_in = itemsize == 2 and in_width < (4 if unit_stride else 2)
    if across_first(problem):
        stage_out = row_bytes % _SECTOR_BYTES != 0 and (itemsize > 2 or out_width < 4 or row_bytes < 100)
        stage_in &= stage_out
    else:
        stage_out = unit_stride and (out_width < 4 if stage_in else out_width == 1 < in_width)
        # Single elements of rows shorter than a sector reach the cache as a request for each row.
        stage_out |= itemsize == 2 and out_width == 1 and row_bytes < _SECTOR_BYTES and problem.across.stride <= 3
    stage_out &= not problem.operands.blend  # Blending needs the sums before they are rounded.
    staged = _whole(problem, stage_in, stage_out) if stage_in or stage_out else None
    return staged or _whole(problem, False, False)


def _whole(problem: Problem, stage_in: bool, stage_out: bool) -> Tiling | None:
    inner, stride, overlap = problem.big.inner, problem.across.stride, _overlap(problem)
    in_width, out_width = problem.access_widths(4, 4)
    in_width, out_width = 4 if stage_in else in_width, 4 if stage_out else out_width
    flat_width = out_width if across_first(problem) else in_width
    # Spreading three channels at once makes runs so long that few threads have one.
    together = inner <= 4 and min(out_width, flat_width) > 1 and not (across_first(problem) and inner == 3)
    channels = inner if together else _channel_width(problem)

    # Runs across make vectors in shared memory, but not so long that a warp's narrow stores lie far apart.
    if across_first(problem):
        run_x = 2 if stride == 2 else 4 // gcd(4, stride * channels) if stride <= 4 else 1
    elif inner == 1:
        run_x = 1 if stride > 2 else 4 if stride == 1 and out_width == 4 else 2
    else:
        run_x = 2 if stride <= 2 and (out_width > 1 or inner > 8) else 1
    if channels == 1 and inner > 8 and stride <= 4:
        run_x *= 2

    runs: list[tuple[int, ...]]
    if inner > 4:  # Room in the tile is better spent on columns.
        runs = [(8,), (4,), (2,), (1,)] if flat_width > 1 else [(8,), (7,), (4,), (1,)]
    elif flat_width == 1:  # Narrow accesses need more rows to make up for the index arithmetic.
        runs = [(7, 10, 14), (4, 7, 10, 14), (2, 4, 7), (2,)]
    else:
        runs = [(7, 14) if stage_in else (4, 8) if overlap <= 3 else (7, 8), (4, 7), (2, 4), (1,)]

    ahead = 3 if stage_in else 6 if across_first(problem) else 12 if flat_width > 1 else 24
    roomy = channels > 1 or problem.operands.dtype.itemsize == 8 or weights.reach(problem.down) > 0
    resident_blocks = 2 if roomy else 4 if overlap <= 2 or flat_width == 1 or stage_in else 3
    windows_down, _ = count_runs(problem, 1, 1)
    run_y = windows_down if inner <= 4 and windows_down <= _SMALL_MAP else _run_y(problem, runs)
    tiling = Tiling(channels, run_y, run_x, ahead, resident_blocks, flat_width=flat_width)
    return _fit(problem, tiling._replace(staged_in=stage_in, staged_out=stage_out), budget=48 * 1024)


def _fit(problem: Problem, tiling: Tiling, budget: int) -> Tiling | None:
    """Choose the strip, bands and threads, so that each thread has one vector to filter down and few are idle."""
    budget = min(budget, problem.operands.limits.shared_bytes)
    _, runs = count_runs(problem, tiling.run_y, tiling.run_x)

    def fits(strip_runs: int) -> bool:
        shape = tile_shape(problem, tiling._replace(strip_runs=strip_runs))
        return shape.band_bytes <= budget and shape.vectors <= _MAX_THREADS

    strip_runs = runs
    if not (tiling.staged_in or tiling.staged_out or fits(runs)):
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
