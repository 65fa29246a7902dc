"""What is fastest in cuda/pooling/gaussian_pool.cu, as timed on an H100. fitting.py says what is legal.

The direct kernel is always legal, and any run in these tables gives the same result. They look at windows, strides and
alignment, and at sides only to avoid part-filled runs and blocks, which keeps compilations few when shapes change.
scripts/sweep.py times them on many shapes.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from math import gcd, inf
from typing import TypeVar

from pycudaops.extend import ceil_div, round_up, vector_width
from pycudaops.layers.pooling import weights
from pycudaops.layers.pooling.fast import Tiling, across_first, count_runs, inputs_per_run
from pycudaops.layers.pooling.fitting import fit
from pycudaops.layers.pooling.problem import Problem

_T = TypeVar("_T")

_SECTOR_BYTES = 32
_SLICE = 32  # channels
_SHORT_ROW = 32  # elements
_WORTH_COMPILING = 0.8
_SMALL_MAP = 5  # windows down a map that makes one band

# A run is the windows that one thread makes along an axis. Each table has a column for each class of stride.
# fmt: off
_DIRECT_RUN_Y = {  # Each entry maps the most overlap that a run suits to that run.
    #            stride 1        2                 3 or 4            5 or more
    "forward":  ({3: 4, inf: 8}, {1.5: 2, inf: 4}, {inf: 2},         {inf: 1}),
    "backward": ({3: 4, inf: 8}, {1.5: 1, inf: 2}, {2.5: 1, inf: 2}, {2.5: 1, inf: 2}),
}
_DIRECT_RUN_X = {  # by the channels that a thread has
    1: (2, 2, 2, 1),
    2: (2, 1, 1, 1),
    4: (2, 1, 1, 1),
}
_SLICED_RUN_X = {  # by the channels that a thread has
    1: (4, 4, 4, 4),
    2: (4, 2, 2, 2),
    4: (2, 1, 1, 1),
}
_WHOLE_RUN_X = {  # Runs make vectors in shared memory, but long ones put a warp's narrow stores far apart.
    "one channel, vector stores":  (4, 2, 1, 1),
    "one channel":                 (2, 2, 1, 1),
    "few channels, single stores": (1, 1, 1, 1),
    "other":                       (2, 2, 1, 1),
}
_TILED_RUNS_Y = {  # The last run in an entry is taken, unless another goes through far fewer rows.
    #                                 stride 1     2               3 or 4     5 or more
    "slices of whole cache lines":   ((8,),        (4,),           (4,),      (1,)),
    "slices of 2-byte elements":     ((8, 14),     (4, 7),         (4,),      (1,)),
    "slices":                        ((8,),        (4, 7),         (4,),      (1,)),
    # With many channels, room in the tile is better spent on columns.
    "many channels, vectors":        ((8,),        (4,),           (2,),      (1,)),
    "many channels, single loads":   ((8,),        (7,),           (4,),      (1,)),
    # Narrow accesses need more rows to make up for the index arithmetic.
    "single loads":                  ((7, 10, 14), (4, 7),         (2, 4, 7), (2,)),
    "staged input":                  ((7, 14),     (4, 7),         (2, 4),    (1,)),
    "vectors, small overlap":        ((4, 8),      (4, 7),         (2, 4),    (1,)),
    "vectors":                       ((7, 8),      (4, 7),         (2, 4),    (1,)),
}
# fmt: on


def _by_stride(row: Sequence[_T], stride: int) -> _T:
    return row[bisect_right((2, 3, 5), stride)]


def _first(*rules: tuple[bool, _T], otherwise: _T) -> _T:
    """Return the choice beside the first condition that holds."""
    return next((choice for holds, choice in rules if holds), otherwise)


def with_few_alignments(problem: Problem) -> Problem:
    """Take long rows as either aligned or not. The widths between gain little, and each would be compiled."""
    big, itemsize = problem.big, problem.dtype.itemsize
    # For 4-byte elements, a gradient that filters across first has its faster tiling only if a row is whole sectors.
    unit = _SECTOR_BYTES // itemsize if across_first(problem) and itemsize == 4 else 4
    is_ragged = big.inner == 1 and big.length > _SHORT_ROW and big.length % unit != 0
    return problem._replace(alignments=(itemsize, itemsize)) if is_ragged else problem


@lru_cache(maxsize=1024)
def choose(problem: Problem) -> Tiling:
    itemsize, inner = problem.dtype.itemsize, problem.big.inner
    vectors = inner >= 8 and _channel_width(problem) * itemsize >= 8
    if across_first(problem):
        # The direct kernel is the faster if a warp's stores fill whole sectors of memory.
        whole_sectors = vectors and inner * itemsize % _SECTOR_BYTES == 0
        ranking = [] if whole_sectors else [_staged, _whole]
    elif vectors and (_overlap(problem) <= 2 or max(map(weights.tap_count, (problem.down, problem.across))) <= 3):
        ranking = []  # The direct kernel loads a pixel once for each window across that holds it, which is seldom here.
    elif vectors and inner > _SLICE:
        ranking = [_sliced]
    else:
        ranking = [_staged, _whole, _sliced] if inner > 4 else [_staged, _whole]
    return next(filter(None, (kind(problem) for kind in ranking)), None) or _direct(problem)


def _channel_width(problem: Problem) -> int:
    return vector_width(problem.dtype.itemsize, min(problem.alignments), problem.big.inner, 4)


def _overlap(problem: Problem) -> float:
    """Return how many windows hold each pixel, along the axis where it is more."""
    return max(weights.tap_count(axis) / axis.stride for axis in (problem.down, problem.across))


def _tiled_run_y(problem: Problem, situation: str) -> int:
    down = problem.down

    def rows(run: int) -> int:
        setting_up = 4
        each = inputs_per_run(down, run, problem.backward) + run * down.stride + setting_up
        return count_runs(problem, run, 1)[0] * each

    *others, usual = _by_stride(_TILED_RUNS_Y[situation], down.stride)
    return min((run for run in others if rows(run) < _WORTH_COMPILING * rows(usual)), key=rows, default=usual)


def _direct(problem: Problem) -> Tiling:
    overlap, channels, stride = _overlap(problem), _channel_width(problem), problem.down.stride
    run_x = _by_stride(_DIRECT_RUN_X[channels], problem.across.stride)
    by_overlap = _by_stride(_DIRECT_RUN_Y["backward" if problem.backward else "forward"], stride)
    run_y = next(run for most, run in by_overlap.items() if overlap <= most)
    # The loads in flight are in registers, and wide elements under large windows need more than 128 of them.
    row_bytes = inputs_per_run(problem.across, run_x, problem.backward) * channels * problem.dtype.itemsize
    ahead = 1 if stride == 1 and overlap > 3 else 3
    return Tiling(channels, run_y, run_x, ahead, resident_blocks=1 if row_bytes > 80 else 2)


def _sliced(problem: Problem) -> Tiling | None:
    """A tile holds some of the channels."""
    inner, width, itemsize = problem.big.inner, _channel_width(problem), problem.dtype.itemsize
    if itemsize == 2 and problem.down.stride > 1 and inner % (2 * _SLICE) == 0 and problem.alignments[0] == 16:
        situation, depth, flat_width = "slices of whole cache lines", 2 * _SLICE, 8
    else:
        situation = "slices of 2-byte elements" if itemsize == 2 else "slices"
        depth, flat_width = round_up(ceil_div(inner, ceil_div(inner, _SLICE)), 4), width
    run_y, run_x = _tiled_run_y(problem, situation), _by_stride(_SLICED_RUN_X[width], problem.across.stride)
    tiling = Tiling(width, run_y, run_x, ahead=10, resident_blocks=3, flat_width=flat_width, slice=depth)
    return fit(problem, tiling, budget=72 * 1024)


def _staged(problem: Problem) -> Tiling | None:
    """Staging costs a pass through shared memory, which pays only where narrow accesses are much of the work."""
    (in_width, out_width), itemsize = problem.access_widths(4, 4), problem.dtype.itemsize
    unit_stride, row_bytes = problem.across.stride == 1, problem.result.length * itemsize
    stage_in = itemsize == 2 and in_width < (4 if unit_stride else 2)
    if across_first(problem):
        stage_out = row_bytes % _SECTOR_BYTES != 0 and (itemsize > 2 or out_width < 4 or row_bytes < 100)
        stage_in &= stage_out
    else:
        stage_out = unit_stride and (out_width < 4 if stage_in else out_width == 1 < in_width)
        # Single elements of rows shorter than a sector reach the cache as a request for each row.
        stage_out |= itemsize == 2 and out_width == 1 and row_bytes < _SECTOR_BYTES and problem.across.stride <= 3
    stage_out &= not problem.blends  # Blending needs the sums before they are rounded.
    return _whole(problem, stage_in, stage_out) if stage_in or stage_out else None


def _whole_run_x(problem: Problem, channels: int, out_width: int) -> int:
    inner, stride = problem.big.inner, problem.across.stride
    if across_first(problem):
        row = (1, 2, 4 // gcd(4, stride * channels), 1)  # A run's pixels should make whole vectors.
    else:
        situation = _first(
            (inner == 1 and out_width == 4, "one channel, vector stores"),
            (inner == 1, "one channel"),
            (inner <= 8 and out_width == 1, "few channels, single stores"),
            otherwise="other",
        )
        row = _WHOLE_RUN_X[situation]
    one_of_many_channels = channels == 1 and inner > 8 and stride <= 4
    return _by_stride(row, stride) * (2 if one_of_many_channels else 1)


def _whole(problem: Problem, stage_in: bool = False, stage_out: bool = False) -> Tiling | None:
    """A tile holds all the channels."""
    inner, overlap = problem.big.inner, _overlap(problem)
    in_width, out_width = problem.access_widths(4, 4)
    in_width, out_width = 4 if stage_in else in_width, 4 if stage_out else out_width
    flat_width = out_width if across_first(problem) else in_width
    # Spreading three channels at once makes runs so long that few threads have one.
    together = inner <= 4 and min(out_width, flat_width) > 1 and not (across_first(problem) and inner == 3)
    channels = inner if together else _channel_width(problem)

    situation = _first(
        (inner > 4 and flat_width > 1, "many channels, vectors"),
        (inner > 4, "many channels, single loads"),
        (flat_width == 1, "single loads"),
        (stage_in, "staged input"),
        (overlap <= 3, "vectors, small overlap"),
        otherwise="vectors",
    )
    windows_down, _ = count_runs(problem, 1, 1)
    needs_registers = channels > 1 or problem.dtype.itemsize == 8 or weights.reach(problem.down) > 0
    tiling = Tiling(
        channels,
        run_y=windows_down if inner <= 4 and windows_down <= _SMALL_MAP else _tiled_run_y(problem, situation),
        run_x=_whole_run_x(problem, channels, out_width),
        ahead=_first((stage_in, 3), (across_first(problem), 6), (flat_width > 1, 12), otherwise=24),
        resident_blocks=_first((needs_registers, 2), (overlap <= 2 or flat_width == 1 or stage_in, 4), otherwise=3),
        flat_width=flat_width,
        staged_in=stage_in,
        staged_out=stage_out,
    )
    return fit(problem, tiling, budget=48 * 1024)
