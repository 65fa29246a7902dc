"""Plans a stable sort or top-k of rows: a selection while k is small, then a sort in a warp, a block or many blocks."""

import struct
from dataclasses import dataclass, field
from math import prod

import numpy as np

from pycudaops.core.elements import UNSIGNED_TYPES, DType
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Launch, Limits, Plan, Slot, Source, ceil_div
from pycudaops.layers.base import Operands

WARP_WIDTH = 256
"""The widest row that is sorted in a warp."""

SELECTION_WIDTH, SELECTION_K, SELECTION_RATIO = 512, 1024, 8
"""A selection pays for rows wider than the first, when k is at most the second and the width over the third."""

TUNE: dict = {}
_TABLE_BYTES = 256 * 4
_BLOCK_SHAPES = [(items, 1024) for items in (8, 12, 16, 20, 24, 28, 32, 40)] + [(items, 512) for items in (90, 100, 104)]
"""Items for each thread, and the most threads whose registers can hold them."""

_NULL = 0
_FIRST_SCRATCH = 5
Rows = tuple[Slot, Slot | int]
"""Values and their indices. Null indices stand for 0, 1, 2, ..."""


def plan(descending: bool, operands: Operands) -> Plan:
    (*leading, width), (*_, k), _ = operands.shapes
    planner = _Planner(prod(leading), k, operands.dtype, descending, operands.limits)
    rows: Rows = (Slot(0), _NULL)
    while width > SELECTION_WIDTH and k <= min(SELECTION_K, width // SELECTION_RATIO):
        rows, width = planner.select(rows, width)
    results = (Slot(1), Slot(2))
    if width <= TUNE.get("warp", WARP_WIDTH):
        planner.sort_in_warp(rows, width, results)
    elif not planner.sort_in_block(rows, width, results):
        planner.sort_across_blocks(rows, width, results)
    return Plan(tuple(planner.launches), tuple(planner.scratch))


@dataclass
class _Planner:
    rows: int
    k: int
    dtype: DType
    descending: bool
    limits: Limits
    launches: list[Launch] = field(default_factory=list)
    scratch: list[int] = field(default_factory=list)

    def _source(self, name: str, **defines: int) -> Source:
        infinity = int(np.array(np.inf, self.dtype).view(f"u{self.dtype.itemsize}"))
        common = {"RAW": UNSIGNED_TYPES[self.dtype.itemsize], "INFINITY_BITS": infinity, "DESCENDING": self.descending}
        return Source.of(name, {**common, **defines, "MATCH": TUNE.get("match", 0)})  # type: ignore[dict-item]

    def _reserve(self, count: int, itemsize: int) -> Slot:
        """Return scratch with `count` items for each row."""
        self.scratch.append(self.rows * count * itemsize)
        return Slot(_FIRST_SCRATCH + len(self.scratch) - 1)

    def select(self, rows: Rows, width: int) -> tuple[Rows, int]:
        """Keep the first k of each tile, and return those as shorter rows."""
        items = TUNE.get("select_items", 16 if self.dtype.itemsize == 8 else 32)
        tiles = ceil_div(width, TUNE.get("select_threads", 256) * items)
        threads, kept = 32 * ceil_div(ceil_div(width, tiles), 32 * items), tiles * self.k
        candidates = (self._reserve(kept, self.dtype.itemsize), self._reserve(kept, 4))
        shared = self.dtype.itemsize * _TABLE_BYTES + 32 * 4 + threads * 8 + self.k * 2
        code = self._source("argsort_select.cu", ITEMS=items, RESIDENT_BLOCKS=TUNE.get("select_resident", 4))
        arguments = (*rows, *candidates, width, self.k, divisor(tiles))
        self.launches.append(Launch(code, "select_first", self.rows * tiles, threads, arguments, shared))
        return candidates, kept

    def sort_in_warp(self, rows: Rows, width: int, results: Rows) -> None:
        padded = 1 << (width - 1).bit_length()
        items, threads = min(padded, TUNE.get("warp_items", 8)), 128
        code = self._source("argsort.cu", ITEMS=items, LANES=padded // items)
        blocks, arguments = ceil_div(self.rows * padded // items, threads), (self.rows, width, divisor(self.k))
        self.launches.append(Launch(code, "sort_in_warp", blocks, threads, (*rows, *results, *arguments), threads * items))

    def sort_in_block(self, rows: Rows, width: int, results: Rows) -> bool:
        """Return whether the row fits."""
        choices = []
        for items, most_threads in TUNE.get("shapes", _BLOCK_SHAPES):
            warps = ceil_div(width, 32 * items)
            shared = (1 + warps) * _TABLE_BYTES + max(32 * warps * items * 4, width * self.dtype.itemsize)
            if 32 * warps <= most_threads and shared <= self.limits.shared_bytes:
                # A warp's share of the digit tables costs about as much as four items. More items cost registers.
                choices.append((items > 32, warps * (items + 4), items, most_threads, 32 * warps, shared))
        if choices:
            _, _, items, most_threads, threads, shared = min(choices)
            code = self._source("argsort.cu", ITEMS=items, MAX_THREADS=most_threads)
            self.launches.append(Launch(code, "sort_in_block", self.rows, threads, (*rows, *results, width, self.k), shared))
        return bool(choices)

    def sort_across_blocks(self, rows: Rows, width: int, results: Rows) -> None:
        passes = itemsize = self.dtype.itemsize
        threads, items, resident = TUNE.get("wide", (256, 16, 4 if itemsize < 8 else 3))
        tiles = ceil_div(width, threads * items)
        counts, totals = self._reserve(256 * tiles, 4), self._reserve(256, 4)

        # Passes write to two places in turn. A full sort's results are one of them.
        gather = self.k < width and passes > 2
        spare = [(_NULL if gather else self._reserve(width, itemsize), self._reserve(width, 4))]
        spare.append((_NULL, self._reserve(width, 4)) if gather else results)
        code = self._source("argsort_wide.cu", ITEMS=items, THREADS=threads, GATHER=gather, RESIDENT_BLOCKS=resident)
        shared = (2 + threads // 32) * _TABLE_BYTES + threads * items * (4 + itemsize)

        values: Slot | int
        values, indices = rows
        for byte in range(passes):
            step = struct.pack("=II", width, 8 * byte) + divisor(tiles)
            out, kept = (results, self.k) if byte == passes - 1 else (spare[byte % 2], width)
            counting = (values, indices if gather else _NULL, counts, step)
            moving = (values, indices, *out, counts, totals, step, kept)
            self.launches += [
                Launch(code, "count_digits", self.rows * tiles, threads, counting, _TABLE_BYTES),
                Launch(code, "sum_counts", self.rows * 32, 256, (counts, totals, tiles)),
                Launch(code, "move_by_digit", self.rows * tiles, threads, moving, shared),
            ]
            values, indices = values if gather else out[0], out[1]
