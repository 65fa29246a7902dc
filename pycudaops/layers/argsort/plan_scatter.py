"""Chooses the kernels for the gradient of a sort, and lays out their launches. The sizes were fitted on an H100."""

from typing import Any

import numpy as np

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import Buffer, Planner, SharedLayout, ceil_div, divisor, round_up
from pycudaops.layers.counters import cleared

_MOST_GROUPED_BINS = 2048
_BIN_THREADS = 512


def plan_scatter(p: Planner, dy: Buffer, indices: Buffer, dx: Buffer, *, blends: bool) -> None:
    """Give each block whole rows of dx if they fit, else a segment of one, with its entries binned if they are many."""
    (rows, k), width, itemsize = dy.shape, dx.shape[1], dy.itemsize
    room, segment = p.limits.shared_bytes, 4096 if itemsize == 8 else 8192
    if 8 * k >= width >= 64 * segment and 4 * segment * itemsize + VECTOR_BYTES <= room:
        segment *= 4  # With fewer bins, a tile's entries leave in longer runs.
    segments, bin_items = ceil_div(width, segment), 16 if room >= 96 * 1024 and itemsize < 8 else 6
    grouped = segments <= _MOST_GROUPED_BINS
    code = p.source(
        "argsort/scatter.cu",
        ELEMENT=dy.dtype,
        GIVEN_INDEX=indices.dtype,
        BLEND=blends,
        SEGMENT=segment,
        BIN_THREADS=_BIN_THREADS,
        BIN_ITEMS=bin_items,
        GROUPED=grouped,
    )

    def shared_for(length: int) -> int:
        return round_up(length * itemsize, VECTOR_BYTES) + VECTOR_BYTES

    def build(kernel: str, *, grid: int, length: int, **arguments: Any) -> None:
        """Launch a kernel in which each block builds `length` elements of dx in shared memory."""
        threads = min(round_up(ceil_div(length, 16), 128), 1024)
        p.launch(
            code, kernel, grid=grid, block=threads, shared_bytes=shared_for(length), dx=dx, blend=p.blend, **arguments
        )

    given: dict[str, Any] = {"dy": dy, "indices": indices, "width": width, "k": k}
    if segments > 1 and k <= segment // 2:
        build("scatter_segments", grid=rows * segments, length=segment, segments=divisor(segments), **given)
    elif shared_for(width) <= room:
        each = max(4096 // width, 1)
        given |= {"rows": rows, "rows_each": each, "by_k": divisor(max(k, 1))}
        build("scatter_rows", grid=ceil_div(rows, each), length=each * width, **given)
    else:
        tile, capacity, count = _BIN_THREADS * bin_items, min(k, segment), rows * segments
        tiles, (sizes,) = ceil_div(k, tile), cleared(p, (count,))
        bins: dict[str, Any] = {
            "binned": p.scratch((count, capacity), dy.dtype),
            "places": p.scratch((count, capacity), np.uint16),
            "sizes": sizes,
            "bins": {
                "width": width,
                "k": k,
                "capacity": capacity,
                "segments": divisor(segments),
                "tiles": divisor(tiles),
            },
        }
        shared = SharedLayout(
            values=(tile, dy.dtype),
            grouped=(tile, np.uint32),
            starts=(segments + 1, np.uint32),
            shifts=(segments, np.uint32),
        )
        p.launch(
            code,
            "fill_bins",
            grid=rows * tiles,
            block=_BIN_THREADS,
            shared_bytes=shared.nbytes if grouped else 0,
            shared=shared.starts if grouped else dict.fromkeys(shared.starts, 0),
            dy=dy,
            indices=indices,
            **bins,
        )
        build("scatter_bins", grid=count, length=segment, **bins)
