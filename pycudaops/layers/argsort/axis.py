"""Sorts along any axis, by moving it to the end and back."""

from math import prod
from typing import NamedTuple

from numpy.typing import DTypeLike

from pycudaops.core.elements import Shape
from pycudaops.extend import Buffer, Planner, bits_type, ceil_div, divisor

_THREADS, _TILE_BITS = 256, 11
_TILE = 1 << _TILE_BITS
_BANKS = 32


class Axis(NamedTuple):
    """The sizes before an axis and after it, each merged into one."""

    outer: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, axis: int) -> "Axis":
        return cls(prod(shape[: axis % len(shape)]), prod(shape[axis % len(shape) + 1 :]))

    def as_matrix(self, array: Buffer) -> Buffer:
        """Return `array` with the shape of a row for each line along the axis. Its elements stay where they are."""
        return array.view((self.outer * self.inner, array.size // (self.outer * self.inner)))

    def rows_like(self, p: Planner, array: Buffer, dtype: DTypeLike | None = None) -> Buffer:
        """Return a matrix with a row for each line of `array` along the axis. It is `array` itself if that has them."""
        matrix = self.as_matrix(array)
        return matrix if self.inner == 1 else p.scratch(matrix.shape, array.dtype if dtype is None else dtype)

    def to_rows(self, p: Planner, array: Buffer) -> Buffer:
        rows = self.rows_like(p, array)
        if self.inner > 1 and array.size:
            _transpose(p, array, rows, self.outer, rows.shape[1], self.inner, is_last=False)
        return rows

    def from_rows(self, p: Planner, rows: Buffer, array: Buffer) -> None:
        """Finish an `array` whose `rows_like` have been written."""
        if self.inner > 1:
            _transpose(p, rows, array, self.outer, self.inner, rows.shape[1], is_last=True)


def _transpose(
    p: Planner, source: Buffer, result: Buffer, matrices: int, rows: int, columns: int, *, is_last: bool
) -> None:
    # A tile is as square as the shape allows. What is left of it goes to the longer axis, and then to more matrices.
    most_row_bits, most_column_bits = (rows - 1).bit_length(), (columns - 1).bit_length()
    row_bits = min(most_row_bits, max((_TILE_BITS + 1) // 2, _TILE_BITS - most_column_bits))
    column_bits = min(most_column_bits, _TILE_BITS - row_bits)
    down, across = ceil_div(rows, 1 << row_bits), ceil_div(columns, 1 << column_bits)
    # The padding puts the rows that a warp reads together in different banks.
    pitch = (1 << column_bits) + (max(_BANKS >> row_bits, 1) if 1 << column_bits >= _BANKS else 1)
    blends = is_last and p.blends
    p.launch(
        p.source(
            "argsort/transpose.cu",
            IN_ELEMENT=source.dtype if blends else bits_type(source.dtype),
            OUT_ELEMENT=result.dtype if blends else bits_type(result.dtype),
            BLEND=blends,
            ITEMS=_TILE // _THREADS,
            THREADS=_THREADS,
        ),
        "transpose",
        grid=ceil_div(matrices, _TILE >> row_bits + column_bits) * down * across,
        block=_THREADS,
        shared_bytes=(_TILE >> column_bits) * pitch * source.itemsize,
        in_=source,
        out=result,
        blend=p.blend,
        t={
            "matrices": matrices,
            "rows": rows,
            "columns": columns,
            "row_bits": row_bits,
            "column_bits": column_bits,
            "pitch": pitch,
            "tiles_down": divisor(down),
            "tiles_across": divisor(across),
        },
    )
