"""Plans for cuda/pooling/gaussian_pool_general.cu, which takes any window and any size."""

from functools import partial

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, round_up
from pycudaops.layers.pooling.problem import Problem
from pycudaops.layers.pooling.reference import AxisFilter

_TAP_CHUNK = 256  # Taps reach the device as the arguments of launches, this many at a time.
_THREADS = 256


def _chunk(start: int, taps: tuple[float, ...]) -> dict[str, Array]:
    return {"at": np.resize(taps[start : start + _TAP_CHUNK], _TAP_CHUNK)}


def plan(p: Planner, problem: Problem, source: Buffer, result: Buffer) -> None:
    big, steps = problem.big, problem.one_axis_at_a_time(p, source, result)
    longest = max(len(problem.down.taps), len(problem.across.taps))
    taps = p.scratch(round_up(longest, _TAP_CHUNK), accumulator_type(problem.dtype))
    # Reflection steps through padded positions by twice the side.
    wide = needs_wide_index(source.size, steps[0].result.size, result.size, 4 * (max(big.rows, big.columns) + longest))

    def filter_axis(axis: AxisFilter, pixels: int, inner: int, given: Buffer, out: Buffer) -> None:
        if not out.size:
            return
        code = p.source(
            "pooling/gaussian_pool_general.cu",
            IN_ELEMENT=given.dtype,
            OUT_ELEMENT=out.dtype,
            BACKWARD=problem.backward,
            BLEND=p.blends and out is result,
            MODE=axis.mode,
            TAP_CHUNK=_TAP_CHUNK,
            WIDE_INDEX=wide,
        )
        for start in range(0, len(axis.taps), _TAP_CHUNK):
            chunk = axis.argument(partial(_chunk, start))
            p.launch(code, "upload_taps", grid=1, block=_TAP_CHUNK, taps=taps, chunk=chunk, start=start)
        windows = axis.windows(pixels)
        p.launch(
            code,
            "pool_axis",
            grid=ceil_div(out.size, _THREADS),
            block=_THREADS,
            in_=given,
            out=out,
            taps=taps,
            blend=p.blend,
            items=out.size,
            inner=divisor(inner),
            out_length=divisor(pixels if problem.backward else windows),
            pixels=pixels,
            windows=windows,
            window=len(axis.taps),
            stride=min(axis.stride, pixels + axis.before + axis.after),  # Any longer stride also leaves one window.
            before=axis.before,
            after=axis.after,
        )

    for step in steps:
        filter_axis(*step)
