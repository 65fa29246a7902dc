"""Plans the one scatter that is both a splat and warping's gradient: by atomics, or in a fixed order."""

from typing import Any, NamedTuple

import numpy as np

from pycudaops.extend import Buffer, Planner, accumulator_type, ceil_div, divisor, vector_width
from pycudaops.layers.argsort.groups import GROUP_LIMIT, Groups, plan_groups
from pycudaops.layers.warp.taps import FlowOp, WarpTuning, whole_pixel_tuning

_THREADS = 256
_LOADED_AHEAD = 4  # channels
_GATHERED_TOGETHER = 8  # channels


class Weighting(NamedTuple):
    """Each term is multiplied by its pixel's weight, and divided by `eps` plus the total where it lands."""

    weights: Buffer | None = None
    totals: Buffer | None = None
    eps: float = 0.0


_UNWEIGHTED = Weighting()


class Scatter:
    """Scatters any number of arrays along one flow. In a fixed order, they all use one sort."""

    def __init__(self, p: Planner, op: FlowOp, flow: Buffer) -> None:
        self._p, self._op, self._flow = p, op, flow
        self._groups: Groups | None = None

    def splat(self, terms: Buffer, out: Buffer, weighting: Weighting = _UNWEIGHTED) -> None:
        if self._op.deterministic:
            self._in_order(terms, out, weighting)
        else:
            self._by_atomics(terms, out, weighting)

    def warp_gradient(self, dy: Buffer, x: Buffer, dx: Buffer | None, dflow: Buffer | None) -> None:
        if dx and self._op.deterministic:
            self._in_order(dy, dx, _UNWEIGHTED)
            dx = None
        if dx or dflow:
            self._by_atomics(dy, dx, _UNWEIGHTED, x, dflow)

    def _by_atomics(
        self,
        terms: Buffer,
        out: Buffer | None,
        weighting: Weighting,
        x: Buffer | None = None,
        dflow: Buffer | None = None,
    ) -> None:
        p, op, wide = self._p, self._op, accumulator_type(terms.dtype)
        sums = out if out is None or wide == out.dtype else p.scratch(out.shape, wide)
        width = vector_width(wide.itemsize, out.alignment * wide.itemsize // out.itemsize) if out else 1
        batch, blocks = 1 if dflow else _LOADED_AHEAD, 5 if terms.itemsize <= 4 else 3
        tuning = whole_pixel_tuning(op.sizes(terms)[1], op.is_planar, batch, blocks)._replace(width=width)
        wants = {"WANTS_SUMS": out is not None, "WANTS_DFLOW": dflow is not None}
        code = op.source(p, "scatter", terms, self._flow, tuning, WEIGHTED=weighting.weights is not None, **wants)
        flat: dict[str, Any] = {"grid": max(ceil_div(terms.size, _THREADS * width), 1), "block": _THREADS}
        if out:
            p.launch(code, "clear_sums", sums=sums, count=terms.size, **flat)
        arrays = {"terms": terms, "flow": self._flow, "sums": sums, "x": x, "dflow": dflow, **weighting._asdict()}
        p.launch(code, "scatter", **arrays, **op.geometry(terms, tuning))
        if sums is not out:
            p.launch(code, "round_sums", sums=sums, out=out, count=terms.size, **flat)

    def _in_order(self, terms: Buffer, out: Buffer, weighting: Weighting) -> None:
        p, op, flow = self._p, self._op, self._flow
        count, channels, rows, columns = op.sizes(terms)
        if not channels:
            return
        pixels, cells = count * rows * columns, count * (rows + 1) * (columns + 1)
        if cells >= GROUP_LIMIT:
            raise ValueError(f"flow has shape {flow.shape}, but to be deterministic it must have under 2^31 pixels")
        tuning = WarpTuning(1, min(channels, _GATHERED_TOGETHER), batch=1, channels_each=channels, blocks=1)
        code = op.source(p, "scatter_in_order", terms, flow, tuning, WEIGHTED=weighting.weights is not None)
        parts = ceil_div(channels, tuning.width)
        common: dict[str, Any] = {
            "block": _THREADS,
            "flow": flow,
            "numbering": {"rows": divisor(rows), "columns": divisor(columns), "parts": divisor(parts), "cells": cells},
            "images": op.geometry(terms, tuning)["images"],
        }
        if self._groups is None:
            keys = p.scratch(pixels, np.uint32)
            p.launch(code, "find_cells", grid=ceil_div(pixels, _THREADS), keys=keys, count=pixels, **common)
            self._groups = plan_groups(p, keys, cells)
        p.launch(
            code,
            "gather_cells",
            grid=ceil_div(pixels * parts, _THREADS),
            terms=terms,
            out=out,
            order=self._groups.order,
            starts=self._groups.starts,
            count=pixels * parts,
            **weighting._asdict(),
            **common,
        )
