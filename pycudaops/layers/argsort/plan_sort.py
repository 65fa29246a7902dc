"""Chooses the kernels that sort, and lays out those in which a block needs no other. Sizes were fitted on an H100."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pycudaops.core.source import Source
from pycudaops.extend import SharedLayout, ceil_div, divisor
from pycudaops.layers.argsort import plan_wide
from pycudaops.layers.argsort.problem import DIGITS, Rows, SortProblem

_BLOCK_SHAPES = [(items, 1024) for items in range(8, 33, 4)] + [(items, 512) for items in (72, 80, 90, 100, 104)]
"""For a sort in one block: items for each thread, and the most threads whose registers can hold them."""

# Nanoseconds that each byte of the keys takes.
_IN_BLOCK_NS = 0.45  # an item, on one multiprocessor
_ACROSS_BLOCKS_NS = 1.0  # likewise
_LAUNCH_NS = 7000  # however few the items, across blocks

_SMALL_SIZE, _SMALL_WIDTH = 2**18, 2048


class _Block(NamedTuple):
    items: int
    threads: int
    most_threads: int
    shared: SharedLayout


def takes_one_launch(size: int, width: int) -> bool:
    """Whether an array is so small that a selection, or a transpose, would cost more to launch than it saves."""
    return size <= _SMALL_SIZE and width <= _SMALL_WIDTH


def plan_sort(problem: SortProblem) -> None:
    """Shorten the rows by selection, then sort each in a warp, in a block or across blocks."""
    rows, k, key_bytes = Rows(problem.x, None), problem.results.width, problem.x.itemsize
    select_items, selects = 16 if key_bytes == 8 else 32, not takes_one_launch(problem.x.size, rows.width)
    while selects and rows.width > 512 and 4 * k <= min(rows.width, 256 * select_items):
        rows = _select_in_tiles(problem, rows, select_items)
    if rows.width <= (128 if key_bytes == 8 else 256):
        return _sort_in_warp(problem, rows)
    block = _block_for(problem, rows.width)
    if not block and k < rows.width:
        block = _block_for(problem, k)
        in_results = not block and key_bytes > 1
        rows = plan_wide.select(
            problem, rows, into=problem.results_as_scratch() if in_results else problem.scratch_rows(k)
        )
    return _sort_in_block(problem, rows, block) if block else plan_wide.sort(problem, rows)


def _select_in_tiles(problem: SortProblem, rows: Rows, items: int) -> Rows:
    """Keep the first k of each tile, and return those as shorter rows."""
    k, tiles = problem.results.width, ceil_div(rows.width, 256 * items)
    threads, candidates = 32 * ceil_div(ceil_div(rows.width, tiles), 32 * items), problem.scratch_rows(tiles * k)
    shared = SharedLayout(
        tables=(problem.x.itemsize * DIGITS, np.uint32),  # one for each byte of the keys
        warp_totals=(32, np.uint32),
        votes=(2 * threads, np.uint32),
        chosen=(k, np.uint16),
    )
    problem.p.launch(
        problem.source("select.cu", ITEMS=items),
        "select_first",
        grid=problem.count * tiles,
        block=threads,
        shared_bytes=shared.nbytes,
        shared=shared.starts,
        width=rows.width,
        k=k,
        tiles=divisor(tiles),
        **problem.arrays(rows, candidates),
    )
    return candidates


def _sort_source(problem: SortProblem, **macros: int) -> Source:
    return problem.source("sort.cu", INDEX=problem.results.indices.dtype, STRIDED=problem.inner > 1, **macros)


def _sort_in_warp(problem: SortProblem, rows: Rows) -> None:
    padded = 1 << (rows.width - 1).bit_length()
    items, threads = min(padded, 8), 128
    short_keys = problem.x.itemsize > 2 and padded > 16
    problem.p.launch(
        _sort_source(problem, ITEMS=items, LANES=padded // items, SHORT_KEYS=short_keys),
        "sort_in_warp",
        grid=ceil_div(problem.count * padded // items, threads),
        block=threads,
        shared_bytes=threads * items,
        rows=problem.count,
        width=rows.width,
        k=divisor(problem.results.width),
        layout={"inner": divisor(problem.inner)},
        **problem.arrays(rows, problem.results),
    )


@lru_cache(maxsize=1024)  # Rows keep their width while their number changes.
def _legal_blocks(width: int, key_bytes: int, most_shared_bytes: int) -> list[_Block]:
    legal = []
    for items, most_threads in _BLOCK_SHAPES:
        warps = ceil_div(width, 32 * items)
        # The tile holds a word for each item while the row is sorted, and then the row itself.
        tile_bytes = max(32 * warps * items * 4, width * key_bytes)
        shared = SharedLayout(tables=((1 + warps) * DIGITS, np.uint32), tile=(tile_bytes, np.uint8))
        if 32 * warps <= most_threads and shared.nbytes <= most_shared_bytes:
            legal.append(_Block(items, 32 * warps, most_threads, shared))
    return legal


def _block_for(problem: SortProblem, width: int) -> _Block | None:
    """Return the best block for a row, or None if none holds it, or if so few would leave most of the card idle."""
    limits = problem.p.limits
    waves = problem.count / limits.multiprocessors
    if width * max(waves, 1) * _IN_BLOCK_NS > width * waves * _ACROSS_BLOCKS_NS + _LAUNCH_NS:
        return None
    legal = _legal_blocks(width, problem.x.itemsize, limits.shared_bytes)
    if waves <= 1:  # The time is that of one thread's items.
        return min(legal, key=lambda block: block.items, default=None)
    # Fewer registers come first. A warp's share of the digit tables costs about as much as four items.
    return min(legal, key=lambda block: (block.items > 32, block.threads * (block.items + 4)), default=None)


def _sort_in_block(problem: SortProblem, rows: Rows, block: _Block) -> None:
    problem.p.launch(
        _sort_source(problem, ITEMS=block.items, MAX_THREADS=block.most_threads),
        "sort_in_block",
        grid=problem.count,
        block=block.threads,
        shared_bytes=block.shared.nbytes,
        shared=block.shared.starts,
        width=rows.width,
        k=problem.results.width,
        layout={"inner": divisor(problem.inner)},
        **problem.arrays(rows, problem.results),
    )
