"""Plans for cuda/gaussian_pool_general.cu, which takes any window and any size."""

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, DType, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Launch, Plan, Slot, Source, ceil_div, needs_wide_index, round_up
from pycudaops.layers.image import ALPHA, BETA, IN, OUT
from pycudaops.layers.pooling.definition import PADDING_MODES, AxisFilter
from pycudaops.layers.pooling.problem import Problem

_MIDDLE, _TAPS = Slot(4), Slot(5)
_TAP_CHUNK = 256
_THREADS = 256


def plan(problem: Problem) -> Plan:
    """Filter down and then across, or the reverse backward, through scratch of the small side's rows at full width."""
    big, small, dtype, sums = (problem.big, problem.small, problem.operands.dtype, sum_type(problem.operands.dtype))
    middle = big._replace(rows=small.rows)
    longest = max(len(problem.down.taps), len(problem.across.taps))
    # Reflection steps through padded positions by twice the side.
    wide = needs_wide_index(big.size, middle.size, small.size, 4 * (max(big.rows, big.columns) + longest))

    def along(
        axis: AxisFilter, outer: int, pixels: int, inner: int, source: tuple[Slot, DType], result: tuple[Slot, DType]
    ) -> list[Launch]:
        windows = axis.windows(pixels)
        length = pixels if problem.backward else windows
        items = outer * length * inner
        if not items:
            return []
        defines: dict[str, int | str] = {
            "IN_ELEMENT": FLOAT_TYPES[source[1].name],
            "OUT_ELEMENT": FLOAT_TYPES[result[1].name],
            "BACKWARD": problem.backward,
            "BLEND": problem.operands.blend and result[0] == OUT,
            "MODE": list(PADDING_MODES).index(axis.mode),
            "TAP_CHUNK": _TAP_CHUNK,
            "WIDE_INDEX": wide,
        }
        code = Source.of("gaussian_pool_general.cu", defines)
        taps = np.resize(np.array(axis.taps, sums), round_up(len(axis.taps), _TAP_CHUNK))
        uploads = [
            Launch(code, "upload_taps", 1, _TAP_CHUNK, (_TAPS, taps[start : start + _TAP_CHUNK].tobytes(), start))
            for start in range(0, len(taps), _TAP_CHUNK)
        ]
        stride = min(axis.stride, pixels + axis.before + axis.after)  # Any longer stride also leaves one window.
        arguments = (source[0], result[0], _TAPS, ALPHA, BETA, items, divisor(inner), divisor(length))
        sizes = (pixels, windows, len(axis.taps), stride, axis.before, axis.after)
        return [*uploads, Launch(code, "pool_axis", ceil_div(items, _THREADS), _THREADS, arguments + sizes)]

    down = (problem.down, big.outer, big.rows, big.length)
    across = (problem.across, big.outer * small.rows, big.columns, big.inner)
    first, second = (across, down) if problem.backward else (down, across)
    launches = along(*first, (IN, dtype), (_MIDDLE, sums)) + along(*second, (_MIDDLE, sums), (OUT, dtype))
    return Plan(tuple(launches), (middle.size * sums.itemsize, round_up(longest, _TAP_CHUNK) * sums.itemsize))
