"""Plans the scatter of a sort's gradient, and the check of a caller's indices."""

import struct
from math import prod

from pycudaops.core.elements import FLOAT_TYPES, DType
from pycudaops.core.magic import divisor
from pycudaops.core.plan import VECTOR_BYTES, Launch, Plan, Slot, Source, ceil_div, round_up
from pycudaops.layers.base import Operands

INDEX_TYPES = {"int32": "int", "int64": "long long"}

SEGMENT = 8192
"""The elements of dx that a block builds, unless it takes a whole row that is wider."""

MOST_GROUPED_BINS = 2048
CHECKING_BLOCKS = 1024

TUNE: dict = {}
_DY, _INDICES, _DX, _ALPHA, _BETA, _BINNED, _PLACES, _SIZES = map(Slot, range(8))


def plan(index_type: DType, operands: Operands) -> Plan:
    (*leading, k), _, (*_, width) = operands.shapes
    rows, itemsize, segment = prod(leading), operands.dtype.itemsize, TUNE.get("segment", SEGMENT)
    segments = ceil_div(width, segment)
    bin_threads, bin_items = TUNE.get("bin", (512, 8))
    defines: dict[str, int | str] = {
        "ELEMENT": FLOAT_TYPES[operands.dtype.name],
        "GIVEN_INDEX": INDEX_TYPES[index_type.name],
        "BLEND": operands.blend,
        "SEGMENT": segment,
        "BIN_THREADS": bin_threads,
        "BIN_ITEMS": bin_items,
        "GROUPED": segments <= MOST_GROUPED_BINS,
    }
    code = Source.of("argsort_backward.cu", defines)

    def shared_for(length: int) -> int:
        return round_up(length * itemsize, VECTOR_BYTES) + VECTOR_BYTES

    def builder(kernel: str, blocks: int, length: int, *arguments: Slot | int | bytes) -> Launch:
        threads = min(round_up(ceil_div(length, TUNE.get("each", 16)), 128), 1024)
        return Launch(code, kernel, blocks, threads, arguments, shared_for(length))

    arrays = (_DY, _INDICES, _DX, _ALPHA, _BETA)
    if segments > 1 and k <= segment // 2:
        return Plan((builder("scatter_segments", rows * segments, segment, *arrays, width, k, divisor(segments)),))
    if shared_for(width) <= operands.limits.shared_bytes:
        each = max(TUNE.get("tile", 4096) // width, 1)
        sizes = (rows, each, width, k, divisor(max(k, 1)))
        return Plan((builder("scatter_rows", ceil_div(rows, each), each * width, *arrays, *sizes),))

    tile, capacity, count = bin_threads * bin_items, min(k, segment), rows * segments
    bins = struct.pack("=3I4x", width, k, capacity) + divisor(segments) + divisor(ceil_div(k, tile))
    shared = tile * (itemsize + 4) + 8 * segments + 4 if defines["GROUPED"] else 0
    launches = (
        Launch(code, "empty_bins", ceil_div(count, 256), 256, (_SIZES, count)),
        Launch(code, "fill_bins", rows * ceil_div(k, tile), bin_threads, (_DY, _INDICES, _BINNED, _PLACES, _SIZES, bins), shared),
        builder("scatter_bins", count, segment, _BINNED, _PLACES, _SIZES, _DX, _ALPHA, _BETA, bins),
    )
    return Plan(launches, (count * capacity * itemsize, count * capacity * 2, count * 4))


def plan_check(width: int, operands: Operands) -> Plan:
    indices, (blocks,) = operands.shapes
    code = Source.of("check_indices.cu", {"GIVEN_INDEX": INDEX_TYPES[operands.dtype.name]})
    return Plan((Launch(code, "find_stray", blocks, 256, (Slot(0), Slot(1), prod(indices), width)),))
