"""Chooses the kernels behind `Aggregate`, and lays out their launches."""

import struct
from math import prod
from typing import NamedTuple

from pycudaops.core.elements import FLOAT_TYPES, Shape, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import NULL, Launch, Plan, Slot, Source, ceil_div, needs_wide_index, round_up
from pycudaops.layers.base import Operands
from pycudaops.layers.pyramid.blocks import Tuning, arrange, counts_fit, pack_bands, stage_bytes
from pycudaops.layers.pyramid.level import Level


def walk_tuning(pool: bool, itemsize: int) -> Tuning:
    if pool:
        return Tuning(cells=4, threads=320, registers=64, patch_rows=3, stages=4 if itemsize == 2 else 2, steps=12)
    return Tuning(cells=8, threads=160, registers=96, patch_rows=3, stages=4, steps=12)


def band_tuning(itemsize: int) -> Tuning:
    return Tuning(cells=8, threads=288, registers=56 if itemsize == 2 else 64)


class _Call(NamedTuple):
    """One pass, from the volume `source` to `result`."""

    level: Level
    norm: float
    operands: Operands
    source: Slot
    weights: Slot | int
    result: Slot
    rectify: bool = False

    @property
    def defines(self) -> dict[str, int | str]:
        element = FLOAT_TYPES[self.operands.dtype.name]
        return {"ELEMENT": element, "POOL": self.level.pool, "BLEND": self.operands.blend, "RECTIFY": self.rectify}

    @property
    def scalars(self) -> tuple[Slot, Slot, float]:
        arrays = len(self.operands.shapes)
        return Slot(arrays), Slot(arrays + 1), self.norm

    def general(self, kernel: str, shape: Shape, *arguments: Slot | int | float, waves: int = 2**20) -> Launch:
        """Return a launch of cuda/aggregate_general.cu over the elements of `shape`."""
        operands, count = self.operands, prod(shape)
        code = Source.of("aggregate_general.cu", self.defines | {"WIDE_INDEX": True})
        axes = struct.pack("=Q", count) + b"".join(map(divisor, shape[:0:-1]))
        blocks = min(ceil_div(count, 256), waves * 8 * operands.limits.multiprocessors)
        return Launch(code, kernel, blocks, 256, (*arguments, self.level.pack(wide=True), axes))


def _walk(call: _Call, backward: bool) -> Launch | None:
    level, dtype = call.level, call.operands.dtype
    source, result = (level.upper, level.lower) if backward else (level.lower, level.upper)
    tuning, spacing, period = walk_tuning(level.pool, dtype.itemsize), level.a + level.b, level.valued[1]
    if period < 2 or not counts_fit(level):
        return None
    (phases_down, down), (phases_across, across) = ((min(spacing, n), ceil_div(n, spacing)) for n in result[:2])
    tiles_down, tiles_across = ceil_div(down, tuning.patch_rows), ceil_div(across, tuning.steps)
    steps = ceil_div(across, tiles_across)
    stops = (tuning.patch_rows + 1) * (steps + 2) * round_up(40 + 17 * sum_type(dtype).itemsize, 16)

    def stage(groups: int) -> int:
        rows = groups * tuning.cells
        return stage_bytes(2 * rows + 1 if level.pool else rows, source[3], dtype.itemsize)

    skewed_rows = result[2] + 2 * (tuning.patch_rows - 1)
    limits = call.operands.limits
    if not (blocks := arrange(tuning, period, skewed_rows, dtype, limits, lambda n: tuning.stages * stage(n) + stops)):
        return None
    bands = ceil_div(skewed_rows, blocks.groups * tuning.cells)
    if needs_wide_index(count := bands * tiles_down * phases_down * tiles_across * phases_across):
        return None
    defines = {"PATCH_ROWS": tuning.patch_rows, "STAGES": tuning.stages, "BACKWARD": backward}
    code = Source.of("aggregate.cu", {**blocks.defines, **call.defines, **defines})
    walk = struct.pack("=3i4x", blocks.groups, steps, stage(blocks.groups))
    walk += b"".join(map(divisor, (period, bands, tiles_down, phases_down, tiles_across)))
    arguments = (call.source, call.weights, call.result, *call.scalars, level.pack(wide=False), walk)
    return Launch(code, "aggregate_walk", count, blocks.threads, arguments, blocks.shared_bytes)


def _shifted(call: _Call, backward: bool) -> Launch:
    level, threads, items, rounds = call.level, 128, 8, 8
    result = level.lower if backward else level.upper
    count = prod(result[:2]) * ceil_div(prod(result[2:]), threads * items * rounds)
    wide = needs_wide_index(count) or not counts_fit(level)
    defines = {"BACKWARD": backward, "THREADS": threads, "ITEMS": items, "ROUNDS": rounds, "WIDE_INDEX": wide}
    code = Source.of("aggregate_unpooled.cu", call.defines | defines)
    stretches = struct.pack("=Q", count) + b"".join(map(divisor, (result[1], result[0], result[3])))
    arguments = (call.source, call.weights, call.result, *call.scalars, level.pack(wide), stretches)
    return Launch(code, "aggregate_shifted", min(count, 2**31 - 1), threads, arguments, 64 * 8)


def _unpooled(call: _Call, backward: bool) -> Launch:
    return _walk(call, backward) or _shifted(call, backward)


def _gather(call: _Call) -> Launch:
    return call.general("aggregate_gather", call.level.upper, call.source, call.weights, call.result, call.norm)


def plan_forward(level: Level, norm: float, operands: Operands, rectify: bool = False) -> Plan:
    """The inputs are `lower` and perhaps `weights`. With `rectify`, the result is as the matcher needs it."""
    lower, *weights, upper, totals = map(Slot, range(len(operands.shapes)))
    call = _Call(level, norm, operands, lower, weights[0] if weights else NULL, upper, rectify)
    launches = [call.general("sum_weights", (*level.upper[:2], 1, 1), call.weights, totals)]
    if prod(level.upper):
        main = (_walk(call, backward=False) or _gather(call)) if level.pool else _unpooled(call, backward=False)
        launches.append(main)
    return Plan(tuple(launches))


def _bands(call: _Call, lower: Slot, masked: Slot) -> list[Launch]:
    level, dtype, blend = call.level, call.operands.dtype, call.operands.blend
    tuning, (down, across), sum_bytes = band_tuning(dtype.itemsize), level.valued, sum_type(dtype).itemsize

    def shared_bytes(groups: int) -> int:
        rows, width = 2 * groups * tuning.cells, level.lower[3]
        sums = ((rows + 1) * width + 16) * sum_bytes
        return 64 * sum_bytes + max(stage_bytes(rows + 3, width, dtype.itemsize), sums)

    blocks = arrange(tuning, across, down - 1, dtype, call.operands.limits, shared_bytes) if counts_fit(level) else None
    if not blocks:
        return []
    rows = 2 * blocks.groups * tuning.cells
    if needs_wide_index(count := prod(level.lower[:2]) * ceil_div(level.lower[2], rows)):
        return []
    code = Source.of("aggregate_backward.cu", blocks.defines | call.defines)
    arrays = (call.source, lower, call.weights, call.result, *call.scalars, masked)
    geometry = level.pack(wide=False), pack_bands(level, rows, blocks.groups, across, dtype.itemsize)
    passes = [(*arrays, looking, *geometry) for looking in ((1, 0) if blend else (0,))]
    return [
        Launch(code, "set_flag", 1, 1, (masked, 0)),
        *(Launch(code, "aggregate_backward_bands", count, blocks.threads, p, blocks.shared_bytes) for p in passes),
    ]


def plan_backward(level: Level, norm: float, operands: Operands) -> Plan:
    """The inputs are `dupper`, then `lower` if there is pooling, and then perhaps `weights`."""
    dupper, *rest, dlower = map(Slot, range(len(operands.shapes)))
    weights = rest[1:] if level.pool else rest
    call = _Call(level, norm, operands, dupper, weights[0] if weights else NULL, dlower)
    if not level.pool:
        return Plan((_unpooled(call, backward=True),))
    lower = rest[0]
    gather = ("aggregate_backward_gather", level.lower, dupper, lower, call.weights, dlower, *call.scalars)
    masked = Slot(len(operands.shapes) + 2)
    if launches := _bands(call, lower, masked):
        return Plan((*launches, call.general(*gather, masked, waves=1)), scratch=(4,))
    return Plan((call.general(*gather, NULL),))
