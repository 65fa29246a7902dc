"""The blocks of cuda/correlation/tiles.cuh, and the sizes that were fitted on an H100."""

from math import gcd
from typing import Any, NamedTuple

from pycudaops.core.elements import DType
from pycudaops.extend import Planner, ceil_div, divisor
from pycudaops.layers.correlation.maps import Maps

TILE_PIXELS = 16


class Tuning(NamedTuple):
    warps: int  # in a block
    resident_warps: int  # on a multiprocessor, which sets how many registers the compiler takes
    steps: int = 2  # of eight pixels, that a warp multiplies with at once
    slice_channels: int = 64  # the most that a warp sums a gradient over
    part_bytes: int = 0  # of a pixel's window, that `Correlation` holds in shared memory at once

    @property
    def blocks(self) -> int:
        return self.resident_warps // self.warps


TUNINGS = {
    ("correlate", 2): Tuning(8, 16, steps=6, part_bytes=340),
    ("correlate", 4): Tuning(4, 16, steps=6, part_bytes=600),
    ("correlate_backward", 2): Tuning(4, 16, slice_channels=128, part_bytes=600),
    ("correlate_backward", 4): Tuning(4, 16, slice_channels=64, part_bytes=600),
    ("look_up", 2): Tuning(4, 12, steps=12),
    ("look_up", 4): Tuning(4, 12, steps=9),
    ("source_gradient", 2): Tuning(4, 12, slice_channels=128),
    ("source_gradient", 4): Tuning(4, 16, slice_channels=64),
    ("target_gradient", 2): Tuning(8, 16, slice_channels=128),
    ("target_gradient", 4): Tuning(8, 16, slice_channels=64),
}
"""By the kernel and the bytes of an element."""


def tuning_for(p: Planner, kernel: str, dtype: DType) -> Tuning:
    """Without tensor cores each product takes many registers and much code, so fewer are made at once."""
    if dtype.itemsize == 8 or p.limits.architecture < 80:
        return Tuning(4, 8, steps=2, slice_channels=128 // dtype.itemsize, part_bytes=700)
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
        return gcd(self.spacing[1], self.tuning.warps)

    def macros(self) -> dict[str, Any]:
        return {
            "TILE_ROWS": self.tile_rows,
            "WARPS": self.tuning.warps,
            "SPACING_Y": self.spacing[0],
            "SPACING_X": self.spacing[1],
            "PHASES": self._phases,
            "BLOCKS": self.tuning.blocks,
        }

    def blocks(self, rows: int, columns: int) -> tuple[int, int]:
        """Return how many go down and across an image."""

        def along(side: int, extent: int, spacing: int, phases: int) -> int:
            return ceil_div(side, extent // phases * spacing) * ceil_div(min(spacing, side), phases)

        down = along(rows, self.tile_rows, self.spacing[0], phases=1)
        return down, along(columns, self.slots // self.tile_rows, self.spacing[1], self._phases)

    def geometry(self, count: int, rows: int, columns: int, parts: int = 1, rounds: int = 1) -> dict[str, Any]:
        down, across = self.blocks(rows, columns)
        numbering = {
            "parts": divisor(parts),
            "across": divisor(across),
            "down": divisor(down),
            "rounds": divisor(rounds),
        }
        return {
            "grid": count * down * across * parts * rounds,
            "block": 32 * self.tuning.warps,
            "tiling": {"rows": rows, "columns": columns, **numbering},
        }
