"""Chooses the kernels behind `ChannelMaxPool`, and lays out their launches. The sizes were fitted on an H100."""

import struct
from math import gcd, prod

from pycudaops.core.elements import FLOAT_TYPES, INDEX_TYPES, DType, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import NULL, VECTOR_BYTES, Launch, Plan, Slot, Source, ceil_div, needs_wide_index, round_up
from pycudaops.layers.base import Operands
from pycudaops.layers.selection import Windows

_CANDIDATE_BYTES = 16
_SCRATCH_SHARE = 0.04  # of the input
_MOST_CHUNKS = 512
_BAND_VECTORS = 256
_BLOCKS = 16  # for each multiprocessor, which makes the last wave a small part of the time
_AHEAD = 8


def plan_forward(windows: Windows, operands: Operands) -> Plan:
    (shape, result, _), dtype, limits = operands.shapes, operands.dtype, operands.limits
    cells, plane, (cell_rows, _) = prod(result), windows.rows * windows.columns, windows.cells
    affordable = int(_SCRATCH_SHARE * prod(shape) * dtype.itemsize / (cells * _CANDIDATE_BYTES))
    most_chunks = max(min(affordable, windows.channels, _MOST_CHUNKS), 1)

    # Channels are equally aligned once a period, so each chunk must take them a whole number of periods apart.
    width = VECTOR_BYTES // dtype.itemsize
    while (period := width // gcd(width, plane)) > most_chunks and windows.channels > 1:
        width //= 2
    period = min(period, most_chunks)

    spare_rows = _BAND_VECTORS * width // windows.columns - windows.size
    rows = min(max(spare_rows, 0) // windows.stride + 1, cell_rows) if windows.stride <= windows.size else 1
    bands = ceil_div(cell_rows, rows)
    rows = ceil_div(cell_rows, bands)
    capacity = round_up(((rows - 1) * windows.stride + windows.size) * windows.columns + width - 1, width)
    shared = capacity * (sum_type(dtype).itemsize + 4)
    banded = shared <= limits.shared_bytes and not needs_wide_index(_MOST_CHUNKS + shape[0] * bands * period)
    wanted = ceil_div(_BLOCKS * limits.multiprocessors, shape[0] * bands if banded else ceil_div(cells, 8))
    chunks = min(round_up(wanted, period), most_chunks // period * period)

    defines: dict[str, int | str] = {"WIDTH": width, "AHEAD": _AHEAD, "WIDE_INDEX": True}
    code = Source.of("channel_max_pool.cu", {"ELEMENT": FLOAT_TYPES[dtype.name], **defines})
    pooling = windows.pack() + struct.pack("=2Q", shape[0], cells) + divisor(chunks) + divisor(prod(result[1:]))
    arguments = (Slot(0), Slot(1), Slot(2), Slot(5) if chunks > 1 else NULL, pooling)
    if banded:
        vectors = capacity // width
        threads = round_up(ceil_div(vectors, ceil_div(vectors, 512)), 32)
        band = (*arguments, rows, capacity, divisor(bands))
        pool = Launch(code, "pool_channel_bands", shape[0] * chunks * bands, threads, band, shared)
    else:
        pool = Launch(code, "pool_channel_windows", min(ceil_div(cells * chunks, 8), 2**30), 256, arguments)
    if chunks == 1:
        return Plan((pool,))
    pick = Launch(code, "pick_candidates", ceil_div(cells, 8), 256, arguments)
    return Plan((pool, pick), scratch=(chunks * cells * _CANDIDATE_BYTES,))


def plan_backward(windows: Windows, index_type: DType, operands: Operands) -> Plan:
    (result, _, shape), dtype = operands.shapes, operands.dtype
    types = {"ELEMENT": FLOAT_TYPES[dtype.name], "GIVEN_INDEX": INDEX_TYPES[index_type.name]}
    code = Source.of("channel_max_pool_backward.cu", {**types, "BLEND": operands.blend, "WIDE_INDEX": True})
    dy, indices, dx, alpha, beta = map(Slot, range(5))
    cells, count, each = prod(result), prod(shape), 4 * 256 * VECTOR_BYTES // dtype.itemsize
    if operands.blend:
        arguments = (dy, indices, dx, alpha, beta, count, each, windows.pack(), divisor(prod(shape[1:])))
        return Plan((Launch(code, "blend_gradient", ceil_div(count, each), 256, arguments),))
    clear = Launch(code, "clear_gradient", ceil_div(count, each), 256, (dx, count, each))
    return Plan(
        (clear, Launch(code, "write_winners", ceil_div(cells, 128), 128, (dy, indices, dx, cells, windows.pack())))
    )
