"""Selection and sorting of rows that many blocks share. The sizes were fitted on an H100."""

from typing import Any

import numpy as np

from pycudaops.extend import ceil_div, divisor, round_up
from pycudaops.layers.argsort.counters import cleared
from pycudaops.layers.argsort.job import DIGITS, TABLE_BYTES, Job, Rows

_BATCH = 32 * 8  # items that a warp loads at once
_COUNTER_BYTES = 64 * 1024  # of count_digits, which every card has
_COUNTER_LIMIT = 2**16 - 1


def _stretches(job: Job, width: int, threads: int, most_items: int = 2**31) -> tuple[int, dict[str, Any]]:
    """Return the grid and the `Stretches` that fill the card, with at most `most_items` for a block."""
    warps, resident = threads // 32, 2048 // threads * job.p.limits.multiprocessors
    length = round_up(ceil_div(width, max(resident // job.count, 1) * warps), _BATCH)
    length = min(length, most_items // warps // _BATCH * _BATCH)
    blocks = ceil_div(width, length * warps)
    return job.count * blocks, {"width": width, "length": length, "blocks": divisor(blocks)}


def select(job: Job, rows: Rows, into: Rows) -> Rows:
    """Keep the first k of each row, in their old order."""
    p, code, key_bytes = job.p, job.source("select_wide.cu"), job.x.itemsize
    grid, stretches = _stretches(job, rows.width, threads=DIGITS)
    tables, in_blocks = cleared(p, (job.count, key_bytes, DIGITS), (grid, 2))
    counts: dict[str, Any] = {"in_blocks": in_blocks, "in_warps": p.scratch((grid, DIGITS // 32, 2), np.uint32)}
    common: dict[str, Any] = {"grid": grid, "block": DIGITS, "tables": tables, "stretches": stretches, "k": into.width}
    for byte in range(key_bytes):
        p.launch(code, "count_candidates", in_=rows.values, byte=byte, **common)
    p.launch(code, "count_chosen", in_=rows.values, **common, **counts)
    p.launch(code, "gather_chosen", **job.arrays(rows, into), **common, **counts)
    return into


def _tile(job: Job, width: int) -> tuple[int, int]:
    """Return the threads and their items. Large tiles write longer runs, and small ones keep more of the card busy."""
    threads, items = 512 if job.p.limits.shared_bytes >= 99 * 1024 else 256, 12 if job.x.itemsize == 8 else 20
    return (threads, items) if job.count * width >= job.p.limits.multiprocessors * threads * items else (512, 4)


def sort(job: Job, rows: Rows) -> None:
    """Sort rows of k items. With an even number of passes, they may lie in `job.results_as_scratch`."""
    p, width, passes = job.p, rows.width, job.x.itemsize
    threads, items = _tile(job, width)
    tiles, table_words = ceil_div(width, threads * items), ceil_div(passes, 2) * DIGITS
    copies = min(_COUNTER_BYTES // (4 * table_words), 32)
    code = job.source(
        "sort_wide.cu",
        INDEX=job.results.indices.dtype,
        COPIES=copies,
        THREADS=threads,
        ITEMS=items,
        RESIDENT_BLOCKS=1024 // threads,
        LOOK_BACK=2 if items > 4 else 16,
    )
    totals, reports, tickets = cleared(p, (job.count, passes, DIGITS), (passes, job.count, tiles, DIGITS), (passes,))
    grid, stretches = _stretches(job, width, threads=1024, most_items=_COUNTER_LIMIT * copies)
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
    places = job.results_as_scratch(), job.scratch_rows(width) if passes > 1 else None
    for byte in range(passes):
        out = places[(passes - 1 - byte) % 2]
        assert out
        p.launch(
            code,
            "move_by_digit",
            grid=job.count * tiles,
            block=threads,
            shared_bytes=(2 + threads // 32) * TABLE_BYTES + threads * items * (4 + job.x.itemsize),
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
            finish={"indices": job.results.indices, "x": job.x, "x_width": job.x.shape[1]},
        )
        rows = out
