"""Chooses the kernels behind `Argsort`, and lays out their launches. The sizes were fitted on an H100."""

import struct
from dataclasses import dataclass, field
from math import prod

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, INDEX_TYPES, UNSIGNED_TYPES, DType
from pycudaops.core.magic import divisor
from pycudaops.core.plan import NULL, VECTOR_BYTES, Launch, Limits, Plan, Slot, Source, ceil_div, round_up
from pycudaops.layers.base import Operands

_TABLE_BYTES = 256 * 4  # a number for each digit
_MOST_GROUPED_BINS = 2048

_BLOCK_SHAPES = [(items, 1024) for items in range(8, 33, 4)] + [(items, 512) for items in (72, 80, 90, 100, 104)]
"""For a sort in one block: items for each thread, and the most threads whose registers can hold them."""

_Rows = tuple[Slot | int, Slot | int]
"""Values and their indices. Null indices stand for 0, 1, 2, ..."""


def plan_sort(descending: bool, operands: Operands) -> Plan:
    """Shorten the rows by selection while k is small, then sort each in a warp, in a block or across blocks."""
    (*leading, width), (*_, k), _ = operands.shapes
    sorter = _Sorter(prod(leading), k, operands.dtype, descending, operands.limits)
    rows: _Rows = (Slot(0), NULL)
    while width > 512 and k <= min(1024, width // 8):
        rows, width = sorter.select(rows, width)
    results = (Slot(1), Slot(2))
    if width <= (128 if operands.dtype.itemsize == 8 else 256):
        sorter.sort_in_warp(rows, width, results)
    elif not sorter.sort_in_block(rows, width, results):
        sorter.sort_across_blocks(rows, width, results)
    return Plan(tuple(sorter.launches), tuple(sorter.scratch))


@dataclass
class _Sorter:
    rows: int
    k: int
    dtype: DType
    descending: bool
    limits: Limits
    launches: list[Launch] = field(default_factory=list)
    scratch: list[int] = field(default_factory=list)

    def _source(self, name: str, **sizes: int) -> Source:
        infinity = int(np.array(np.inf, self.dtype).view(f"u{self.dtype.itemsize}"))
        raw = UNSIGNED_TYPES[self.dtype.itemsize]
        return Source.of(name, {"RAW": raw, "INFINITY_BITS": infinity, "DESCENDING": self.descending, **sizes})

    def _reserve(self, count: int, itemsize: int) -> Slot:
        """Return scratch with `count` items for each row. Its slots follow three arrays, alpha and beta."""
        self.scratch.append(self.rows * count * itemsize)
        return Slot(4 + len(self.scratch))

    def _reserve_rows(self, width: int, values: bool = True) -> _Rows:
        return self._reserve(width, self.dtype.itemsize) if values else NULL, self._reserve(width, 4)

    def select(self, rows: _Rows, width: int) -> tuple[_Rows, int]:
        """Keep the first k of each tile, and return those as shorter rows."""
        items = 16 if self.dtype.itemsize == 8 else 32
        tiles = ceil_div(width, 256 * items)
        threads, candidates = 32 * ceil_div(ceil_div(width, tiles), 32 * items), self._reserve_rows(tiles * self.k)
        shared = self.dtype.itemsize * _TABLE_BYTES + 32 * 4 + threads * 8 + self.k * 2
        code = self._source("argsort_select.cu", ITEMS=items)
        arguments = (*rows, *candidates, width, self.k, divisor(tiles))
        self.launches.append(Launch(code, "select_first", self.rows * tiles, threads, arguments, shared))
        return candidates, tiles * self.k

    def sort_in_warp(self, rows: _Rows, width: int, results: _Rows) -> None:
        padded = 1 << (width - 1).bit_length()
        items, threads = min(padded, 8), 128
        short_keys = self.dtype.itemsize > 2 and padded > 16
        code = self._source("argsort.cu", ITEMS=items, LANES=padded // items, SHORT_KEYS=short_keys)
        blocks = ceil_div(self.rows * padded // items, threads)
        arguments = (*rows, *results, self.rows, width, divisor(self.k))
        self.launches.append(Launch(code, "sort_in_warp", blocks, threads, arguments, threads * items))

    def sort_in_block(self, rows: _Rows, width: int, results: _Rows) -> bool:
        """Return whether a row fits."""
        choices = []
        for items, most_threads in _BLOCK_SHAPES:
            warps = ceil_div(width, 32 * items)
            shared = (1 + warps) * _TABLE_BYTES + max(32 * warps * items * 4, width * self.dtype.itemsize)
            if 32 * warps <= most_threads and shared <= self.limits.shared_bytes:
                # Fewer registers come first. A warp's share of the digit tables costs about as much as four items.
                choices.append((items > 32, warps * (items + 4), items, most_threads, 32 * warps, shared))
        if choices:
            _, _, items, most_threads, threads, shared = min(choices)
            code = self._source("argsort.cu", ITEMS=items, MAX_THREADS=most_threads)
            arguments = (*rows, *results, width, self.k)
            self.launches.append(Launch(code, "sort_in_block", self.rows, threads, arguments, shared))
        return bool(choices)

    def sort_across_blocks(self, rows: _Rows, width: int, results: _Rows) -> None:
        passes = itemsize = self.dtype.itemsize
        items = 12 if itemsize == 8 else 20
        threads = 512 if self.limits.shared_bytes >= 99 * 1024 else 256
        tiles = ceil_div(width, threads * items)
        counts, totals = self._reserve(256 * tiles, 4), self._reserve(256, 4)
        shared = (2 + threads // 32) * _TABLE_BYTES + threads * items * (4 + itemsize)

        # Passes write to two places in turn, and a full sort's results can be one of them. Where they cannot, moving
        # only the indices keeps the scratch as small.
        values, indices = rows
        needs_second = self.k < width and passes > 2
        gather = needs_second and indices == NULL
        first = self._reserve_rows(width, values=not gather)
        places = first, self._reserve_rows(width, values=not gather) if needs_second else results
        code = self._source("argsort_wide.cu", ITEMS=items, THREADS=threads, GATHER=gather)

        for byte in range(passes):
            step = struct.pack("=II", width, 8 * byte) + divisor(tiles)
            out, kept = (results, self.k) if byte == passes - 1 else (places[byte % 2], width)
            counting = (values, indices if gather else NULL, counts, step)
            moving = (values, indices, *out, counts, totals, step, kept)
            self.launches += [
                Launch(code, "count_digits", self.rows * tiles, threads, counting, _TABLE_BYTES),
                Launch(code, "sum_counts", self.rows * 32, 256, (counts, totals, tiles)),
                Launch(code, "move_by_digit", self.rows * tiles, threads, moving, shared),
            ]
            values, indices = values if gather else out[0], out[1]


def plan_scatter(index_type: DType, operands: Operands) -> Plan:
    """Give each block whole rows of dx if they fit, else a segment of one, with its entries binned if they are many."""
    (*leading, k), _, (*_, width) = operands.shapes
    rows, itemsize, room = prod(leading), operands.dtype.itemsize, operands.limits.shared_bytes
    segment = 4096 if itemsize == 8 else 8192
    if 8 * k >= width >= 64 * segment and 4 * segment * itemsize + VECTOR_BYTES <= room:
        segment *= 4  # With fewer bins, a tile's entries leave in longer runs.
    segments, bin_threads, bin_items = ceil_div(width, segment), 512, 16 if room >= 96 * 1024 and itemsize < 8 else 6
    grouped = segments <= _MOST_GROUPED_BINS
    defines: dict[str, int | str] = {
        "ELEMENT": FLOAT_TYPES[operands.dtype.name],
        "GIVEN_INDEX": INDEX_TYPES[index_type.name],
        "BLEND": operands.blend,
        "SEGMENT": segment,
        "BIN_THREADS": bin_threads,
        "BIN_ITEMS": bin_items,
        "GROUPED": grouped,
    }
    code = Source.of("argsort_backward.cu", defines)
    dy, indices, dx, alpha, beta, binned, places, sizes = map(Slot, range(8))

    def shared_for(length: int) -> int:
        return round_up(length * itemsize, VECTOR_BYTES) + VECTOR_BYTES

    def builder(kernel: str, blocks: int, length: int, *arguments: Slot | int | bytes) -> Launch:
        threads = min(round_up(ceil_div(length, 16), 128), 1024)
        return Launch(code, kernel, blocks, threads, arguments, shared_for(length))

    given = (dy, indices, dx, alpha, beta)
    if segments > 1 and k <= segment // 2:
        return Plan((builder("scatter_segments", rows * segments, segment, *given, width, k, divisor(segments)),))
    if shared_for(width) <= room:
        each = max(4096 // width, 1)
        counts = (rows, each, width, k, divisor(max(k, 1)))
        return Plan((builder("scatter_rows", ceil_div(rows, each), each * width, *given, *counts),))

    tile, capacity, count = bin_threads * bin_items, min(k, segment), rows * segments
    bins = struct.pack("=3I4x", width, k, capacity) + divisor(segments) + divisor(ceil_div(k, tile))
    filling, shared = (dy, indices, binned, places, sizes, bins), grouped * (tile * (itemsize + 4) + 8 * segments + 4)
    launches = (
        Launch(code, "empty_bins", ceil_div(count, 256), 256, (sizes, count)),
        Launch(code, "fill_bins", rows * ceil_div(k, tile), bin_threads, filling, shared),
        builder("scatter_bins", count, segment, binned, places, sizes, dx, alpha, beta, bins),
    )
    return Plan(launches, (count * capacity * itemsize, count * capacity * 2, count * 4))
