"""Chooses the kernels behind `ChannelMaxPool`, and lays out their launches. The sizes were fitted on an H100."""

from math import gcd, prod
from typing import Any

import numpy as np

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import (
    Buffer,
    Planner,
    SharedLayout,
    accumulator_type,
    ceil_div,
    divisor,
    needs_wide_index,
    round_up,
)
from pycudaops.layers.index_check import Windows

_CANDIDATE_BYTES = 16
_SCRATCH_SHARE = 0.04  # of the input
_MOST_CHUNKS = 512
_BAND_VECTORS = 256
_BLOCKS = 16  # for each multiprocessor, which makes the last wave a small part of the time
_AHEAD = 8


def plan_forward(p: Planner, windows: Windows, x: Buffer, maxima: Buffer, indices: Buffer) -> None:
    """Channels are split into chunks, which each find a candidate for every cell. A last kernel picks among those."""
    batch, dtype, limits = x.shape[0], x.dtype, p.limits
    cells, plane, (cell_rows, _) = maxima.size, windows.rows * windows.columns, windows.cells
    affordable = int(_SCRATCH_SHARE * x.size * x.itemsize / (cells * _CANDIDATE_BYTES))
    most_chunks = max(min(affordable, windows.channels, _MOST_CHUNKS), 1)

    # A thread loads the same vector of each of its channels, so they must all start at the same offset within a vector.
    # That offset repeats every `period` channels, and a chunk takes channels that are whole periods apart.
    width = VECTOR_BYTES // dtype.itemsize
    while (period := width // gcd(width, plane)) > most_chunks and windows.channels > 1:
        width //= 2
    period = min(period, most_chunks)

    spare_rows = _BAND_VECTORS * width // windows.columns - windows.size
    rows = min(max(spare_rows, 0) // windows.stride + 1, cell_rows) if windows.stride <= windows.size else 1
    bands = ceil_div(cell_rows, rows)
    rows = ceil_div(cell_rows, bands)
    capacity = round_up(((rows - 1) * windows.stride + windows.size) * windows.columns + width - 1, width)
    shared = SharedLayout(values=(capacity, accumulator_type(dtype)), turns=(capacity, np.uint32))
    banded = shared.nbytes <= limits.shared_bytes and not needs_wide_index(_MOST_CHUNKS + batch * bands * period)
    wanted = ceil_div(_BLOCKS * limits.multiprocessors, batch * bands if banded else ceil_div(cells, 8))
    chunks = min(round_up(wanted, period), most_chunks // period * period)

    code = p.source(
        "pyramid/channel_max_pool.cu",
        ELEMENT=dtype,
        WIDTH=width,
        AHEAD=_AHEAD,
        CANDIDATE_BYTES=_CANDIDATE_BYTES,
        WIDE_INDEX=True,
    )
    arguments: dict[str, Any] = {
        "x": x,
        "maxima": maxima,
        "indices": indices,
        "candidates": p.scratch((chunks, cells, _CANDIDATE_BYTES), np.uint8) if chunks > 1 else None,
        "p": {
            "windows": windows.struct(),
            "batch": batch,
            "cells": cells,
            "chunks": divisor(chunks),
            "cells_each": divisor(prod(windows.cells)),
        },
    }
    if banded:
        vectors = capacity // width
        p.launch(
            code,
            "pool_channel_bands",
            grid=batch * chunks * bands,
            block=round_up(ceil_div(vectors, ceil_div(vectors, 512)), 32),
            shared_bytes=shared.nbytes,
            shared=shared.starts,
            cell_rows=rows,
            bands=divisor(bands),
            **arguments,
        )
    else:
        p.launch(code, "pool_channel_windows", grid=min(ceil_div(cells * chunks, 8), 2**30), block=256, **arguments)
    if chunks > 1:
        p.launch(code, "pick_candidates", grid=ceil_div(cells, 8), block=256, **arguments)


def plan_backward(p: Planner, windows: Windows, dy: Buffer, indices: Buffer, dx: Buffer) -> None:
    code = p.source(
        "pyramid/channel_max_pool_backward.cu",
        ELEMENT=dy.dtype,
        GIVEN_INDEX=indices.dtype,
        BLEND=p.blends,
        WIDE_INDEX=True,
    )
    each = 4 * 256 * VECTOR_BYTES // dx.itemsize  # elements of dx for a block
    over_dx: dict[str, Any] = {"grid": ceil_div(dx.size, each), "block": 256, "dx": dx, "count": dx.size, "each": each}
    given: dict[str, Any] = {"dy": dy, "indices": indices, "w": windows.struct()}
    if p.blends:
        p.launch(code, "blend_gradient", blend=p.blend, image_size=divisor(prod(dx.shape[1:])), **over_dx, **given)
    else:
        p.launch(code, "clear_gradient", **over_dx)
        p.launch(code, "write_winners", grid=ceil_div(dy.size, 128), block=128, dx=dx, cells=dy.size, **given)
