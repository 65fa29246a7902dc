"""Plans for the two kernels of cuda/pooling/gaussian_pool.cu, given a `Tiling`."""

from math import gcd
from typing import Any, NamedTuple

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, round_up
from pycudaops.layers.pooling import weights
from pycudaops.layers.pooling.problem import Problem
from pycudaops.layers.pooling.reference import AxisFilter

MAX_TAPS = 16
_MAX_WEIGHT_BYTES = 1792  # Two of these, and the rest, must fit in the 4 KB of a launch's arguments.
_MAX_OVERSHOOT = 512  # Columns by which a run and its windows can pass the edge of the image.


class Tiling(NamedTuple):
    """How the work is shared out. Runs count windows, and `bands` is 0 for the direct kernel."""

    channels: int
    run_y: int
    run_x: int
    ahead: int  # rows fetched before they are needed
    resident_blocks: int  # of 256 threads on each multiprocessor, which caps the registers
    threads: int = 128
    bands: int = 0  # in a tile
    strip_runs: int = 0  # across a tile
    flat_width: int = 0  # elements that a thread of a tile filters down
    slice: int = 0  # the channels in a tile, if not all
    staged_in: bool = False  # whether a tile's input arrives through shared memory
    staged_out: bool = False  # whether its output leaves that way


def supports(problem: Problem) -> bool:
    """Whether the filters fit in registers, and the offsets within a band fit in 32 bits."""
    accumulator_bytes = accumulator_type(problem.dtype).itemsize
    for axis in (problem.down, problem.across):
        taps = weights.tap_count(axis)
        if (
            max(taps, axis.stride) > MAX_TAPS
            or (2 * weights.edge(axis) + 1) * taps * accumulator_bytes > _MAX_WEIGHT_BYTES
        ):
            return False
    big = problem.big
    padded_length = (big.columns + _MAX_OVERSHOOT) * big.inner
    return big.size > 0 and not needs_wide_index(2 * big.rows, 2 * padded_length)


def inputs_behind(axis: AxisFilter, backward: bool) -> int:
    """Return the kernels' `Axis::behind`."""
    lead = axis.before + weights.reach(axis)
    return (weights.tap_count(axis) - 1 - lead) // axis.stride if backward else lead


def inputs_per_run(axis: AxisFilter, run: int, backward: bool) -> int:
    """Return the kernels' `Axis::inputs`."""
    if backward:
        return inputs_behind(axis, True) + (run * axis.stride - 1 + inputs_behind(axis, False)) // axis.stride + 1
    return (run - 1) * axis.stride + weights.tap_count(axis)


def count_runs(problem: Problem, run_y: int, run_x: int) -> tuple[int, int]:
    """Return the runs down an image and across it."""
    step_y, step_x = (problem.down.stride, problem.across.stride) if problem.backward else (1, 1)
    return ceil_div(problem.result.rows, run_y * step_y), ceil_div(problem.result.columns, run_x * step_x)


class TileShape(NamedTuple):
    margin: int
    pitch: int
    vectors: int
    sum_bytes: int  # of the rows that lie between the two filters
    staged_bytes: int

    @property
    def band_bytes(self) -> int:
        return self.sum_bytes + self.staged_bytes


def across_first(problem: Problem) -> bool:
    """Whether a tile filters across before it filters down, so that the output is its flat side."""
    return problem.backward and problem.across.stride > 1


def _shared_width(problem: Problem, tiling: Tiling) -> int:
    """Return the elements in one access to shared memory by the filter across."""
    dense = tiling.channels == problem.big.inner
    step = tiling.channels * (tiling.run_x * problem.across.stride if dense else 1)
    return gcd(VECTOR_BYTES // accumulator_type(problem.dtype).itemsize, step)


def tile_shape(problem: Problem, tiling: Tiling) -> TileShape:
    """Lay out one band in shared memory."""
    across, inner, dtype = problem.across, tiling.slice or problem.big.inner, problem.dtype
    unit = max(tiling.flat_width, _shared_width(problem, tiling))  # Rows start where a vector of either kind can.
    windows = tiling.strip_runs * tiling.run_x
    out_rows = tiling.run_y * (problem.down.stride if problem.backward else 1)
    if across_first(problem):
        rows, margin = inputs_per_run(problem.down, tiling.run_y, backward=True), 0
        used = windows * across.stride * inner
    else:
        behind = inputs_behind(across, problem.backward)
        rows, margin = out_rows, round_up(behind * inner, unit)
        used = margin + (inputs_per_run(across, windows, problem.backward) - behind) * inner
    pitch = round_up(used, unit)
    staged = out_rows * problem.result.length if tiling.staged_out else 0
    if tiling.staged_in:
        unused = 0 if problem.backward else problem.down.stride - 1  # rows at the foot of an image, in no window
        in_rows = inputs_per_run(problem.down, tiling.run_y, problem.backward) + unused
        staged = max(staged, in_rows * problem.source.length)
    staged_bytes = staged and staged * dtype.itemsize + 2 * VECTOR_BYTES
    sum_bytes = rows * pitch * accumulator_type(dtype).itemsize
    return TileShape(margin, pitch, ceil_div(used, tiling.flat_width), sum_bytes, staged_bytes)


def axis_macros(name: str, axis: AxisFilter, run: int) -> dict[str, int]:
    """Return the arguments of the kernels' `Axis`."""
    values = {"WINDOW": len(axis.taps), "STRIDE": axis.stride, "PAD": axis.before, "RUN": run}
    values |= {"EDGE": weights.edge(axis), "REACH": weights.reach(axis)}
    return {f"{key}_{name}": value for key, value in values.items()}


def _macros(problem: Problem, tiling: Tiling, groups: int) -> dict[str, Any]:
    """Return the macros that both kernels need. A pixel's channels are shared among `groups` threads."""
    inner = problem.source.inner
    # What divides the offset of every run's first element, on each side.
    small_step = tiling.run_x * inner if groups == 1 else tiling.channels
    big_step = small_step * problem.across.stride if groups == 1 else tiling.channels
    steps = [small_step, big_step] if problem.backward else [big_step, small_step]
    if tiling.bands:
        steps[across_first(problem)] = tiling.flat_width
    in_width, out_width = problem.access_widths(*steps)
    return {
        "ELEMENT": problem.dtype,
        "BACKWARD": problem.backward,
        "BLEND": problem.blends,
        "TILED": tiling.bands > 0,
        "CHANNELS": tiling.channels,
        "INNER": inner if groups == 1 else 0,
        "IN_WIDTH": in_width,
        "OUT_WIDTH": out_width,
        "AHEAD": tiling.ahead,
        "RESIDENT_BLOCKS": tiling.resident_blocks,
        **axis_macros("Y", problem.down, tiling.run_y),
        **axis_macros("X", problem.across, tiling.run_x),
    }


def plan(p: Planner, problem: Problem, tiling: Tiling, source: Buffer, result: Buffer) -> None:
    inner = problem.source.inner
    row_runs, runs = count_runs(problem, tiling.run_y, tiling.run_x)
    bands, groups = problem.source.outer * row_runs, (tiling.slice or inner) // tiling.channels
    items = bands * runs * groups
    macros: dict[str, Any] = _macros(problem, tiling, groups) | {"WIDE_INDEX": needs_wide_index(items)}
    arguments: dict[str, Any] = {
        "in": source,
        "out": result,
        "blend": p.blend,
        "down": weights.struct(problem.down, problem.big.rows),
        "across": weights.struct(problem.across, problem.big.columns),
        "g": {
            "in_rows": problem.source.rows,
            "in_length": problem.source.length,
            "out_rows": problem.result.rows,
            "out_length": problem.result.length,
            "inner": inner,
            "groups": divisor(groups),
            "runs": divisor(tiling.strip_runs or runs),
            "row_runs": divisor(row_runs),
        },
    }
    if not tiling.bands:
        code = p.source("pooling/gaussian_pool.cu", **macros)
        p.launch(
            code, "pool_direct", grid=ceil_div(items, tiling.threads), block=tiling.threads, items=items, **arguments
        )
        return

    code = p.source(
        "pooling/gaussian_pool.cu",
        FLAT_WIDTH=tiling.flat_width,
        SHARED_WIDTH=_shared_width(problem, tiling),
        STAGED_IN=tiling.staged_in,
        STAGED_OUT=tiling.staged_out,
        ACROSS_FIRST=across_first(problem),
        SLICE=tiling.slice,
        **macros,
    )
    shape = tile_shape(problem, tiling)
    strips, slices = ceil_div(runs, tiling.strip_runs), ceil_div(inner, tiling.slice or inner)
    p.launch(
        code,
        "pool_tiled",
        grid=slices * strips * ceil_div(bands, tiling.bands),
        block=tiling.threads,
        shared_bytes=tiling.bands * shape.band_bytes,
        all_bands=bands,
        tile={
            "bands": tiling.bands,
            "spare": round_up(tiling.bands * shape.sum_bytes, VECTOR_BYTES),
            "pitch": shape.pitch,
            "margin": shape.margin,
            "slices": divisor(slices),
            "strips": divisor(strips),
            "vectors": divisor(shape.vectors),
        },
        **arguments,
    )
