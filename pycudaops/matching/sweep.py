"""Lays out the two kernels that sweep over level 0, which they make on the tensor cores and never store."""

from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.plan import Limits
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner, SharedLayout, ceil_div, divisor
from pycudaops.layers.pyramid.level import Level
from pycudaops.matching.levels import POWER, squared_reach

# Fitted on an H100.
_WARPS = {"correlate_up": 12, "correlate_down": 4}  # in a block, at most. Fewer leave each more registers.
_BLOCKS = 12  # for each multiprocessor

_STRIP_CELLS = 31
_PATCH_WORDS = 100  # of scores that a warp keeps for each patch


def _tiles(depth: int) -> int:
    """Return how many sixteens of patches a warp has registers for."""
    return 2 if depth <= 144 else 1


def _shared_bytes(depth: int, warps: int) -> int:
    """There are two stages of 64 positions, and then each warp's scores. The compiler checks this sum."""
    return SharedLayout(
        stages=(2 * 64 * depth, np.float16), scores=(warps * 16 * _tiles(depth) * _PATCH_WORDS, np.uint32)
    ).nbytes


def _most_warps(kernel: str, depth: int, limits: Limits) -> int:
    most = min(_WARPS[kernel], 12 if depth <= 304 else 8)
    return max((n for n in range(1, most + 1) if _shared_bytes(depth, n) <= limits.shared_bytes), default=0)


def deepest(limits: Limits) -> int:
    """Return the longest descriptor that a device can correlate."""
    return max(depth for depth in range(16, 529, 32) if _shared_bytes(depth, 1) <= limits.shared_bytes)


def source_of(p: Planner, kernel: str, level: Level, radius: float | None, depth: int) -> Source:
    warps = _most_warps(kernel, depth, p.limits)
    return p.source(
        f"matching/{kernel}.cu",
        DEPTH=depth,
        TILES=_tiles(depth),
        THREADS=32 * warps,
        MOST_SHARED_BYTES=_shared_bytes(depth, warps),
        STRIP_CELLS=_STRIP_CELLS,
        PATCH_WORDS=_PATCH_WORDS,
        POWER=POWER,
        LIMITED=squared_reach(level.lower, radius) is not None,
    )


def launch(
    p: Planner,
    kernel: str,
    level: Level,
    some: range,
    cells: Shape,
    radius: float | None,
    small: bool,
    *,
    patches: Buffer,
    **arrays: Any,
) -> None:
    """Add a launch over `some` of the patches, and over `cells` of each one's map."""
    depth = patches.shape[2]
    each = 16 * _tiles(depth)
    warps = min(_most_warps(kernel, depth, p.limits), ceil_div(len(some), each))
    reach = squared_reach(level.lower, radius)
    # A block is as slow as its slowest warp. If its warps' patches lie one above another, they skip the same strips.
    skips_strips = kernel == "correlate_down" and reach is not None and 4 * reach < level.lower[3] ** 2
    interleave = max(round(level.lower[1] / each), 1) if skips_strips else 1
    groups, strips = interleave * ceil_div(len(some), interleave * warps * each), ceil_div(cells[1], _STRIP_CELLS)
    bands = ceil_div(_BLOCKS * p.limits.multiprocessors, groups * strips)
    rows = max(ceil_div(cells[0], bands), 2 if small else 6)  # Each band makes one more row of level 0.
    p.launch(
        source_of(p, kernel, level, radius, depth),
        kernel,
        grid=groups * strips * ceil_div(cells[0], rows),
        block=32 * warps,
        shared_bytes=_shared_bytes(depth, warps),
        patches=patches,
        level=level.struct(),
        sweep={
            "first_patch": some.start,
            "patches": len(some),
            "rows": cells[0],
            "columns": cells[1],
            "rows_each": rows,
            "groups": divisor(groups),
            "strips": divisor(strips),
            "squared_reach": reach or 0,
            "interleave": divisor(interleave),
        },
        **arrays,
    )
