"""Folds the matches found on a scaled or rotated image into an accumulator on the original."""

import struct
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Launch, Plan, Slot, Source, ceil_div
from pycudaops.layers.base import Layer, Operands, Result, Task
from pycudaops.runtime.arrays import Form, on_device, view

_FIELDS, _SCORE = 6, 4


class _Merge(NamedTuple):
    offset: int
    step: int
    inverse: tuple[float, ...]  # the first two rows
    farthest: float  # the cap on the nearest candidate's squared distance

    def apply(self, corres: Array, merged: Array) -> Array:
        if not corres.size:
            return merged
        y, x = np.indices(merged.shape[:2], np.float64) * self.step + self.step // 2
        (rows, columns), (across, down) = corres.shape[:2], np.reshape(self.inverse, (2, 3))
        row, column = (np.trunc(0.5001 + (a * x + b * y + c) / 4) for a, b, c in (down, across))
        candidates, distances = [], []
        for r, s in product((row - 1, row, row + 1), (column - 1, column, column + 1)):
            exists = (r >= 0) & (r < rows) & (s >= 0) & (s < columns)
            records = corres[np.where(exists, r, 0).astype(np.intp), np.where(exists, s, 0).astype(np.intp)]
            d2 = (records[..., self.offset] - x) ** 2 + (records[..., self.offset + 1] - y) ** 2
            candidates.append(records)
            distances.append(np.where(exists, d2, np.nan))
        nearest = np.fmin.reduce(distances, initial=self.farthest)
        for records, d2 in zip(candidates, distances, strict=True):
            better = (d2 <= 4 * nearest) & (records[..., _SCORE] > merged[..., _SCORE])
            merged[better] = records[better]
        return merged

    def plan(self, operands: Operands) -> Plan:
        corres, merged, _ = operands.shapes
        count, reals = prod(merged[:2]), (*self.inverse, self.farthest, self.step, self.step // 2)
        merge = struct.pack("=9d4q", *reals, *corres[:2], self.offset, count) + divisor(merged[1])
        code = Source.of("merge_matches.cu", {"WIDE_INDEX": True})
        return Plan((Launch(code, "merge_matches", ceil_div(count, 128), 128, (Slot(0), Slot(2), merge)),))


class MergeMatches(Layer):
    """Gives each cell of an accumulator the best of the matches that lie near it.

    Cells are `step` pixels apart. A record is `x1 y1 x2 y2 score code`, and its point at `offset`, 0 or 2, is the one
    that lies in this image.
    """

    def __init__(self, offset: int, step: int) -> None:
        super().__init__()
        self.offset = self._check.integer("offset", offset, least=0)
        if self.offset not in (0, 2):
            raise ValueError(self._check.complaint("offset", offset, "0 or 2"))
        self.step = self._check.integer("step", step)
        if self.step >= 2**31:
            raise ValueError(self._check.complaint("step", step, "below 2^31"))

    def fprop(self, corres: Any, rot: Any, merged: Any) -> Any:
        """Update `merged` in place, and return it.

        `corres` has a record for each 4 x 4 block of the transformed image, in the original's coordinates. `rot` is a
        3 x 3 affine matrix on the host, from transformed to original coordinates.
        """
        views = view(corres, self._name, "corres"), view(merged, self._name, "merged")
        return self._call(MergeMatches._forward, self._entries(rot), views, (merged,))[0]

    def _entries(self, rot: Any) -> bytes:
        if on_device(rot):
            raise TypeError(f"{self._name}: rot is on a device, but must be a host array. Copy it there first")
        matrix = np.asarray(rot)
        if matrix.dtype.kind not in "iuf":
            raise TypeError(f"{self._name}: rot has type {matrix.dtype}, but must hold real numbers")
        if matrix.shape != (3, 3):
            raise ValueError(f"{self._name}: rot has shape {matrix.shape}, but must be (3, 3)")
        return matrix.astype(np.float64).tobytes()

    def _forward(self, entries: bytes, blend: bool, corres: Form, merged: Form) -> Task:
        for name, records in (("corres", corres), ("merged", merged)):
            self._require_type(name, records, np.float32)
            if records.shape[2:] != (_FIELDS,):
                raise ValueError(f"{self._name}: {name} has shape {records.shape}, but must be (rows, columns, 6)")
        rot = np.frombuffer(entries).reshape(3, 3)
        if not np.isfinite(rot).all():
            raise ValueError(self._check.complaint("rot", rot.tolist(), "finite"))
        (a, b, c), (d, e, f), (_, _, one) = rot.tolist()
        if not (determinant := (a * e - b * d) * one) > 0:
            raise ValueError(self._check.complaint("the determinant of rot", determinant, "positive"))
        if not np.allclose(rot[2], (0, 0, 1), atol=1e-6):
            raise ValueError(self._check.complaint("the last row of rot", rot[2].tolist(), "[0, 0, 1]"))
        inverse = tuple(entry / determinant for entry in (e, -b, b * f - c * e, -d, a, c * d - a * f))
        merge = _Merge(self.offset, self.step, inverse, 64 * determinant)
        results = (Result(merged.shape, merged.dtype),)
        inputs = {"corres": corres, "merged": merged}
        return Task(inputs, results, merge.apply, merge.plan, in_place="merged", out_name="merged")
