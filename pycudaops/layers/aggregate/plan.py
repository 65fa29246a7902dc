"""Chooses the kernels behind `Aggregate`, and lays out their launches."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Shape
from pycudaops.core.plan import MAX_GRID
from pycudaops.extend import Buffer, Planner, SharedLayout, accumulator_type, ceil_div, divisor, needs_wide_index
from pycudaops.layers.pyramid.blocks import Tuning, arrange, bands_struct, counts_fit, stage_bytes
from pycudaops.layers.pyramid.level import Level

_STOP_ROOM = 32
"""The room for each `Stop` of a walk, in accumulators: its 16 factors, and as much again. The compiler checks it."""


def walk_tuning(pool: bool, itemsize: int) -> Tuning:
    if pool:
        return Tuning(cells=4, threads=320, registers=64, patch_rows=3, stages=4 if itemsize == 2 else 2, steps=12)
    return Tuning(cells=8, threads=160, registers=96, patch_rows=3, stages=4, steps=12)


def band_tuning(itemsize: int) -> Tuning:
    return Tuning(cells=8, threads=288, registers=56 if itemsize == 2 else 64)


@dataclass(frozen=True)
class Averaging:
    """One pass, from the volume `source` to `result`. With a `power`, results are rectified as the matcher needs."""

    p: Planner
    level: Level
    norm: float
    source: Buffer
    weights: Buffer | None
    result: Buffer
    power: float = 0

    def forward(self, totals: Buffer) -> None:
        """`totals` are the weights of the upper volume."""
        self._general("sum_weights", (*totals.shape, 1, 1), totals=totals)
        self._average()

    def tangent(self, lower: Buffer | None) -> None:
        """With pooling, the source is read where `lower` wins each window."""
        if not self.level.pool:
            return self._average()
        arrays: dict[str, Any] = {"dlower": self.source, "lower": lower, "dupper": self.result}
        return self._general("aggregate_tangent", self.level.upper, norm=self.norm, **arrays)

    def _average(self) -> None:
        if not self.result.size or self._walk(backward=False):
            return
        if self.level.pool:
            self._general("aggregate_gather", self.level.upper, lower=self.source, upper=self.result, norm=self.norm)
        else:
            self._shifted(backward=False)

    def backward(self, lower: Buffer | None) -> None:
        """`lower` is needed only with pooling."""
        if not self.level.pool:
            if not self._walk(backward=True):
                self._shifted(backward=True)
            return
        arguments = {
            "dupper": self.source,
            "lower": lower,
            "out": self.result,
            "blend": self.p.blend,
            "norm": self.norm,
        }
        # The fast kernel gives up if a window is all -inf. The general one then runs, and otherwise leaves at once.
        masked = self._bands(arguments)
        self._general("aggregate_backward_gather", self.level.lower, short=bool(masked), wanted=masked, **arguments)

    @property
    def _macros(self) -> dict[str, Any]:
        return {"ELEMENT": self.source.dtype, "POOL": self.level.pool, "BLEND": self.p.blends, "POWER": self.power}

    @property
    def _volumes(self) -> dict[str, Any]:
        """The arguments of the kernels that serve both passes."""
        arrays = {"in": self.source, "weights": self.weights, "out": self.result}
        return {**arrays, "blend": self.p.blend, "norm": self.norm, "level": self.level.struct()}

    def _general(self, kernel: str, shape: Shape, /, short: bool = False, **arguments: Any) -> None:
        """Launch a kernel that loops over the elements of `shape`. A `short` grid is one wave, which can leave soon."""
        p, count, threads = self.p, prod(shape), 256
        p.launch(
            p.source("pyramid/aggregate_general.cu", WIDE_INDEX=True, **self._macros),
            kernel,
            grid=min(ceil_div(count, threads), (1 if short else 2**20) * 8 * p.limits.multiprocessors),
            block=threads,
            weights=self.weights,
            level=self.level.struct(),
            axes={
                "count": count,
                "columns": divisor(shape[3]),
                "rows": divisor(shape[2]),
                "patch_columns": divisor(shape[1]),
            },
            **arguments,
        )

    def _walk(self, backward: bool) -> bool:
        """Return whether the maps fit."""
        p, level, dtype, shape = self.p, self.level, self.source.dtype, self.result.shape
        tuning, spacing, period = walk_tuning(level.pool, dtype.itemsize), level.a + level.b, level.valued[1]
        if period < 2 or not counts_fit(level):
            return False
        (phases_down, down), (phases_across, across) = ((min(spacing, n), ceil_div(n, spacing)) for n in shape[:2])
        tiles_down, tiles_across = ceil_div(down, tuning.patch_rows), ceil_div(across, tuning.steps)
        steps = ceil_div(across, tiles_across)

        def stage(groups: int) -> int:
            rows = groups * tuning.cells
            return stage_bytes(2 * rows + 1 if level.pool else rows, self.source.shape[3], dtype.itemsize)

        def layout(groups: int) -> SharedLayout:
            stops = (tuning.patch_rows + 1) * (steps + 2)
            return SharedLayout(
                stages=(tuning.stages * stage(groups), np.uint8), stops=(stops * _STOP_ROOM, accumulator_type(dtype))
            )

        skewed_rows = shape[2] + 2 * (tuning.patch_rows - 1)
        if not (blocks := arrange(tuning, period, skewed_rows, dtype, p.limits, layout)):
            return False
        bands = ceil_div(skewed_rows, blocks.groups * tuning.cells)
        if needs_wide_index(count := bands * tiles_down * phases_down * tiles_across * phases_across):
            return False
        code = p.source(
            "pyramid/aggregate.cu",
            BACKWARD=backward,
            PATCH_ROWS=tuning.patch_rows,
            STAGES=tuning.stages,
            STOP_ROOM=_STOP_ROOM,
            **(blocks.macros | self._macros),
        )
        p.launch(
            code,
            "aggregate_walk",
            grid=count,
            block=blocks.threads,
            shared_bytes=blocks.shared.nbytes,
            shared=blocks.shared.starts,
            walk={
                "groups": blocks.groups,
                "steps": steps,
                "stage_bytes": stage(blocks.groups),
                "period": divisor(period),
                "bands": divisor(bands),
                "tiles_down": divisor(tiles_down),
                "phases_down": divisor(phases_down),
                "tiles_across": divisor(tiles_across),
            },
            **self._volumes,
        )
        return True

    def _shifted(self, backward: bool) -> None:
        (patch_rows, patch_columns, rows, columns), threads, items, rounds = self.result.shape, 128, 8, 8
        count = patch_rows * patch_columns * ceil_div(rows * columns, threads * items * rounds)
        code = self.p.source(
            "pyramid/aggregate_unpooled.cu",
            BACKWARD=backward,
            THREADS=threads,
            ITEMS=items,
            ROUNDS=rounds,
            WIDE_INDEX=needs_wide_index(count) or not counts_fit(self.level),
            **self._macros,
        )
        self.p.launch(
            code,
            "aggregate_shifted",
            grid=min(count, MAX_GRID[0]),
            block=threads,
            stretches={
                "count": count,
                "patch_columns": divisor(patch_columns),
                "patch_rows": divisor(patch_rows),
                "columns": divisor(columns),
            },
            **self._volumes,
        )

    def _bands(self, arguments: dict[str, Any]) -> Buffer | None:
        """Return the flag that the kernel sets if it gives up, or None if the maps do not fit."""
        p, level, dtype = self.p, self.level, self.source.dtype
        tuning, (down, across), wide = band_tuning(dtype.itemsize), level.valued, accumulator_type(dtype)

        def layout(groups: int) -> SharedLayout:
            """The sums take the place of the scores, so they get the room of whichever is larger."""
            rows, width = 2 * groups * tuning.cells, level.lower[3]
            sum_bytes = max(stage_bytes(rows + 3, width, dtype.itemsize), ((rows + 1) * width + 16) * wide.itemsize)
            return SharedLayout(factors=(4 * 16, wide), sums=(sum_bytes, np.uint8))

        if not counts_fit(level) or not (blocks := arrange(tuning, across, down - 1, dtype, p.limits, layout)):
            return None
        rows = 2 * blocks.groups * tuning.cells
        if needs_wide_index(count := prod(level.lower[:2]) * ceil_div(level.lower[2], rows)):
            return None
        code, masked = (
            p.source("pyramid/aggregate_backward.cu", **(blocks.macros | self._macros)),
            p.scratch(1, np.int32),
        )
        p.launch(code, "set_flag", grid=1, block=1, flag=masked, value=0)
        # Blending cannot be done twice, so a first pass only looks for what would make the second give up.
        for looking in (True, False) if p.blends else (False,):
            p.launch(
                code,
                "aggregate_backward_bands",
                grid=count,
                block=blocks.threads,
                shared_bytes=blocks.shared.nbytes,
                shared=blocks.shared.starts,
                weights=self.weights,
                masked=masked,
                looking=looking,
                level=level.struct(),
                bands=bands_struct(level, rows, blocks.groups, across, dtype.itemsize),
                **arguments,
            )
        return masked
