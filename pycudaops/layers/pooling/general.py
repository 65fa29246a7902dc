"""Plans for cuda/pooling/gaussian_pool_general.cu, which takes any window and any size."""

import numpy as np

from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, round_up
from pycudaops.layers.pooling.problem import Problem
from pycudaops.layers.pooling.reference import AxisFilter

_TAP_CHUNK = 256  # Taps reach the device as the arguments of launches, this many at a time.
_THREADS = 256


def plan(p: Planner, problem: Problem, source: Buffer, result: Buffer) -> None:
    """Filter down and then across, or the reverse backward, through scratch of the small side's rows at full width."""
    big, small, accumulator = problem.big, problem.small, accumulator_type(problem.dtype)
    longest = max(len(problem.down.taps), len(problem.across.taps))
    middle = p.scratch(big._replace(rows=small.rows), accumulator)
    taps = p.scratch(round_up(longest, _TAP_CHUNK), accumulator)
    # Reflection steps through padded positions by twice the side.
    wide = needs_wide_index(big.size, middle.size, small.size, 4 * (max(big.rows, big.columns) + longest))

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
        chunks = np.resize(axis.taps, (ceil_div(len(axis.taps), _TAP_CHUNK), _TAP_CHUNK))
        for i, chunk in enumerate(chunks):
            p.launch(
                code, "upload_taps", grid=1, block=_TAP_CHUNK, taps=taps, chunk={"at": chunk}, start=i * _TAP_CHUNK
            )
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

    down, across = (problem.down, big.rows, big.length), (problem.across, big.columns, big.inner)
    first, second = (across, down) if problem.backward else (down, across)
    filter_axis(*first, source, middle)
    filter_axis(*second, middle, result)
