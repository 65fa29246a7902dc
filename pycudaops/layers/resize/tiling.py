"""How the kernels of cuda/resize are unrolled, and which tile a problem gets. The numbers were fitted on an H100."""

from functools import cache
from math import ceil, gcd
from typing import NamedTuple

from pycudaops.core.plan import Limits
from pycudaops.extend import ceil_div, round_up
from pycudaops.layers.resize.problem import Packing, Problem, Tile

_MOST_SHARED_BYTES = 96 * 1024
_MOST_ROWS = 256
_LONGEST_ROW = 2**30  # elements, which the tiles count in 32 bits
_WIDE_TAPS = 6.5

SINGLE_REPEATS = 2
"""Those of the filter down, where rows are not whole vectors."""

_LEAST_TILE_BYTES = 8 * 1024
_LEAST_BLOCKS = 3  # for each multiprocessor. A small array gets smaller tiles, so that there are this many.
_LEAST_BLOCKS_WITH_PASSES = 8
_FEW_LOADS = 2**20  # in all, without tiles. Up to here, a block's tables and barriers take longer than its tile saves.


class Unrolling(NamedTuple):
    """The arguments of the two filters in cuda/resize/filters.cuh."""

    down_taps: int
    down_repeats: int  # of vectors
    across_taps: int
    across_width: int  # the most, where channels are not vectors
    across_repeats: int  # at a width of 1. Any other takes one row at a time.
    resident_blocks: int  # of 256 threads on each multiprocessor, which caps the registers


@cache
def unrolling(packing: Packing, taps: int, has_many_taps: bool) -> Unrolling:
    """`taps` are those of the mode. A thread has about 16 sums, and at most 32 registers of loads in flight."""
    repeats, is_flat = packing.vector // packing.cell, packing.piece == 1
    if has_many_taps:
        at_once = 2 if taps == 1 else 4
        return Unrolling(at_once if packing.itemsize <= 2 else 2, repeats, at_once, 2, 4 if is_flat else 2, 3)
    if taps == 4:  # The offsets and weights of four results would not stay in registers.
        return Unrolling(taps, max(repeats // 2, 1), taps, 2, 1 if is_flat else 2, 4 if is_flat else 3)
    return Unrolling(taps, repeats, taps, packing.vector, 2, 3)


def across_width(problem: Problem) -> int:
    """Return the pieces that a thread of the filter across owns. Wide filters do better to share weights among rows."""
    if problem.packing.piece > 1 or problem.across.width > _WIDE_TAPS:
        return 1
    return min(problem.result_width, unrolling(problem.packing, problem.taps, problem.has_many_taps).across_width)


class Aim(NamedTuple):
    """The tile that a large array should have."""

    threads: int
    kilobytes: int  # of the middle array
    length: int  # the elements in a row of the tile, on the bigger side
    channels: int
    planes: int
    passes: int
    prefetches: bool


# By the situation, and by whether channels move as vectors: one aim for 16-bit types, and one for wider ones.
# fmt: off
AIMS = {
    ("few taps", False):            (Aim(128, 18,  256,  64, 1, 2, True),  Aim(128,  9,  128, 64, 1, 2, True)),
    ("few taps, odd rows", False):  (Aim(256, 18,  512,  64, 1, 1, True),  Aim(256, 18,  512, 64, 1, 1, True)),
    ("few taps", True):             (Aim(128, 26,  512, 128, 1, 2, True),  Aim(128, 12,  512, 64, 1, 1, True)),
    ("many taps", False):           (Aim(256, 52,  512,  64, 1, 2, True),  Aim(128, 26,  256, 64, 1, 1, False)),
    ("many taps", True):            (Aim(256, 52, 2048,  64, 1, 4, True),  Aim(128, 26,  512, 64, 1, 2, False)),
    ("wide taps", False):           (Aim(256, 52,  256,  64, 1, 1, False), Aim(256, 26,  192, 64, 1, 2, False)),
    ("wide taps", True):            (Aim(256, 52, 2048,  64, 1, 2, False), Aim(256, 52, 2048, 64, 1, 2, False)),
    ("volume, few taps", False):    (Aim(128, 26,  128,  64, 4, 2, False), Aim(128, 18,  128, 64, 4, 2, False)),
    ("volume, few taps", True):     (Aim(128, 26, 1024,  64, 1, 1, False), Aim(128,  9, 1024, 64, 1, 2, False)),
    ("volume, many taps", False):   (Aim(128, 26,  128,  64, 2, 2, False), Aim(128, 18,  128, 64, 1, 1, False)),
    ("volume, many taps", True):    (Aim(256, 52, 1024,  64, 1, 1, False), Aim(256, 36, 1024, 64, 1, 1, False)),
}
# fmt: on


def situation(problem: Problem) -> str:
    taps = "many taps" if problem.has_many_taps else "few taps"
    if problem.is_volume:
        return f"volume, {taps}"
    if problem.most_taps > _WIDE_TAPS:
        return "wide taps"
    return "few taps, odd rows" if problem.result_width == 1 and not problem.has_many_taps else taps


def _evenly(total: int, most: int, unit: int = 1) -> int:
    """Return the multiple of `unit` that cuts `total` into as many parts as `most` does, but into equal ones."""
    parts = ceil_div(total, max(most // unit, 1) * unit)
    return total if parts == 1 else round_up(ceil_div(total, parts), unit)


def _shaped(problem: Problem, aim: Aim, limits: Limits, shrink: int) -> Tile:
    """Return the tile that is nearest to `aim`, with each of its sizes divided by `shrink`."""
    depth, down, across, piece = problem.depth, problem.down, problem.across, problem.packing.piece
    channels = _evenly(problem.channels, aim.channels // shrink, piece) if piece > 1 else problem.channels
    # A tile of fewer columns would mostly read its overlap with its neighbours.
    columns = max(max(aim.length // channels, 4 if piece > 1 else 16) // shrink, 1)
    unit = problem.result_width // gcd(problem.result_width, channels)  # A tile starts at a whole access.
    columns = _evenly(across.results, min(across.results_from(columns + ceil(across.width)), columns), unit)

    row_bytes = problem.row_bytes(columns, channels)
    strips = ceil_div(problem.channels, channels) * ceil_div(across.results, columns)
    all_rows = strips * problem.groups * depth.results * down.results
    plenty = max(all_rows * row_bytes // (_LEAST_BLOCKS * limits.multiprocessors), _LEAST_TILE_BYTES)
    middle_bytes = min(aim.kilobytes * 1024, plenty)
    room = max(min(middle_bytes // row_bytes, _MOST_ROWS) // shrink, 1)
    rows = _evenly(down.results, room // aim.planes)
    planes = room // rows if problem.is_volume or rows == down.results else 1
    planes = _evenly(depth.results if problem.is_volume else problem.groups, planes)

    most_passes = int(all_rows / (planes * rows * _LEAST_BLOCKS_WITH_PASSES * limits.multiprocessors))
    passes = _evenly(
        problem.groups if problem.is_volume else ceil_div(problem.groups, planes), min(aim.passes, most_passes)
    )
    threads = aim.threads if middle_bytes > 2 * _LEAST_TILE_BYTES else 128
    # Prefetching takes whole rows, so it would waste the memory's time if the tile skipped any part of them.
    prefetches = aim.prefetches and channels == problem.channels and down.step <= down.width
    return Tile(planes, rows, columns, channels, threads, passes, prefetches)


def _gains_nothing(problem: Problem) -> bool:
    """Tiles save work where results share their sources, and only in arrays that are large enough."""
    if not problem.is_fixed:
        return False
    depth, down, across = problem.depth, problem.down, problem.across
    results = problem.groups * problem.packing.copies * problem.channels * depth.results * down.results * across.results
    return across.step >= 2 * problem.taps or results * problem.taps ** (2 + problem.is_volume) <= _FEW_LOADS


def choose(problem: Problem, limits: Limits) -> Tile | None:
    """Return None if the kernel without tiles should serve."""
    if _gains_nothing(problem) or max(problem.across.sources, problem.across.results) * problem.channels > _LONGEST_ROW:
        return None
    aim = AIMS[situation(problem), problem.packing.piece > 1][problem.packing.itemsize > 2]
    for shrink in (1, 2, 4, 16, 64, 256):
        tile = _shaped(problem, aim, limits, shrink)
        if problem.shared_layout(tile).nbytes <= min(limits.shared_bytes, _MOST_SHARED_BYTES):
            return tile
    return None
