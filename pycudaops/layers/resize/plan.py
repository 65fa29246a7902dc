"""Plans for the kernels of cuda/resize/resize.cu."""

from functools import cache
from math import prod
from typing import Any

from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, needs_wide_index, vector_width
from pycudaops.layers.image import Volumes
from pycudaops.layers.resize import tiling
from pycudaops.layers.resize.axis import FIXED_TAPS, Axis
from pycudaops.layers.resize.problem import Packing, Problem, Tile

_AXES = "depth", "down", "across"
_DIRECT_THREADS = 256
_CACHE_LINE_BYTES = 128
_SETTING_UP = 0.7  # what it costs a thread to start a walk down a tile, in steps of that walk
_MOST_SIGNALS = 2**20  # in one image. Up to here float32 holds the middle of every row, so no row mixes with another.


def _packing(given: Volumes, source: Buffer, result: Buffer, blends: bool) -> Packing:
    accumulator = accumulator_type(source.dtype)
    vector = VECTOR_BYTES // accumulator.itemsize
    if vector_width(source.itemsize, min(source.alignment, result.alignment), given.inner, vector) == vector:
        return Packing(vector, 1, source.itemsize, accumulator)
    copies = min(given.outer, vector)
    overlaps = given.outer % copies  # The last group then repeats some images, which must not be blended twice.
    return Packing(1, 1 if blends and overlaps else copies, source.itemsize, accumulator)


def _pitches(array: Volumes, itemsize: int) -> dict[str, int]:
    row = array.length * itemsize
    return {"row": row, "plane": array.rows * row, "image": array.planes * array.rows * row}


@cache
def _unrolling_macros(packing: Packing, taps: int, is_fixed: bool) -> dict[str, Any]:
    few, many = (tiling.unrolling(packing, taps, has_many_taps)._asdict() for has_many_taps in (False, True))
    macros = {f"FEW_{name.upper()}": value for name, value in few.items()}
    return macros | {f"MANY_{name.upper()}": value for name, value in many.items()} | {"HAS_MANY_TAPS": not is_fixed}


def plan_resize(p: Planner, axes: list[Axis], layout: str, source: Buffer, result: Buffer, *, backward: bool) -> None:
    """`axes` are those of the layout's sides."""
    given, made = Volumes.of(source.shape, layout), Volumes.of(result.shape, layout)
    packing, last, is_volume = _packing(given, source, result, p.blends), axes[-1], len(axes) == 3
    if len(axes) == 1 and given.outer % packing.copies == 0 and given.outer <= _MOST_SIGNALS:
        # A thread walks down rows with the same weights, so signals become the rows of one group of images.
        given, made = (each._replace(outer=packing.copies, rows=each.outer // packing.copies) for each in (given, made))
    axes = [last.unchanged(side) for side in (1, given.rows)[: 3 - len(axes)]] + axes

    source_width = vector_width(source.itemsize, source.alignment, given.length, packing.vector)
    problem = Problem(
        depth=axes[0].reach(backward),
        down=axes[1].reach(backward),
        across=last.reach(backward),
        is_volume=is_volume,
        groups=ceil_div(given.outer, packing.copies),
        channels=given.inner,
        packing=packing,
        source_width=source_width if source_width == packing.vector else 1,
        result_width=vector_width(result.itemsize, result.alignment, made.length, packing.vector),
        taps=FIXED_TAPS.get(last.kind, 2),
        is_fixed=last.has_fixed_taps and not backward,
    )
    code = p.source(
        "resize/resize.cu",
        ELEMENT=source.dtype,
        POSITION=last.precision,
        MODE=last.kind,
        ANTIALIAS=last.antialias,
        BACKWARD=backward,
        VOLUME=is_volume,
        PLANAR=given.inner == 1,
        PIECE=packing.piece,
        COPIES=packing.copies,
        BLEND=p.blends,
        WIDE_INDEX=needs_wide_index(source.nbytes, result.nbytes),
        SINGLE_REPEATS=tiling.SINGLE_REPEATS,
        **_unrolling_macros(packing, problem.taps, problem.is_fixed),
    )
    pitches = {"source": _pitches(given, source.itemsize), "result": _pitches(made, source.itemsize)}
    arrays = {**pitches, "images": given.outer, "channels": given.inner}
    if tile := tiling.choose(problem, p.limits):
        kernel, arguments = (
            "resize_many_taps" if problem.has_many_taps else "resize_few_taps",
            _tiled(problem, axes, tile),
        )
    else:
        kernel, arguments = "resize_directly", _direct(problem, axes)
    p.launch(code, kernel, source=source, result=result, blend=p.blend, arrays=arrays, **arguments)


def _direct(problem: Problem, axes: list[Axis]) -> dict[str, Any]:
    counts = {"planes": problem.depth.results, "rows": problem.down.results, "columns": problem.across.results}
    counts["pieces"] = problem.channels // problem.packing.piece
    items = problem.groups * prod(counts.values())
    boxes: dict[str, Any] = {name: axis.struct() for name, axis in zip(_AXES, axes, strict=True)}
    boxes |= {name: divisor(count) for name, count in counts.items()} | {"items": items}
    return {"grid": ceil_div(items, _DIRECT_THREADS), "block": _DIRECT_THREADS, "boxes": boxes}


def _lanes(tile: Tile, pieces: int, across: int, steps: int) -> dict[str, Any]:
    """Return the `Lanes` of a filter. One thread alone would take `steps` to walk down the tile."""
    walks = pieces * across * tile.planes

    def cost(down: int) -> float:
        return ceil_div(walks * down, tile.threads) * (ceil_div(steps, down) + _SETTING_UP)

    best = min((min(max(rounds * tile.threads // walks, 1), steps) for rounds in (1, 2, 3)), key=cost)
    down = ceil_div(steps, ceil_div(steps, best))  # These are as fast, and may be fewer.
    return {"across": divisor(across), "down": divisor(down), "items": walks * down}


def _work(problem: Problem, tile: Tile) -> dict[str, Any]:
    """Return the fields of `Tiling` that share out a tile's work among its threads."""
    piece, elements = problem.packing.piece, problem.row_elements(tile.columns, tile.channels)
    unrolling, pieces = tiling.unrolling(problem.packing, problem.taps, problem.has_many_taps), tile.channels // piece
    width = tiling.across_width(problem)
    steps = tile.rows if width > 1 else ceil_div(tile.rows, unrolling.across_repeats)
    if piece > 1:
        down = _lanes(tile, pieces, ceil_div(elements // tile.channels, unrolling.down_repeats), tile.rows)
        across = _lanes(tile, pieces, tile.columns, steps)
    else:  # A row is flat.
        repeats = unrolling.down_repeats if problem.source_width > 1 else tiling.SINGLE_REPEATS
        down = _lanes(tile, 1, ceil_div(elements, problem.source_width * repeats), tile.rows)
        across = _lanes(tile, 1, tile.columns * pieces // width, steps)
    lines, rows = ceil_div(elements * problem.packing.itemsize, _CACHE_LINE_BYTES), problem.down.sources_of(tile.rows)
    fetched = lines * rows * tile.planes if tile.prefetches else 0
    return {
        "pieces": divisor(pieces),
        "source_width": problem.source_width,
        "result_width": width,
        "fetching": {"across": divisor(lines), "down": divisor(rows), "items": fetched},
        "filtering_down": down,
        "filtering_across": across,
    }


def _tiled(problem: Problem, axes: list[Axis], tile: Tile) -> dict[str, Any]:
    shared, row_bytes = problem.shared_layout(tile), problem.row_bytes(tile.columns, tile.channels)
    groups, slices = tile.passes * (1 if problem.is_volume else tile.planes), ceil_div(problem.channels, tile.channels)
    blocks, fields = slices * ceil_div(problem.groups, groups), _work(problem, tile)
    for name, axis, extent in zip(_AXES, axes, (tile.planes, tile.rows, tile.columns), strict=True):
        blocks *= (tiles := ceil_div(getattr(problem, name).results, extent))
        starts = {"spans": shared.starts[f"{name}_spans"], "weights": shared.starts[f"{name}_weights"]}
        fields[name] = {"axis": axis.struct(), "tiles": divisor(tiles), "extent": extent, **starts}
    fields |= {"slices": divisor(slices), "groups": groups, "middle": shared.starts["middle"]}
    fields |= {"middle_row": row_bytes, "middle_plane": row_bytes * tile.rows}
    return {"grid": blocks, "block": tile.threads, "shared_bytes": shared.nbytes, "tiling": fields}
