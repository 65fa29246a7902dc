"""Chooses the kernels that sort, and lays out their launches. The sizes were fitted on an H100."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import DType, bits_type
from pycudaops.core.source import Source
from pycudaops.extend import Buffer, Planner, ceil_div, divisor

_DIGITS = 256  # A radix pass takes one byte of the keys.
_TABLE_BYTES = _DIGITS * 4  # a number for each digit

_BLOCK_SHAPES = [(items, 1024) for items in range(8, 33, 4)] + [(items, 512) for items in (72, 80, 90, 100, 104)]
"""For a sort in one block: items for each thread, and the most threads whose registers can hold them."""


class _Rows(NamedTuple):
    values: Buffer | None
    indices: Buffer | None  # None stands for 0, 1, 2, ...
    width: int


def plan_sort(p: Planner, x: Buffer, values: Buffer, indices: Buffer, descending: bool) -> None:
    """Shorten the rows by selection while k is small, then sort each in a warp, in a block or across blocks."""
    rows, k = _Rows(x, None, x.shape[-1]), values.shape[-1]
    sorter = _Sorter(p, prod(x.shape[:-1]), x.dtype, descending, results=_Rows(values, indices, k))
    while rows.width > 512 and k <= min(1024, rows.width // 8):
        rows = sorter.select(rows)
    if rows.width <= (128 if x.itemsize == 8 else 256):
        sorter.sort_in_warp(rows)
    elif not sorter.sort_in_block(rows):
        sorter.sort_across_blocks(rows)


@dataclass(frozen=True)
class _Sorter:
    p: Planner
    count: int  # of rows
    dtype: DType
    descending: bool
    results: _Rows

    def _source(self, name: str, **sizes: Any) -> Source:
        raw = bits_type(self.dtype)
        infinity = np.array(np.inf, self.dtype).view(raw).item()
        macros = {"RAW": raw, "INFINITY_BITS": infinity, "DESCENDING": self.descending, "DIGITS": _DIGITS, **sizes}
        return self.p.source(f"argsort/{name}", **macros)

    def _scratch_rows(self, width: int, with_values: bool = True) -> _Rows:
        values = self.p.scratch((self.count, width), self.dtype) if with_values else None
        return _Rows(values, self.p.scratch((self.count, width), np.int32), width)

    @staticmethod
    def _arrays(rows: _Rows, out: _Rows) -> dict[str, Any]:
        return {"in": rows.values, "in_indices": rows.indices, "values": out.values, "indices": out.indices}

    def select(self, rows: _Rows) -> _Rows:
        """Keep the first k of each tile, and return those as shorter rows."""
        k, items = self.results.width, 16 if self.dtype.itemsize == 8 else 32
        tiles = ceil_div(rows.width, 256 * items)
        threads, candidates = 32 * ceil_div(ceil_div(rows.width, tiles), 32 * items), self._scratch_rows(tiles * k)
        self.p.launch(
            self._source("select.cu", ITEMS=items),
            "select_first",
            grid=self.count * tiles,
            block=threads,
            shared_bytes=self.dtype.itemsize * _TABLE_BYTES + 32 * 4 + threads * 8 + k * 2,
            width=rows.width,
            k=k,
            tiles=divisor(tiles),
            **self._arrays(rows, candidates),
        )
        return candidates

    def sort_in_warp(self, rows: _Rows) -> None:
        padded = 1 << (rows.width - 1).bit_length()
        items, threads = min(padded, 8), 128
        short_keys = self.dtype.itemsize > 2 and padded > 16
        self.p.launch(
            self._source("sort.cu", ITEMS=items, LANES=padded // items, SHORT_KEYS=short_keys),
            "sort_in_warp",
            grid=ceil_div(self.count * padded // items, threads),
            block=threads,
            shared_bytes=threads * items,
            rows=self.count,
            width=rows.width,
            k=divisor(self.results.width),
            **self._arrays(rows, self.results),
        )

    def sort_in_block(self, rows: _Rows) -> bool:
        """Return whether a row fits."""
        choices = []
        for items, most_threads in _BLOCK_SHAPES:
            warps = ceil_div(rows.width, 32 * items)
            shared = (1 + warps) * _TABLE_BYTES + max(32 * warps * items * 4, rows.width * self.dtype.itemsize)
            if 32 * warps <= most_threads and shared <= self.p.limits.shared_bytes:
                # Fewer registers come first. A warp's share of the digit tables costs about as much as four items.
                choices.append((items > 32, warps * (items + 4), items, most_threads, 32 * warps, shared))
        if choices:
            _, _, items, most_threads, threads, shared = min(choices)
            self.p.launch(
                self._source("sort.cu", ITEMS=items, MAX_THREADS=most_threads),
                "sort_in_block",
                grid=self.count,
                block=threads,
                shared_bytes=shared,
                width=rows.width,
                k=self.results.width,
                **self._arrays(rows, self.results),
            )
        return bool(choices)

    def sort_across_blocks(self, rows: _Rows) -> None:
        p, width, passes = self.p, rows.width, self.dtype.itemsize
        items = 12 if self.dtype.itemsize == 8 else 20
        threads = 512 if p.limits.shared_bytes >= 99 * 1024 else 256
        tiles = ceil_div(width, threads * items)
        counts, totals = p.scratch((self.count, _DIGITS, tiles), np.uint32), p.scratch((self.count, _DIGITS), np.uint32)

        # Passes write to two places in turn, and a full sort's results can be one of them. Where they cannot, moving
        # only the indices keeps the scratch as small.
        needs_second = self.results.width < width and passes > 2
        gather = needs_second and rows.indices is None
        first = self._scratch_rows(width, with_values=not gather)
        second = self._scratch_rows(width, with_values=not gather) if needs_second else self.results
        code = self._source("sort_wide.cu", ITEMS=items, THREADS=threads, GATHER=gather)

        for byte in range(passes):
            this_pass = {"width": width, "shift": 8 * byte, "tiles": divisor(tiles)}
            out = self.results if byte == passes - 1 else second if byte % 2 else first
            p.launch(
                code,
                "count_digits",
                grid=self.count * tiles,
                block=threads,
                shared_bytes=_TABLE_BYTES,
                in_=rows.values,
                in_indices=rows.indices if gather else None,
                counts=counts,
                pass_=this_pass,
            )
            p.launch(code, "sum_counts", grid=self.count * 32, block=256, counts=counts, totals=totals, tiles=tiles)
            p.launch(
                code,
                "move_by_digit",
                grid=self.count * tiles,
                block=threads,
                shared_bytes=(2 + threads // 32) * _TABLE_BYTES + threads * items * (4 + self.dtype.itemsize),
                in_=rows.values,
                in_indices=rows.indices,
                out=out.values,
                out_indices=out.indices,
                counts=counts,
                totals=totals,
                pass_=this_pass,
                kept=out.width,
            )
            rows = out._replace(values=rows.values) if gather else out
