"""Favours the scores near a target in each map of a volume."""

from dataclasses import dataclass

import numpy as np

from pycudaops.core.elements import Array
from pycudaops.extend import (
    ArraySpec,
    Buffer,
    Checker,
    Layer,
    Op,
    Planner,
    accumulator_type,
    ceil_div,
    divisor,
    needs_wide_index,
    vector_width,
)
from pycudaops.layers.pyramid.level import AXES
from pycudaops.layers.pyramid.reference import slabs

_THREADS = 128
_VECTORS = 2  # for each thread


@dataclass(frozen=True)
class _Masking(Op):
    """Both passes apply the same factors. They differ only in what they call the volume."""

    radius: float
    strength: float

    batch_axis = 0

    def check(self, volume: ArraySpec, targets: ArraySpec) -> ArraySpec:
        volume.require_float()
        volume.require_axes(*AXES)
        targets.require_float()
        targets.require_shape((*volume.shape[:2], 2), origin=volume)
        return volume

    def reference(self, volume: Array, targets: Array) -> Array:
        wide, targets = accumulator_type(volume.dtype), targets.astype(np.float32, copy=False)
        masked, radius_squared = volume.astype(wide), wide.type(self.radius * self.radius)
        y, x = np.arange(volume.shape[2], dtype=wide)[:, None], np.arange(volume.shape[3], dtype=wide)
        for rows in slabs(volume.shape):
            d2 = (x - targets[rows, :, :1, None]) ** 2 + (y - targets[rows, :, 1:, None]) ** 2
            outside = 1 - min(self.strength, 1) + min(self.strength, 1) * radius_squared / d2
            masked[rows] *= np.select([d2 <= radius_squared, d2 > radius_squared], [max(self.strength, 1), outside], 1)
        return masked

    def plan(self, p: Planner, volume: Buffer, targets: Buffer, out: Buffer) -> None:
        rows, columns = volume.shape[2:]
        width = vector_width(volume.itemsize, min(volume.alignment, out.alignment), 1 << columns.bit_length() - 1)
        code = p.source(
            "pyramid/radial_mask.cu",
            ELEMENT=volume.dtype,
            SIDE="long long" if needs_wide_index(2 * rows, 2 * columns) else "int",
            WIDTH=width,
            VECTORS=_VECTORS,
            WRAPS=columns % width > 0,
            BLEND=p.blends,
            WIDE_INDEX=needs_wide_index(volume.size),
        )
        radius_squared, fading = self.radius * self.radius, min(self.strength, 1)
        p.launch(
            code,
            "radial_mask",
            grid=ceil_div(volume.size, _THREADS * _VECTORS * width),
            block=_THREADS,
            in_=volume,
            targets=p.as_type(targets, np.float32),
            out=out,
            blend=p.blend,
            count=volume.size,
            mask={
                "radius_squared": radius_squared,
                "inside": max(self.strength, 1),
                "far": 1 - fading,
                "fading": fading * radius_squared,
                "columns": divisor(columns),
                "rows": divisor(rows),
            },
        )


@dataclass(frozen=True)
class MaskGradient(_Masking):
    in_place = "dy"

    def infer(self, dy: ArraySpec, targets: ArraySpec) -> ArraySpec:
        return self.check(dy, targets)


@dataclass(frozen=True)
class Mask(_Masking):
    in_place = "corr"
    gradient = MaskGradient
    linear = True

    def infer(self, corr: ArraySpec, targets: ArraySpec) -> ArraySpec:
        return self.check(corr, targets)


class RadialMask(Layer[Mask]):
    """Scales each score of a volume by its squared distance d2 from its map's target.

    Within `radius` the factor is `max(strength, 1)`, and beyond it `1 - min(strength, 1) * (1 - radius**2 / d2)`.

    `fprop(corr, targets)` takes (H1, W1, 2) targets, which hold (x, y) for each patch. A map whose target has a NaN is
    not scaled. `bprop(dy)` applies the same factors. In both, `out` may be the first argument.
    """

    def __init__(self, radius: float, *, strength: float = 1.0) -> None:
        check = Checker(self)
        self.radius = check.magnitude("radius", radius)
        self.strength = check.magnitude("strength", strength)
        super().__init__(Mask(self.radius, self.strength))
