"""Plans for the kernels in cuda/resize."""

from math import prod
from typing import Any

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, vector_width
from pycudaops.layers.image import Volumes
from pycudaops.layers.resize import tiling
from pycudaops.layers.resize.axis import Axis
from pycudaops.layers.resize.tiling import Problem, Tile

_DIRECT_THREADS = 256
_MOST_SIGNALS = 2**20  # in one image. Up to here float32 holds the middle of every row, so each is copied exactly.


def _unchanged(like: Axis, side: int) -> Axis:
    mode, antialias = like.kind, like.antialias
    return Axis.of(side, side, 1.0, mode=mode, align_corners=False, antialias=antialias, precision=like.precision)


def _pitches(array: Volumes, itemsize: int) -> dict[str, int]:
    row = array.length * itemsize
    return {"row": row, "plane": array.rows * row, "image": array.planes * array.rows * row}


def plan_resize(p: Planner, axes: list[Axis], layout: str, source: Buffer, result: Buffer, *, backward: bool) -> None:
    given, made = Volumes.of(source.shape, layout), Volumes.of(result.shape, layout)
    itemsize, accumulator = source.itemsize, accumulator_type(source.dtype)
    vector = VECTOR_BYTES // accumulator.itemsize
    is_volume, across = len(axes) == 3, axes[-1]

    is_vector = vector_width(itemsize, min(source.alignment, result.alignment), given.inner, vector) == vector
    piece, copies = (vector, 1) if is_vector else (1, min(given.outer, tiling.most_copies(vector)))
    if p.blends and given.outer % copies:
        copies = 1  # Groups would overlap, and blend some results twice.
    if len(axes) == 1 and given.outer % copies == 0 and (rows := given.outer // copies) <= _MOST_SIGNALS:
        # A thread walks down rows with the same weights, so signals become the rows of a few images.
        given, made = (each._replace(outer=copies, rows=rows) for each in (given, made))
    axes = [_unchanged(across, side) for side in (1, given.rows)[: 3 - len(axes)]] + axes

    depth, down, across_reach = (axis.reach(backward) for axis in axes)
    groups = ceil_div(given.outer, copies)
    problem = Problem(depth, down, across_reach, is_volume, groups, copies, given.inner, piece, accumulator, itemsize)
    macros = {
        "ELEMENT": source.dtype,
        "POSITION": across.precision,
        "MODE": across.kind,
        "ANTIALIAS": across.antialias,
        "BACKWARD": backward,
        "VOLUME": is_volume,
        "PLANAR": given.inner == 1,
        "PIECE": piece,
        "COPIES": copies,
        "BLEND": p.blends,
        "WIDE_INDEX": needs_wide_index(source.nbytes, result.nbytes),
    }
    pitches = {"source": _pitches(given, itemsize), "result": _pitches(made, itemsize)}
    arrays = {**pitches, "images": given.outer, "channels": given.inner}
    arguments = {"source": source, "result": result, "blend": p.blend, "arrays": arrays}
    if tile := tiling.choose(problem, p.limits.shared_bytes):
        filtered_down, length = (result, made.length) if tile.across_first else (source, given.length)
        is_flat = tile.channels == given.inner
        has_vectors = is_flat and vector_width(itemsize, filtered_down.alignment, length, vector) == vector
        macros |= tiling.unrolling(problem, across.kind, across.antialias, backward)
        _plan_tiles(p, problem, axes, tile, has_vectors, macros, arguments)
    else:
        _plan_direct(p, problem, axes, macros, arguments)


def _plan_tiles(
    p: Planner,
    problem: Problem,
    axes: list[Axis],
    tile: Tile,
    has_vectors: bool,
    macros: dict[str, Any],
    arguments: dict[str, Any],
) -> None:
    shared, slices = tiling.shared_layout(problem, tile), ceil_div(problem.channels, tile.channels)
    groups = tile.passes * (1 if problem.is_volume else tile.planes)
    blocks, cuts = slices * ceil_div(problem.groups, groups), {}
    for name, axis, extent in zip(
        ("depth", "down", "across"), axes, (tile.planes, tile.rows, tile.columns), strict=True
    ):
        blocks *= (tiles := ceil_div(getattr(problem, name).results, extent))
        starts = {"spans": shared.starts[f"{name}_spans"], "weights": shared.starts[f"{name}_weights"]}
        cuts[name] = {"axis": axis.struct(), "tiles": divisor(tiles), "extent": extent, **starts}
    p.launch(
        p.source("resize/tiles.cu", **macros),
        "resize_across_first" if tile.across_first else "resize_down_first",
        grid=blocks,
        block=tile.threads,
        shared_bytes=shared.nbytes,
        tiling={
            **cuts,
            "slices": divisor(slices),
            "slice": tile.channels,
            "groups": groups,
            "has_vectors": int(has_vectors),
            "middle": shared.starts["middle"],
        },
        **arguments,
    )


def _plan_direct(
    p: Planner, problem: Problem, axes: list[Axis], macros: dict[str, Any], arguments: dict[str, Any]
) -> None:
    counts = {
        "planes": problem.depth.results,
        "rows": problem.down.results,
        "columns": problem.across.results,
        "pieces": problem.channels // problem.piece,
    }
    items = problem.groups * prod(counts.values())
    p.launch(
        p.source("resize/direct.cu", **macros),
        "resize_directly",
        grid=ceil_div(items, _DIRECT_THREADS),
        block=_DIRECT_THREADS,
        items=items,
        **{name: axis.struct() for name, axis in zip(("depth", "down", "across"), axes, strict=True)},
        **{name: divisor(count) for name, count in counts.items()},
        **arguments,
    )
