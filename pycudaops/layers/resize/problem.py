"""One pass of a resize as the planners see it, and the memory that a tile of it needs."""

from typing import NamedTuple

import numpy as np

from pycudaops.core.elements import DType
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import SharedLayout, round_up
from pycudaops.layers.resize.axis import Reach

_BYTE = np.dtype(np.uint8)
_SPAN = np.dtype(np.int64)  # as large as the kernels' `Span`


class Packing(NamedTuple):
    """Which values share a thread's addresses and weights. With the mode, this decides what is compiled."""

    piece: int  # adjacent channels: 1, or a whole vector
    copies: int  # images
    itemsize: int
    accumulator: DType

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.accumulator.itemsize

    @property
    def cell(self) -> int:
        """The room for the copies of one element in shared memory, which is a power of two."""
        return 4 if self.copies == 3 else self.copies


class Tile(NamedTuple):
    """Its sides count results. Unless the array is a volume, its `planes` are groups of images."""

    planes: int
    rows: int
    columns: int
    channels: int
    threads: int
    passes: int  # that a block makes over further images, with the same tables
    prefetches: bool


class Problem(NamedTuple):
    depth: Reach
    down: Reach
    across: Reach
    is_volume: bool
    groups: int  # of `packing.copies` images
    channels: int
    packing: Packing
    source_width: int  # the most elements in one access to a row
    result_width: int
    taps: int  # of an output, if the mode fixes that, or else of one that does not shrink its axis
    is_fixed: bool  # whether no result of this pass has more, at any ratio

    @property
    def most_taps(self) -> float:
        return max(self.down.width, self.across.width)

    @property
    def has_many_taps(self) -> bool:
        """A width includes an allowance for rounding, which should not count."""
        return not self.is_fixed and self.most_taps > self.taps + 0.1

    def row_elements(self, columns: int, channels: int) -> int:
        """Return the most elements that a tile reads from a row of the source, which it widens to whole accesses."""
        elements, width = self.across.sources_of(columns) * channels, self.source_width
        if self.packing.piece > 1:
            return elements
        return min(round_up(elements + width - 1, width), self.across.sources * channels)

    def row_bytes(self, columns: int, channels: int) -> int:
        """Return those of a row of the middle array, as `cell_offset` in cuda/resize/tile.cuh lays it out."""
        cells, cell_bytes = self.row_elements(columns, channels), self.packing.cell * self.packing.accumulator.itemsize
        gaps = cells // 8 if cell_bytes == VECTOR_BYTES else 0
        return VECTOR_BYTES + round_up((cells + gaps) * cell_bytes, VECTOR_BYTES)

    def shared_layout(self, tile: Tile) -> SharedLayout:
        planes, real = tile.planes * self.is_volume, self.packing.accumulator
        return SharedLayout(
            middle=(tile.planes * tile.rows * self.row_bytes(tile.columns, tile.channels), _BYTE),
            depth_spans=(planes, _SPAN),
            depth_weights=(planes * self.depth.sources_of(1), real),
            down_spans=(tile.rows, _SPAN),
            down_weights=(tile.rows * self.down.sources_of(1), real),
            across_spans=(tile.columns, _SPAN),
            across_weights=(tile.columns * self.across.sources_of(1), real),
        )
