"""RAFT's lookup: correlation around each pixel's moving point, at several scales, with no stored volume."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from pycudaops.core.elements import Array
from pycudaops.core.geometry import VECTOR_BYTES
from pycudaops.extend import ArraySpec, Buffer, Checker, Layer, Planner, accumulator_type
from pycudaops.layers.correlation.lookup_plan import LookupPlan
from pycudaops.layers.correlation.lookup_reference import LevelWindows
from pycudaops.layers.correlation.maps import MapsOp, pooled_levels, require_room

MAX_RADIUS, MAX_LEVELS = 64, 16


@dataclass(frozen=True)
class _LookingUp(MapsOp):
    radius: int
    levels: int

    def result(self, a: ArraySpec, b: ArraySpec, coords: ArraySpec, dtype: DTypeLike) -> ArraySpec:
        self.check_maps(a, b)
        coords.require_float()
        coords.require_shape(self.with_channels(a.shape, 2), origin=a)
        shape = self.with_channels(a.shape, self.levels * (2 * self.radius + 1) ** 2)
        return require_room(ArraySpec(shape, dtype), self.radius)

    def wide_result(self, a: ArraySpec, b: ArraySpec, coords: ArraySpec, packed: ArraySpec) -> ArraySpec:
        result = self.result(a, b, coords, accumulator_type(a.dtype))
        packed.require_type(a.dtype)
        packed.require_shape(self.maps(a, self.levels).packed_shape, origin=a)
        return result

    def planned(self, p: Planner, a: Buffer, b: Buffer, coords: Buffer, packed: Buffer | None = None) -> LookupPlan:
        maps = self.maps(a, self.levels)
        packed = packed or self.pack(p, a, b, maps)
        if packed.alignment < VECTOR_BYTES:
            p.copy(packed, aligned := p.scratch(packed.shape, packed.dtype))
            packed = aligned
        return LookupPlan(p, maps, packed, coords, self.radius, self.is_planar)

    def _windows(self, b: Array, coords: Array) -> Iterator[LevelWindows]:
        wide = accumulator_type(b.dtype)
        positions = self.to_nhwc(coords, np.promote_types(accumulator_type(coords.dtype), wide))
        for number, level in enumerate(pooled_levels(self.to_nhwc(b, b.dtype), self.levels)):
            yield LevelWindows(level.astype(wide), positions, number, self.radius)

    def forward(self, a: Array, b: Array, coords: Array) -> Array:
        features = self.to_nhwc(a, accumulator_type(a.dtype))
        results = np.stack([each.blend(each.products(features)) for each in self._windows(b, coords)], axis=3)
        return self.from_nhwc(results.reshape(*features.shape[:3], -1) * self.maps(a).lookup_scale)

    def backward(self, dy: Array, a: Array, b: Array, coords: Array) -> tuple[Array, Array, Array]:
        features, taps = self.to_nhwc(a, wide := accumulator_type(a.dtype)), 2 * self.radius + 1
        gradients = self.to_nhwc(dy, wide).reshape(*features.shape[:3], self.levels, taps, taps)
        da, db, dcoords = np.zeros_like(features), np.zeros_like(features), np.zeros((*features.shape[:3], 2), wide)
        for number, windows in enumerate(self._windows(b, coords)):
            gradient, side = gradients[:, :, :, number] * self.maps(a).lookup_scale, 2**number
            dfeatures, dlevel = windows.feature_gradients(gradient, features)
            da += dfeatures
            unpooled = dlevel.repeat(side, axis=1).repeat(side, axis=2)
            db[:, : unpooled.shape[1], : unpooled.shape[2]] += unpooled / side**2
            dcoords += windows.position_gradient(gradient, windows.products(features)) / side
        return self.from_nhwc(da), self.from_nhwc(db), self.from_nhwc(dcoords)


def _gradients(dy: ArraySpec, result: ArraySpec, *inputs: ArraySpec) -> tuple[ArraySpec, ...]:
    dy.require_type(result.dtype)
    dy.require_shape(result.shape, origin=inputs[0])
    return inputs


@dataclass(frozen=True)
class LookUpGradient(_LookingUp):
    results = optional_results = ("da", "db", "dcoords")

    def infer(self, dy: ArraySpec, a: ArraySpec, b: ArraySpec, coords: ArraySpec) -> tuple[ArraySpec, ...]:
        return _gradients(dy, self.result(a, b, coords, a.dtype), a, b, coords)

    reference = _LookingUp.backward

    def plan(self, p: Planner, dy: Buffer, a: Buffer, b: Buffer, coords: Buffer, *gradients: Buffer | None) -> None:
        self.planned(p, a, b, coords).backward(dy, *gradients)


@dataclass(frozen=True)
class LookUp(_LookingUp):
    gradient = LookUpGradient
    adapts_layout = True

    def infer(self, a: ArraySpec, b: ArraySpec, coords: ArraySpec) -> ArraySpec:
        return self.result(a, b, coords, a.dtype)

    reference = _LookingUp.forward

    def plan(self, p: Planner, a: Buffer, b: Buffer, coords: Buffer, out: Buffer) -> None:
        self.planned(p, a, b, coords).forward(out)


@dataclass(frozen=True)
class LookUpPackedGradient(_LookingUp):
    results = optional_results = ("da", "db", "dcoords")

    def infer(
        self, dy: ArraySpec, a: ArraySpec, b: ArraySpec, coords: ArraySpec, packed: ArraySpec
    ) -> tuple[ArraySpec, ...]:
        return _gradients(dy, self.wide_result(a, b, coords, packed), a, b, coords)

    def reference(self, dy: Array, a: Array, b: Array, coords: Array, packed: Array) -> tuple[Array, Array, Array]:
        return self.backward(dy, a, b, coords)

    def plan(
        self, p: Planner, dy: Buffer, a: Buffer, b: Buffer, coords: Buffer, packed: Buffer, *gradients: Buffer | None
    ) -> None:
        self.planned(p, a, b, coords, packed).backward(dy, *gradients)


@dataclass(frozen=True)
class LookUpPacked(_LookingUp):
    """For many lookups in the same maps. `packed` is `PackMaps` of them, and the result is not rounded to 16 bits."""

    gradient = LookUpPackedGradient

    def infer(self, a: ArraySpec, b: ArraySpec, coords: ArraySpec, packed: ArraySpec) -> ArraySpec:
        return self.wide_result(a, b, coords, packed)

    def reference(self, a: Array, b: Array, coords: Array, packed: Array) -> Array:
        return self.forward(a, b, coords)

    def plan(self, p: Planner, a: Buffer, b: Buffer, coords: Buffer, packed: Buffer, out: Buffer) -> None:
        self.planned(p, a, b, coords, packed).forward(out)


class CorrelationLookup(Layer[LookUp]):
    """The dot products of each pixel of `a` with `b` around a point, at several scales, as in RAFT.

    In `fprop(a, b, coords)`, the two channels of `coords` are each pixel's (x, y) in `b`. Level l is `b` average-pooled
    l times, and is sampled bilinearly at `coords / 2**l + (dx, dy)`. The result's channels go by level, then dx, then
    dy, and are divided by the root of the number of channels. `layout` is "NCHW" or "NHWC".

    `bprop(dy)` returns `(da, db, dcoords)`. It uses no atomics, so it repeats to the bit whatever `deterministic` is.
    """

    def __init__(self, radius: int = 4, levels: int = 4, *, layout: str = "NCHW", deterministic: bool = False) -> None:
        check = Checker(self)
        self.radius = check.integer("radius", radius, least=0, most=MAX_RADIUS)
        self.levels = check.integer("levels", levels, most=MAX_LEVELS)
        self.layout = check.choice("layout", layout, ("NCHW", "NHWC"))
        self.deterministic = check.flag("deterministic", deterministic)
        super().__init__(LookUp(self.layout, self.radius, self.levels))
