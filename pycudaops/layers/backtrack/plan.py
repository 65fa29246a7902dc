"""Lays out the launches of `Backtrack`: whole maps in bands where that is faster, and otherwise tiles."""

from math import prod

import numpy as np

from pycudaops.extend import Buffer, Planner, SharedLayout, accumulator_type, ceil_div, divisor, round_up
from pycudaops.layers.pyramid.blocks import Tuning, arrange, bands_struct, counts_fit, stage_bytes
from pycudaops.layers.pyramid.level import Level

_TILE_SIDE = 32  # cells


def band_tuning(itemsize: int) -> Tuning:
    return Tuning(cells=6, threads=320, registers=64) if itemsize == 2 else Tuning(cells=8, threads=320, registers=96)


def plan_bands(p: Planner, level: Level, margin: int, upper: Buffer, lower: Buffer) -> bool:
    """Return whether the maps suit this kernel."""
    maps, (down, across), tuning = prod(level.lower[:2]), level.upper[2:], band_tuning(lower.itemsize)
    # A block takes a whole map, so a few large ones would leave most of the device idle.
    if not counts_fit(level) or (4 * maps < p.limits.multiprocessors and down * across > 16 * _TILE_SIDE**2):
        return False

    def layout(groups: int) -> SharedLayout:
        return SharedLayout(
            stages=(2 * stage_bytes(2 * groups * tuning.cells + 3, level.lower[3], lower.itemsize), np.uint8)
        )

    if not (blocks := arrange(tuning, across, down, lower.dtype, p.limits, layout)):
        return False
    p.launch(
        p.source("pyramid/backtrack.cu", **blocks.macros),
        "backtrack_bands",
        grid=maps,
        block=blocks.threads,
        shared_bytes=blocks.shared.nbytes,
        upper=upper,
        lower=lower,
        margin=margin,
        level=level.struct(),
        bands=bands_struct(level, 2 * blocks.groups * tuning.cells, blocks.groups, across, lower.itemsize),
    )
    return True


def plan_tiles(p: Planner, level: Level, margin: int, upper: Buffer, lower: Buffer) -> None:
    height, width = level.upper[2:]
    down = ceil_div(height, max(_TILE_SIDE, _TILE_SIDE**2 // width))
    rows = ceil_div(height, down)
    across = ceil_div(width, _TILE_SIDE**2 // rows)
    columns = ceil_div(width, across)
    count, cells = prod(level.lower[:2]) * down * across, (rows + 1) * (columns + 1)

    # Neighbouring tiles overwrite what the windows on their edges cover, so a first pass saves those windows' winners.
    edge_bytes = 2 * (rows + 1) * (across > 1) + 2 * (columns + 1) * (down > 1)
    edges = p.scratch((count, edge_bytes), np.uint8) if edge_bytes else None
    code = p.source("pyramid/backtrack_general.cu", ELEMENT=lower.dtype, WIDE_INDEX=True)
    shared = SharedLayout(gains=(cells, accumulator_type(lower.dtype)), taps=(cells, np.uint8))
    for saving in (True, False) if edges else (False,):
        p.launch(
            code,
            "backtrack_tiles",
            grid=min(count, 2**30),
            block=min(round_up(cells, 32), 256),
            shared_bytes=shared.nbytes,
            shared=shared.starts,
            upper=upper,
            lower=lower,
            edges=edges,
            saving=saving,
            margin=margin,
            level=level.struct(),
            tiles={
                "count": count,
                "rows": rows,
                "columns": columns,
                "across": divisor(across),
                "down": divisor(down),
                "patch_columns": divisor(level.lower[1]),
            },
        )
