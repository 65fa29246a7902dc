"""Selection and sorting of rows that many blocks share. The sizes were fitted on an H100."""

from typing import Any

import numpy as np

from pycudaops.extend import SharedLayout, ceil_div, divisor, round_up
from pycudaops.layers.argsort.problem import DIGITS, Rows, SortProblem
from pycudaops.layers.counters import cleared

_BATCH = 32 * 8  # items that a warp loads at once
_COUNTER_BYTES = 64 * 1024  # of count_digits, which every card has
_COUNTER_LIMIT = 2**16 - 1


def _stretches(problem: SortProblem, width: int, threads: int, most_items: int = 2**31) -> tuple[int, dict[str, Any]]:
    """Return the grid and the `Stretches` that fill the card, with at most `most_items` for a block."""
    warps, resident = threads // 32, 2048 // threads * problem.p.limits.multiprocessors
    length = round_up(ceil_div(width, max(resident // problem.count, 1) * warps), _BATCH)
    length = min(length, most_items // warps // _BATCH * _BATCH)
    blocks = ceil_div(width, length * warps)
    return problem.count * blocks, {"width": width, "length": length, "blocks": divisor(blocks)}


def select(problem: SortProblem, rows: Rows, into: Rows) -> Rows:
    """Keep the first k of each row, in their old order."""
    p, code, key_bytes = problem.p, problem.source("select_wide.cu"), problem.x.itemsize
    grid, stretches = _stretches(problem, rows.width, threads=DIGITS)
    tables, in_blocks = cleared(p, (problem.count, key_bytes, DIGITS), (grid, 2))
    counts: dict[str, Any] = {"in_blocks": in_blocks, "in_warps": p.scratch((grid, DIGITS // 32, 2), np.uint32)}
    common: dict[str, Any] = {"grid": grid, "block": DIGITS, "tables": tables, "stretches": stretches, "k": into.width}
    for byte in range(key_bytes):
        p.launch(code, "count_candidates", in_=rows.values, byte=byte, **common)
    p.launch(code, "count_chosen", in_=rows.values, **common, **counts)
    p.launch(code, "gather_chosen", **problem.arrays(rows, into), **common, **counts)
    return into


def _tile(problem: SortProblem, width: int) -> tuple[int, int]:
    """Return the threads and their items. Large tiles write longer runs, and small ones keep more of the card busy."""
    threads, items = 512 if problem.p.limits.shared_bytes >= 99 * 1024 else 256, 12 if problem.x.itemsize == 8 else 20
    return (threads, items) if problem.count * width >= problem.p.limits.multiprocessors * threads * items else (512, 4)


def sort(problem: SortProblem, rows: Rows) -> None:
    """Sort rows of k items. With an even number of passes, they may lie in `problem.results_as_scratch`."""
    p, width, passes = problem.p, rows.width, problem.x.itemsize
    threads, items = _tile(problem, width)
    tiles, table_words = ceil_div(width, threads * items), ceil_div(passes, 2) * DIGITS
    copies = min(_COUNTER_BYTES // (4 * table_words), 32)
    shared = SharedLayout(
        shifts=(DIGITS, np.uint32),
        tables=((1 + threads // 32) * DIGITS, np.uint32),
        sorted_indices=(threads * items, np.int32),
        sorted_keys=(threads * items, problem.x.dtype),
    )
    code = problem.source(
        "sort_wide.cu",
        SHARED_BYTES=shared.nbytes,
        INDEX=problem.results.indices.dtype,
        COPIES=copies,
        THREADS=threads,
        ITEMS=items,
        RESIDENT_BLOCKS=1024 // threads,
        LOOK_BACK=2 if items > 4 else 16,
    )
    totals, reports, tickets = cleared(
        p, (problem.count, passes, DIGITS), (passes, problem.count, tiles, DIGITS), (passes,)
    )
    grid, stretches = _stretches(problem, width, threads=1024, most_items=_COUNTER_LIMIT * copies)
    p.launch(
        code,
        "count_digits",
        grid=grid,
        block=1024,
        shared_bytes=4 * table_words * copies,
        in_=rows.values,
        totals=totals,
        stretches=stretches,
    )

    # Passes write to two places in turn, and the results are one of them.
    places = problem.results_as_scratch(), problem.scratch_rows(width) if passes > 1 else None
    for byte in range(passes):
        out = places[(passes - 1 - byte) % 2]
        assert out
        p.launch(
            code,
            "move_by_digit",
            grid=problem.count * tiles,
            block=threads,
            shared_bytes=shared.nbytes,
            in_=rows.values,
            in_indices=rows.indices,
            out=out.values,
            out_indices=out.indices,
            pass_={
                "width": width,
                "byte": byte,
                "tiles": divisor(tiles),
                "totals": totals,
                "reports": reports[byte],
                "tickets": tickets[byte],
            },
            finish={"indices": problem.results.indices, "x": problem.x, "x_width": problem.x.shape[1]},
        )
        rows = out
