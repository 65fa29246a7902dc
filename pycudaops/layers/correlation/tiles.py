"""The blocks of cuda/correlation/tiles.cuh, and the sizes that were fitted on an H100."""

from math import gcd
from typing import Any, NamedTuple

from pycudaops.core.elements import DType
from pycudaops.extend import Planner, ceil_div, divisor
from pycudaops.layers.correlation.maps import Maps

TILE_PIXELS = 16


class Tuning(NamedTuple):
    warps_down: int
    warps_across: int
    resident_warps: int  # on a multiprocessor, which sets how many registers the compiler takes
    steps: int = 2  # of eight pixels, that a warp multiplies with at once
    slice_channels: int = 64  # the most that a warp sums a gradient over
    part_bytes: int = 0  # of a pixel's window, that `Correlation` holds in shared memory at once

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    def blocks(self, p: Planner) -> int:
        """The plain products need more registers, and the smallest multiprocessors hold only 32 warps."""
        return min(self.resident_warps // self.warps, 16) if p.limits.architecture >= 80 else 1


TUNINGS = {
    ("correlate", 2): Tuning(1, 8, 16, steps=9, part_bytes=340),
    ("correlate", 4): Tuning(1, 8, 16, steps=6, part_bytes=340),
    ("correlate_backward", 2): Tuning(1, 8, 16, slice_channels=128, part_bytes=340),
    ("correlate_backward", 4): Tuning(1, 8, 16, slice_channels=64, part_bytes=340),
    ("look_up", 2): Tuning(2, 4, 16, steps=9),
    ("look_up", 4): Tuning(2, 4, 16, steps=6),
    ("source_gradient", 2): Tuning(1, 4, 16, steps=6, slice_channels=128),
    ("source_gradient", 4): Tuning(1, 4, 16, steps=6, slice_channels=64),
    ("target_gradient", 2): Tuning(1, 8, 16, slice_channels=128),
    ("target_gradient", 4): Tuning(1, 8, 16, slice_channels=64),
}
"""By the kernel and the bytes of an element."""


def tuning_for(kernel: str, dtype: DType) -> Tuning:
    if dtype.itemsize == 8:
        return Tuning(1, 4, 8, steps=4, slice_channels=32, part_bytes=700)
    return TUNINGS[kernel, dtype.itemsize]


def pitch_for(elements: int, dtype: DType) -> int:
    """Return a pitch of an odd number of words or of elements, which puts adjacent pixels in different banks."""
    return (ceil_div(elements, 2) | 1) * 2 if dtype.itemsize == 2 else elements | 1


class Slices(NamedTuple):
    """The channels of a gradient, cut evenly. A warp makes `loads` for each pixel that it adds."""

    count: int  # type: ignore[assignment]
    loads: int
    channels: int

    @classmethod
    def of(cls, maps: Maps, tuning: Tuning) -> "Slices":
        each = 2 * maps.chunk
        loads = max(ceil_div(maps.channels, each), 1)
        count = ceil_div(loads, tuning.slice_channels // each)
        return cls(count, ceil_div(loads, count), ceil_div(loads, count) * each)


class Tiles(NamedTuple):
    tuning: Tuning
    tile_rows: int = 4
    spacing: tuple[int, int] = (1, 1)  # of a tile's pixels

    @property
    def slots(self) -> int:
        return TILE_PIXELS * self.tuning.warps

    @property
    def _phases(self) -> int:
        return gcd(self.spacing[1], self.tuning.warps_across)

    def macros(self, p: Planner) -> dict[str, Any]:
        return {
            "TILE_ROWS": self.tile_rows,
            "WARPS_DOWN": self.tuning.warps_down,
            "WARPS_ACROSS": self.tuning.warps_across,
            "SPACING_Y": self.spacing[0],
            "SPACING_X": self.spacing[1],
            "PHASES": self._phases,
            "BLOCKS": self.tuning.blocks(p),
        }

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """Return how many go down and across an image."""

        def along(side: int, extent: int, spacing: int, phases: int) -> int:
            return ceil_div(side, extent // phases * spacing) * ceil_div(min(spacing, side), phases)

        block_columns = self.tuning.warps_across * TILE_PIXELS // self.tile_rows
        down = along(rows, self.tuning.warps_down * self.tile_rows, self.spacing[0], phases=1)
        return down, along(columns, block_columns, self.spacing[1], self._phases)

    def geometry(self, count: int, rows: int, columns: int, parts: int) -> dict[str, Any]:
        down, across = self.blocks(rows, columns)
        numbering = {"parts": divisor(parts), "across": divisor(across), "down": divisor(down)}
        return {
            "grid": count * down * across * parts,
            "block": 32 * self.tuning.warps,
            "tiling": {"rows": rows, "columns": columns, **numbering},
        }
