"""Favours the scores near a target in each map of a volume."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from pycudaops.core.elements import FLOAT_TYPES, Array, Shape, sum_type
from pycudaops.core.magic import divisor
from pycudaops.core.plan import Launch, Plan, Slot, Source, ceil_div, needs_wide_index, vector_width
from pycudaops.layers.base import Layer, Operands, Result, Task
from pycudaops.layers.pyramid.definition import slabs
from pycudaops.layers.pyramid.level import AXES
from pycudaops.runtime.arrays import Form, view

_THREADS = 128
_VECTORS = 2  # for each thread


class _Mask(NamedTuple):
    radius: float
    strength: float

    def apply(self, corr: Array, targets: Array) -> Array:
        wide = sum_type(corr.dtype)
        masked, radius_squared = corr.astype(wide), wide.type(self.radius * self.radius)
        y, x = np.arange(corr.shape[2], dtype=wide)[:, None], np.arange(corr.shape[3], dtype=wide)
        for rows in slabs(corr.shape):
            d2 = (x - targets[rows, :, :1, None]) ** 2 + (y - targets[rows, :, 1:, None]) ** 2
            outside = 1 - min(self.strength, 1) + min(self.strength, 1) * radius_squared / d2
            masked[rows] *= np.select([d2 <= radius_squared, d2 > radius_squared], [max(self.strength, 1), outside], 1)
        return masked

    def plan(self, operands: Operands) -> Plan:
        dtype, (shape, *_), (in_alignment, _, out_alignment) = operands.dtype, operands.shapes, operands.alignments
        count, (rows, columns) = prod(shape), shape[2:]
        width = vector_width(dtype.itemsize, min(in_alignment, out_alignment), 1 << columns.bit_length() - 1)
        defines = {"WIDTH": width, "VECTORS": _VECTORS, "BLEND": operands.blend, "WIDE_INDEX": needs_wide_index(count)}
        defines["WRAPS"] = columns % width > 0
        side = "long long" if needs_wide_index(2 * rows, 2 * columns) else "int"
        code = Source.of("radial_mask.cu", {"ELEMENT": FLOAT_TYPES[dtype.name], "SIDE": side, **defines})
        radius_squared, fading = self.radius * self.radius, min(self.strength, 1)
        with np.errstate(over="ignore"):
            factors = np.array(
                [radius_squared, max(self.strength, 1), 1 - fading, fading * radius_squared], sum_type(dtype)
            )
        mask = factors.tobytes() + divisor(columns) + divisor(rows)
        blocks = ceil_div(count, _THREADS * _VECTORS * width)
        return Plan((Launch(code, "radial_mask", blocks, _THREADS, (*map(Slot, range(5)), count, mask)),))


class RadialMask(Layer):
    """Scales each score of a volume by its squared distance d2 from its map's target.

    Within `radius` the factor is `max(strength, 1)`, and beyond it `1 - min(strength, 1) * (1 - radius**2 / d2)`.
    """

    def __init__(self, radius: float, *, strength: float = 1.0) -> None:
        super().__init__()
        self.radius = self._check.magnitude("radius", radius)
        self.strength = self._check.magnitude("strength", strength)
        self._targets: Any = None  # of the last `fprop`

    def fprop(
        self,
        corr: Any,
        targets: Any,
        *,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        inference: bool = False,
    ) -> Any:
        """Return `out = alpha * masked + beta * out`. `out` may be `corr`.

        `targets` is float32 (H1, W1, 2), holding (x, y) for each patch. A map whose target has a NaN is not scaled.
        """
        views = view(corr, self._name, "corr"), view(targets, self._name, "targets")
        (masked,) = self._call(RadialMask._scale, ("corr", None), views, (out,), alpha, beta)
        if not inference:
            self._targets = targets
        return masked

    def bprop(
        self,
        dy: Any,
        *,
        targets: Any = None,
        out: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        input_shape: Shape | None = None,
    ) -> Any:
        """Apply the same factors to `dy`. `out` may be `dy`, and `targets` are by default those of the last `fprop`."""
        if targets is None and self._targets is None:
            raise ValueError(f"{self._name}: bprop needs targets: give them, or call fprop first")
        views = view(dy, self._name, "dy"), view(self._targets if targets is None else targets, self._name, "targets")
        shape = None if input_shape is None else self._check.shape("input_shape", input_shape)
        return self._call(RadialMask._scale, ("dy", shape), views, (out,), alpha, beta)[0]

    def _scale(self, option: tuple[str, Shape | None], blend: bool, volume: Form, targets: Form) -> Task:
        name, input_shape = option
        self._require_float(name, volume)
        self._require_axes(name, volume.shape, *AXES)
        if input_shape is not None:
            self._require_shape(name, volume, input_shape, ("input_shape", input_shape))
        self._require_type("targets", targets, np.float32)
        self._require_shape("targets", targets, (*volume.shape[:2], 2), (name, volume.shape))
        mask, results = _Mask(self.radius, self.strength), (Result(volume.shape, volume.dtype),)
        return Task({name: volume, "targets": targets}, results, mask.apply, mask.plan, in_place=name)
