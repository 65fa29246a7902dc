"""One axis of a resize: its coordinates, and its weights in NumPy. cuda/resize/taps.cuh is the kernels' twin."""

from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import Array, DType

FIXED_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""Those of each output, unless it is antialiased."""

_ROUNDING = 2**-21  # of a side: the most by which float32 can misplace the two ends of a range of taps


class Axis(NamedTuple):
    """Output d lies at `(d + centre) * step - shift`, where input i lies at i. Its taps are within `support`."""

    inputs: int
    outputs: int
    kind: str  # "nearest", "linear", "cubic" or "area"
    antialias: bool
    precision: DType  # of positions
    step: float
    centre: float
    shift: float
    support: float

    @classmethod
    def of(
        cls,
        inputs: int,
        outputs: int,
        step: float,
        *,
        mode: str,
        align_corners: bool,
        antialias: bool,
        precision: DType,
    ) -> "Axis":
        kind, step = mode.removesuffix("-exact"), float(precision.type(step))
        support = (step + 1) / 2 if kind == "area" else FIXED_TAPS[kind] / 2 * (max(step, 1) if antialias else 1)
        # PyTorch's antialiasing takes only its step from `align_corners`.
        centre, shift = (0, 0) if align_corners and not antialias else (0 if mode == "nearest" else 0.5, 0.5)
        return cls(inputs, outputs, kind, antialias, precision, step, centre, shift, support)

    def unchanged(self, side: int) -> "Axis":
        """Return an axis of the same kind that copies its inputs."""
        return Axis.of(
            side, side, 1.0, mode=self.kind, align_corners=False, antialias=self.antialias, precision=self.precision
        )

    @property
    def inverse(self) -> float:
        return 1 / self.step if self.step else 0.0

    @property
    def has_fixed_taps(self) -> bool:
        return self.kind in FIXED_TAPS and not self.antialias

    def struct(self) -> dict[str, Any]:
        """Return the kernels' `Axis`."""
        lengths = {"step": self.step, "centre": self.centre, "shift": self.shift, "support": self.support}
        return {"inputs": self.inputs, "outputs": self.outputs, "inverse": self.inverse, **lengths}

    def reach(self, backward: bool) -> "Reach":
        rounding = _ROUNDING * max(self.inputs, self.outputs)
        if not backward:
            return Reach(self.inputs, self.outputs, self.step, 2 * self.support + rounding)
        width = 2 * self.support * self.inverse + rounding if self.step else self.outputs
        return Reach(self.outputs, self.inputs, self.inverse, width)

    def _centres(self) -> Array:
        return np.asarray(np.arange(self.outputs).astype(self.precision) + self.centre)

    def _from_edge(self) -> Array:
        return self._centres() * self.step

    def _past(self, inputs: Array) -> Array:
        """Return how far each output lies past its row of `inputs`.

        A fused multiply-add rounds once, and so does this, since float64 holds the product of two float32s.
        """
        places = inputs.astype(self.precision) + self.shift
        return np.asarray(self._centres()[:, None] * np.float64(self.step) - places, self.precision)

    def nearest(self) -> Array:
        """Return the input that each output copies."""
        return np.minimum(self._from_edge().astype(np.float32).astype(np.intp), self.inputs - 1)

    def _kernel_at(self, distances: Array) -> Array:
        x, a = np.abs(distances), -0.5 if self.antialias else -0.75
        if self.kind == "linear":
            return np.where(x < 1, 1 - x, 0)
        return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, a * (x - 1) * (x - 2) ** 2, 0))

    def _windows(self) -> tuple[Array, Array]:
        """Return the first tap of each output, and the end of its taps, where their number is not fixed."""
        real, outputs = self.precision.type, np.arange(self.outputs)[:, None]
        if self.kind == "area":
            return outputs * self.inputs // self.outputs, -(-(outputs + 1) * self.inputs // self.outputs)
        middles = self._from_edge()[:, None]
        first, end = ((middles + real(way * self.support) + real(0.5)).astype(np.intp) for way in (-1, 1))
        return first.clip(0, self.inputs - 1), end.clip(1, self.inputs)

    def _taps(self) -> tuple[Array, Array]:
        """Return a row of inputs for each output, which may pass the ends of the axis, and their weights."""
        real = self.precision.type
        if self.kind == "nearest":
            return self.nearest()[:, None], np.ones((self.outputs, 1), real)
        if self.has_fixed_taps:
            positions = self._past(np.zeros(1, np.intp))
            offsets, whole = np.arange(FIXED_TAPS[self.kind]) - (FIXED_TAPS[self.kind] // 2 - 1), np.floor(positions)
            return whole.astype(np.intp) + offsets, self._kernel_at(offsets.astype(real) - (positions - whole))
        first, end = self._windows()
        taps = first + np.arange((end - first).max())
        weights = (taps < end).astype(real)
        if self.kind != "area":
            narrowing = real(self.inverse if self.step > 1 else 1)
            weights *= self._kernel_at(self._past(taps) * narrowing)
        totals = weights.sum(axis=1, keepdims=True)
        return taps, weights / np.where(totals == 0, 1, totals)

    def apply(self, x: Array, axis: int, backward: bool) -> Array:
        """Multiply an axis of `x` by the weights, or by their transpose. Only those that are not 0 take part."""
        from scipy.sparse import csr_array  # It is slow to import, and only arrays on the host need it.

        taps, weights = self._taps()
        places = np.arange(self.outputs).repeat(taps.shape[1]), taps.clip(0, self.inputs - 1).ravel()
        matrix = csr_array((weights.ravel().astype(x.dtype), places), shape=(self.outputs, self.inputs))
        matrix.eliminate_zeros()
        lines = np.moveaxis(x, axis, 0)
        sums: Array = (matrix.T if backward else matrix) @ lines.reshape(len(lines), -1)
        return np.moveaxis(sums.reshape(len(sums), *lines.shape[1:]), 0, axis)


class Reach(NamedTuple):
    """Bounds on what one pass reads along an axis. They size shared memory, so they allow for rounding."""

    sources: int
    results: int
    step: float  # in sources, from one result to the next
    width: float  # of the range that one result's sources lie in

    def sources_of(self, results: int) -> int:
        """Return the most sources that adjacent results have, from the first to the last."""
        return min(int((results - 1) * self.step + self.width) + 1, self.sources)

    def results_from(self, sources: int) -> int:
        """Return the most adjacent results that have no more than these sources, but at least 1."""
        if sources >= self.sources or not self.step:
            return self.results
        return min(max(int((sources - self.width) / self.step) + 1, 1), self.results)
