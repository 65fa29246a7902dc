"""Folds the matches found on a scaled or rotated image into an accumulator on the original."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.errors import name_owner
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Op, Planner, ceil_div, divisor, on_device

_FIELDS, _SCORE = 6, 4
_THREADS = 128


@dataclass(frozen=True)
class Merge(Op):
    """(x, y) in the original is at (a x + b y + c, d x + e y + f) in the transformed image.

    `farthest` caps the squared distance of the nearest candidate.
    """

    offset: int
    step: int

    results = ("merged",)

    def infer(self, corres: ArraySpec, merged: ArraySpec) -> ArraySpec:
        for records in (corres, merged):
            records.require_type(np.float32)
            if records.shape[2:] != (_FIELDS,):
                raise ValueError(f"{records.name} has shape {records.shape}, but must be (rows, columns, 6)")
        return merged

    def reference(
        self,
        corres: Array,
        merged: Array,
        *,
        a: float,
        b: float,
        c: float,
        d: float,
        e: float,
        f: float,
        farthest: float,
    ) -> Array:
        if not corres.size:
            return merged
        y, x = np.indices(merged.shape[:2], np.float64) * self.step + self.step // 2
        rows, columns = corres.shape[:2]
        row, column = (np.trunc(0.5001 + place / 4) for place in (d * x + e * y + f, a * x + b * y + c))
        candidates, distances = [], []
        for r, s in product((row - 1, row, row + 1), (column - 1, column, column + 1)):
            exists = (r >= 0) & (r < rows) & (s >= 0) & (s < columns)
            records = corres[np.where(exists, r, 0).astype(np.intp), np.where(exists, s, 0).astype(np.intp)]
            d2 = (records[..., self.offset] - x) ** 2 + (records[..., self.offset + 1] - y) ** 2
            candidates.append(records)
            distances.append(np.where(exists, d2, np.nan))
        nearest = np.fmin.reduce(distances, initial=farthest)
        for records, d2 in zip(candidates, distances, strict=True):
            better = (d2 <= 4 * nearest) & (records[..., _SCORE] > merged[..., _SCORE])
            merged[better] = records[better]
        return merged

    def plan(self, p: Planner, corres: Buffer, merged: Buffer) -> None:
        count = prod(merged.shape[:2])
        p.launch(
            p.source("pyramid/merge_matches.cu", WIDE_INDEX=True),
            "merge_matches",
            grid=ceil_div(count, _THREADS),
            block=_THREADS,
            corres=corres,
            merged=merged,
            merge={
                "inverse": [[p.scalar(name) for name in row] for row in ("abc", "def")],
                "farthest": p.scalar("farthest"),
                "step": self.step,
                "half_step": self.step // 2,
                "rows": corres.shape[0],
                "columns": corres.shape[1],
                "offset": self.offset,
                "count": count,
                "merged_columns": divisor(merged.shape[1]),
            },
        )


def _entries(rot: Any) -> bytes:
    if on_device(rot):
        raise TypeError("rot is on a device, but must be a host array. Copy it there first")
    matrix = np.asarray(rot)
    if matrix.dtype.kind not in "iuf":
        raise TypeError(f"rot has type {matrix.dtype}, but must hold real numbers")
    if matrix.shape != (3, 3):
        raise ValueError(f"rot has shape {matrix.shape}, but must be (3, 3)")
    return matrix.astype(np.float64).tobytes()


@lru_cache(maxsize=256)  # These checks take longer than the rest of a call.
def _scalars(entries: bytes) -> dict[str, Any]:
    """Return `Merge`'s scalars for a matrix from transformed to original coordinates."""
    rot = np.frombuffer(entries).reshape(3, 3)
    if not np.isfinite(rot).all():
        raise ValueError(f"rot is {rot.tolist()}, but must be finite")
    (a, b, c), (d, e, f), (_, _, one) = rot.tolist()
    if not (determinant := (a * e - b * d) * one) > 0:
        raise ValueError(f"the determinant of rot is {determinant}, but must be positive")
    if not np.allclose(rot[2], (0, 0, 1), atol=1e-6):
        raise ValueError(f"the last row of rot is {rot[2].tolist()}, but must be [0, 0, 1]")
    adjugate = {"a": e, "b": -b, "c": b * f - c * e, "d": -d, "e": a, "f": c * d - a * f}
    return {name: entry / determinant for name, entry in adjugate.items()} | {"farthest": 64 * determinant}


class MergeMatches(Layer[Merge]):
    """Gives each cell of an accumulator the best of the matches that lie near it.

    Cells are `step` pixels apart. A record is `x1 y1 x2 y2 score code`, and its point at `offset`, 0 or 2, is the one
    that lies in this image.
    """

    def __init__(self, offset: int, step: int) -> None:
        check = Checker(self)
        self.offset = check.integer("offset", offset, least=0)
        if self.offset not in (0, 2):
            raise ValueError(check.complaint("offset", offset, "0 or 2"))
        self.step = check.integer("step", step)
        if self.step >= 2**31:
            raise ValueError(check.complaint("step", step, "below 2^31"))
        super().__init__(Merge(self.offset, self.step))

    def fprop(self, corres: Any, rot: Any, merged: Any) -> Any:
        """Update `merged` in place, and return it.

        `corres` has a record for each 4 x 4 block of the transformed image, in the original's coordinates. `rot` is a
        3 x 3 affine matrix on the host, from transformed to original coordinates.
        """
        try:
            scalars = _scalars(_entries(rot))
        except (ValueError, TypeError) as error:
            name_owner(error, type(self).__name__)
            raise
        return super().fprop(corres, merged, **scalars)
