"""Plans for cuda/pooling/gaussian_pool_wide.cu, which takes windows up to 128."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, round_up
from pycudaops.layers.image import Images
from pycudaops.layers.pooling.fast import axis_macros, inputs_per_run
from pycudaops.layers.pooling.problem import AxisStep, Problem
from pycudaops.layers.pooling.reference import AxisFilter

MAX_TAPS = 128
_MAX_STRIDE = 8  # Beyond it, windows overlap so little that the general kernel does as well.
_MAX_OVERSHOOT = 1024  # Pixels by which padding, a tile and its windows can pass the edge of the image.
_MAX_FUSED_CHANNELS, _MAX_FUSED_THREADS = 4, 512
_COLUMN_THREADS = 128
_FOLD_ROWS = 8


def supports(problem: Problem) -> bool:
    big = problem.big
    for axis, pixels in ((problem.down, big.rows), (problem.across, big.columns)):
        pads_once = axis.mode == "zeros" or max(axis.before, axis.after) < pixels
        if len(axis.taps) > MAX_TAPS or axis.stride > _MAX_STRIDE or not pads_once:
            return False
    return big.size > 0 and not needs_wide_index(2 * big.rows, 2 * (big.columns + _MAX_OVERSHOOT) * big.inner)


def plan(p: Planner, problem: Problem, source: Buffer, result: Buffer) -> None:
    if problem.backward and problem.down.mode != "zeros":
        _spread_and_fold(p, problem, source, result)
    elif tile := _tile(problem.for_tuning()):
        _fused(p, problem, tile, source, result)
    else:
        for step in problem.one_axis_at_a_time(p, source, result):
            _columns(p, problem, step, blends=problem.blends and step.result is result)


def _run_outputs(problem: Problem) -> int:
    """Return the most results of a thread. Their sums are in registers, and the code has a step for each one's taps."""
    return 16 if problem.dtype.itemsize == 8 or max(len(problem.down.taps), len(problem.across.taps)) > 64 else 32


def _run_down(problem: Problem, axis: AxisFilter) -> int:
    """Return the windows in a run down a column."""
    return _run_outputs(problem) // (axis.stride if problem.backward else min(axis.stride, 2))


def _bare(axis: AxisFilter) -> AxisFilter:
    """These kernels find the pixel that padding repeats, so no window has weights of its own."""
    return axis._replace(mode="zeros")


def _source(p: Planner, problem: Problem, source: Buffer, result: Buffer, **macros: Any) -> Any:
    return p.source(
        "pooling/gaussian_pool_wide.cu",
        IN_ELEMENT=source.dtype,
        OUT_ELEMENT=result.dtype,
        BACKWARD=problem.backward,
        MODE=problem.down.mode,
        **macros,
    )


def _weights(axis: AxisFilter) -> Any:
    return axis.argument(lambda taps: {"at": np.array([taps]), "last_plain": 0})


def _columns(p: Planner, problem: Problem, step: AxisStep, *, blends: bool) -> None:
    axis, pixels, inner, source, result = step
    run, windows = _run_down(problem, axis), axis.windows(pixels)
    in_rows, out_rows = (windows, pixels) if problem.backward else (pixels, windows)
    runs = ceil_div(out_rows, run * (axis.stride if problem.backward else 1))
    items = result.size // out_rows * runs
    macros = {
        "FUSED": False,
        "BLEND": blends,
        "WIDE_INDEX": needs_wide_index(items),
        **axis_macros("Y", _bare(axis), run),
    }
    p.launch(
        _source(p, problem, source, result, **macros),
        "pool_columns",
        grid=ceil_div(items, _COLUMN_THREADS),
        block=_COLUMN_THREADS,
        in_=source,
        out=result,
        blend=p.blend,
        down=_weights(axis),
        items=items,
        in_rows=in_rows,
        out_rows=out_rows,
        inner=divisor(inner),
        runs=divisor(runs),
    )


class _Tile(NamedTuple):
    run_y: int
    run_x: int
    rows: int
    strip_runs: int
    strips: int
    pitch: int
    threads: int


@lru_cache(maxsize=1024)
def _tile(problem: Problem) -> _Tile | None:
    """Return the legal tile that takes the fewest threads for a row, or None if there is none."""
    across, inner, backward = _bare(problem.across), problem.big.inner, problem.backward
    if inner > _MAX_FUSED_CHANNELS:
        return None
    run_y = _run_down(problem, problem.down)
    rows = run_y * (problem.down.stride if backward else 1)
    # About as many threads then have a run across as have a column.
    run_x = max((_run_outputs(problem) if backward else rows) // across.stride, 1)
    outputs = run_x * (across.stride if backward else 1)
    runs, legal = ceil_div(problem.result.columns, outputs), []
    for strip_runs in range(1, runs + 1):
        used = max(inputs_per_run(across, strip_runs * run_x, backward), strip_runs * outputs) * inner
        threads, pitch = round_up(max(used, strip_runs * rows * inner), 32), used | 1
        if (
            threads > _MAX_FUSED_THREADS
            or rows * pitch * accumulator_type(problem.dtype).itemsize > problem.shared_bytes
        ):
            break
        legal.append(_Tile(run_y, run_x, rows, strip_runs, ceil_div(runs, strip_runs), pitch, threads))
    # Smaller blocks wait less at their barriers.
    return min(legal, key=lambda tile: tile.strips * tile.threads * (1 + tile.threads / 2000), default=None)


def _fused(p: Planner, problem: Problem, tile: _Tile, source: Buffer, result: Buffer) -> None:
    macros = {"FUSED": True, "BLEND": problem.blends, "WIDE_INDEX": False, "INNER": problem.big.inner}
    macros |= axis_macros("Y", _bare(problem.down), tile.run_y) | axis_macros("X", _bare(problem.across), tile.run_x)
    bands = ceil_div(problem.result.rows, tile.rows)
    p.launch(
        _source(p, problem, source, result, **macros),
        "pool_fused",
        grid=problem.big.outer * bands * tile.strips,
        block=tile.threads,
        shared_bytes=tile.rows * tile.pitch * accumulator_type(problem.dtype).itemsize,
        in_=source,
        out=result,
        blend=p.blend,
        down=_weights(problem.down),
        across=_weights(problem.across),
        g={
            "in_rows": problem.source.rows,
            "in_columns": problem.source.columns,
            "out_rows": problem.result.rows,
            "out_columns": problem.result.columns,
            "strip_runs": tile.strip_runs,
            "pitch": tile.pitch,
            "strips": divisor(tile.strips),
            "bands": divisor(bands),
        },
    )


def _spread_and_fold(p: Planner, problem: Problem, dy: Buffer, dx: Buffer) -> None:
    down, across, (outer, rows, columns, inner) = problem.down, problem.across, problem.big
    images = Images(outer, down.before + rows + down.after, across.before + columns + across.after, inner)
    padded = p.scratch(images, accumulator_type(problem.dtype))
    bare_down, bare_across = (_bare(axis)._replace(before=0, after=0) for axis in (down, across))
    plan(p, problem._replace(down=bare_down, across=bare_across, result=images, blends=False), dy, padded)

    bands = ceil_div(rows, _FOLD_ROWS)
    items = outer * bands * columns * inner
    code = p.source(
        "pooling/fold_padding.cu",
        ELEMENT=dx.dtype,
        REFLECT=down.mode == "reflect",
        ROWS=_FOLD_ROWS,
        BLEND=problem.blends,
        WIDE_INDEX=needs_wide_index(items),
    )
    p.launch(
        code,
        "fold_padding",
        grid=ceil_div(items, _COLUMN_THREADS),
        block=_COLUMN_THREADS,
        padded=padded,
        out=dx,
        blend=p.blend,
        items=items,
        down={"pixels": divisor(rows), "before": down.before, "after": down.after},
        across={"pixels": divisor(columns), "before": across.before, "after": across.after},
        inner=divisor(inner),
        bands=divisor(bands),
    )
