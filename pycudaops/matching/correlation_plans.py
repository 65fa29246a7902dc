"""Lays out the launches and the memory of `Correlate` on a device."""

import struct
from dataclasses import dataclass, field
from math import prod

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.magic import divisor
from pycudaops.core.plan import VECTOR_BYTES, Arguments, Launch, Limits, Plan, Slot, Source, ceil_div, round_up
from pycudaops.layers.base import Operands
from pycudaops.layers.pyramid import aggregate_plans, backtrack_plans
from pycudaops.layers.pyramid.level import Level
from pycudaops.matching.levels import NORM, count_bests, levels_above

_PATCHES, _POSITIONS, _SCORES, _PAIRS, _MUTUAL, _ALPHA, _BETA, _SCRATCH = map(Slot, range(8))
_HALF = np.dtype(np.float16)

# Fitted on an H100.
_WARPS = {"correlate_up": 12, "correlate_down": 4}  # in a block, at most. Fewer leave each more registers.
_BLOCKS = 12  # for each multiprocessor

_CELLS = 31  # across a strip
_PATCH_BYTES = 400  # of a warp's scores


def _tiles(depth: int) -> int:
    """Return how many sixteens of patches a warp has registers for."""
    return 2 if depth <= 144 else 1


def _shared_bytes(depth: int, warps: int) -> int:
    return 2 * 64 * depth * _HALF.itemsize + warps * 16 * _tiles(depth) * _PATCH_BYTES


def deepest(limits: Limits) -> int:
    """Return the longest descriptor that a device can correlate."""
    return max(depth for depth in range(16, 529, 32) if _shared_bytes(depth, 1) <= limits.shared_bytes)


@dataclass
class _Program:
    """A plan under construction, whose arrays are places in one scratch buffer."""

    limits: Limits
    launches: list[Launch] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    size: int = 0

    def reserve(self, size: int) -> int:
        start, self.size = self.size, self.size + round_up(size, 256)
        return start

    def at(self, place: int) -> Slot:
        self.places.append(place)
        return Slot(_SCRATCH.index + len(self.places))

    def operands(self, *shapes: Shape) -> Operands:
        return Operands(shapes, (VECTOR_BYTES,) * len(shapes), _HALF, False, self.limits)

    def include(self, plan: Plan, *arrays: int) -> None:
        """Add a layer's plan, for the arrays at these places."""
        slots = [*map(self.at, arrays), _ALPHA, _BETA, *(self.at(self.reserve(size)) for size in plan.scratch)]
        for launch in plan.launches:
            arguments = tuple(slots[a.index] if isinstance(a, Slot) else a for a in launch.arguments)
            self.launches.append(launch._replace(arguments=arguments))

    def correlate(self, kernel: str, level: Level, depth: int, patches: range, cells: Shape, *arrays: int) -> Source:
        """Add a launch over some of the patches, and return its code."""
        each = 16 * _tiles(depth)
        fitting = (self.limits.shared_bytes - _shared_bytes(depth, 0)) // (each * _PATCH_BYTES)
        most = min(_WARPS[kernel], fitting, 12 if depth <= 304 else 8)
        warps = min(most, ceil_div(len(patches), each))
        groups, strips = ceil_div(len(patches), warps * each), ceil_div(cells[1], _CELLS)
        bands = ceil_div(_BLOCKS * self.limits.multiprocessors, groups * strips)
        rows = max(ceil_div(cells[0], bands), 6)  # Each band makes one more row of level 0.
        sweep = struct.pack("=5i4x", patches.start, len(patches), *cells, rows) + divisor(groups) + divisor(strips)
        code = Source.of(f"{kernel}.cu", {"DEPTH": depth, "TILES": each // 16, "THREADS": 32 * most})
        arguments: Arguments = (_PATCHES, _POSITIONS, *map(self.at, arrays), level.pack(wide=False), sweep)
        blocks = groups * strips * ceil_div(cells[0], rows)
        self.launches.append(Launch(code, kernel, blocks, 32 * warps, arguments, _shared_bytes(depth, warps)))
        return code


def _reserve_pyramid(program: _Program, levels: tuple[Level, ...]) -> tuple[list[int], list[int], int, int]:
    """Return the places of each level's weights and volume, and the place and rows of a strip of level 0's values.

    The strip has been used before anything is written to level 2, so it shares the space of the levels from there up.
    """
    weights = [program.reserve(4 * prod(level.upper[:2])) for level in levels]
    volumes = [program.reserve(2 * prod(level.upper)) for level in levels]
    strip, row_bytes = (*volumes, program.size)[1], 2 * levels[0].lower[1] * prod(levels[0].valued)
    program.reserve(max(strip + 2 * row_bytes - program.size, 0))
    return weights, volumes, strip, (program.size - strip) // row_bytes


def pyramid_bytes(level_0: Shape) -> int:
    """Return the scratch memory of a plan, but for a small part of a percent."""
    program = _Program(Limits(0, 0))
    _reserve_pyramid(program, levels_above(level_0))
    return program.size + 8 * sum(count_bests(level_0))


def _level_1(program: _Program, level: Level, depth: int, volume: int, weights: int, strip: int, most: int) -> None:
    """Make level 1 in strips of patch rows. A strip's first row lacks two children, and the next strip replaces it."""
    down, across = level.lower[:2]
    strips = max(ceil_div(down - 1, most - 1), 1)
    for number in reversed(range(strips)):
        first, last = (n * (down - 1) // strips for n in (number, number + 1))
        rows, patches = last - first + 1, range(first * across, (last + 1) * across)
        program.correlate("correlate_up", level, depth, patches, level.valued, strip)
        lower, upper = (rows, across, *level.valued), (rows + (number == strips - 1), *level.upper[1:])
        operands = program.operands(lower, upper, upper[:2])
        part = aggregate_plans.plan_forward(level._replace(lower=lower, upper=upper, pool=False), NORM, operands, True)
        program.include(part, strip, volume + 2 * first * prod(upper[1:]), weights + 4 * first * upper[1])


def plan(operands: Operands) -> Plan:
    (*grid, depth), (*sides, _), (count,) = operands.shapes[:3]
    program, levels = _Program(operands.limits), levels_above((*grid, *sides))
    bests = program.reserve(8 * count)
    weights, volumes, strip, strip_rows = _reserve_pyramid(program, levels)

    _level_1(program, levels[0], depth, volumes[0], weights[0], strip, strip_rows)
    for n, level in enumerate(levels[1:]):
        shapes = program.operands(level.lower, level.lower[:2], level.upper, level.upper[:2])
        up = aggregate_plans.plan_forward(level, NORM, shapes, rectify=True)
        program.include(up, volumes[n], weights[n], volumes[n + 1], weights[n + 1])
    for n, level in reversed(list(enumerate(levels[1:]))):
        down = backtrack_plans.plan(level, 1, program.operands(level.upper, level.lower, level.lower))
        program.include(down, volumes[n + 1], volumes[n], volumes[n])

    first, blocks = levels[0], ceil_div(count, 256)
    code = program.correlate("correlate_down", first, depth, range(prod(grid)), first.upper[2:], volumes[0], bests)
    clear = Launch(code, "clear_bests", blocks, 256, (program.at(bests), count))
    read = (program.at(bests), _SCORES, _PAIRS, _MUTUAL, count, first.pack(wide=False))
    launches = (clear, *program.launches, Launch(code, "read_bests", blocks, 256, read))
    return Plan(launches, (program.size,), tuple(program.places))
