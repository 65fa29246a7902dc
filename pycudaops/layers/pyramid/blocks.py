"""How a block of the fast pyramid kernels covers a map: whole rows across, and groups of rows down."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from pycudaops.core.elements import DType
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.core.plan import MAX_THREADS, Limits
from pycudaops.extend import SharedLayout, accumulator_type, ceil_div, divisor, needs_wide_index, round_up
from pycudaops.layers.pyramid.level import Level

_REGISTERS = 65536  # in a multiprocessor


class Tuning(NamedTuple):
    """Fitted on an H100."""

    cells: int  # down each thread's column
    threads: int  # in a block, unless one row takes more
    registers: int  # for each thread, at most. float64 gets twice as many.
    patch_rows: int = 0  # of results, in a walk
    stages: int = 0  # bands in flight, and the one in use
    steps: int = 0  # along a walk


class Blocks(NamedTuple):
    groups: int
    threads: int
    shared: SharedLayout
    macros: dict[str, Any]


def counts_fit(level: Level) -> bool:
    """Whether there is work for a fast kernel, and its 32-bit counts can hold it, with room to overshoot."""
    patches, positions = (max(level.upper[:2]) * (min(level.upper[:2]) + 64), prod(level.lower[2:]))
    return prod(level.lower) > 0 and not needs_wide_index(4 * patches, 4 * positions)


def stage_bytes(rows: int, columns: int, itemsize: int) -> int:
    """Return the room that cuda/include/staging.cuh needs for these rows, at any alignment."""
    return round_up(rows * columns * itemsize, VECTOR_BYTES) + 2 * VECTOR_BYTES


def arrange(
    tuning: Tuning, across: int, down: int, dtype: DType, limits: Limits, layout: Callable[[int], SharedLayout]
) -> Blocks | None:
    """Choose the groups in a block for (`down`, `across`) cells, or return None if not even one fits."""
    if across > MAX_THREADS or layout(1).nbytes > limits.shared_bytes:
        return None

    def lanes(groups: int) -> float:
        return ceil_div(down, groups * tuning.cells) * (round_up(groups * across, 32) + 16)

    registers = tuning.registers * accumulator_type(dtype).itemsize // 4
    room = limits.shared_bytes // max(_REGISTERS // (registers * tuning.threads), 1)
    groups = min((n for n in range(tuning.threads // across, 1, -1) if layout(n).nbytes <= room), key=lanes, default=1)
    threads = round_up(groups * across, 32)
    registers = min(registers, _REGISTERS // round_up(threads, 128) // 8 * 8)
    macros = {"ELEMENT": dtype, "CELLS": tuning.cells, "REGISTERS": registers}
    return Blocks(groups, threads, layout(groups), macros)


def bands_struct(level: Level, rows: int, groups: int, across: int, itemsize: int) -> dict[str, Any]:
    """Return the `Bands` of cuda/pyramid/bands.cuh, for bands of `rows` in the lower maps."""
    height, width = level.lower[2:]
    return {
        "groups": groups,
        "stage_bytes": stage_bytes(rows + 3, width, itemsize),
        "across": divisor(across),
        "count": divisor(ceil_div(height, rows)),
    }
