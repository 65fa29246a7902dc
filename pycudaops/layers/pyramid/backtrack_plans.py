"""Chooses the kernel behind `Backtrack`, and lays out its launches."""

import struct
from math import prod

from pycudaops.core.elements import FLOAT_TYPES, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import NULL, Launch, Plan, Slot, Source, ceil_div, round_up
from pycudaops.layers.base import Operands
from pycudaops.layers.pyramid.blocks import Tuning, arrange, counts_fit, pack_bands, stage_bytes
from pycudaops.layers.pyramid.level import Level

_UPPER, _LOWER, _EDGES = Slot(0), Slot(2), Slot(5)
_TILE_SIDE = 32  # cells


def band_tuning(itemsize: int) -> Tuning:
    return Tuning(cells=6, threads=320, registers=64) if itemsize == 2 else Tuning(cells=8, threads=320, registers=96)


def _bands(level: Level, margin: int, operands: Operands) -> Plan | None:
    dtype, maps, (down, across) = operands.dtype, prod(level.lower[:2]), level.upper[2:]
    tuning = band_tuning(dtype.itemsize)
    # A block takes a whole map, so a few large ones would leave most of the device idle.
    if not counts_fit(level) or (4 * maps < operands.limits.multiprocessors and down * across > 16 * _TILE_SIDE**2):
        return None

    def shared_bytes(groups: int) -> int:
        return 2 * stage_bytes(2 * groups * tuning.cells + 3, level.lower[3], dtype.itemsize)

    if not (blocks := arrange(tuning, across, down, dtype, operands.limits, shared_bytes)):
        return None
    bands = pack_bands(level, 2 * blocks.groups * tuning.cells, blocks.groups, across, dtype.itemsize)
    code, arguments = Source.of("backtrack.cu", blocks.defines), (_UPPER, _LOWER, margin, level.pack(wide=False), bands)
    return Plan((Launch(code, "backtrack_bands", maps, blocks.threads, arguments, blocks.shared_bytes),))


def _tiles(level: Level, margin: int, operands: Operands) -> Plan:
    height, width = level.upper[2:]
    down = ceil_div(height, max(_TILE_SIDE, _TILE_SIDE**2 // width))
    rows = ceil_div(height, down)
    across = ceil_div(width, _TILE_SIDE**2 // rows)
    columns = ceil_div(width, across)
    count, cells = prod(level.lower[:2]) * down * across, (rows + 1) * (columns + 1)
    edge_bytes = 2 * (rows + 1) * (across > 1) + 2 * (columns + 1) * (down > 1)

    code = Source.of("backtrack_general.cu", {"ELEMENT": FLOAT_TYPES[operands.dtype.name], "WIDE_INDEX": True})
    tiles = struct.pack("=Q2i", count, rows, columns) + divisor(across) + divisor(down) + divisor(level.lower[1])
    threads, shared = min(round_up(cells, 32), 256), cells * (sum_type(operands.dtype).itemsize + 1)

    def launch(edges: Slot | int, saving: bool) -> Launch:
        arguments = (_UPPER, _LOWER, edges, saving, margin, level.pack(wide=True), tiles)
        return Launch(code, "backtrack_tiles", min(count, 2**30), threads, arguments, shared)

    if not edge_bytes:
        return Plan((launch(NULL, saving=False),))
    return Plan((launch(_EDGES, saving=True), launch(_EDGES, saving=False)), scratch=(count * edge_bytes,))


def plan(level: Level, margin: int, operands: Operands) -> Plan:
    """The inputs are `upper` and `lower`, and the result is `lower` again."""
    return _bands(level, margin, operands) or _tiles(level, margin, operands)
