"""Brings b into line with a, across a turn or a zoom that is too large for the search, and takes the flow back.

An alignment is one affine motion from a to b, as a model about pixel (0, 0). Each pair has one, which may be zeros.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import ArraySpec, Buffer, Op, Planner
from pycudaops.flow import grid

LEAST_SLOPE, MOST_ZOOM = 0.15, 8
"""The search needs no help below the first, which is a turn of 9 degrees or a zoom of 1.15."""

_MACROS = {"MOST_SAMPLES": MOST_ZOOM}


def is_wanted(slopes: Array) -> bool:
    """Whether a motion with these 2 x 2 slopes needs an alignment, and has one that can be undone."""
    return bool(LEAST_SLOPE < np.abs(slopes).max() < MOST_ZOOM and np.linalg.det(np.eye(2) + slopes) * MOST_ZOOM**2 > 1)


def _fields(alignments: Array) -> Array:
    return alignments.T[:6, :, None, None]


def _area(alignments: Array) -> Array:
    _, _, u_x, u_y, v_x, v_y = _fields(alignments)
    return np.asarray((1 + u_x) * (1 + v_y) - u_y * v_x)


def motion_at(alignments: Array, y: Array, x: Array) -> Array:
    (u, v, u_x, u_y, v_x, v_y), y, x = _fields(alignments), y.astype(np.float32), x.astype(np.float32)
    return np.stack([u + u_x * x + u_y * y, v + v_x * x + v_y * y], axis=-1)


def aligned_steps(alignments: Array, steps: Array) -> Array:
    """Take steps in b to the same steps in the aligned b."""
    (_, _, u_x, u_y, v_x, v_y), (u, v) = _fields(alignments), grid.channels(steps)
    area = _area(alignments)
    return np.stack([((1 + v_y) * u - u_y * v) / area, ((1 + u_x) * v - v_x * u) / area], axis=-1)


@dataclass(frozen=True)
class AlignFrame(Op):
    """Gives b's pixels on a's grid, and which of them are known. Those that lie outside b are not."""

    results = ("aligned", "aligned_known")

    def infer(self, pixels: ArraySpec, known: ArraySpec, alignments: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        return pixels, known

    def reference(self, pixels: Array, known: Array, alignments: Array) -> tuple[Array, Array]:
        (y, x), sums = grid.coordinates(pixels.shape), pixels.astype(np.float32)
        for n, side in enumerate(grid.nearest(np.sqrt(_area(alignments))).clip(1, MOST_ZOOM).ravel().tolist()):
            steps, one = (np.arange(side) + 0.5) / side - 0.5, np.s_[n : n + 1]
            offsets = np.array(list(product(steps, repeat=2)), np.float32)[:, ::-1]
            motions = (motion_at(alignments[one], y + offset[1], x + offset[0]) + offset for offset in offsets)
            sums[one] = sum(grid.bilinear(sums[one], y, x, motion) for motion in motions) / side**2
        return grid.nearest(sums), grid.is_set_at(known, motion_at(alignments, y, x))

    def plan(
        self, p: Planner, pixels: Buffer, known: Buffer, alignments: Buffer, aligned: Buffer, aligned_known: Buffer
    ) -> None:
        arrays: dict[str, Any] = {"in_": pixels, "in_known": known, "out": aligned, "out_known": aligned_known}
        grid.launch(p, grid.source(p, "align", _MACROS), "align_frame", pixels.shape, alignments=alignments, **arrays)


@dataclass(frozen=True)
class UndoAlignment(Op):
    """Takes the flows and masks between a and the aligned b to those between a and b."""

    results = ("whole_flow", "whole_valid")

    def infer(self, flow: ArraySpec, valid: ArraySpec, alignments: ArraySpec) -> tuple[ArraySpec, ArraySpec]:
        return flow, valid

    def reference(self, flow: Array, valid: Array, alignments: Array) -> tuple[Array, Array]:
        (y, x), (forward, backward) = grid.coordinates(flow.shape), np.split(flow, 2)
        to_aligned = aligned_steps(alignments, -motion_at(alignments, y, x))
        flows = (
            forward + motion_at(alignments, y + forward[..., 1], x + forward[..., 0]),
            to_aligned + grid.bilinear(backward, y, x, to_aligned),
        )
        masks = valid[: len(forward)], grid.is_set_at(valid[len(forward) :], to_aligned)
        return np.concatenate(flows), np.concatenate(masks)

    def plan(
        self, p: Planner, flow: Buffer, valid: Buffer, alignments: Buffer, whole_flow: Buffer, whole_valid: Buffer
    ) -> None:
        arrays: dict[str, Any] = {"in_": flow, "in_valid": valid, "out": whole_flow, "out_valid": whole_valid}
        grid.launch(p, grid.source(p, "align", _MACROS), "undo_alignment", flow.shape, alignments=alignments, **arrays)
