"""Which of the kernels in cuda/resize serves a problem, and with what tiles. The numbers were fitted on an H100."""

from typing import NamedTuple

from pycudaops.core.elements import DType
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import SharedLayout, ceil_div, round_up
from pycudaops.layers.resize.axis import Reach

_MOST_SHARED_BYTES = 96 * 1024  # This also keeps a tile's items below the 2^15 that the kernels' `Count` divides.
_SPAN = "i8"  # as large as the kernels' `Span`


class Problem(NamedTuple):
    """One pass over (images, planes, rows, columns, channels)."""

    depth: Reach
    down: Reach
    across: Reach
    is_volume: bool
    groups: int  # of `copies` images
    copies: int
    channels: int
    piece: int  # the channels in one access
    accumulator: DType
    itemsize: int

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.accumulator.itemsize

    @property
    def cell(self) -> int:
        return 4 if self.copies == 3 else self.copies


class Tile(NamedTuple):
    """Its sides count results. Unless the array is a volume, its `planes` are groups of images."""

    across_first: bool
    planes: int
    rows: int
    columns: int
    channels: int
    passes: int
    threads: int


class Aim(NamedTuple):
    threads: int
    middle_bytes: int
    length: int
    channels: int
    planes: int
    passes: int


def _evenly(total: int, most: int, unit: int = 1) -> int:
    """Return the multiple of `unit` that cuts `total` into as many parts as `most` does, but into equal ones."""
    return total if total <= most else round_up(ceil_div(total, ceil_div(total, max(most // unit, 1) * unit)), unit)


def _row_values(problem: Problem, across_first: bool, columns: int, channels: int) -> int:
    """Return the values in a row of the array between the two filters. cuda/resize/filter.cuh lays it out."""
    across = problem.across
    if not across_first:  # A row is widened to whole vectors at both ends.
        columns = min(across.sources_of(columns) + 2 * (problem.vector - 1) * (problem.piece == 1), across.sources)
    cells = columns * channels
    return (cells + cells // 8 if problem.cell == problem.vector else cells) * problem.cell


def shared_layout(problem: Problem, tile: Tile) -> SharedLayout:
    rows, real = problem.down.sources_of(tile.rows) if tile.across_first else tile.rows, problem.accumulator
    planes = tile.planes * problem.is_volume
    return SharedLayout(
        middle=(tile.planes * rows * _row_values(problem, tile.across_first, tile.columns, tile.channels), real),
        depth_spans=(planes, _SPAN),
        depth_weights=(planes * problem.depth.sources_of(1), real),
        down_spans=(tile.rows, _SPAN),
        down_weights=(tile.rows * problem.down.sources_of(1), real),
        across_spans=(tile.columns, _SPAN),
        across_weights=(tile.columns * problem.across.sources_of(1), real),
    )


def shaped(problem: Problem, across_first: bool, aim: Aim) -> Tile:
    down, across, values = problem.down, problem.across, aim.middle_bytes // problem.accumulator.itemsize
    channels = _evenly(problem.channels, aim.channels, problem.piece)
    columns = max(aim.length // channels, 1)
    if across_first:
        columns = _evenly(across.results, columns, problem.vector if problem.piece == 1 else 1)
    else:
        columns = _evenly(across.results, min(across.results_from(columns), columns))
    row = _row_values(problem, across_first, columns, channels)
    rows = max(values // (row * aim.planes), 1)
    rows = _evenly(down.results, down.results_from(rows) if across_first else rows)
    area = row * (down.sources_of(rows) if across_first else rows)
    planes = _evenly(problem.depth.results if problem.is_volume else problem.groups, max(values // area, 1))
    return Tile(across_first, planes, rows, columns, channels, aim.passes, aim.threads)


def choose(problem: Problem, shared_bytes: int) -> Tile | None:
    down, across = problem.down, problem.across
    across_first = (down.results, across.results) >= (down.sources, across.sources)
    tile = shaped(problem, across_first, Aim(256, 32768, 256 if problem.channels == 1 else 1024, 64, 1, 2))
    return tile if shared_layout(problem, tile).nbytes <= min(shared_bytes, _MOST_SHARED_BYTES) else None


def unrolling(problem: Problem, kind: str, antialias: bool, backward: bool) -> dict[str, int]:
    taps = {"nearest": 1, "linear": 2, "cubic": 4, "area": 2}[kind]
    return dict(
        TAPS_A=taps,
        TAPS_B=max(taps, 2) if kind == "nearest" or not (backward or antialias) else 4,
        ACROSS_REPEATS_A=4,
        ACROSS_REPEATS_B=4,
        DOWN_REPEATS_A=4 // problem.cell,
        DOWN_REPEATS_B=4 // problem.cell,
        SINGLE_REPEATS=2,
        RESIDENT_BLOCKS=3,
    )


def most_copies(vector: int) -> int:
    return vector
